"""`#[derivative]` and `T::stop_gradient` say what a gradient is, and change nothing else."""

import re

import numpy as np
import pytest
import torch

import teenyc
from teenyc.frontend.module import parse_module
from teenyc.ir.text import print_function
from tests.devices import launch_on_cpu
from tests.passes.gradients.harness import Case, check, has_atomics

GENERICS = "<T: Triton, D: Float>"
TILE = "T::Tensor<D>"
ROW = """let (r, j) = (T::program_id(Axis::X), T::arange(0, 8)); let live = Some(j < 5);
let (v, s) = (T::load(x + r * 5 + j, live), T::load(w + j, live));"""
HELPERS = f"""
#[derivative(slopes)]
fn product{GENERICS}(a: {TILE}, b: {TILE}) -> {TILE} {{ D::from_bits((a * b).to_bits()) }}
fn slopes{GENERICS}(a: {TILE}, b: {TILE}) -> ({TILE}, {TILE}) {{ (b, a) }}

#[derivative(exp)]
fn exp{GENERICS}(a: {TILE}) -> {TILE} {{ D::from_bits(a.exp().to_bits()) }}

#[cfg_attr(teenyc, derivative(|_| 1.0))]
fn rounded{GENERICS}(a: {TILE}) -> {TILE} {{ a.floor() }}

#[derivative(T::cos)]
fn sine{GENERICS}(a: {TILE}) -> {TILE} {{ T::stop_gradient(a).sin() }}

#[derivative(scaled_back)]
fn scaled<T: Triton, D: Float, const BY: i32>(a: {TILE}, factor: D) -> {TILE} {{ a * factor * BY as D }}
fn scaled_back<const BY: i32, T: Triton, D: Float>(a: {TILE}, factor: D, g: {TILE}) -> ({TILE}, {TILE}) {{
    let mut total = T::zeros_like(g);
    for _ in 0..T::num_programs(Axis::X) * BY / 3 {{ total += g; }}
    (total * factor, total * a)
}}

#[derivative(moments_back)]
fn moments{GENERICS}(a: {TILE}, n: i32) -> (D, i32, D) {{ (T::sum(a), n, T::sum(a * a)) }}
fn moments_back{GENERICS}(a: {TILE}, _n: i32, first: D, second: D) -> {TILE} {{ first + 2.0 * a * second }}

#[derivative(|_, _, g| (g.1, g.0))]
fn swapped{GENERICS}(a: {TILE}, b: {TILE}) -> ({TILE}, {TILE}) {{ (b, a) }}

#[derivative(|_, g| -g)]
fn reversed{GENERICS}(a: {TILE}) -> {TILE} {{ a }}

#[derivative(|a, g| g / a)]
fn logarithm{GENERICS}(a: {TILE}) -> {TILE} {{ a.ln() }}

struct Gain {{ by: i32 }}
impl Gain {{
    #[derivative(Self::back)]
    fn of{GENERICS}(&self, a: {TILE}) -> {TILE} {{ T::stop_gradient(a) * self.by as D }}
    fn back{GENERICS}(&self, _a: {TILE}, g: {TILE}) -> {TILE} {{ g * self.by as D }}
}}
"""
LANE_BY_LANE = {
    "product::<T, D>(v, s) + exp::<T, D>(v)": lambda x, w: x * w + x.exp(),
    "rounded::<T, D>(v) * sine::<T, D>(s)": lambda x, w: (x + (x.floor() - x).detach()) * w.sin(),
}
WITH_GRADIENTS = {
    "scaled::<T, D, 2>(v, T::sum(s))": lambda x, w: x * w.sum() * 2,
    "{ let (a, _, b) = moments::<T, D>(v, 5); a * s + b }": lambda x, w: x.sum(1, True) * w + (x * x).sum(1, True),
    "{ let (a, b) = swapped::<T, D>(v, s); a * a * b }": lambda x, w: w * w * x,
    "reversed::<T, D>(v) * s": lambda x, w: (2 * x.detach() - x) * w,
    "logarithm::<T, D>(v * v) * s": lambda x, w: (x * x).log() * w,
    "{ let mut u = s; for _ in 0..r { u = Gain { by: 2 }.of::<T, D>(u) * v; } u }": lambda x, w: (
        w * (2 * x) ** torch.arange(3)[:, None]
    ),
}  # fmt: skip


def case_of(text, reference):
    body = f"{ROW} T::store(y + r * 5 + j, {text}, live);"
    return Case(body, {"x": (3, 5), "w": (5,)}, reference, 3, items=HELPERS)


@pytest.mark.parametrize("text", LANE_BY_LANE)
def test_slopes_leave_a_kernel_raisable(text, launch):
    check(case_of(text, LANE_BY_LANE[text]), launch_on_cpu, sanitize=True)
    assert not has_atomics(check(case_of(text, LANE_BY_LANE[text]), launch, np.float32, deterministic=True))


@pytest.mark.parametrize("text", WITH_GRADIENTS)
def test_a_rule_gets_the_gradients(text, launch):
    check(case_of(text, WITH_GRADIENTS[text]), launch, np.float32)


def test_a_rule_in_half_precision():
    text = next(iter(WITH_GRADIENTS))
    check(case_of(text, WITH_GRADIENTS[text]), launch_on_cpu, np.float16)


def test_the_forward_kernel_is_the_same_without_them():
    source = case_of(" + ".join(f"({text})" for text in [*LANE_BY_LANE, *WITH_GRADIENTS]), None).source(["y"])
    plain = re.sub(r"#\[(cfg_attr|derivative).*", "", source).replace("T::stop_gradient", " " * 16)
    with_rules, without = (
        print_function(parse_module(each).instantiate("k", {})) for each in (source, plain)
    )
    assert "derive_" not in with_rules
    assert len(with_rules.splitlines()) == len(without.splitlines())


def test_they_are_the_way_round_assembly_and_bits():
    items = """#[derivative(|a| a.exp2() * 0.6931472)]
    fn fast<T: Triton>(a: T::Tensor<f32>) -> T::Tensor<f32> {
        T::inline_asm_elementwise::<f32>("ex2.approx.f32 $0, $1;", "=r,r", true, 1, a)
    }"""
    body = """let i = T::arange(0, 4); let v = T::load(x + i).cast::<f32>();
    let sign = f32::from_bits(T::stop_gradient(v.to_bits()) & 0x80000000 | 0x3f800000);
    T::store(y + i, (fast::<T>(v) * sign).cast::<D>());"""
    check(Case(body, {"x": (4,)}, lambda x: x.exp2() * x.sign(), items=items), launch_on_cpu, np.float32)


def test_a_combining_function_takes_only_slopes():
    def fold(rule):
        items = f"#[derivative({rule})] fn join<D: Float>(a: D, b: D) -> D {{ a * b }}"
        body = "T::store(y, T::reduce::<D, D>(T::load(x + T::arange(0, 4)), 0, join::<D>));"
        check(Case(body, {"x": (4,)}, lambda x: x.prod(0, True), items=items), launch_on_cpu)

    fold("|a, b| (b, a)")
    with pytest.raises(teenyc.CompileError, match="must work lane by lane"):
        fold("|a, b, g| (g * b, g * a)")
