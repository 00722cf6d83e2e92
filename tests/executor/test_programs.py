"""Programs that run in one batch must behave as if each ran alone."""

import numpy as np
import pytest

from teenyc.ir.errors import KernelFault
from teenyc.ir.opcodes import Combine, Opcode
from teenyc.ir.types import I32
from tests.executor.harness import execute

pytestmark = pytest.mark.filterwarnings("error")


def test_divergent_loops_and_branches():
    def kernel(b, out):
        def step(n, count):
            odd = b.apply(Opcode.EQ, b.apply(Opcode.AND, n, 1), 1)
            (following,) = b.if_(odd, lambda: [b.add(b.mul(n, 3), 1)], lambda: [b.apply(Opcode.DIV, n, 2)])
            return [following, b.add(count, b.add(b.arange(2), b.pid()))]

        start = [b.add(b.pid(), 1), b.const(0, I32.with_shape((2,)))]
        b.store(out, b.tile(2), b.while_(start, lambda n, _: b.less(1, n), step)[1])

    def collatz_steps(n):
        return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)

    out = np.zeros((50, 2), np.int32)
    execute(kernel, 50, out=out)
    assert out.tolist() == [[collatz_steps(p + 1) * (p + lane) for lane in (0, 1)] for p in range(50)]


def test_an_idle_program_neither_divides_nor_loads():
    def kernel(b, x, out):
        def iteration(i, total):
            return [b.add(total, b.apply(Opcode.DIV, b.load(x, b.sub(b.pid(), i)), b.sub(b.pid(), i)))]

        b.store(out, b.pid(), b.for_(b.const(0), b.pid(), [b.const(0)], iteration)[0])

    out = np.zeros(4, np.int32)
    execute(kernel, 4, x=np.full(4, 12, np.int32), out=out)
    assert out.tolist() == [0, 12, 18, 22]


def test_a_fault_in_a_branch_names_the_right_program():
    def kernel(b, x):
        b.if_(b.less(4, b.pid()), lambda: b.store(x, b.pid(), 1) or [])

    with pytest.raises(KernelFault, match=r"element 7 .* program \(7, 0, 0\)"):
        execute(kernel, 9, x=np.zeros(7, np.int32))


def test_every_program_of_a_grid_larger_than_a_batch_runs_once():
    def kernel(b, out):
        place = b.add(b.mul(b.add(b.mul(b.pid(2), 70), b.pid(1)), 300), b.pid(0))
        b.atomic(Combine.ADD, out, place, b.add(place, 1))

    out = np.zeros(300 * 70 * 5, np.int32)
    execute(kernel, (300, 70, 5), out=out)
    np.testing.assert_array_equal(out, np.arange(out.size) + 1)


def test_a_combining_region_sees_its_programs_values_and_keeps_the_order():
    def kernel(b, out):
        pid = b.pid()
        region = b.region([I32, I32], lambda left, right: [b.select(b.less(pid, 1), left, right)])
        b.store(
            out, b.tile(4), b.emit(Opcode.SCAN, [b.arange(4, 5)], regions=[region], axis=0, reverse=True)[0]
        )

    out = np.zeros(8, np.int32)
    execute(kernel, 2, out=out)
    assert out.tolist() == [8, 8, 8, 8, 5, 6, 7, 8]


SERIAL = {
    Combine.ADD: lambda old, new: (old + new) % 256,
    Combine.MAX: max,
    Combine.MIN: min,
    Combine.AND: int.__and__,
    Combine.OR: int.__or__,
    Combine.XOR: int.__xor__,
    Combine.XCHG: lambda old, new: new,
    "cas": lambda old, new: new if old == (new + 1) % 4 else old,
}


@pytest.mark.parametrize("reads_result", [False, True])
@pytest.mark.parametrize("kind", SERIAL)
def test_atomics_on_shared_addresses_take_turns(kind, reads_result):
    def kernel(b, cells, places, values, found):
        place, value = b.load(places, b.tile(16)), b.load(values, b.tile(16))
        if kind == "cas":
            old = b.cas(cells, place, b.apply(Opcode.AND, b.add(value, 1), 3), value)
        else:
            old = b.atomic(kind, cells, place, value)
        if reads_result:
            b.store(found, b.tile(16), old)

    rng = np.random.default_rng(0)
    cells, values = (rng.integers(0, 4 if kind == "cas" else 256, size, np.uint8) for size in (40, 256))
    places, found = (
        (rng.integers(0, 40, 256) * rng.integers(0, 2, 256)).astype(np.int32),
        np.zeros(256, np.uint8),
    )
    expected_cells, expected_found = cells.tolist(), []
    for place, value in zip(places, values.tolist(), strict=True):
        expected_found.append(expected_cells[place] * reads_result)
        expected_cells[place] = SERIAL[kind](expected_cells[place], value)
    execute(kernel, 16, cells=cells, places=places, values=values, found=found)
    assert (cells.tolist(), found.tolist()) == (expected_cells, expected_found)


def locked_increment(b, lock, total):
    b.while_([], lambda: b.apply(Opcode.NE, b.cas(lock, 0, 0, 1), 0), lambda: [])
    b.store(total, 0, b.add(b.load(total, 0), 1))
    b.atomic(Combine.XCHG, lock, 0, 0)


@pytest.mark.parametrize("sanitize", [False, True])
def test_a_spin_lock_works_and_is_no_race(sanitize):
    total = np.zeros(1, np.int32)
    execute(locked_increment, 20, sanitize, lock=np.zeros(1, np.int32), total=total)
    assert total[0] == 20


def test_waiting_for_what_never_comes_is_a_fault():
    with pytest.raises(KernelFault, match="never ends"):
        execute(locked_increment, 2, lock=np.ones(1, np.int32), total=np.zeros(1, np.int32))


@pytest.mark.parametrize("sanitize", [False, True])
def test_a_program_may_wait_for_the_one_before_it(sanitize):
    def kernel(b, turn, sums):
        b.while_([], lambda: b.less(b.load(turn, 0, volatile=True), b.pid()), lambda: [])
        b.store(sums, b.add(b.pid(), 1), b.add(b.load(sums, b.pid()), b.pid()))
        b.atomic(Combine.ADD, turn, 0, 1)

    sums = np.zeros(6, np.int32)
    execute(kernel, 5, sanitize, turn=np.zeros(1, np.int32), sums=sums)
    assert sums.tolist() == [0, 0, 1, 3, 6, 10]
