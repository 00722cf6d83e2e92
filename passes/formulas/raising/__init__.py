"""Raising: recovers formulas from a tiled kernel.

`kernel.py` is the entry point, and docs/formulas.md has the method.
"""
