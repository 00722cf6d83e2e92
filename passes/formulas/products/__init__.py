"""The GPU's schedules for formulas with a `dot`. `schedule.py` is the entry point."""
