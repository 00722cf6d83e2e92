"""The CPU's schedules for formulas with no product."""
