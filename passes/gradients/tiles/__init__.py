"""Differentiates a kernel on its own tiles and grid. This way takes every kernel that has a gradient."""
