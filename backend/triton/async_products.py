"""Finds and mends races on asynchronous tensor-core products in the TTGIR.

A product's operands must be ready when it starts, and nothing may touch its operands or its result while it runs.
Products finish in the order in which they start. Hopper's `wgmma` writes registers, and a wait says how many products
may still be running. Blackwell's `tcgen05` writes tensor memory, and a wait names one product's barrier.
"""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable
from typing import NamedTuple

from .ttgir import Module, Op

WGMMA, WGMMA_WAIT = "ttng.warp_group_dot", "ttng.warp_group_dot_wait"
_TCGEN, _TCGEN_WAIT = "ttng.tc_gen5_mma", "ttng.wait_barrier"
_VIEWS = (
    *("tt.trans", "tt.reshape", "ttng.tmem_subslice"),
    *(f"ttg.memdesc_{kind}" for kind in ("index", "reinterpret", "trans", "reshape", "subslice")),
)
_SHARED_WRITES = (
    "ttg.async_copy_global_to_local",
    "ttng.async_tma_copy_global_to_local",
    "ttng.async_tma_gather",
    "ttg.local_store",
)
_COUNTING: dict[str, Callable[..., int]] = {
    "arith.addi": operator.add,
    "arith.cmpi sge": operator.ge,
    "arith.select": lambda condition, first, second: first if condition else second,
}
"""The integer ops with which a software pipeline steps through the slots of a buffer."""
_TURNS = 4
"""How many iterations of a loop are simulated. After that many, the pattern of running products repeats."""


def wait_for_register_operands(module: Module) -> bool:
    """Waits for a `wgmma` that reads registers, since the loop's next iteration may overwrite them while it runs."""
    changed = False
    for loop in module.having("scf.for"):
        (body,) = loop.regions
        if any(op.name == WGMMA and re.search(r" : tensor<[^*]*\* ", op.rest) for op in body):
            for wait in (op for op in body if op.name == WGMMA_WAIT and op.number("pendings")):
                module.lines[wait.first] = re.sub(r"pendings = \d+", "pendings = 0", module.lines[wait.first])
                changed = True
    return changed


def wait_for_shared_operands(module: Module) -> bool:
    """Makes a `wgmma` synchronous if its shared memory is overwritten while it runs.

    Triton's pipeline keeps a spare slot for a running `wgmma`, but only if nothing else uses the loaded tile.
    """
    products = [op for op in rehearsed(module).overtaken if op.name == WGMMA]
    for product in products:
        module.lines[product.first] = module.lines[product.first].replace("isAsync = true", "isAsync = false")
    return bool(products)


def fence_copies(module: Module) -> bool:
    """Adds a fence after each wait for `cp.async`.

    Tensor cores read shared memory by another path, and could see old values.
    """
    if not (module.having(WGMMA, _TCGEN) and module.having("ttg.async_copy_global_to_local")):
        return False
    for wait in module.having("ttg.async_wait"):
        module.lines[wait.last] += f"\nttng.fence_async_shared {{bCluster = false}}{module.location(wait)}"
    return True


def wait_for_readers(module: Module) -> bool:
    """Adds a barrier after each read of tensor memory.

    One warp starts a product for all, and could overwrite what the others still read.
    """
    loads = module.having("ttng.tmem_load")
    for load in loads:
        module.lines[load.last] += f"\ngpu.barrier{module.location(load)}"
    return bool(loads)


def rehearsed(module: Module) -> Rehearsal:
    rehearsal = Rehearsal()
    if module.having(WGMMA, _TCGEN):
        rehearsal.run(module.root.regions[0])
    return rehearsal


class _Slot(NamedTuple):
    """A part of shared memory."""

    allocation: Op
    number: int | None = None
    """The slot's number in its buffer, or None if it could be any."""

    def meets(self, other: _Slot) -> bool:
        numbers = {self.number, other.number}
        return self.allocation is other.allocation and (None in numbers or len(numbers) == 1)


class _Integer(NamedTuple):
    value: int | None
    """The integer's value, or None if it is unknown."""


_UNKNOWN: frozenset[object] = frozenset([_Integer(None)])


class _Product(NamedTuple):
    number: int
    result: object
    """The allocation of tensor memory that it writes. For a `wgmma`, its number."""
    op: Op
    operands: frozenset[_Slot]
    barriers: frozenset[Op] = frozenset()


