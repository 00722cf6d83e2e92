"""`gather_atomics`: a second step sums what a loop's programs would add atomically."""

import itertools
import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from teenyc.driver import Job
from teenyc.frontend.module import parse_module
from teenyc.ir import expr
from teenyc.ir.analysis.structure import Structure
from teenyc.ir.derived import derived_signature
from teenyc.ir.nodes import loop_body
from teenyc.ir.opcodes import Opcode
from teenyc.ir.options import Options
from teenyc.passes.shared.facts import judge_by_launch
from tests.devices import launch_on_cpu
from tests.passes.gradients.cases import KEPT
from tests.passes.gradients.harness import Case, check, has_atomics, plan_of
from tests.passes.harness import OWN_TILES, leaves_for

ADDS = "total += T::sin(own * T::load(w + t * 4 + lane));"


def over_pairs(loop, takes, programs=5, blocks=6):
    """Program `p` sums sin(x[p] * w[t]) over the blocks `t` for which `takes(p, t)`."""
    body = f"""let (p, lane) = (T::program_id(Axis::X), T::arange(0, 4));
    let (own, mut total) = (T::tanh(T::load(x + p * 4 + lane)), T::zeros::<D>(&[4]));
    {loop}
    T::store(y + p * 4 + lane, total);"""
    pairs = itertools.starmap(takes, itertools.product(range(programs), range(blocks)))
    taken = torch.tensor([*pairs]).view(programs, blocks, 1)
    shapes = {"x": (programs, 4), "w": (blocks, 4)}
    return Case(
        body, shapes, lambda x, w: ((x.tanh()[:, None] * w).sin() * taken).sum(1), programs, {"n": blocks}
    )


EXCHANGED = {
    "every pair": over_pairs(f"for t in 0..n {{ {ADDS} }}", lambda p, t: True),
    "a triangle": over_pairs(f"for t in 0..p {{ {ADDS} }}", lambda p, t: t < p),
    "a band that starts below zero": over_pairs(
        f"for u in p - 2..p {{ let t = u + 2; {ADDS} }}", lambda p, t: p <= t < p + 2
    ),
    "programs with gaps between them": over_pairs(
        f"if p % 3 != 1 {{ for t in p % 2..n {{ {ADDS} }} }}", lambda p, t: p % 3 != 1 and t >= p % 2
    ),
    "more programs than are tested at once": over_pairs(
        f"for t in p / 130..n {{ {ADDS} }}", lambda p, t: t >= p // 130, programs=270, blocks=3
    ),
    # Nothing may touch the blocks past the end of `w`, for which the second step has programs.
    "iterations that no program has": over_pairs(
        f"if p < 3 {{ for t in 0..p {{ {ADDS} }} }}", lambda p, t: t < p < 3, programs=9, blocks=2
    ),
    "a mask of each program's own": over_pairs(
        "for t in 0..n + 9 { total += T::sin(own * T::load(w + t * 4 + lane, Some(lane * 0 + t <= p))); }",
        lambda p, t: t <= p,
    ),
    "steps from each program's own start": over_pairs(
        f"for at in (p * 4..p * 4 + 8).step_by(4) {{ {ADDS.replace('t * 4', 'at')} }}",
        lambda p, t: p <= t < p + 2,
    ),
    "a weight that a nest loads again and again": over_pairs(
        f"let t = p % 2; for _ in 0..1 + p / 9 {{ for _ in 2..p.min(3) {{ {ADDS} }} }}",
        lambda p, t: p > 2 and t == p % 2,
    ),
    "a weight past the end, in a loop that does not run": over_pairs(
        f"let t = p; for _ in 0..(p < n) as i32 {{ {ADDS} }}", lambda p, t: p == t, programs=9
    ),
    "attention": KEPT["attention"],
    "attention a key at a time": KEPT["attention a key at a time"],
}
LEFT = {
    "a recurrence": replace(
        over_pairs(
            "for t in 0..2 { total = total * total + own * T::load(w + t * 4 + lane); }", lambda p, t: True
        ),
        reference=lambda x, w: (x.tanh() * w[0]) ** 2 + x.tanh() * w[1],
    ),
    "a length from memory": replace(
        over_pairs(f"for t in 0..T::load(n) {{ {ADDS} }}", lambda p, t: t < 4), others={"n": np.int32([4])}
    ),
    "a division that only some programs may do": over_pairs(
        f"if p > 0 {{ if 12 / p > 3 {{ for t in 0..n {{ {ADDS} }} }} }}", lambda p, t: 0 < p < 4
    ),
}


def looped_atomics(functions):
    return [
        op for each in map(Structure, functions) for op in each.having(Opcode.ATOMIC) if each.loops_around(op)
    ]


@pytest.mark.sweep
@pytest.mark.parametrize("name", EXCHANGED)
def test_no_atomic_is_left_in_a_loop(name, launch):
    (variant,) = check(EXCHANGED[name], launch, eager=True, overwrite=len(name) % 2 == 0)._variants()
    assert "gather_atomics" in variant.plan.passes
    assert variant.functions and not looped_atomics(variant.functions)


@pytest.mark.parametrize("name", LEFT)
def test_a_loop_that_cannot_be_exchanged_keeps_its_atomics(name):
    assert "gather_atomics" not in plan_of(check(LEFT[name], launch_on_cpu, eager=True)).passes


