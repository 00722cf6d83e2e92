"""Checks that a function is well formed, so that Triton's builder never sees one that is not."""

from __future__ import annotations

from .codes import Code
from .errors import error
from .nodes import Block, Function, Op, Value
from .opcodes import Opcode
from .rules import IllTyped, check_shape, require, result_types


def verify(function: Function) -> None:
    """Raises CompileError at the first op that is ill typed or uses a value out of scope."""
    try:
        names = [param.name for param in function.params]
        require(all(names) and len(set(names)) == len(names), "its parameters need distinct names")
        for param in function.params:
            require(param.type.is_descriptor == bool(param.shape), f"`{param.name}` cannot be a {param.type}")
            check_shape(param.type)
        require(not function.body.yields, "it cannot yield")
        _verify_block(function.body, set())
    except IllTyped as broken:
        raise error(Code.MALFORMED_IR, f"invalid kernel `{function.name}`: {broken}", function.span) from None


def _verify_block(block: Block, visible: set[Value]) -> None:
    visible.update(block.args)
    for op in block.ops:
        try:
            _verify_op(op, visible)
        except IllTyped as broken:
            raise error(Code.MALFORMED_IR, f"invalid `{op.code}`: {broken}", op.span) from None
        visible.update(op.results)
    require(visible.issuperset(block.yields), "it yields a value that is not in scope")
    visible.difference_update(block.args, *(op.results for op in block.ops))


def _verify_op(op: Op, visible: set[Value]) -> None:
    require(visible.issuperset(op.operands), "it uses a value that is not in scope")
    passed = (*op.operands[op.code is Opcode.ITEM :], *(v for region in op.regions for v in region.yields))
    require(not any(value.type.is_list for value in passed), "only `item` takes a list")
    require(all(result.op is op and result not in visible for result in op.results), "it redefines a value")
    for region in op.regions:
        _verify_block(region, visible)
    expected = result_types(op)
    found = [result.type for result in op.results]
    if found != expected:
        raise IllTyped(f"it gives ({', '.join(map(str, expected))}), not ({', '.join(map(str, found))})")
