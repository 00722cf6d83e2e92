"""Static analyses of a function: def-use chains, index polynomials, value ranges and memory dependences."""
