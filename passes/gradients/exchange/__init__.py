"""Exchanges a backward step's loops with a grid axis, so that registers sum what its programs would add atomically."""
