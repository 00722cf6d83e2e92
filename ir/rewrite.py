"""The base class for rewrites, and dead-code elimination.

A pass copies a function op by op, and never edits its input.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from .builder import Builder
from .nodes import Block, Function, Op, Value, loop_body
from .opcodes import CONTROL, ELEMENTWISE, Opcode


class Rewriter:
    """Subclasses override `rewrite` for the ops that they change. Copying folds what has become constant."""

    def __init__(self, builder: Builder | None = None, values: Mapping[Value, Value] | None = None) -> None:
        self.b = builder or Builder(Block())
        self.values: dict[Value, Value] = dict(values or {})

    def __getitem__(self, old: Value) -> Value:
        return self.values.get(old, old)

    def mapped(self, old: Iterable[Value]) -> list[Value]:
        return [self[value] for value in old]

    def run(self, function: Function) -> Function:
        """The rewritten function, less dead code. It shares its parameters with the input."""
        self.b.block.args = list(function.params)
        self.b.span = function.span
        self.source = function
        self.prologue()
        self.build()
        result = Function(function.name, self.b.block, function.span)
        remove_dead_code(result)
        return result

    def prologue(self) -> None:
        """Builds whatever comes before the first op."""

    def build(self) -> None:
        """Builds the body. A pass that does more than rewrite each op in turn overrides this."""
        self.rewrite_all(self.source.body.ops)

    def inline(self, block: Block, args: Sequence[Value] = ()) -> list[Value]:
        """Rewrites the block's ops at the current position, and returns what it yields."""
        self.values.update(zip(block.args, args, strict=True))
        self.rewrite_all(block.ops)
        return self.mapped(block.yields)

    def rewrite_all(self, ops: Iterable[Op]) -> None:
        """Rewrites each op.

        Whatever replaces an op gets that op's source position, even if other ops are rewritten meanwhile.
        """
        outer = self.b.span
        for op in ops:
            self.b.span = op.span
            for old, new in zip(op.results, self.rewrite(op), strict=True):
                self.values[old] = new
                new.name = new.name or old.name
        self.b.span = outer

    def rewrite(self, op: Op) -> Sequence[Value]:
        return self.copy(op)

    def copy(self, op: Op, operands: Sequence[Value] | None = None) -> list[Value]:
        b = self.b
        operands = self.mapped(op.operands) if operands is None else operands
        match op.code:
            case Opcode.CAST if not op.attrs:
                return [b.cast(operands[0], op.result.dtype)]
            case code if code in ELEMENTWISE and code not in (Opcode.CAST, Opcode.BITCAST):
                return [b.apply(code, *operands)]
            case Opcode.BROADCAST:
                return [b.broadcast(operands[0], op.result.shape)]
            case Opcode.EXPAND_DIMS:
                return [b.expand_dims(operands[0], op.attrs["axis"])]
            case Opcode.TRANSPOSE:
                return [b.transpose(operands[0], op.attrs["order"])]
            case Opcode.IF if operands[0].constant is not None:
                return self.inline(op.regions[0 if operands[0].constant else 1])
        regions = [self.copy_region(region) for region in op.regions]
        return b.emit(op.code, operands, op.results[0].type if op.results else None, regions, **op.attrs)

    def copy_region(self, region: Block) -> Block:
        with self.b.inside(Block([Value(arg.type, name=arg.name) for arg in region.args])) as block:
            block.yields = self.inline(region, block.args)
        return block


def is_volatile(op: Op) -> bool:
    """Whether it is a load that has to fetch its value again each time."""
    return op.code is Opcode.LOAD and (bool(op.attrs.get("volatile")) or op.attrs.get("cache") == "cv")


def has_effect(op: Op) -> bool:
    """Whether the op itself, ignoring its regions, has a side effect that keeps it live when its results are unused."""
    if op.code in (Opcode.LOAD, Opcode.DESCRIPTOR_LOAD):
        return is_volatile(op)
    return not op.is_pure and op.code not in CONTROL


