import itertools
import random

import numpy as np
import pytest

from teenyc.executor import run
from teenyc.ir.dtypes import DType
from teenyc.ir.errors import KernelFault
from teenyc.ir.opcodes import Combine, Opcode
from teenyc.ir.types import Kind, Type
from tests.executor.harness import execute

pytestmark = pytest.mark.filterwarnings("error")


def ints(size):
    return np.zeros(size, np.int32)


def report(kernel, grid, **args):
    """What the sanitizer says, or an empty string."""
    try:
        execute(kernel, grid, sanitize=True, **args)
    except KernelFault as fault:
        return str(fault)
    return ""


def test_a_report_names_both_lines_and_both_programs():
    def kernel(b, x):
        following = b.at(1).load(x, b.add(b.pid(), 1))
        b.at(3).store(x, b.pid(), following)

    assert report(kernel, 2, x=ints(3)) == (
        "race between programs: store at element 1 of `x`, in program (1, 0, 0) of `k`\n"
        "  --> src/k.rs:3:5\n"
        "   | third line\n"
        "note: nothing orders it with this load of the same memory, in program (0, 0, 0)\n"
        "  --> src/k.rs:1:5\n"
        "   | first line"
    )


@pytest.mark.parametrize(("then", "races"), [(None, False), ("load", True), ("store", True)])
def test_repeated_stores_may_meet_only_one_another(then, races):
    def kernel(b, x):
        b.emit(Opcode.STORE, b._lanes(x, 0, 1, True), repeated=True)
        if then:
            b.load(x, 0) if then == "load" else b.store(x, b.pid(), 1)

    assert ("race between programs" in report(kernel, 2, x=ints(2))) == races


@pytest.mark.parametrize("batch_elements", [1, 2, 2**16])
def test_races_are_found_exactly_where_brute_force_finds_them(batch_elements, monkeypatch):
    monkeypatch.setattr(run, "BATCH_ELEMENTS", batch_elements)
    rng, outcomes = random.Random(0), []
    for _ in range(200):
        kinds = rng.choices(["load", "store", "atomic"], [3, 1, 2], k=4)
        places = np.array([[rng.randrange(rng.choice([2, 12])) for _ in range(3)] for _ in kinds], np.int32)

        def kernel(b, x, places, kinds=kinds):
            for step, kind in enumerate(kinds):
                place = b.load(places, b.add(b.pid(), 3 * step))
                if kind == "atomic":
                    b.atomic(Combine.ADD, x, place, 1)
                else:
                    b.load(x, place) if kind == "load" else b.store(x, place, 1)

        touches = [
            (kind, program, place)
            for kind, row in zip(kinds, places, strict=True)
            for program, place in enumerate(row)
        ]
        races = any(
            first[1] != second[1] and first[2] == second[2] and (first[0] != second[0] or first[0] == "store")
            for first, second in itertools.combinations(touches, 2)
        )
        assert ("race" in report(kernel, 3, x=ints(12), places=places)) == races, touches
        outcomes.append(races)
    assert 20 < sum(outcomes) < 180


def test_programs_that_store_the_same_thing_race_unless_masked():
    def kernel(b, x, writers):
        b.store(x, 0, 1, b.less(b.pid(), writers))

    assert report(kernel, 4, x=ints(1), writers=1) == ""
    assert "race" in report(kernel, 4, x=ints(1), writers=2)
    assert "race" in report(lambda b, x: b.store(x, 0, 1), 2, x=ints(1))


@pytest.mark.parametrize("writer", range(4))
def test_a_load_that_all_programs_share_races_with_any_one_store(writer):
    def kernel(b, x):
        b.store(x, 1, b.load(x, 1), b.apply(Opcode.EQ, b.pid(), writer))

    assert f"store at element 1 of `x`, in program ({writer}, 0, 0)" in report(kernel, 4, x=ints(2))


