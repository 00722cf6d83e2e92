"""The elementwise ops, on scalars and vectors of every dtype. The code calls no library."""