def _live_parts(body: Block) -> tuple[set[Op], set[tuple[Op, int]]]:
    """The ops and carried values that the block's effects, or what it yields, depend on."""
    parents: dict[Op, Op] = {}
    carriers: dict[Value, tuple[Op, int]] = {}
    for op in body.walk():
        for region in op.regions:
            parents.update(dict.fromkeys(region.ops, op))
        if op.code in CONTROL:
            for values in carriers_of(op):
                carriers.update({value: (op, slot) for slot, value in enumerate(values)})

    live_ops: set[Op] = set()
    live_slots: set[tuple[Op, int]] = set()
    pending: list[Op | Value] = [*body.yields, *(op for op in body.walk() if has_effect(op) or _may_wait(op))]
    while pending:
        item = pending.pop()
        if isinstance(item, Op):
            if item not in live_ops:
                live_ops.add(item)
                pending += _needed_by(item) + ([parents[item]] if item in parents else [])
        elif item in carriers:
            if carriers[item] not in live_slots:
                live_slots.add(carriers[item])
                pending += [carriers[item][0], *slot_sources(*carriers[item])]
        elif item.op is not None:
            pending.append(item.op)
    return live_ops, live_slots


def needed_values(block: Block) -> set[Value]:
    """The values that would still be used after dead-code elimination on the block."""
    live_ops, live_slots = _live_parts(block)
    return set(block.yields).union(*map(_needed_by, live_ops), *(slot_sources(*each) for each in live_slots))


def remove_dead_code(function: Function) -> None:
    """Dead-code elimination, in place: drops the ops and carried values that no side effect depends on."""
    live_ops, live_slots = _live_parts(function.body)
    function.body.ops = [op for op in function.body.ops if op in live_ops]
    for op in live_ops:
        for region in op.regions:
            region.ops = [inner for inner in region.ops if inner in live_ops]
        if op.code in CONTROL:
            _keep_slots(op, [slot for slot in range(len(op.results)) if (op, slot) in live_slots])


def _may_wait(op: Op) -> bool:
    """Whether the op is a `while` with a `cg` load.

    It may be waiting for another program, so it is live even with no result.
    """
    return op.code is Opcode.WHILE and any(
        inner.code is Opcode.LOAD and inner.attrs.get("cache") == "cg" for inner in op.walk()
    )


def carriers_of(op: Op) -> list[list[Value]]:
    """The results of an `if` or a loop, then each region's matching arguments.

    Equal positions are the same carried value.
    """
    return [op.results, *(region.args[op.code is Opcode.FOR :] for region in op.regions)]


def slot_sources(op: Op, slot: int) -> list[Value]:
    """The values that flow into one result of an `if` or a loop."""
    if op.code is Opcode.IF:
        return [region.yields[slot] for region in op.regions]
    return [op.operands[slot + 2 * (op.code is Opcode.FOR)], loop_body(op).yields[slot]]


def _needed_by(op: Op) -> list[Value]:
    match op.code:
        case Opcode.FOR:
            return op.operands[:2]
        case Opcode.WHILE:
            return op.regions[0].yields
        case Opcode.FOLD | Opcode.SCAN | Opcode.DERIVE_BY:
            return op.operands + op.regions[0].yields
    return op.operands


def _keep_slots(op: Op, slots: list[int]) -> None:
    def kept(values: list[Value], fixed: int = 0) -> list[Value]:
        return values[:fixed] + [values[fixed + slot] for slot in slots]

    op.results = kept(op.results)
    if op.code is Opcode.IF:
        for region in op.regions:
            region.yields = kept(region.yields)
        return
    counted = op.code is Opcode.FOR
    op.operands = kept(op.operands, 2 * counted)
    for region in op.regions:
        region.args = kept(region.args, counted)
    loop_body(op).yields = kept(loop_body(op).yields)
