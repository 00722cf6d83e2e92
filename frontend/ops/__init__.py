"""The built-in functions: the ops of `T`, and the methods of scalars, tensors and pointers."""

# Importing a module fills the tables. docs/ops.md has a section for each in this order, titled by its docstring.
from . import creation, shapes, arithmetic, matmul, reductions, memory, random, hints, gradients, methods  # noqa: F401, I001
from .table import METHODS, OPS, STATIC_METHODS

__all__ = ["METHODS", "OPS", "STATIC_METHODS"]
