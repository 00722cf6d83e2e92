import asyncio

import pytest
from lsprotocol import types

from tests.tools.command import SCALE, write
from tests.tools.lsp.editor import applied, published

pytestmark = pytest.mark.asyncio(loop_scope="session")

RACE = """\
#[kernel]
fn bump<T: Triton>(total: T::Pointer<i32>) {
    let own = T::program_id(Axis::X);
    T::store(total, T::load(total) + own);
}
"""
CALLER = """\
mod helpers;
#[kernel]
fn k<T: Triton>(out: T::Pointer<i32>, n: i32) {
    T::store(out, helpers::twice(n));
}
"""
HELPERS = "pub fn twice(x: i32) -> i32 {\n    x * 2\n}\n"


async def test_errors_follow_the_unsaved_text(edit, tmp_path):
    write(tmp_path / "kernel.rs", "what is on the disk (")
    file = edit(SCALE)
    assert await file.problems() == []
    file.replace("value * factor", "valeu * factor")
    assert await file.problems() == [("E0201", "valeu")]
    file.replace("/// Multiplies", "\n\n/// Multiplies")
    assert await file.problems() == [("E0201", "valeu")]
    file.replace("valeu", "value")
    assert await file.problems() == []


async def test_the_race_warning_points_at_the_store_and_the_load(edit):
    file = edit(RACE)
    (warning,) = await file.diagnostics()
    assert (warning.code, warning.severity) == ("W0001", types.DiagnosticSeverity.Warning)
    assert file.covered(warning.range).startswith("T::store(total")
    assert [file.covered(each.location.range) for each in warning.related_information] == ["T::load(total)"]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("factor, Some", "facter, Some"),
        ("T::arange", "T::arrange"),
        ("x.add_offsets", "x.add_offset"),
        ("D: Float", "D: Flaot + Num"),
    ],
)
async def test_a_quick_fix_mends_a_misspelt_name(edit, client, right, wrong):
    file = edit(SCALE.replace(right, wrong))
    (problem,) = await file.diagnostics()
    (fix,) = await client.text_document_code_action_async(
        types.CodeActionParams(file.id, problem.range, types.CodeActionContext([problem]))
    )
    assert applied(file.text, fix.edit.changes[file.uri]).replace(" + Num", "") == SCALE


async def test_a_kernel_is_checked_again_when_what_it_depends_on_changes(edit):
    items = "use Axis::X as ALONG;\nconst ONE: i32 = 1;\nfn one() -> i32 { ONE }\n"
    file = edit(items + SCALE.replace("Axis::X) * BLOCK", "ALONG) * BLOCK * one()"))
    for right, wrong in [
        ("ONE: i32 = 1", "ONE: f32 = 1.0"),
        ("Axis::X as", "MemSem::Relaxed as"),
        ("fn one", "fn on"),
    ]:
        assert await file.problems() == []
        file.replace(right, wrong)
        assert len(await file.problems()) == 1
        file.replace(wrong, right)


async def test_a_missing_semicolon_and_bracket_hide_no_other_error(edit):
    file = edit(
        SCALE.replace("BLOCK;", "BLOCK").replace("lt(n)));", "lt(n));", 1).replace("* factor", "* wrong")
    )
    assert [code for code, _ in await file.problems()] == ["E0101", "E0102", "E0201"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["LF", "CRLF", "CR"])
async def test_positions_with_text_that_is_not_ascii(edit, line_end):
    text = SCALE.replace(
        "/// Multiplies by `factor`.", "\ufeff/* \f \u2028 😀 */ const A: i32 = 1; const Ä: i32 = A;"
    )
    file = edit(text.replace("let value", "/* 😀é */ let größe").replace("\n", line_end))
    assert await file.problems() == [("E0201", "value")]
    file.replace("value * factor", "/* 😀 */ größe * wröng")
    assert await file.problems() == [("E0201", "wröng")]
    assert "größe: f32[BLOCK]" in await file.hover("größ^e *")
    assert "größe«: f32[BLOCK]» =" in await file.with_hints()
    assert file.covered((await file.definition("= ^A;")).range) == "A"
    assert applied(file.text, (await file.rename("^größe", "v"))[file.uri]) == file.text.replace("größe", "v")


async def test_an_unsaved_module_file_counts_for_the_kernels_that_use_it(edit, tmp_path):
    write(tmp_path / "helpers.rs", HELPERS)
    caller, helpers = edit(CALLER), edit(HELPERS, "helpers.rs")
    assert await caller.problems() == []
    helpers.replace("x * 2", "y * 2")
    assert await helpers.problems() == [("E0201", "y")]
    assert await caller.problems(until=bool) == [("E0201", "helpers::twice(n)")]
    helpers.close()
    assert await caller.problems(until=lambda found: not found) == []


async def test_a_module_file_is_checked_by_a_kernel_file_that_is_not_open(edit, tmp_path):
    write(tmp_path / "kernel.rs", CALLER)
    assert await edit(HELPERS.replace("* 2", "* 2.0"), "helpers.rs").problems() == [("E0301", "2.0")]


async def test_a_module_file_that_changes_on_the_disk(edit, client, tmp_path):
    path = write(tmp_path / "helpers.rs", HELPERS.replace("* 2", "* two"))
    caller = edit(CALLER)
    (problem,) = await published(client, path.as_uri(), lambda params: params.diagnostics)
    assert problem.range.start == types.Position(1, 8)
    write(path, HELPERS)
    change = types.FileEvent(path.as_uri(), types.FileChangeType.Changed)
    client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([change]))
    await published(client, path.as_uri(), lambda params: not params.diagnostics)
    assert await caller.problems() == []


async def test_a_helper_that_nothing_calls_yet_has_its_names_checked(edit):
    file = edit(
        SCALE
        + "fn new<T: Triton>(x: T::Tensor<f32>) -> T::Tensor<f32> { T::expp(x) }\nfn host() { vec![1]; }"
    )
    assert await file.problems() == [("W0006", "expp")]


async def test_a_file_that_cannot_be_read_at_all_says_why(edit):
    file = edit("\0" + SCALE)
    assert "binary file" in (await file.diagnostics())[0].message
    assert await file.hover("^value") is None


async def test_stale_requests_are_dropped(edit, client):
    file = edit("".join(SCALE.replace("scale", f"scale_{index}") for index in range(20)))
    asked = []
    for _ in range(30):
        params = types.HoverParams(file.id, file.at("^value"))
        asked.append(asyncio.wrap_future(client.protocol.send_request(types.TEXT_DOCUMENT_HOVER, params)))
        file.replace("#[kernel]", "#[kernel] ")
    answers = await asyncio.gather(*asked, return_exceptions=True)
    assert {each.code for each in answers if not isinstance(each, types.Hover)} == {
        types.LSPErrorCodes.ContentModified
    }
    assert "f32[BLOCK]" in await file.hover("^value")
