"""Raises a kernel to formulas, and gives those tiles of the compiler's own choosing."""
