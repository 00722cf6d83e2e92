"""The frontend: parses Rust source, checks it, and lowers each instance of a kernel to IR. `module.py` is the entry
point.
"""
