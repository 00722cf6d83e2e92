"""What each elementwise op of the IR becomes."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.dtypes import DType
from ....ir.nodes import Number
from ....ir.opcodes import Opcode
from ..llvm import Builder, Register


def number(value: Number, dtype: DType, lanes: int = 1) -> Register:
    """A constant of the IR."""
    raise NotImplementedError


def cast(b: Builder, value: Register, source: DType, target: DType, toward_zero: bool = False) -> Register:
    raise NotImplementedError


def apply(b: Builder, code: Opcode, dtype: DType, operands: Sequence[Register]) -> Register:
    """Any op from ADD to FMA, on operands of that dtype and of one width. A division cannot fault here."""
    raise NotImplementedError
