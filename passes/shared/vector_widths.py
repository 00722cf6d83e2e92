"""A model of Triton's axis analysis: predicts the vector width of each access, given hints of divisibility.

It only chooses among correct variants, so a wrong prediction costs only speed. Where Triton's versions differ, it
expects the best.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import gcd
from typing import NamedTuple

from ...ir.analysis.structure import Structure, mask_of
from ...ir.nodes import Block, Op, Value
from ...ir.opcodes import CONTROL, ELEMENTWISE, Hint, Opcode
from .divisibility import vector_length

_ANY = 2**16
"""A power of two that is large enough to stand for any divisor."""


class _Axis(NamedTuple):
    """Powers of two that describe a value along one axis. A scalar has one axis, and a pointer counts elements."""

    run: int = 1
    """Contiguity: aligned groups of this many lanes are consecutive."""
    start: int = 1
    """Divisibility: what the first value of each such run is a multiple of."""
    same: int = 1
    """Constancy: aligned groups of this many lanes are equal."""

    def divisor(self, run: int = 1) -> int:
        """What the first lane in each aligned group of `run` is a multiple of."""
        return self.start if self.run <= run else gcd(self.start, run)


_ZERO = _Axis(1, _ANY, _ANY)


class VectorWidths:
    def __init__(self, structure: Structure, threads: int) -> None:
        self._structure, self._threads = structure, threads
        self.accesses = [
            op for op in structure.having(Opcode.LOAD, Opcode.STORE, Opcode.ATOMIC) if op.operands[0].shape
        ]
        used = [value for op in self.accesses for value in (op.operands[0], mask_of(op)) if value]
        needed = set(structure.upstream(used))
        self._values = [value for value in _in_order(structure.function.body) if value in needed]
        tiles = [op.result.type for op in structure.having(Opcode.BROADCAST)]
        self._tiles_by_row = {tile.shape[-1]: tile.size for tile in sorted(tiles, key=lambda tile: tile.size)}
        self._hints: dict[Value, list[Op]] = {}
        for hint in structure.having(Opcode.HINT):
            self._hints.setdefault(hint.operands[0], []).append(hint)

    def _lanes_per_thread(self, access: Op) -> int:
        """How many of the access's lanes a thread has.

        A row that is added to a tile is loaded in the tile's layout, so it may have several.
        """
        tile = access.operands[0].type
        whole = self._tiles_by_row.get(tile.shape[-1], 0) if access.code is Opcode.LOAD else 0
        return max(1, max(tile.size, whole) // self._threads)

    def given(self, multiples: Mapping[Value, int]) -> dict[Op, int]:
        """Each access's width, with those hints about scalars added to the function's own. Pointers count bytes."""
        known = self._settled(multiples)
        return {op: self._width(op, known) for op in self.accesses}

    def consecutive_axes(self) -> dict[Value, int]:
        """For each tile behind an access that has one, the axis along which its lanes count up."""
        runs = {value: [axis.run for axis in axes] for value, axes in self._settled({}).items()}
        return {value: own.index(max(own)) for value, own in runs.items() if value.shape and max(own) > 1}

    def _settled(self, multiples: Mapping[Value, int]) -> dict[Value, list[_Axis]]:
        known: dict[Value, list[_Axis]] = {}
        is_settled = False
        while not is_settled:
            is_settled = True
            for value in self._values:
                axes = self._hinted(value, self._derive(value, known), multiples.get(value, 1))
                # What is known of a carried value only ever shrinks, so this reaches a fixed point.
                if value in known and self._is_merged(value):
                    axes = list(map(_either, axes, known[value]))
                is_settled &= known.get(value) == axes
                known[value] = axes
        return known

    def _width(self, access: Op, known: Mapping[Value, list[_Axis]]) -> int:
        pointers, mask = access.operands[0], mask_of(access)
        assert mask
        widths = [gcd(p.run, p.start, m.same) for p, m in zip(known[pointers], known[mask], strict=True)]
        return min(max(widths), vector_length(pointers.dtype), self._lanes_per_thread(access))

    def _is_merged(self, value: Value) -> bool:
        op = value.op or self._structure.owner.get(value)
        return op is not None and op.code in CONTROL

    def _hinted(self, value: Value, axes: list[_Axis], multiple: int) -> list[_Axis]:
        unit = value.dtype.bytes if value.type.is_pointer else 1
        promises = [(hint.attrs["kind"], hint.attrs["values"]) for hint in self._hints.get(value, ())]
        for kind, sizes in promises + [(Hint.MULTIPLE_OF, [multiple])] * (multiple > 1):
            axes = [
                _Axis(
                    max(run, size * (kind == Hint.CONTIGUOUS)),
                    max(start, size // unit * (kind == Hint.MULTIPLE_OF)),
                    max(same, size * (kind == Hint.CONSTANT)),
                )
                for (run, start, same), size in zip(axes, sizes, strict=True)
            ]
        return axes

    def _derive(self, value: Value, known: Mapping[Value, list[_Axis]]) -> list[_Axis]:
        op, shape = value.op, value.shape or (1,)
        inputs = [known[source] for source in self._structure.sources(value) if source in known]
        if self._is_merged(value):
            loop = self._structure.owner.get(value)
            is_index = loop is not None and loop.code is Opcode.FOR and value is loop.regions[0].args[0]
            return [_Axis()] if is_index else [_either(*each) for each in zip(*inputs, strict=True)]
        match op:
            case Op(code=Opcode.CONST):
                return [_Axis(start=gcd(int(op.attrs["value"]), _ANY) if value.type.is_int else 1)]
            case Op(code=Opcode.ARANGE):
                return [_Axis(shape[0], gcd(op.attrs["start"], _ANY))]
            case Op(code=Opcode.BROADCAST):
                was = op.operands[0].shape or (1,) * len(shape)
                axes = inputs[0] if op.operands[0].shape else inputs[0] * len(shape)
                return [
                    a if m == n else _Axis(1, a.divisor(), n)
                    for a, m, n in zip(axes, was, shape, strict=True)
                ]
            case Op(code=Opcode.EXPAND_DIMS):
                at, new = op.attrs["axis"], _Axis(start=max(axis.divisor() for axis in inputs[0]))
                return [*inputs[0][:at], new, *inputs[0][at:]]
            case Op(code=Opcode.TRANSPOSE):
                return [inputs[0][axis] for axis in op.attrs["order"]]
            case Op(code=Opcode.RESHAPE):
                return _reshaped(inputs[0], op.operands[0].shape, shape)
            case Op() if op.code in ELEMENTWISE or op.code is Opcode.LOAD:
                return [_elementwise(op, each) for each in zip(*inputs, strict=True)]
        return [_Axis()] * len(shape)


def _in_order(block: Block) -> Iterator[Value]:
    yield from block.args
    for op in block.ops:
        for region in op.regions:
            yield from _in_order(region)
        yield from op.results


def _either(*alternatives: _Axis) -> _Axis:
    run = gcd(*(each.run for each in alternatives))
    return _Axis(
        run, gcd(*(each.divisor(run) for each in alternatives)), gcd(*(each.same for each in alternatives))
    )


def _reshaped(axes: list[_Axis], old: Sequence[int], new: Sequence[int]) -> list[_Axis]:
    """What is known after a reshape. A new axis inherits from the old one that had the same row-major stride."""

    def pitches(shape: Sequence[int]) -> list[int]:
        return [sum(size.bit_length() - 1 for size in shape[index + 1 :]) for index in range(len(shape))]

    by_pitch = {pitch: axis for axis, size, pitch in zip(axes, old, pitches(old), strict=True) if size > 1}
    unknown = _Axis(start=max(axis.divisor() for axis in axes))
    kept = [by_pitch.get(pitch, unknown) for pitch in pitches(new)]
    return [_Axis(min(a.run, n), a.divisor(n), min(a.same, n)) for a, n in zip(kept, new, strict=True)]


def _elementwise(op: Op, inputs: Sequence[_Axis]) -> _Axis:
    a, b, same = inputs[0], inputs[-1], gcd(*(each.same for each in inputs))
    constant = op.operands[-1].constant if op.result.type.is_int else None
    if op.code in (Opcode.SHL, Opcode.SHR) and constant is not None:
        constant = min(_ANY, 1 << int(constant) % op.result.dtype.bits)
        b = b._replace(start=constant)
    match op.code:
        case Opcode.REM if constant == 1:
            return _ZERO
        case Opcode.SUB | Opcode.XOR if op.operands[0] is op.operands[1]:
            return _ZERO
        case Opcode.BITCAST if op.result.shape and op.result.dtype.bytes != op.operands[0].dtype.bytes:
            return _Axis(same=same)
        case Opcode.CAST | Opcode.BITCAST | Opcode.ADDRESS:
            return a
        case Opcode.ADD | Opcode.ADDPTR | Opcode.SUB:
            run = max(gcd(a.run, b.same), 1 if op.code is Opcode.SUB else gcd(a.same, b.run))
            return _Axis(run, gcd(a.divisor(run), b.divisor(run)), same)
        case Opcode.MUL | Opcode.SHL | Opcode.DIV | Opcode.SHR if constant == 1:
            return a
        case Opcode.MUL if op.operands[0].constant == 1:
            return b
        case Opcode.MUL | Opcode.SHL:
            return _Axis(1, min(_ANY, a.divisor() * b.divisor()), same)
        case Opcode.DIV | Opcode.SHR:
            start = max(1, a.divisor() // b.start) if constant == b.start else 1
            return _Axis(1, start, max(same, _uncut(a, b)))
        case Opcode.REM:
            return _Axis(run := _uncut(a, b), gcd(a.divisor(run), b.divisor()), same)
        case Opcode.LT | Opcode.GE:
            return _Axis(same=max(same, _uncut(a, b)))
        case Opcode.GT | Opcode.LE:
            return _Axis(same=max(same, _uncut(b, a)))
        case Opcode.NEG | Opcode.MIN | Opcode.MAX:
            return _Axis(1, gcd(a.divisor(), b.divisor()), same)
        case Opcode.SELECT:
            chosen = _either(*inputs[1:])
            return _Axis(run := gcd(chosen.run, a.same), chosen.divisor(run), same)
    return _Axis(same=same)


def _uncut(position: _Axis, bound: _Axis) -> int:
    """The size of the groups of consecutive positions that no multiple of the bound falls within."""
    return gcd(position.run, position.start, bound.same, bound.divisor())
