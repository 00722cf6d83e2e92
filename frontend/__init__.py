"""The frontend: parses and checks Rust source, and lowers kernels to IR. `module.py` is the entry point."""
