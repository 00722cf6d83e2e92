"""The `teenyc` command."""