ATTENTION = """let first = T::program_id(Axis::X) * BM;
let (rows, head) = ((first + T::arange(0, BM))[(.., None)], T::arange(0, HEAD));
let queries = T::load(q + rows * HEAD + head, Some(rows < n));
let (mut top, mut total) = (T::full::<f32>(&[BM], f32::NEG_INFINITY), T::zeros::<f32>(&[BM]));
let mut acc = T::zeros::<f32>(&[BM, HEAD]);
for start in (0..first + BM).step_by(BN) {
    let at = start + T::arange(0, BN);
    let (tile, live) = (at[(.., None)] * HEAD + head, Some(at[(.., None)] < n));
    let scores = T::where_(rows >= at, T::dot::<D, f32>(queries, KEYS) * scale, f32::NEG_INFINITY);
    let higher = T::maximum(top, T::max(scores, Some(1)));
    let (weights, fade) = (T::exp2(scores - higher[(.., None)]), T::exp2(top - higher));
    acc = T::dot::<D, f32>(weights.cast::<D>(), T::load(v + tile, live), Some(acc * fade[(.., None)]));
    (top, total) = (higher, total * fade + T::sum(weights, Some(1)));
}
T::store(y + rows * HEAD + head, (acc / total[(.., None)]).cast::<D>(), Some(rows < n));"""
TURNED_KEYS = "T::load(k + at * HEAD + head[(.., None)], Some(at < n))"


def attention(queries, keys, head, loads="T::trans(T::load(k + tile, live))", n=300):
    def reference(*qkv):
        return F.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.25 * math.log(2))

    return Case(
        ATTENTION.replace("KEYS", loads),
        dict.fromkeys("qkv", (n, head)),
        reference,
        -(-n // queries),
        {"n": n, "scale": 0.25},
        f"const BM: i32 = {queries}; const BN: i32 = {keys}; const HEAD: i32 = {head};",
    )


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    "sizes",
    [(128, 64, 128), (64, 64, 64, TURNED_KEYS), (128, 128, 32), (64, 32, 16)],
    ids=lambda sizes: str(sizes[:3]),
)
def test_attention_in_bf16_needs_no_atomic(sizes, launch):
    derived = check(attention(*sizes), launch, ml_dtypes.bfloat16, eager=True, overwrite=sizes[0] == 128)
    assert not has_atomics(derived)


@pytest.mark.parametrize("name", ["a triangle", "a mask of each program's own", "attention"])
def test_a_deterministic_gradient_needs_no_fixed_point(name, launch):
    assert not has_atomics(check(EXCHANGED[name], launch, eager=True, deterministic=True))


def test_blocks_that_overlap_keep_their_atomics():
    overlapping = over_pairs(f"for t in 0..n {{ {ADDS.replace('t * 4', 't * 2')} }}", lambda p, t: True)
    case = replace(
        overlapping,
        inputs={"x": (5, 4), "w": (14,)},
        reference=lambda x, w: (x.tanh()[:, None] * w.unfold(0, 4, 2)).sin().sum(1),
    )
    assert has_atomics(check(case, launch_on_cpu, eager=True, deterministic=True))


def planned(case, programs, n):
    module = parse_module(case.source(["y"]))
    function = module.derive(
        derived_signature(module.signature("k"), [*case.inputs], ["y"], True), {"D": "bf16"}
    )
    leaves = leaves_for(function, (programs,), n=n)
    job = Job(function, Options(disabled=OWN_TILES))
    return job.plan(judge_by_launch(leaves)).variant, leaves


@pytest.mark.parametrize("loads", [(), (TURNED_KEYS,)], ids=["keys", "transposed keys"])
def test_long_attention_has_the_shape_of_a_hand_written_backward_pass(loads):
    variant, _ = planned(attention(128, 64, 128, *loads), 1024, 2**17)
    assert not looped_atomics(variant.functions)
    step, second = next(
        pair for pair in zip(variant.plan.steps, variant.functions, strict=True) if "while" in pair[0].ir
    )
    dots = Structure(second).having(Opcode.DOT)
    assert step.num_warps == 4 and {op.result.shape for op in dots} == {(64, 64), (64, 128)}
    turned = (
        op.operands[0]
        for op in loop_body(Structure(second).parent[dots[0]]).ops
        if op.code is Opcode.TRANSPOSE
    )
    assert all(value.made_by(Opcode.LOAD, Opcode.DESCRIPTOR_LOAD) for value in turned)


@pytest.mark.parametrize("sizes", [(128, 64, 64), (64, 32, 128)], ids=["small heads", "few keys"])
def test_products_that_would_cost_more_than_the_atomics_are_not_done_twice(sizes):
    assert looped_atomics(planned(attention(*sizes), 1024, 2**17)[0].functions)


def test_a_narrow_band_of_a_long_grid_keeps_its_atomics():
    assert looped_atomics(planned(EXCHANGED["a band that starts below zero"], 2**16, 2**17)[0].functions)


def test_what_is_saved_grows_as_the_sequence_does():
    def scratch(n):
        variant, leaves = planned(attention(128, 64, 128), n // 128, n)
        return sum(
            expr.evaluate(each.elements, leaves) for each in variant.plan.scratch if "saved" in each.name
        )

    assert 0 < scratch(10 * 2**16) == 10 * scratch(2**16)


@pytest.mark.parametrize(
    ("programs", "blocks", "pays"), [(1024, 1024, True), (8192, 4, False), (2, 1024, False)]
)
def test_a_second_step_must_fill_the_card_and_spare_many_atomics(programs, blocks, pays):
    assert bool(looped_atomics(planned(EXCHANGED["every pair"], programs, blocks)[0].functions)) != pays
