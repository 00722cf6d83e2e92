"""Runs IR on the CPU."""
