import itertools

import numpy as np
import pytest

import teenyc
from tests.devices import launch_on_gpu
from tests.edges import DTYPES, INTEGERS, NUMBERS, edge_pairs
from tests.ops.harness import Case, check, exact, mismatch

UPDATES = {
    "T::atomic_add": (NUMBERS, np.add),
    "T::atomic_max": (NUMBERS, np.maximum),
    "T::atomic_min": (NUMBERS, np.minimum),
    "T::atomic_and": (INTEGERS, np.bitwise_and),
    "T::atomic_or": (INTEGERS, np.bitwise_or),
    "T::atomic_xor": (INTEGERS, np.bitwise_xor),
    "T::atomic_xchg": (DTYPES, lambda old, new: new),
    "T::atomic_cas": (DTYPES, None),
}


def gpu_has(name):
    return DTYPES[name].itemsize >= 2


def check_updates(launch, name, ops):
    old, new = edge_pairs(name)
    memory, live = np.tile(old, (len(ops), 1)), np.arange(256) % 7 != 0
    cases, expected = [], []
    for row, op in enumerate(ops):
        pointers = f"memory.add_offsets(T::arange(0, 256) + {256 * row})"
        if op == "T::atomic_cas":
            cases.append(Case(f"T::atomic_cas({pointers}, new, swapped, None, None)", exact(old), name))
            same_bits = old.view(f"u{old.itemsize}") == new.view(f"u{old.itemsize}")
            expected.append(np.where(same_bits, exact(new[::-1]), exact(old)))
        else:
            cases.append(
                Case(f"{op}({pointers}, new, Some(live), None, None)", np.where(live, exact(old), 0), name)
            )
            expected.append(np.where(live, UPDATES[op][1](exact(old), exact(new)), exact(old)))
    check(launch, cases, pointers={"memory": memory}, new=new, swapped=new[::-1], live=live)
    problems = [
        mismatch(Case(op, values, name, 0), row)
        for op, values, row in zip(ops, expected, memory, strict=True)
    ]
    assert not any(problems), "\n".join(filter(None, problems))


@pytest.mark.parametrize("name", DTYPES)
def test_each_atomic_on_edge_values(launch, name):
    ops = [op for op, (dtypes, _) in UPDATES.items() if name in dtypes]
    refused = [op for op in ops if launch is launch_on_gpu and not gpu_has(name)]
    for op in refused:
        with pytest.raises(teenyc.CompileError):
            check_updates(launch, name, [op])
    if len(refused) < len(ops):
        check_updates(launch, name, [op for op in ops if op not in refused])


def test_every_ordering_and_scope(launch):
    options = list(itertools.product(["Relaxed", "Acquire", "Release", "AcqRel"], ["Cta", "Gpu", "Sys"]))
    cases = []
    for count, (sem, scope) in enumerate(options):
        ordering, value = f"Some(MemSem::{sem}), Some(MemScope::{scope})", f"T::full(&[4], {2 * count + 1})"
        cases += [
            Case(f"T::atomic_add(p, T::full(&[4], 1), None, {ordering})", [2 * count] * 4, "i32"),
            Case(f"T::atomic_cas(p, {value}, {value} + 1, {ordering})", [2 * count + 1] * 4, "i32"),
        ]
    memory = np.zeros(4, np.int32)
    check(launch, cases, setup="let p = memory.add_offsets(T::arange(0, 4));", pointers={"memory": memory})
    assert memory.tolist() == [2 * len(options)] * 4


CONTENDED = """
#[kernel]
pub fn contended<T: Triton, D: Num>(x: T::Pointer<D>, cells: T::Pointer<D>, tickets: T::Pointer<D>, one: D) {
    let i = T::arange(0, 64) + T::program_id(Axis::X) * 64;
    let values = T::load(x.add_offsets(i));
    T::store(tickets.add_offsets(i), T::atomic_add(cells.add_offsets(i * 0), T::full(&[64], one)));
    let _ = T::atomic_add(cells.add_offsets(i % 2 + 1), values);
    let _ = T::atomic_max(cells.add_offsets(i * 0 + 3), values);
    let _ = T::atomic_min(cells.add_offsets(i * 0 + 4), values);
}
"""


@pytest.mark.parametrize("name", ["i32", "i64", "f32", "f64"])
def test_lanes_and_programs_that_share_an_address(launch, name):
    x = np.random.default_rng(0).integers(-900, 900, 64 * 9).astype(DTYPES[name])
    cells, tickets = np.zeros(5, x.dtype), np.zeros_like(x)
    launch(teenyc.loads(CONTENDED).contended, 9, x, cells, tickets, 1)
    assert cells.tolist() == [x.size, x[::2].sum(), x[1::2].sum(), x.max(), x.min()]
    assert sorted(tickets) == list(range(x.size))
