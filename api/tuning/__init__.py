"""Autotuning: finds and stores the fastest of a kernel's candidates."""
