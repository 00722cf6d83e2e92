"""Completion and signature help."""

import pytest

from teenyc.frontend.ops import OPS
from teenyc.frontend.values import ENUMS
from teenyc.ir.pass_names import OPTIONAL_PASSES

pytestmark = pytest.mark.asyncio(loop_scope="session")

TEMPLATE = """\
mod tiles {{ pub fn corner() -> i32 {{ 0 }} pub const EDGE: i32 = 4; }}
struct Span {{ start: i32, length: i32 }}
impl Span {{
    fn new() -> Self {{ Span {{ start: 0, length: 1 }} }}
    fn end(&self, pad: i32) -> i32 {{ self.start + pad }}
}}
fn mix<T: Triton>(pair: (i32, i32), weights: T::Tensor<f32>) {{}}
{attribute}
#[kernel]
fn k<T: Triton, D: Float, const BLOCK: i32>(p: T::Pointer<D>, n: i32) {{
    let lanes = T::arange(0, BLOCK);
    let x = T::load(p + lanes);
    let span = Span::new();
    let add = |left: i32, right| left + right;
    {{ let hidden = 1; }}
    {line}
    let later = 2;
}}
"""


def typing(edit, snippet):
    text, is_attribute = snippet.replace("^", ""), snippet.startswith("#[") and "unroll" not in snippet
    return edit(TEMPLATE.format(attribute=text * is_attribute, line=text * (not is_attribute)))


@pytest.mark.parametrize(
    ("snippet", "offered", "left_out"),
    [
        ("let y = T::^", {*OPS, "Tensor"}, {"x", "add_offsets"}),
        ("let y = T::lo^", {"load", "log"}, set()),
        ("let y = x.^", {"exp", "abs", "cast", "lt"}, {"add_offsets", "leading_zeros", "load", "start"}),
        ("let y = lanes.l^", {"leading_zeros", "lt"}, {"exp"}),
        ("let y = p.^", {"add_offsets"}, {"exp"}),
        ("let y = T::exp(x).^", {"sqrt"}, {"add_offsets"}),
        ("T::store(p.^", {"add_offsets"}, {"exp"}),
        ("let y = span.^", {"start", "length", "end"}, {"new", "exp"}),
        ("for i in (0..n).^", {"step_by", "rev"}, set()),
        ("let y = Span::^", {"new", "end"}, {"start"}),
        ("let y = tiles::^", {"corner", "EDGE"}, {"Span", "k"}),
        ("let y = Axis::^", set(ENUMS["Axis"]), {"load"}),
        ("let y = D::^", {"from_f64", "INFINITY"}, {"load"}),
        ("let y = f32::consts::^", {"PI"}, set()),
        ("let y = T::program_id(^", {"Axis::X", "Axis::Z"}, {"MemSem::Relaxed"}),
        (
            "let y = la^",
            {"lanes", "x", "p", "n", "BLOCK", "mix", "tiles", "Axis", "f32"},
            {"later", "hidden"},
        ),
        ("for turn in 0..n { let y = ^ }", {"turn"}, set()),
        ("// T::^", set(), {"load", "x"}),
        ("#[ ^]", {"launch", "tune", "kernel", "unroll"}, {"x"}),
        ("#[la^", {"launch"}, set()),
        ("#[launch(^)]", {"grid", "num_warps", "disable"}, {"key", "BLOCK"}),
        ("#[launch(grid = [cdiv(n, ^", {"BLOCK", "n"}, {"x", "num_warps"}),
        ("#[launch(grid = [^])]", {"cdiv", "n"}, {"num_warps"}),
        ("#[launch(num_warps = 4, disable = [^])]", set(OPTIONAL_PASSES), {"n"}),
        ("#[differentiable(inputs = [p], ^)]", {"outputs"}, {"grid", "p"}),
        ("#[differentiable(inputs = [^", {"p"}, {"outputs", "x"}),
        ("#[tune(key = [n], ^)]", {"BLOCK", "num_stages"}, {"grid", "D"}),
    ],
)
async def test_completion(edit, snippet, offered, left_out):
    found = set(await typing(edit, snippet).completions(snippet))
    assert offered <= found
    assert not left_out & found


async def test_an_item_has_its_signature_or_its_shape_and_locals_come_first(edit):
    found = await typing(edit, "let y = T::exp(^").completions("T::exp(^")
    assert list(found)[:4] == ["add", "span", "x", "lanes"]
    assert found["x"].detail == "f32[BLOCK]"
    load = (await edit("fn f() { T:: }", "other.rs").completions("T::^"))["load"]
    assert (load.detail, load.documentation.value) == (f"fn {OPS['load'].signature}", OPS["load"].doc)


@pytest.mark.parametrize(
    ("snippet", "name", "parameter"),
    [
        ("T::store(^", "store", "ptr: Tensor<Pointer<E>>"),
        ("T::store(p + T::cdiv(n, 2), ^", "store", "value: Tensor<E>"),
        ("T::store(p, T::cast::<D, D>(x), Some(^", "store", "mask: "),
        ("T::full::<f32>(&[2, 4^], 1.0);", "full", "shape: const &[i32]"),
        ("T::full::<f32>(&[2, 4], T::cdiv(n, ^", "cdiv", ""),
        ("x.mul_add(x, ^)", "mul_add", "b: Tensor<E>"),
        ("mix((1, 2), ^", "mix", "weights: T::Tensor<f32>"),
        ("span.end(^", "end", "pad: i32"),
        ("add(1, ^", "add", "right"),
        ("#[launch(grid = [n, 2], num_warps = ^)]", "launch", "num_warps = .."),
    ],
)
async def test_signature_help(edit, snippet, name, parameter):
    label, active = await typing(edit, snippet).parameter(snippet)
    assert label.removeprefix("fn ").removeprefix("#[").startswith(name)
    assert active.startswith(parameter)


async def test_no_signature_outside_a_call(edit):
    assert await typing(edit, "let y = T::exp(x) + ^").parameter("+ ^\n") is None