def test_races_through_overlapping_arguments():
    def copy(b, x, y):
        b.store(y, b.tile(4), b.load(x, b.tile(4)))

    memory = ints(20)
    assert report(copy, 2, x=memory[:8], y=memory[:8]) == ""
    assert report(copy, 2, x=memory[:8], y=memory[8:16]) == ""
    assert "store at element 3 of `y`" in report(copy, 2, x=memory[:8], y=memory[1:9])


def test_races_between_dtypes_are_found_by_the_byte():
    def kernel(b, words, raw, skip):
        b.store(words, b.pid(), 1)
        b.load(raw, b.add(b.mul(b.pid(), 4), skip))

    words = ints(3)
    assert report(kernel, 2, words=words, raw=words.view(np.uint8), skip=3) == ""
    assert "load at element 4 of `raw`" in report(kernel, 2, words=words, raw=words.view(np.uint8), skip=4)


@pytest.mark.parametrize(
    ("sem", "stores_late", "races"), [(None, False, False), ("relaxed", False, True), (None, True, True)]
)
def test_the_last_program_may_read_what_the_others_released(sem, stores_late, races):
    def kernel(b, parts, counter):
        if not stores_late:
            b.store(parts, b.pid(), 1)
        ticket = b.atomic(Combine.ADD, counter, 0, 1, sem=sem)
        if stores_late:
            b.store(parts, b.pid(), 1)
        b.if_(
            b.less(2, ticket),
            lambda: b.store(parts, 4, b.reduce(b.load(parts, b.arange(4)), Combine.ADD, 0)) or [],
        )

    assert ("race" in report(kernel, 4, parts=ints(5), counter=ints(1))) == races


def test_overflow_that_wraps_back_into_the_tensor_is_reported():
    def kernel(b, x, pitch):
        offset = b.at(1).mul(b.mul(b.pid(), 4), pitch)
        b.at(3).load(x, b.add(offset, 2))

    execute(kernel, 2, x=ints(4), pitch=2**30)
    assert report(kernel, 2, x=ints(4), pitch=2**30) == (
        "integer overflow reaches the address of a load, which goes to element 2 of `x`, "
        "in program (1, 0, 0) of `k`\n"
        "  --> src/k.rs:3:5\n"
        "   | third line\n"
        "note: this `mul` overflowed i32\n"
        "  --> src/k.rs:1:5\n"
        "   | first line"
    )


def test_overflow_is_followed_through_loops_and_branches():
    def kernel(b, x, step):
        (total,) = b.for_(b.const(0), b.pid(), [b.const(0)], lambda i, total: [b.add(total, step)])
        (pointer,) = b.if_(b.less(3, b.pid()), lambda: [b.apply(Opcode.ADDPTR, x, total)], lambda: [x])
        b.load(pointer, b.arange(2))

    assert report(kernel, 4, x=ints(2), step=2**30) == ""
    assert "overflow reaches" in report(kernel, 5, x=ints(2), step=2**30)


def test_overflow_in_a_narrowing_cast_or_a_descriptors_offset_is_reported():
    def narrowed(b, x, scale):
        b.load(x, b.cast(b.mul(b.cast(scale, DType.I64), b.cast(scale, DType.I64)), DType.I32))

    def blocked(b, x, scale):
        view = b.one(Opcode.DESCRIPTOR, [x, b.const(4), b.const(1)], Type(x.dtype, (4,), Kind.DESCRIPTOR))
        b.one(Opcode.DESCRIPTOR_LOAD, [view, b.mul(scale, scale)])

    assert "`cast` overflowed i32" in report(narrowed, 1, x=ints(4), scale=2**16)
    assert "the block at [0] of `x`" in report(blocked, 1, x=ints(4), scale=2**16)


def test_overflow_in_masked_lanes_in_data_and_in_hashes_is_quiet():
    def kernel(b, x, big):
        product = b.mul(b.arange(4), big)
        b.load(x, product, b.less(b.arange(4), 1))
        b.store(x, b.arange(4), product)
        b.load(x, b.apply(Opcode.AND, product, 3))

    assert report(kernel, 1, x=ints(4), big=2**31 - 1) == ""
