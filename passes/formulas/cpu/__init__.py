"""The schedules of formulas for a CPU."""
