"""Every built-in op and method has the gradient of its counterpart in torch, at ties and kinks too."""

import itertools
import re

import numpy as np
import pytest
import torch

from teenyc.frontend.ops import METHODS, OPS, STATIC_METHODS
from tests.devices import launch_on_cpu
from tests.passes.gradients.harness import Case, check, plan_of
from tests.passes.gradients.test_refusals import REFUSED
from tests.passes.gradients.test_rules import POSITIVE, ROWS, SIGNED

BOUNDS = [-1.0, 0.5], [0.75, 2.0]


def flat(a, *_):
    return a * 0


LANE_BY_LANE = {
    "T::sigmoid(a)": (torch.sigmoid, [-800.0, *SIGNED, 800.0]),
    "T::clamp(a, b, c)": (torch.clamp, SIGNED, *BOUNDS),
    "a.clamp(b, c)": (torch.clamp, SIGNED, *BOUNDS),
    "a.clamp(-1.0, 2.0)": (lambda a: a.clamp(-1, 2), SIGNED),
    "a.max(b) + 3.0 * a.min(b)": (lambda a, b: a.maximum(b) + 3 * a.minimum(b), SIGNED, SIGNED),
    "a.max(D::NAN) + D::NAN.min(a)": (lambda a: 2 * a, SIGNED),
    "T::fdiv(a, b, true)": (torch.div, SIGNED, POSITIVE),
    "a.mul_add(b, c)": (lambda a, b, c: a * b + c, SIGNED, *BOUNDS),
    "a.copysign(b)": (torch.copysign, SIGNED, [-1.0, -0.0, 0.0, 2.0]),
    "a.rem_euclid(b)": (lambda a, b: a.remainder(b.abs()), SIGNED, [-0.75, 0.75]),
    "a.ln_1p()": (torch.log1p, [-0.5, -1e-20, 0.0, 1e-9, 3.0, 1e30]),
    "a.exp_m1()": (torch.expm1, [*SIGNED, 0.49, 1e-20]),
    "a.powi(3) + a.powi(0)": (lambda a: a**3 + 1, SIGNED),
    "a.powi(T::program_id(Axis::X) + 2)": (lambda a: a**2, SIGNED),
    "a.powi(T::num_programs(Axis::X) - 4)": (lambda a: a**-3, POSITIVE),
    "a.fract()": (torch.frac, SIGNED),
    "a.recip()": (torch.reciprocal, POSITIVE),
    "a.ln() + a.log2() + a.log10() + a.sqrt()": (lambda a: a.log() + a.log2() + a.log10() + a.sqrt(), POSITIVE),
    "a.exp() + a.exp2() + a.sin() + a.cos()": (lambda a: a.exp() + a.exp2() + a.sin() + a.cos(), SIGNED),
    "a.atan() + a.tanh() + a.abs()": (lambda a: a.atan() + a.tanh() + a.abs(), SIGNED),
    "a * (a.round() + a.signum() + a.trunc())": (lambda a: a * (a.round() + a.sign() + a.trunc()), [-2.3, 0.7]),
    "a.floor() + a.ceil() + T::floor(a) + T::ceil(a) + T::zeros_like(a)": (flat, SIGNED),
    "T::cast::<f64, D>(a.cast::<f64>()) + f64::from(a).cast::<D>()": (lambda a: 2 * a, SIGNED),
    "T::multiple_of(T::max_contiguous(T::max_constancy(a, &[1]), &[1]), &[1])": (lambda a: a, SIGNED),
    "a * T::stop_gradient(a) + T::stop_gradient(b)": (lambda a, b: a * a.detach() + b * 0, SIGNED, POSITIVE),
}  # fmt: skip

