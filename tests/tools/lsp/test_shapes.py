"""Hover and inlay hints."""

import pytest
from lsprotocol import types

from teenyc.frontend.ops import OPS
from tests.tools.command import MATMUL, SCALE

pytestmark = pytest.mark.asyncio(loop_scope="session")


def kernel(body, generics="const M: i32, const N: i32", items=""):
    return f"{items}\n#[kernel]\nfn k<T: Triton, {generics}>(p: T::Pointer<f32>, n: i32) {{\n    {body}\n}}\n"


async def test_a_matmul_s_bindings_with_the_defaults(edit):
    file = edit(MATMUL.read_text())
    shown = await file.with_hints()
    for expected in (
        "let row«: i32» =",
        "let a_tiles«: Descriptor<f32>[64, 32]» =",
        "let mut sum«: f32[64, 64]» =",
        "for step«: i32» in",
        "let right«: f32[32, 64]» =",
        "let offsets«: f32[64]» = T::load",
        "let offsets«: f32[64, 64]» = T::broadcast_to",
        "    M: i32,\n",
    ):
        assert expected in shown
    assert "let left: f32[64, 32]" in await file.hover("(^left, right")
    assert "`TILE_K = 32`, from its default" in await file.hover("step * TILE^_K")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("T::zeros::<f16>(&[M, 16, N])", "f16[M, 16, N]"),
        ("T::trans(T::zeros::<f32>(&[M, N]))", "f32[N, M]"),
        ("T::ravel(T::zeros::<f32>(&[M, N]))", "f32[M * N]"),
        ("T::arange(0, M / 2).lt(n)", "bool[M / 2]"),
        ("p.add_offsets(T::arange(0, 4 * N))", "Pointer<f32>[4 * N]"),
        ("T::zeros::<u8>(&[M, N / 32])", "u8[M, N / 32]"),
        ("Some(Some(Some(Some(Some(Some(n))))))", "Some(Some(Some(Some(Some(..)))))"),
        ("T::arange(0, M + N)", "i32[M + N]"),
        ("T::arange(1, M)", "i32[M - 1]"),
        ("T::arange(0, M) + T::arange(0, N)", "i32[M]"),
        ("T::arange(0, min(M, 64))", "i32[?]"),
        ("(T::sum(T::arange(0, M)), Some(T::arange(0, N)))", "(i32, Some(i32[N]))"),
        ("Pair { a: 1.5, b: [T::arange(0, M); 2] }", "Pair { a: f64, b: [i32[M]; 2] }"),
    ],
)
async def test_without_values_sizes_show_by_name(edit, value, expected):
    file = edit(kernel(f"let x = {value};", items="struct Pair<A, B> { a: A, b: B }"))
    assert f"let x«: {expected}» =" in await file.with_hints()


async def test_consts_come_from_defaults_then_tune_then_the_settings(edit, client):
    def configure(settings):
        client.workspace_did_change_configuration(types.DidChangeConfigurationParams({"teenyc": settings}))

    generics = "D: Float, const A: i32 = 2, const B: i32, const CC: i32, const E: i32"
    text = kernel("let x = T::zeros::<D>(&[A, B, CC, E]);", generics, "#[tune(A = [32], B = [4, 64])]")
    file = edit(text)
    assert "f32[2, 4, CC, E]" in await file.hover("^x =")
    configure({"consts": {"A": 128, "B": 128, "C*": 8, "D": "bf16"}})
    assert "bf16[2, 4, 8, E]" in await file.hover("^x =")
    configure({"consts": {"E": 0, "CC": 1}})
    assert await file.problems(until=bool) == [("E0402", "[A, B, CC, E]")]
    configure({"consts": {"E": "big"}, "arch": "sm_1", "const": {}})
    assert "f32[2, 4, CC, E]" in await file.hover("^x =")
    for said, expected in zip(client.messages, ("mean `consts`?", "`consts.E` must", "sm_90"), strict=True):
        assert expected in said.message
    client.messages.clear()


async def test_a_written_type_gets_only_its_shape_and_a_helper_those_of_all_its_calls(edit):
    helper = "fn twice<T: Triton>(x: T::Tensor<i32>) -> T::Tensor<i32> { let y = x + x; y }"
    file = edit(kernel("let a: T::I32Tensor = twice(T::arange(0, M)); twice(T::arange(0, 8));", items=helper))
    shown = await file.with_hints()
    assert "x: T::Tensor<i32>«[M] | [8]»)" in shown
    assert "let y«: i32[M] | i32[8]» =" in shown
    assert "let a: T::I32Tensor«[M]» =" in shown


async def test_a_literal_has_the_type_that_a_later_use_gives_it(edit):
    assert "total«: f32»" in await edit(kernel("let mut total = 0.0; total += T::load(p);")).with_hints()