class Rehearsal:
    """An abstract interpreter that tracks running products.

    It walks both sides of each branch, and a few iterations of each loop.
    """

    def __init__(self) -> None:
        self.reads_too_early = False
        self.overtaken: set[Op] = set()
        """The products whose operands in shared memory are written while they run."""
        self.running: list[_Product] = []
        self.started = 0
        self.origins: dict[str, frozenset[object]] = {}
        """What each value may be: a slot of memory, an integer, or the result of a product."""

    def of(self, *names: str) -> frozenset[object]:
        return frozenset().union(*(self.origins.get(name, _UNKNOWN) for name in names))

    def run(self, region: list[Op]) -> list[frozenset[object]]:
        """Gives what the region yields."""
        for op in region:
            if op.name == "scf.yield":
                return [self.of(name) for name in op.values]
            results = self._run_op(op, op.values)
            self.origins.update(dict.fromkeys(op.results, _UNKNOWN))
            self.origins.update(zip(op.results, results, strict=False))
        return []

    def _slots(self, *names: str) -> frozenset[_Slot]:
        return frozenset(each for each in self.of(*names) if isinstance(each, _Slot))

    def _integer(self, name: str) -> int | None:
        only, *others = self.of(name) or _UNKNOWN
        return only.value if isinstance(only, _Integer) and not others else None

    def _touch(self, *names: str) -> None:
        touched = self.of(*names)
        self.reads_too_early |= any(product.result in touched for product in self.running)

    def _write(self, slots: frozenset[_Slot]) -> None:
        for product in self.running:
            if any(read.meets(written) for read, written in itertools.product(product.operands, slots)):
                self.overtaken.add(product.op)

    def _run_op(self, op: Op, values: list[str]) -> list[frozenset[object]]:
        if (count := self._counted(op, values)) is not None:
            return [frozenset([_Integer(count)])]
        if op.name == "ttg.local_alloc":
            self._touch(*values)
            self._write(whole := frozenset([_Slot(op)]))
            return [whole]
        if op.name == "ttng.tmem_alloc" and not values:
            # Several accumulators in one allocation take turns, which this does not follow.
            return [frozenset(() if re.search(r"memdesc<[2-9]x\d+x\d+x", op.rest) else [op])]
        if op.name == "ttg.memdesc_index" and (slots := self._slots(values[0])):
            number = self._integer(values[1])
            return [
                frozenset(each._replace(number=number) if each.number is None else each for each in slots)
            ]
        if op.name in _VIEWS:
            return [self.of(values[0])]
        if op.name in _SHARED_WRITES:
            self._write(self._slots(*values))
        if op.name == WGMMA:
            self._touch(*values[:2])
            self.started += 1
            if "isAsync = true" in op.rest:
                self.running.append(_Product(self.started, self.started, op, self._slots(*values[:2])))
            else:
                self.running = []
            return [frozenset([self.started])]
        if op.name == WGMMA_WAIT:
            del self.running[: max(0, len(self.running) - op.number("pendings"))]
            return [self.of(name) for name in values]
        if op.name == _TCGEN:
            self.started += 1
            barriers = frozenset(
                each.allocation for each in self._slots(*re.findall(r"(%[\w$.#]+)\[%", op.rest))
            )
            self.running += [
                _Product(self.started, total, op, self._slots(*values[:2]), barriers)
                for total in self.of(values[2]) - _UNKNOWN or [None]
            ]
            return []
        if op.name == _TCGEN_WAIT:
            barrier = {each.allocation for each in self._slots(values[0])}
            ended = next((product.number for product in self.running if product.barriers & barrier), 0)
            self.running = [product for product in self.running if product.number > ended]
            return []
        if op.name == "scf.if":
            return self._branch(op)
        if op.name == "scf.for":
            return self._loop(op)
        if op.name == "arith.select" and "memdesc" in op.rest:
            return [self.of(*values[1:])]
        if op.name != "tt.func":
            self._touch(*values)
        for region in op.regions:
            self.run(region)
        return []

    def _counted(self, op: Op, values: list[str]) -> int | None:
        if op.name == "arith.constant":
            return int(found[1]) if (found := re.match(r" (-?\d+) : i32", op.rest)) else None
        function = _COUNTING.get(op.name + op.rest[:4] * (op.name == "arith.cmpi"))
        if function is None or None in (operands := [*map(self._integer, values)]):
            return None
        return function(*operands)

    def _branch(self, op: Op) -> list[frozenset[object]]:
        before, afters, yields = self.running, [], []
        for region in (*op.regions, [])[:2]:
            self.running = list(before)
            yields.append(self.run(region))
            afters.append(set(self.running))
        # Triton guards the wait for a barrier with the same condition that started its product.
        waited = {product for product in before if product.barriers} - (afters[0] & afters[1])
        self.running = sorted((afters[0] | afters[1]) - waited, key=lambda product: product.number)
        return [first | second for first, second in zip(*yields, strict=False)]

    def _loop(self, op: Op) -> list[frozenset[object]]:
        pairs = re.findall(r"(%[\w$.]+) = (%[\w$.#]+)", op.rest)[1:]
        carried = [self.of(initial) for _, initial in pairs]
        has_products = any(inner.name in (WGMMA, _TCGEN) for inner in op.walk())
        is_innermost = not any(inner.name == "scf.for" for inner in op.walk() if inner is not op)
        for _ in range(1 if not has_products else _TURNS if is_innermost else 2):
            self.origins.update(zip((name for name, _ in pairs), carried, strict=True))
            carried = self.run(op.regions[0])
        return carried
