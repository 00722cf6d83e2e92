"""Every pass keeps each op with the source that caused it. The report and profilers depend on that."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from teenyc.frontend.module import parse_module
from teenyc.ir import expr
from teenyc.ir.derived import derived_signature
from teenyc.ir.opcodes import Opcode
from teenyc.ir.options import Options
from teenyc.ir.rewrite import Rewriter
from teenyc.passes.ladder import Rung
from teenyc.passes.pipeline import PASSES
from teenyc.passes.shared.context import Context, Draft
from teenyc.passes.shared.facts import Facts, assume_nothing, judge_by_launch
from tests.passes.gradients import cases
from tests.passes.harness import OWN_TILES, function_of, leaves_for, source
from tests.passes.lines import REGULAR, WAYS, check_passes, misplaced
from tests.passes.workarounds.test_workarounds import TRIGGERS, text_of

EXAMPLES = Path(__file__).parents[2] / "examples"
START = """let (p, lane) = (T::program_id(Axis::X), T::arange(0, 16));
let (at, tile) = (p * 128 + T::arange(0, 128), T::expand_dims(lane, 1) * 16 + lane);
let (queries, mut total) = (T::load(h + tile), T::zeros::<f32>(&[16, 16]));
"""
PRODUCT = "T::dot::<f16, f32>(queries, T::load(h + t * 256 + tile), None, InputPrecision::IEEE)"
BODIES = [
    "#[unroll(2)] for t in 0..n { T::store(y + t * 16 + lane, T::cumsum(T::load(y + lane), 0, false)); }",
    "let i = T::arange(0, 1024); T::store(x + i, 1.0); T::atomic_add(x + i / 2, 1.0);",
    "T::atomic_add(y + at * 0, T::load(x + at));",
    "let v = T::load(x + at, Some(at < n)); T::atomic_add(y + at % 7, T::where_(v > 0.0, v, 0.0), Some(at < n));",
    "let mut s = T::zeros::<f32>(&[16]); for t in 0..n { s = T::exp(s) * T::load(x + t); } T::store(y + lane, s);",
    "T::atomic_max(h + at, T::load(h + 128 + at));",
    "T::store(y + at, T::load(x + at) * 2.0); T::store(y + at, T::load(y + at) + 1.0);",
    "T::store(y + at, T::load(x + 2 * at + 1, Some(at < n)), Some(at < n));",
    "let (mut k, mut sum) = (n, 5); while k > m { k -= 1; sum += 3; } T::store(y, sum as f32);",
    "let (mut k, mut sum) = (n, 5); loop { if k >= m { break; } sum = sum % 97 * k; k += 4; } T::store(y, sum as f32);",
    "for s in (p * 16..n).step_by(T::num_programs(Axis::X) * 16) { T::store(y + s + lane, T::load(x + s + lane)); }",
    "let (mut from, mut i) = (x + at * m, 0); while i * i < n { T::store(y + i * 128 + at, T::load(from)); "
    "from = from + 128 * m; i += 1; }",
    "T::store(y + lane, T::load(x + lane, None, None, &[], None, None, None, true));",
    f"for t in p..n {{ total = total * 2.0 + {PRODUCT}; }} T::atomic_add(y + p, T::max(total));",
    """let view = T::make_tensor_descriptor(x, &[n * 16, n * 16], &[n * 16, 1], &[16, 16]);
    if p % n == 0 {
        let mut total = T::zeros::<f32>(&[16, 16]);
        for t in 0..n {
            total += T::dot(T::load_tensor_descriptor(view, &[p / n * 16, t * 16]), T::full::<f32>(&[16, 16], 1.0));
        }
        T::store(y + p / n * 16 + lane, T::max(total, Some(1)));
    }
    if p / n == 0 {
        let mut sums = T::zeros::<f32>(&[16]);
        for t in 0..n { sums += T::sum(T::load_tensor_descriptor(view, &[t * 16, p % n * 16]), Some(0)); }
        T::store(h + p % n * 16 + lane, sums.cast::<f16>());
    }""",
    """let mut sums = T::zeros::<f32>(&[16]);
    for t in 0..T::cdiv(n, 16) {
        let down = t * 16 + lane;
        sums += T::exp(T::load(x + down * m + p, Some(down < n), Some(f32::NEG_INFINITY)));
    }
    T::store(y + p, T::sum(sums));""",
    """let (left, right) = (T::make_tensor_descriptor(x, &[n, n], &[n, 1], &[64, 64]), p * 64);
    let mut sum = T::zeros::<f32>(&[64, 64]);
    for t in 0..T::cdiv(n, 64) {
        let (a, b) = (T::load_tensor_descriptor(left, &[0, t * 64]), T::load_tensor_descriptor(left, &[t * 64, right]));
        sum = T::dot::<f32, f32>(a, b, Some(sum), InputPrecision::TF32);
    }
    T::store_tensor_descriptor(T::make_tensor_descriptor(y, &[n, n], &[n, 1], &[64, 64]), &[0, right], sum);""",
]
ASSUMING_NOTHING = [
    "#[warp_specialize] for t in 0..n { T::store(y + t, 1.0); }",
    "T::store(x + at, 1.0); "
    "T::atomic_add(y + at, T::load(y + 1 + at, None, None, &[], None, Some(CacheModifier::Cg)));",
    "if T::load(x) > 0.0 { let view = T::make_tensor_descriptor(x, &[m, n], &[n, 1], &[16, 16]); "
    "T::store(y + tile, T::load_tensor_descriptor(view, &[0, 0])); }",
    "let thin = T::expand_dims(lane, 1) * 8 + T::arange(0, 8); "
    "T::store(y + tile, T::dot(T::load(h + thin), T::trans(T::load(h + thin))));",
]
TWO_LOOPS = (
    f"for t in 0..n {{ total = total * 2.0 + {PRODUCT}; }} for t in n..m {{ total = total * 3.0 + {PRODUCT}; }} "
    "T::store(y + tile, total);"
)
ODD_ROWS = (
    "let i = T::arange(0, 256); T::store(y + p * n + i, T::load(x + p * n + i, Some(i < n)), Some(i < n));"
)
OPTIONAL = """#[kernel]
fn k<T: Triton>(x: Option<T::Pointer<f32>>, y: T::Pointer<f32>) {
    if let Some(x) = x { T::store(y, T::load(x) * 2.0); }
}"""
ONLY_SETTINGS = {"pick_resources"}
"""It changes no op."""


def with_body(body):
    return function_of(source("x: *f32, y: *f32, h: *f16, m: i32, n: i32", START + body))


def derived(case):
    module = parse_module(case.source(["y"]))
    return module.derive(derived_signature(module.signature("k"), [*case.inputs], ["y"], False), {"D": "f32"})


def examples():
    for path in [EXAMPLES / "matmul.rs", *sorted(EXAMPLES.glob("llm/*.rs"))]:
        module = parse_module(path.read_text())
        for signature in map(module.signature, module.kernels):
            bindings = {each.name: each.default or 64 for each in (*signature.dtypes, *signature.consts)}
            yield module.instantiate(signature.name, bindings)


def outcomes():
    """For each pass, what it misplaced in each kernel that it changed."""
    plain = {"options": Options(optimize=False), "judge": assume_nothing}
    odd = Rung(REGULAR, odd=frozenset([expr.arg("n")]))
    runs = [(each, way) for each in (*examples(), *map(with_body, BODIES)) for way in WAYS.values()]
    runs += [(with_body(body), plain) for body in ASSUMING_NOTHING]
    runs += [(function_of(text_of(name)), plain | {"arch": 100}) for name in TRIGGERS]
    runs += [
        (
            with_body(ODD_ROWS),
            {"options": Options(eager=True, disabled=OWN_TILES | {"merge_programs"}), "judge": odd},
        )
    ]
    runs += [(with_body(ODD_ROWS), {"options": Options(sanitize=True)})]
    runs += [(with_body(TWO_LOOPS), {"options": Options(eager=True, descriptors="pointers")})]
    runs += [(function_of(OPTIONAL), WAYS["own tiles"])]
    for case in (cases.RAISED["softmax"], cases.RAISED["a product"], cases.KEPT["attention"]):
        function = derived(case)
        launch = leaves_for(function, np.atleast_1d(case.grid).tolist(), **case.others)
        runs += [(function, way | {"judge": judge_by_launch(launch)}) for way in WAYS.values()]
    found = {name: [] for name in PASSES}
    for function, way in runs:
        for name, faults in check_passes(function, **way).items():
            found[name].append(faults)
    return found


def test_each_pass_keeps_ops_with_their_source():
    """One test, so that the workers of a parallel run do not each plan all the kernels."""
    found = outcomes()
    assert {name for name, runs in found.items() if not runs} == ONLY_SETTINGS, "add a kernel to BODIES"
    assert {name: faults for name, runs in found.items() for faults in runs if faults} == {}


@pytest.mark.parametrize("code", [Opcode.DOT, Opcode.LOAD, Opcode.MUL, Opcode.NEG])
def test_the_check_sees_an_op_on_the_wrong_line(code):
    body = f"let t = 1; T::store(y + tile, {PRODUCT} * 2.0); T::store(x, 1.0);"
    function = with_body(body)

    class Misplacing(Rewriter):
        def rewrite(self, op):
            if op.code is code:
                self.b.span = function.body.ops[-1].span
            # A new index, at a span that it does not serve.
            if code is Opcode.NEG and op.code is Opcode.ARANGE:
                (lanes,), self.b.span = self.copy(op), function.body.ops[-1].span
                return [self.b.apply(Opcode.NEG, lanes)]
            return self.copy(op)

    before = Draft(function, Context(Facts(assume_nothing)))
    assert code in {
        op.code for op in misplaced([before], [replace(before, function=Misplacing().run(function))])
    }
