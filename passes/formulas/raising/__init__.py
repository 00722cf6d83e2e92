"""Takes a kernel from tiles to formulas. `kernel.py` is the way in."""
