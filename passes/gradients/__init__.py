"""Derives a kernel's backward pass from its forward pass, by reverse-mode differentiation."""
