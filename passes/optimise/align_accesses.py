"""Gives Triton hints that addresses and lengths are multiples of 16 bytes, so that it can vectorise accesses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ...ir import expr
from ...ir.analysis.dependence import describe
from ...ir.analysis.polynomial import Unknown
from ...ir.analysis.structure import largest_tile, mask_of
from ...ir.dtypes import DType
from ...ir.expr import Expr
from ...ir.nodes import Op, Value
from ...ir.opcodes import Hint, Opcode
from ...ir.plans import ALIGNMENT
from ..shared import cost_model
from ..shared.context import DEFAULT_WARPS, Declined, Draft, DraftRewriter
from ..shared.divisibility import SeenByTriton, dividend_of, vector_length
from ..shared.dot_operands import looped_dots
from ..shared.facts import Fact
from ..shared.vector_widths import VectorWidths

_ROWS_TESTED_AS_ONE = 16
_MOST_SIZES_TRIED = 24
"""How many sizes are tested for whether their fact is needed.

Each test walks the function, so the rest are just asked for.
"""


def align_accesses(draft: Draft) -> Draft | None:
    if draft.aligned_from is None:
        return None
    if largest_tile(draft.indices.ops) <= 32 * (draft.num_warps or DEFAULT_WARPS):
        return None  # No thread has two lanes.
    accesses = draft.indices.having(Opcode.LOAD, Opcode.STORE, Opcode.ATOMIC)
    accesses = [op for op in accesses if op.operands[0].type.size >= draft.aligned_from]
    if not accesses:
        return None
    with draft.attempt(draft.function.span):
        hints = _Hints(draft)
        if draft.context.is_thrifty:
            hints.consider_thriftily(accesses)
        else:
            for op in accesses:
                hints.consider(op)
            hints.share_masks()
        if not hints.aligned:
            raise Declined("no access can move vectors")
        for op, root in hints.served:
            if root in hints.aligned:
                draft.context.remark(op.span, f"`{root.name}` is aligned to 16 bytes")
        return hints.finish()
    return None


def _is_an_unread_limit(value: Value) -> bool:
    """Whether the value is a mask of u32 or 64-bit comparisons, which the index analysis does not read."""
    op = value.made_by(Opcode.LT, Opcode.GT)
    return bool(op and value.shape and op.operands[0].dtype in (DType.U32, DType.I64, DType.U64))


class _Hints(DraftRewriter):
    def __init__(self, draft: Draft) -> None:
        super().__init__(draft)
        self.aligned: set[Value] = set()
        self.multiples: dict[Expr, int] = {}
        # What has been searched, by vector length, so that accesses along one chain of indices do not each walk all
        # of it.
        self.searched_for_sizes: defaultdict[int, set[Value]] = defaultdict(set)
        self.searched_for_limits: defaultdict[int, set[Value]] = defaultdict(set)
        self.served: list[tuple[Op, Value]] = []
        """Each access that may move vectors, with each of its aligned buffers."""

    def consider_thriftily(self, accesses: Sequence[Op]) -> None:
        """Asks only for facts that widen an important access, since in a package one false fact loses the variant."""
        with self.context.facts.on_trial():
            for op in accesses:
                self.consider(op)
        model = VectorWidths(self.indices, 32 * (self.draft.num_warps or DEFAULT_WARPS))
        values = list(self._scalars())
        weighty = cost_model.gaining_by_vectors(self.draft, model.accesses)

        def widths() -> list[int]:
            found = model.given({value: self._multiple_of(value) for value in values})
            return [found[op] for op in weighty]

        best = widths()
        wide = [op for op, width in zip(weighty, best, strict=True) if width > 1]
        self.aligned &= {root for op in wide for root in self.indices.roots(op.operands[0])}
        # If either of two factors would do, keep the later one. Sizes are usually listed with the row's length last.
        for size in list(self.multiples)[:_MOST_SIZES_TRIED]:
            multiple = self.multiples.pop(size)
            if widths() != best:
                self.multiples[size] = multiple
        for op, root in self.served:
            if root not in self.aligned:
                self.context.decline(
                    op.span, f"a package gains too little by asking that `{root.name}` be aligned"
                )
        roots = [root for root in self.draft.function.params if root in self.aligned]
        self.aligned = set(filter(self._is_aligned, roots))
        self.multiples = {size: n for size, n in list(self.multiples.items()) if self._divides(size, n)}

    def share_masks(self) -> None:
        """Asks that a matmul's row limits are multiples of 16.

        A thread copies from several rows, and can then test them as one. Those tests delay each product.
        """
        pipelined = {self.indices.parent[dot] for dot in looped_dots(self.draft)}
        for op, _ in self.served:
            for limit in (
                describe(self.indices, op).limits if self.indices.parent.get(op) in pipelined else ()
            ):
                if (size := limit.bound.on_host()) is not None and size in self.multiples:
                    self._divides(size, _ROWS_TESTED_AS_ONE)

    def _scalars(self) -> Iterator[Value]:
        yield from self.draft.function.params
        yield from (value for op in self.indices.ops for value in op.results if self._multiple_of(value) > 1)

    def consider(self, op: Op) -> None:
        pointers = op.operands[0]
        access, vector = describe(self.indices, op), vector_length(pointers.dtype)
        offset, masks = access.offset, [*filter(None, [mask_of(op)])]
        if not access.lanes:
            return
        unknown = {
            lane
            for atom in (offset.atoms if offset else ())
            if isinstance(atom, Unknown)
            for lane in atom.lanes
        }
        lanes = [lane for lane in reversed(access.lanes) if lane not in unknown]
        lane = next((lane for lane in lanes if offset and offset.coefficient(lane).constant == 1), None)
        if offset is None or (lane is None and unknown):
            # Triton may analyse what we cannot, so it gets every hint that is true of the sizes involved.
            self._sizes_behind([pointers, *masks], vector)
        elif lane is None:
            return
        else:
            vector = min(vector, lane.size)
            limits = [limit for limit in access.limits if lane in limit.position.atoms]
            indices = [offset, *(limit.bound for limit in limits), *(limit.position for limit in limits)]
            seen = SeenByTriton(self.indices, vector)
            terms = [term for index in indices for term in seen.choices(index.without([lane]))]
            # Giving a thread several lanes is slower than giving it one, unless they move as a vector.
            if [] in terms or not all(self._one_divides(term, vector) for term in sorted(terms, key=len)):
                self.context.decline(op.span, "its rows or its mask may not start and end on 16 bytes")
                return
            behind = self._newly_behind(masks, self.searched_for_limits[vector])
            self._sizes_behind(filter(_is_an_unread_limit, behind), vector)
        for root in access.roots:
            if self._is_aligned(root):
                self.aligned.add(root)
                self.served.append((op, root))

    def _is_aligned(self, root: Value) -> bool:
        condition = expr.divides(ALIGNMENT, expr.address(root.name))
        return root in self.draft.scratch or self.context.assume(Fact.ALIGNED, condition)

    def _newly_behind(self, values: Iterable[Value], searched: set[Value]) -> list[Value]:
        found = self.indices.upstream(values, lambda value: value not in searched)
        searched.update(found)
        return found

    def _sizes_behind(self, values: Iterable[Value], vector: int) -> None:
        for param in self.indices.params_among(self._newly_behind(values, self.searched_for_sizes[vector])):
            if (size := dividend_of(self.indices, param)) is not None:
                self._divides(size, vector)

    def _one_divides(self, sizes: list[Expr], vector: int) -> bool:
        known = any(self.multiples.get(size, 1) >= vector for size in sizes)
        return known or any(self._divides(size, vector) for size in reversed(sizes))

    def _divides(self, size: Expr, vector: int) -> bool:
        if not self.context.assume(Fact.DIVISIBLE, expr.divides(vector, size)):
            return False
        self.multiples[size] = max(vector, self.multiples.get(size, 1))
        return True

    def _multiple_of(self, value: Value) -> int:
        if value.type.is_list:
            return 1
        item, size = value.made_by(Opcode.ITEM), dividend_of(self.indices, value)
        if (item.operands[0] if item else value) in self.aligned:
            return ALIGNMENT
        return 1 if size is None else self.multiples.get(size, 1)

    def _hint(self, old: Value, new: Value) -> None:
        if (multiple := self._multiple_of(old)) > 1 and new.constant is None:
            self.b.emit(Opcode.HINT, [new], kind=Hint.MULTIPLE_OF, values=(multiple,))

    def prologue(self) -> None:
        for param in self.draft.function.params:
            self._hint(param, param)

    def rewrite(self, op: Op) -> Sequence[Value]:
        results = self.copy(op)
        for old, new in zip(op.results, results, strict=True):
            self._hint(old, new)
        return results
