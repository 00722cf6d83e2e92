"""Raises a kernel to formulas, and schedules them with tiles of the compiler's own choosing. See docs/formulas.md."""
