"""Kernels of today's language models, with their twins in Python Triton."""
