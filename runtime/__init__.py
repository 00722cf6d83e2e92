"""Checks arguments, picks a plan and launches it."""
