"""The schedules of formulas with a `dot`. `schedule.py` is the way in."""
