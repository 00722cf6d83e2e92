"""Go to definition, references, rename and document symbols, in a kernel file with two module files."""

import re

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcException

from tests.tools.command import succeed, write
from tests.tools.lsp.editor import applied, offset_of

pytestmark = pytest.mark.asyncio(loop_scope="session")

FILES = {
    "kernel.rs": """\
mod spans;
mod scale;
use scale::{scale as scaled, STEP};
use spans::*;

#[kernel]
#[launch(grid = [cdiv(n, BLOCK)])]
#[tune(BLOCK = [8, 16], key = [n])]
fn k<T: Triton, const BLOCK: i32>(out: T::Pointer<i32>, n: i32) {
    let start = T::program_id(Axis::X) * BLOCK;
    let span = Span { start, length: n };
    let start = start + STEP;
    for i in 0..span.end() {
        let shifted = |by: i32| scaled(i) + by;
        T::store(out + span.start, shifted(start));
    }
    if false { let Span { mut length, .. } = span; length += scale::scale(length); }
}
""",
    "other.rs": "mod scale;\n#[kernel]\nfn other<T: Triton>(out: T::Pointer<i32>) { T::store(out, scale::STEP); }\n",
    "scale.rs": "pub const STEP: i32 = 2;\npub fn scale(n: i32) -> i32 { n * STEP }\n",
    "spans/mod.rs": """\
pub struct Span { pub start: i32, pub length: i32 }
pub struct Line { pub start: i32 }
impl Span {
    pub fn end(&self) -> i32 { self.start + self.length + super::scale::STEP }
}
pub fn unused(line: Line) -> i32 { line.start }
""",
}


@pytest.fixture
def main(edit, tmp_path):
    for name, text in FILES.items():
        write(tmp_path / name, text)
    return edit(FILES["kernel.rs"])


def name_of(uri):
    return next(name for name in FILES if uri.endswith(f"/{name}"))


def marked(location):
    """The file's name, and its text from there on."""
    text = FILES[name := name_of(location.uri)]
    return f"{name}: {text[offset_of(text, location.range.start) :]}"


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("shifted(^start)", "kernel.rs: start = start + STEP"),
        ("= ^start + STEP", "kernel.rs: start = T::program_id"),
        ("scaled(^i)", "kernel.rs: i in 0"),
        ("+ by^;", "kernel.rs: by: i32"),
        ("cdiv(^n,", "kernel.rs: n: i32"),
        ("tune(^BLOCK", "kernel.rs: BLOCK: i32"),
        ("^scaled(i)", "scale.rs: scale(n"),
        ("scale::^scale(length", "scale.rs: scale(n"),
        ("^scale::scale(length", "scale.rs: pub const STEP"),
        ("mod ^spans", "spans/mod.rs: pub struct Span"),
        ("scaled, ^STEP", "scale.rs: STEP: i32"),
        ("= ^Span {", "spans/mod.rs: Span { pub"),
        ("span.^end", "spans/mod.rs: end(&self"),
        ("span.^start", "spans/mod.rs: start: i32, pub length"),
        ("^length: n", "spans/mod.rs: length: i32"),
    ],
)
async def test_definition(main, use, expected):
    assert marked(await main.definition(use)).startswith(expected)


async def test_a_built_in_has_no_definition(main):
    assert await main.definition("T::^store") is None


async def test_references_reach_every_file_that_shares_the_module(main):
    found = await main.references("+ ^STEP")
    assert [name_of(each.uri) for each in found] == ["kernel.rs"] * 2 + [
        "other.rs",
        *["scale.rs"] * 2,
        "spans/mod.rs",
    ]
    assert len(await main.references("+ ^STEP", with_declaration=False)) == 5
    assert [
        main.covered(each.range) for each in await main.references("scale::^scale(") if each.uri == main.uri
    ] == [*("scale", "scaled", "scaled", "scale")]


