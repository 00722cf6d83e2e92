"""The CPU's schedules for matrix products."""
