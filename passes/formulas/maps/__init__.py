"""The GPU's schedules for elementwise maps, windows (stencils) and sums. `schedule.py` is the entry point."""
