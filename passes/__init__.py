"""Rewrites of the IR, and the pipeline that turns a kernel into a launch plan."""
