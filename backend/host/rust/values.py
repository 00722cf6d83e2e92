"""Prints a host program's values in the operators of plans.rs. They read `call`, `grid` and `device`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ....ir.dtypes import DType
from ..values import Node, Value
from .text import literal

_ARITHMETIC = {"+": "plus", "-": "minus", "*": "times", "//": "floor_div", "mod": "floor_mod"}
_COMPARISONS = {"==": "is_equal", "!=": "differs", "<": "is_below", "<=": "is_at_most"}
_LOGIC = {"and": "all!", "or": "any!", "not": "not"}
_CONDITIONS = {*_COMPARISONS, *_LOGIC, "apart"}
"""These are `bool`, and the other values `i128`."""


class ValuePrinter:
    """`dtypes` has the kernel's parameters in order."""

    def __init__(self, dtypes: Mapping[str, DType]) -> None:
        self._dtypes = dtypes
        self.slots = {name: slot for slot, name in enumerate(dtypes)}
        self.named: set[Node] = set()

    def binding(self, node: Node) -> str:
        line = (
            f"let value{node.number}: {'bool' if node.head in _CONDITIONS else 'i128'} = {self._node(node)};"
        )
        self.named.add(node)
        return line

    def array(self, values: Sequence[Value]) -> str:
        return f"[{', '.join(map(self.integer, values))}]"

    def integer(self, value: Value) -> str:
        if isinstance(value, int):
            return f"{value:d}"
        return f"i128::from({self._node(value)})" if value.head in _CONDITIONS else self._node(value)

    def condition(self, value: Value) -> str:
        if isinstance(value, int):
            return literal(bool(value))
        return self._node(value) if value.head in _CONDITIONS else f"differs({self._node(value)}, 0)"

    def _node(self, node: Node) -> str:
        head, operands = node.head, node.operands
        if node in self.named:
            return f"value{node.number}"
        if head == "input":
            return self._input(*node.detail)
        if head == "if":
            return f"select({self.condition(operands[0])}, {', '.join(map(self.integer, operands[1:]))})"
        if head == "apart":
            middle = 1 + len(operands) // 2
            spans = f"&{self.array(operands[1:middle])}, &{self.array(operands[middle:])}"
            return f"are_apart(&{list(node.detail)}, {self.condition(operands[0])}, {spans})"
        if head in _LOGIC:
            return f"{_LOGIC[head]}({', '.join(map(self.condition, operands))})"
        return f"{(_ARITHMETIC | _COMPARISONS)[head]}({', '.join(map(self.integer, operands))})"

    def _input(self, kind: str, name: Any) -> str:
        if kind == "grid":
            return f"grid[{name}]"
        if kind == "device":
            return f"i128::from(device.{name})"
        is_signed = kind == "arg" and self._dtypes[name].is_signed
        return f"call.{'extent' if kind == 'extent' else 'signed' if is_signed else 'unsigned'}({self.slots[name]})"
