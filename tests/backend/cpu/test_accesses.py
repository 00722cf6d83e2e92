import numpy as np
import pytest

from teenyc import KernelFault
from tests.backend.cpu.kernels import native
from tests.buffers import CANARY, Guarded

COPY = """
let lane = T::arange(0, 64);
let live = lane.lt(n);
T::store(y + (lane * to + y0), T::load(x + (lane * from + x0), Some(live)), Some(live));
"""
STRIDED = "x: *{0}, y: *{0}, n: i32, from: i32, to: i32, x0: i32, y0: i32"


@pytest.mark.parametrize("name, dtype", [("u8", np.uint8), ("f16", np.float16), ("f64", np.float64)])
@pytest.mark.parametrize("steps", [("1", "1"), ("2", "-1"), ("-3", "2"), ("0", "1"), ("from", "to")])
def test_every_stride_reaches_both_ends_of_its_buffer_and_no_further(name, dtype, steps):
    body = COPY.replace("* from", f"* {steps[0]}").replace("* to", f"* {steps[1]}")
    copy = native(STRIDED.format(name), body, optimize=False)
    from_, to = (int(step) if step[-1].isdigit() else 5 for step in steps)
    for n in (1, 15, 16, 17, 64):
        reads, writes = (np.arange(n) * step - min(0, (n - 1) * step) for step in (from_, to))
        x, whole = np.arange(reads.max() + 1).astype(dtype), np.full(writes.max() + 129, 200, dtype)
        y, expected = whole[64:-64], whole.copy()
        expected[64 + writes] = x[reads]
        copy[(1,)](x, y, n, from_, to, int(reads[0]), int(writes[0]))
        np.testing.assert_array_equal(whole, expected)
        for x0, y0, said in [
            (-1, 0, "load at element -1 of `x`"),
            (0, 1, f"store at element {len(y)} of `y`"),
        ]:
            with pytest.raises(KernelFault, match=said):
                copy[(1,)](x, y, n, from_, to, int(reads[0]) + x0, int(writes[0]) + y0)
            assert (whole[:64] == 200).all() and (whole[-64:] == 200).all()


@pytest.mark.parametrize("narrow", ["i8", "u8"])
def test_offsets_that_wrap_within_a_vector_are_not_taken_for_consecutive(narrow):
    gather = native(
        "x: *i32, y: *i32, start: i32",
        f"""let lane = T::arange(0, 64);
        T::store(y + lane, T::load(x + 128 + (lane + start).cast::<{narrow}>()));""",
    )
    x, y = np.arange(512, dtype=np.int32), np.zeros(64, np.int32)
    for start in (-5, 120, 250):
        gather[(1,)](x, y, start)
        wrapped = np.arange(start, start + 64).astype(np.int8 if narrow == "i8" else np.uint8)
        np.testing.assert_array_equal(y, 128 + wrapped.astype(int))


def test_an_i32_offset_that_wraps_is_reported_as_it_wrapped():
    fill = native(
        "y: *f32, back: i64, start: i32",
        "T::store(y + back + (T::arange(0, 32) + start), T::full::<f32>(&[32], 1.0));",
    )
    with pytest.raises(KernelFault, match=f"element {5 - 2**32} of `y`"):
        fill[(1,)](np.zeros(32, np.float32), 5 - 2**31, 2**31 - 5)


def test_a_stride_so_large_that_its_lanes_come_round_again_is_a_fault():
    load = native(
        "x: *f32, y: *f32, stride: i64",
        "let lane = T::arange(0, 16); T::store(y + lane, T::load(x + lane.cast::<i64>() * stride));",
    )
    stride = pow(15, -1, 2**64) - 2**64  # The last lane is element 1.
    with pytest.raises(KernelFault, match=f"element {stride} of `x`"):
        load[(1,)](np.zeros(16, np.float32), np.zeros(16, np.float32), stride)


def test_a_pointer_chosen_by_lane_is_held_to_its_own_buffer():
    spread = native(
        "a: *f32, b: *f32, from_b: i32",
        """let lane = T::arange(0, 32);
        let (p, q) = T::broadcast(a + lane, b + (lane + from_b));
        T::store(T::where_((lane % 3).eq(0), p, q), lane.cast::<f32>());""",
    )
    guarded, lane = Guarded(), np.arange(32)
    both = guarded.output(64)
    spread[(1,)](both[:32], both[32:], 0)
    np.testing.assert_array_equal(both[:32], np.where(lane % 3 == 0, lane, CANARY))
    np.testing.assert_array_equal(both[32:], np.where(lane % 3 == 0, CANARY, lane))
    with pytest.raises(KernelFault, match="element -4 of `b`"):  # Which is an element of `a`.
        spread[(1,)](both[:32], both[32:], -5)
    guarded.check()


def test_a_tile_is_loaded_whole_before_it_is_stored_over_itself():
    shift = native(
        "x: *f32", "let lane = T::arange(0, 256); T::store(x + 1 + lane, T::load(x + lane) * 2.0);"
    )
    x = np.arange(257, dtype=np.float32)
    shift[(1,)](x)
    np.testing.assert_array_equal(x[1:], 2 * np.arange(256))


def test_the_last_lane_wins_an_element_that_several_store_to():
    scatter = native(
        "y: *i32",
        "let lane = T::arange(0, 64); T::store(y + lane / 4, lane); T::store(y + 16 + lane * 0, lane);",
    )
    scatter[(1,)](y := np.zeros(17, np.int32))
    np.testing.assert_array_equal(y, [*range(3, 64, 4), 63])


@pytest.mark.parametrize("name, dtype", [("f16", np.float16), ("f32", np.float32), ("f64", np.float64)])
def test_consecutive_float_atomics_give_what_was_there_at_any_address(name, dtype):
    body = """let lane = T::arange(0, 64);
    T::store(old + lane, T::atomic_add(x + lane, T::load(old + lane), Some(lane < n)));"""
    adding = native(f"x: *{name}, old: *{name}, n: i32", body)
    for skew, n in [(0, 64), (1, 64), (0, 37)]:
        memory = Guarded()
        x, old = memory.output(n, dtype=dtype, skew=skew), np.arange(64).astype(dtype)
        x[:] = 100 - 2 * np.arange(n)
        adding[(1,)](x, old, n)
        np.testing.assert_array_equal(x, 100 - np.arange(n))
        np.testing.assert_array_equal(old, np.pad(100 - 2 * np.arange(n), (0, 64 - n)))
        memory.check()


def test_float_atomics_of_whole_vectors_and_of_single_lanes_lose_no_update(monkeypatch):
    monkeypatch.setenv("TEENYC_NUM_THREADS", "4")
    body = "T::atomic_add(x + (T::arange(0, 16) + T::program_id(Axis::X) % 2), T::full::<f32>(&[16], 1.0));"
    x = Guarded().output(17)
    x[:] = 0
    native("x: *f32", body)[(200_000,)](x)
    np.testing.assert_array_equal(x, [100_000, *[200_000] * 15, 100_000])
