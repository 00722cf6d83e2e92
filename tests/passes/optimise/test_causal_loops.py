"""Loops like causal attention's: masks that are skipped, loops that are joined, and programs in another order."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.passes.harness import OWN_TILES, fired, integers, ir_of, kernel, source

pytestmark = pytest.mark.gpu_plans

PARAMETERS = "x: *f16, y: *f32, a: i32, b: i32, c: i32"
PROLOGUE = """let lane = T::arange(0, 16); let down = T::expand_dims(lane, 1); let tile = down * 16 + lane;
let queries = T::load(x + tile); let mut total = T::zeros::<f32>(&[16, 16]);"""
X = integers(9, 16, 16, dtype=np.float16)
DOWN, LANE = np.indices((16, 16))


def turn(number, mask=None, scale="2.0"):
    scores = f"T::dot::<f16, f32>(queries, T::load(x + {number} * 256 + tile), None, InputPrecision::IEEE)"
    return f"total = total * {scale} + {f'T::where_({mask}, {scores}, -1.0)' if mask else scores};"


def by_hand(turns):
    total = np.zeros((16, 16))
    for number, mask, *scale in turns:
        total = total * (scale or [2])[0] + np.where(mask, X[0].astype(np.float64) @ X[number], -1)
    return total


def built(loops):
    text = source(PARAMETERS, f"{PROLOGUE} {loops} T::store(y + tile, total);")
    return kernel(text, disabled=OWN_TILES | {"describe_loads"})


def wrapped(values):
    return (values + 2**31) % 2**32 - 2**31


@pytest.mark.parametrize(
    ("mask", "meaning", "is_skipped"),
    [
        ("b + down >= t * 16 + lane", lambda t, b, c: wrapped(b + DOWN) >= t * 16 + LANE, True),
        ("t * 16 + lane < b", lambda t, b, c: t * 16 + LANE < b, True),
        ("!(b - down * 2 <= t * 16 + lane)", lambda t, b, c: wrapped(b - DOWN * 2) > t * 16 + LANE, True),
        (
            "(b + down > t * 16 + lane) & (c + down <= t * 16 + lane)",
            lambda t, b, c: (wrapped(b + DOWN) > t * 16 + LANE) & (wrapped(c + DOWN) <= t * 16 + LANE),
            True,
        ),
        ("b + down != t * 16 + lane", lambda t, b, c: wrapped(b + DOWN) != t * 16 + LANE, False),
        ("(t * 16 + lane) % 20 < b", lambda t, b, c: (t * 16 + LANE) % 20 < b, False),
        ("lane * c < b + t", lambda t, b, c: wrapped(LANE * c) < wrapped(b + t), False),
    ],
)
def test_a_mask_is_skipped_only_where_it_cuts_nothing(launch, mask, meaning, is_skipped):
    masking = built(f"for t in 0..a {{ {turn('t', mask)} }}")
    for b, c in [
        (14, -20),
        (15, -15),
        (16, -14),
        (31, 1),
        (46, 2),
        (64, 0),
        (2**31 - 4, 2**31 - 4),
        (-(2**31), 0),
    ]:
        launch(masking, 1, X, y := np.zeros((16, 16), np.float32), 5, b, c)
        assert_array_equal(y, by_hand((t, meaning(t, b, c)) for t in range(5)), f"{b}, {c}")
        assert ("skip_masks" in fired(masking)) == is_skipped


DIAGONAL = "down + 40 >= t * 16 + lane"


@pytest.mark.parametrize("masks", [(None, DIAGONAL), (DIAGONAL, None), (None, None)])
def test_loops_in_a_row_are_joined(launch, masks):
    joined = built(
        f"for t in 1..a {{ {turn('t', masks[0])} }} for t in b..c {{ {turn('(8 - t)', masks[1])} }}"
    )
    for a, b, c in [(4, 2, 5), (0, 2, 5), (4, 5, 2), (1, 3, 3)]:
        launch(joined, 1, X, y := np.zeros((16, 16), np.float32), a, b, c)
        early = [(t, not masks[0] or t * 16 + LANE <= DOWN + 40) for t in range(1, a)]
        late = [(8 - t, not masks[1] or t * 16 + LANE <= DOWN + 40) for t in range(b, c)]
        assert_array_equal(y, by_hand(early + late))
    assert ir_of(joined).count("= for ") == 1


def test_scalars_that_differ_are_chosen_in_each_turn():
    joined = built(f"for t in 0..a {{ {turn('t')} }} for t in a..b {{ {turn('t', scale='3.0')} }}")
    joined[1](X, y := np.zeros((16, 16), np.float32), 2, 4, 0)
    assert_array_equal(y, by_hand([(0, True), (1, True), (2, True, 3), (3, True, 3)]))
    assert "join_loops" in fired(joined)


@pytest.mark.parametrize(
    ("between", "after", "change"),
    [
        ("total = -total;", "", lambda early, late: late - 4 * early),
        ("T::store(y + tile, total);", "", lambda early, late: late + 4 * early),
        ("T::store(x + 2 * 256 + tile, 0.0);", "", lambda early, late: by_hand([(3, True)]) + 4 * early),
        ("", "total = total + 1.0;", lambda early, late: late + 4 * early + 3),
    ],
)
def test_loops_that_differ_in_more_or_have_work_between_them_are_not_joined(between, after, change):
    apart = built(f"for t in 0..a {{ {turn('t')} }} {between} for t in a..b {{ {turn('t')} {after} }}")
    apart[1](X.copy(), y := np.zeros((16, 16), np.float32), 2, 4, 0)
    assert_array_equal(y, change(by_hand([(0, True), (1, True)]), by_hand([(2, True), (3, True)])))
    assert "join_loops" not in fired(apart)


def ordered(turns, watch=""):
    """Each program adds to a place of its own, so one that runs twice or never shows."""
    body = f"""{PROLOGUE} let (i, j, k) = (T::program_id(Axis::X), T::program_id(Axis::Y), T::program_id(Axis::Z));
    for t in {turns} {{ {turn("t")} }} {watch}
    T::atomic_add(y + (k * 8 + j) * 8 + i, T::max(total) + (j + 10 * k) as f32 + 0.5);"""
    return kernel(source(PARAMETERS, body), disabled=OWN_TILES | {"merge_programs"})


@pytest.mark.parametrize(
    ("turns", "numbers"), [("0..i + 1", lambda i: range(i + 1)), ("i..a", lambda i: range(i, 4))]
)
@pytest.mark.parametrize("cached_bytes", [0, 1500, 10**6])
def test_each_program_still_runs_once(launch, monkeypatch, tmp_path, turns, numbers, cached_bytes):
    monkeypatch.setattr("teenyc.passes.shared.cost_model.CACHED_BYTES", cached_bytes)
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path))
    reordered = ordered(turns)
    for grid in [(5, 7, 2), (3, 5, 1), (1, 1, 3), (6, 1, 1)]:
        launch(reordered, grid, X, y := np.zeros((3, 8, 8), np.float32), 4, 0, 0)
        expected = np.zeros((3, 8, 8))
        for i, j, k in itertools.product(*map(range, grid)):
            expected[k, j, i] = by_hand((t, True) for t in numbers(i)).max() + j + 10 * k + 0.5
        assert_array_equal(y, expected)
        assert "order_programs" in fired(reordered)


@pytest.mark.parametrize(("turns", "first"), [("0..i + 1", 4), ("i..5", 0), ("0..5 - i", 0)])
def test_the_longest_programs_of_all_rows_come_first(capsys, turns, first):
    ordered(turns, 'T::device_print("i", i);')[5, 3](X, np.zeros((3, 8, 8), np.float32), 0, 0, 0)
    started = [int(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert started == [abs(first - place // 3) for place in range(15)]


@pytest.mark.parametrize(
    ("turns", "watch"), [("0..a", ""), ("0..i + 1", "total += T::atomic_add(y + 191, 0.0);")]
)
def test_programs_of_one_length_or_that_communicate_keep_their_order(turns, watch):
    (kept := ordered(turns, watch))[2, 2](X, np.zeros((3, 8, 8), np.float32), 2, 0, 0)
    assert "order_programs" not in fired(kept)


def test_a_mask_that_is_under_a_branch_already_stays_there():
    scores = "T::dot::<f16, f32>(queries, T::load(x + t * 256 + tile), None, InputPrecision::IEEE)"
    branching = built(
        f"""for t in 0..a {{
        let mut scores = {scores};
        if t >= b {{ scores = T::where_(down >= lane, scores, -1.0); }}
        total = total * 2.0 + scores;
    }}"""
    )
    branching[1](X, y := np.zeros((16, 16), np.float32), 4, 3, 0)
    assert_array_equal(y, by_hand((t, t < 3 or DOWN >= LANE) for t in range(4)))
    assert "select_branches" not in fired(branching)