async def test_both_sides_of_a_flag_without_a_value_are_shown(edit):
    body = "if WIDE { let a = T::arange(0, 8); } else { let b = T::arange(0, 2); } if false { let c = n; }"
    file = edit(kernel(body, "const WIDE: bool"))
    shown = await file.with_hints()
    assert "a«: i32[8]»" in shown
    assert "b«: i32[2]»" in shown
    assert "not known" in await file.hover("^c = n")


async def test_the_locals_of_a_tiled_kernel(edit):
    file = edit(
        "#[tiled_kernel]\nfn k<T: Triton, const BLOCK_SIZE: i32>(x: In<Tile<T, f32>>, n_elements: i32) {\n"
        "    let y = x.tensor; let z = offsets;\n}"
    )
    assert "let offsets: i32[BLOCK_SIZE]" in await file.hover("= ^offsets")
    assert "tensor: f32[BLOCK_SIZE]" in await file.hover("x.^tensor")
    assert (await file.with_hints()).count("«") == 2


async def test_an_op_shows_its_reference_entry_and_its_result(edit):
    shown = await edit(MATMUL.read_text()).hover("T::^dot")
    assert OPS["dot"].signature in shown
    assert OPS["dot"].doc in shown
    assert "gives `f32[64, 64]`" in shown


async def test_helpers_and_attributes_show_their_documentation(edit):
    file = edit(kernel("two();", items="/// Gives two.\nfn two(\n) -> i32 { 2 }\n#[launch(num_warps = 4)]"))
    assert "fn two() -> i32\n```\n\nGives two." in await file.hover("^two();")
    assert "grid = .." in await file.hover("^launch")
    assert "warps" in await file.hover("^num_warps")


@pytest.mark.parametrize(
    "half_typed",
    [
        "let w = T::exp(value",
        "let w = value.",
        "let w = value + ",
        "if value",
        "for j in 0.. { value;",
        "T::store(y, [value,",
    ],
)
async def test_hover_works_in_a_half_typed_kernel(edit, half_typed):
    file = edit(
        SCALE.replace("    T::store", f"    {half_typed}\n    let after = value * 2.0;\n    T::store")
    )
    assert "value: f32[BLOCK]" in await file.hover(half_typed.replace("value", "^value"))
    assert "after: f32[BLOCK]" in await file.hover("^after")


@pytest.mark.parametrize(
    ("whole", "half_typed"),
    [
        ("factor: D)", "factor: D, more: )"),
        ("n: i32,", "\n    more\n    n: i32,"),
        ("BLOCK: i32>", "BLOCK: i32, const >"),
        ("#[kernel]", "#[kernel]\n#[launch(grid = [cdiv(n, "),
    ],
)
async def test_hover_works_while_the_header_is_half_typed(edit, whole, half_typed):
    file = edit(SCALE.replace(whole, half_typed))
    assert "value: f32[BLOCK]" in await file.hover("^value")
    assert "no errors" in await file.hover("T::^load")


async def test_a_loop_and_an_access_tell_what_the_optimiser_did(edit):
    body = """let mut i = 0;
    while i < n { T::atomic_add(p.add_offsets(T::load(q + i)), 1.0); i += 1; }
    let mut j = 1;
    while j < n { T::store(q + j, 0); j *= 3; }"""
    file = edit(kernel(body, "").replace("n: i32", "q: T::Pointer<i32>, n: i32"))
    assert "`count_loops`: the `while` counts, and is now a `for`" in await file.hover("^while i")
    assert "`count_loops`: declined:" in await file.hover("^while j")
    assert "`relax_atomics`: the atomic is relaxed" in await file.hover("T::^atomic_add")
    file.replace("#[kernel]", "// The remarks move with the text.\n#[kernel]")
    assert "`count_loops`: the `while` counts" in await file.hover("^while i")
    file.replace("*= 3", "*= wrong")
    assert "once the kernel has no errors" in await file.hover("^while i")


async def test_a_rescheduled_kernel_shows_its_formula(edit):
    shown = await edit(SCALE).hover("T::^store")
    assert "The whole kernel is rescheduled" in shown
    assert "it computes" in shown
    assert "taking `BLOCK = 64`" in shown


async def test_an_access_through_a_descriptor_tells_whether_it_uses_tma(edit):
    file = edit(
        (MATMUL.parent / "llm/attention.rs").read_text().replace("    for at", "    #[stages(2)]\n    for at")
    )
    assert "`k` uses TMA" in await file.hover("^load_tensor_descriptor(ks")
    of_loop, inside = (await file.hover("^for at")).split("Inside it:")
    assert "`schedule_formulas`: declined" in of_loop + inside
    assert "`resize_strips`: declined" in of_loop
    assert "`skip_masks`" in inside
