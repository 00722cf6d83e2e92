"""The schedules of maps, windows and sums. `schedule.py` is the way in."""
