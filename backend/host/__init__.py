"""The host's side of a launch.

Contracts and plans are lowered to one host program, which is printed as Python, C or Rust.
"""