TIED = [[3.0, -1.0, 3.0, 0.0, 2.0, -1.0], [0.5, 0.5, 0.5, 4.0, -2.0, 4.0], [1.0, 7.0, -3.0, 2.0, 0.25, 7.0]]
STABLE = {"stable": True}
TILES = {
    "T::sort(x)": lambda x: x.sort(**STABLE).values,
    "T::sort(x, Some(0), true)": lambda x: x.sort(dim=0, descending=True, **STABLE).values,
    "T::topk(x, 3)": lambda x: x.sort(descending=True, **STABLE).values[:, :3],
    "T::flip(x) + 2.0 * T::flip(x, Some(1))": lambda x: x.flip(0, 1) + 2 * x.flip(1),
    "T::softmax(x) * T::sum(x, Some(1), true)": lambda x: x.softmax(1) * x.sum(1, True),
    "T::max(x, Some(1), true) * T::min(x)": lambda x: x.amax(1, True) * x.amin(),
    "T::max_with_indices(x, 1, true, true).0": lambda x: x.max(1, True).values,
    "T::min_with_indices(x, 1, true, true).0": lambda x: x.min(1, True).values,
    "T::cumsum(x, 1, true) + T::cumprod(x, 1)": lambda x: x.flip(1).cumsum(1).flip(1) + x.cumprod(1),
    "T::reduce::<D, D>(x, 1, |a, b| a * b, true)": lambda x: x.prod(1, True),
    "T::associative_scan(x, 0, |a, b| a.max(b))": lambda x: torch.stack(
        [*itertools.accumulate(x, torch.maximum)]
    ),
    "T::trans(x) * T::reshape(x, &[6, 3]) * T::view(T::ravel(T::permute(x, &[1, 0])), &[6, 3])": lambda x: (
        x.T * x.reshape(6, 3) * x.T
    ),
    "T::broadcast_to(T::expand_dims(T::sum(x, Some(0)), 0), &[3, 6]) * T::broadcast(T::sum(x), x).0": lambda x: (
        x.sum(0).expand(3, 6) * x.sum()
    ),
    "T::full::<D>(&[3, 6], T::sum(x)) + T::zeros::<D>(&[3, 6])": lambda x: x.sum().expand(3, 6),
    "T::interleave(x, T::split(T::join(x, x * x)).1)": lambda x: torch.stack([x, x * x], 2).reshape(3, 12),
    "T::cat(x, x * x) * T::concat(&[x, x], 0)": lambda x: torch.cat([x, x * x]) * torch.cat([x, x]),
    "T::gather(x, T::broadcast_to(T::arange(0, 6) / 2, &[3, 6]), 1)": lambda x: x[:, torch.arange(6) // 2],
    "T::dot::<D, D>(x, T::trans(x))": lambda x: x @ x.T,
}  # fmt: skip

VIEW = "&[3, 6], &[6, 1]"
ACCESSES = {
    "block pointers": f"""
        let from = T::advance(T::make_block_ptr(x, {VIEW}, &[0, -1], &[4, 8], &[1, 0]), &[0, 1]);
        let v = T::load(from, None, None, &[0, 1]);
        T::store(T::make_block_ptr(y, {VIEW}, &[0, 0], &[4, 8], &[1, 0]), v * v, None, &[0, 1]);""",
    "descriptors": f"""
        let v = T::load_tensor_descriptor(T::make_tensor_descriptor(x, {VIEW}, &[4, 8]), &[0, 0]);
        let out = T::make_tensor_descriptor(y, {VIEW}, &[4, 8]);
        T::store_tensor_descriptor(out, &[0, 0], v * v - v);
        T::atomic_add_tensor_descriptor(out, &[0, 0], v);""",
    "checks and atomics": """
        let (i, v) = (T::arange(0, 18), T::load(x.add_offsets(T::arange(0, 18))));
        T::assume(v < 9.0); T::device_assert(v < 9.0, "small"); T::debug_barrier();
        T::atomic_add(y + i, v * v);""",
}

ROUNDED_THROUGH_F32 = {
    "(D::from_f32(T::sum(x) as f32) + D::from_f64(T::max(x) as f64)) * x": lambda x: (x.sum() + x.max()) * x,
    "T::dot_scaled::<bf16, f32, f32>(x.cast::<bf16>(), None, DotFormat::BF16x2, T::trans(x).cast::<bf16>(), None, "
    "DotFormat::BF16x2).cast::<D>()": lambda x: x @ x.T,
}
NO_FLOAT_TO_FLOAT = re.compile(
    r"(?!.*(Float|Num|Dtype|f32|f64))|[^(]*\((?!.*<[EF]\w*>|.*: E\b)|.* -> Tensor<(bool|i32|u32)>$|\w+<E: Int"
)
"""The signatures that take no float, or give only integers and masks."""


def tile_case(text, reference):
    rows, columns = reference(torch.tensor(TIED)).shape
    body = f"""let at = |m: T::Tensor<i32>, n: T::Tensor<i32>, width: i32| m[(.., None)] * width + n[(None, ..)];
    let x = T::load(x + at(T::arange(0, 3), T::arange(0, 6), 6));
    T::store(y + at(T::arange(0, {rows}), T::arange(0, {columns}), {columns}), {text});"""
    return Case(body, {"x": TIED}, reference)


def lane_case(text):
    reference, *domains = LANE_BY_LANE[text]
    points = dict(zip("abc", np.array(list(itertools.product(*domains))).T, strict=False))
    loads = "".join(f"let {name} = T::load({name} + i);" for name in points)
    body = f"let i = T::arange(0, {len(points['a'])}); {loads} T::store(y + i, {text});"
    return Case(body, {name: list(values) for name, values in points.items()}, reference)


def test_every_builtin_that_a_gradient_can_pass_is_here():
    shown = [*LANE_BY_LANE, *TILES, *ACCESSES.values(), *ROUNDED_THROUGH_F32, *REFUSED]
    text = " ".join([*shown, *(row[0] for row in ROWS.values())])
    missing = {
        prefix + name
        for prefix, table in (("T::", OPS), (".", METHODS), ("::", STATIC_METHODS))
        for name, builtin in table.items()
        if not (
            NO_FLOAT_TO_FLOAT.match(builtin.signature) or re.search(rf"{re.escape(prefix)}{name}\b", text)
        )
    }
    # The first has no result. The other is refused as `T::atomic_max` is.
    assert missing == {"T::device_print", "T::atomic_min"}


@pytest.mark.parametrize("text", LANE_BY_LANE)
@pytest.mark.parametrize("on_tiles", [True, False])
def test_lane_by_lane(text, on_tiles):
    check(lane_case(text), launch_on_cpu, sanitize=on_tiles)


@pytest.mark.parametrize("text", TILES)
def test_tiles(text):
    check(tile_case(text, TILES[text]), launch_on_cpu)


@pytest.mark.parametrize("text", ROUNDED_THROUGH_F32)
def test_ops_that_round(text):
    check(tile_case(text, ROUNDED_THROUGH_F32[text]), launch_on_cpu, np.float16)


@pytest.mark.parametrize("name", ACCESSES)
def test_accesses(name):
    check(Case(ACCESSES[name], {"x": TIED}, torch.square), launch_on_cpu)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_orders_as_machine_code(dtype, launch):
    check(tile_case("T::topk(x, 3)", TILES["T::topk(x, 3)"]), launch, dtype)


@pytest.mark.parametrize("k", [1, 16, 17, 21])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_short_and_a_long_topk_break_ties_alike(k, axis):
    x = np.random.default_rng(k).choice([-np.inf, -np.inf, -1.0, 2.0, np.nan], (21, 21))
    rows, columns = (k, 21) if axis == 0 else (21, k)
    body = f"""let i = T::arange(0, 21);
    let top = T::topk(T::load(x + i[(.., None)] * 21 + i[(None, ..)]), {k}, Some({axis}));
    T::store(y + i[(..{rows}, None)] * {columns} + i[(None, ..{columns})], top);"""
    case = Case(body, {"x": x}, lambda x: x.sort(dim=axis, descending=True, **STABLE).values[:rows, :columns])
    check(case, launch_on_cpu)


def test_random_numbers_are_constants():
    body = """let i = T::arange(0, 8); let noise = T::randn(7_u32, i, 10) + T::rand(7_u32, i, 10);
    let scale = noise.cast::<D>() + T::load_scalar_f32_as_i32(x.cast::<f32>(), 0) as D * 0.0;
    T::store(y + i, T::load(x + i) * scale / scale);"""
    check(Case(body, {"x": (8,)}, lambda x: x), launch_on_cpu)


def test_an_online_softmax_may_use_the_max_method():
    body = """let (mut top, mut total) = (D::NEG_INFINITY, D::from_f32(0.0));
    for at in 0..n {
        let v = T::load(x + at);
        let higher = top.max(v);
        total = total * (top - higher).exp() + (v - higher).exp();
        top = higher;
    }
    T::store(y, top + total.ln());"""
    derived = check(Case(body, {"x": (9,)}, lambda x: x.logsumexp(0, True), 1, {"n": 9}), launch_on_cpu)
    assert not [each for each in plan_of(derived).scratch if "tape" in each.name]