@pytest.mark.parametrize(
    ("use", "count", "expected"),
    [
        ("+ ^STEP", 6, "super::scale::fresh"),
        ("scale::^scale(length", 3, "use scale::{fresh as scaled"),
        ("^scaled(i)", 2, "use scale::{scale as fresh"),
        ("^BLOCK: i32", 4, "tune(fresh = "),
        ("^n: i32", 4, "key = [fresh]"),
        ("let ^start = T", 3, "Span { start: fresh, length"),
        ("span.^start", 4, "Span { fresh: start, length"),
        ("^length: n", 4, "Span { fresh: mut length, .. }"),
        ("span.^end", 2, "pub fn fresh(&self)"),
        ("= ^Span {", 4, "impl fresh {"),
    ],
)
async def test_rename_changes_the_name_and_not_the_kernel(main, tmp_path, use, count, expected):
    def checked():
        return succeed("check", tmp_path).out

    before, after = checked(), dict(FILES)
    for uri, edits in (await main.rename(use, "fresh")).items():
        after[name] = applied(FILES[name := name_of(uri)], edits)
        write(tmp_path / name, after[name])
    everything = "".join(after.values())
    assert expected in everything
    assert len(re.findall(r"\bfresh\b", everything)) == count
    assert checked() == before


async def test_rename_from_inside_a_module_file(main, edit):
    changes = await edit(FILES["scale.rs"], "scale.rs").rename("const ^STEP", "STRIDE")
    assert sorted(map(name_of, changes)) == sorted(FILES)


@pytest.mark.parametrize(
    ("use", "name", "reason"),
    [
        ("T::^store", "put", "built in"),
        ("mod ^spans", "ranges", "rename the file"),
        ("let ^span", "2x", "not a valid name"),
        ("let ^span", "fn", "not a valid name"),
        ("let ^span", "out", "already means something else"),
        ("^out:", "i", "already means something else"),
        ("+ ^STEP", "BLOCK", "already means something else"),
        ("let ^shifted", "start", "already means something else"),
        ("span.^start", "length", "already has"),
    ],
)
async def test_a_rename_that_would_change_the_meaning_is_refused(main, use, name, reason):
    with pytest.raises(JsonRpcException, match=reason):
        await main.rename(use, name)


async def test_document_symbols(edit, client):
    def outline(symbols):
        return [(each.name, each.kind.name, *outline(each.children or ())) for each in symbols]

    file = edit(f"mod inner {{\n{FILES['spans/mod.rs']}}}\n{FILES['other.rs']}")
    found = await client.text_document_document_symbol_async(types.DocumentSymbolParams(file.id))
    assert outline(found) == [
        (
            *("inner", "Module"),
            ("Span", "Struct", ("start", "Field"), ("length", "Field")),
            ("Line", "Struct", ("start", "Field")),
            ("impl Span", "Object", ("end", "Method")),
            ("unused", "Function"),
        ),
        ("scale", "Module"),
        ("other", "Function"),
    ]
    assert (found[-1].detail, file.covered(found[-1].selection_range)) == ("kernel", "other")
    assert file.covered(found[-1].range).startswith("#[kernel]")


async def test_names_in_the_attributes_of_gradients(edit):
    file = edit(
        """fn slope(x: f32) -> f32 { x }
#[derivative(|x| slope(x))]
fn curve(x: f32) -> f32 { x * x }
#[kernel]
#[differentiable(inputs = [a], outputs = [b])]
fn k<T: Triton>(a: T::Pointer<f32>, b: T::Pointer<f32>) { T::store(b, curve(T::load(a))); }
"""
    )

    async def renamed(use):
        return applied(file.text, (await file.rename(use, "fresh"))[file.uri])

    assert await file.problems() == []
    assert "#[derivative(|x| fresh(x))]" in await renamed("fn ^slope")
    assert "#[derivative(|x| slope(x))]\nfn curve(fresh: f32)" in await renamed("curve(^x")
    assert "inputs = [fresh]" in await renamed("load(^a")
