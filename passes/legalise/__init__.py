"""Legalisation: the passes that are needed for a backend to run the kernel correctly."""
