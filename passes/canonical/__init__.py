"""Canonicalisation: passes that put loops and indices into a form that the analyses can read."""
