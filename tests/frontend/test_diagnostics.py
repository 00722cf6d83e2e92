"""Each file in diagnostics/ is checked, and the output compared with the `.stderr` file beside it.

A `//~ CODE` comment marks each faulty line, so that blessing a wrong output still fails.
A line `// -D NAME=VALUE` gives a generic its value.
"""

import json
import re
from pathlib import Path

import pytest

from teenyc.frontend.module import read_module
from teenyc.ir.codes import Code
from teenyc.ir.diagnostics import Diagnostic, Source, Span
from teenyc.ir.errors import CompileError
from teenyc.ir.render import render, render_json
from tests.frontend.expected_files import assert_current
from tests.frontend.helpers import errors_of, in_kernel

FOLDER = Path(__file__).with_name("diagnostics")
CASES = sorted(FOLDER.glob("*.rs"))


def diagnostics_of(path):
    defines = re.findall(r"^// -D (\w+)=(\w+)", path.read_text(), re.MULTILINE)
    bindings = {name: int(value) if value.isdigit() else value for name, value in defines}
    try:
        module = read_module(path, recovers=True)
    except CompileError as failure:
        return list(failure.diagnostics)
    found = module.file_errors
    for name in module.kernels:
        try:
            module.check(name, bindings)
        except CompileError as failure:
            found += failure.diagnostics
    return list(dict.fromkeys(found))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_output(path, monkeypatch):
    monkeypatch.chdir(FOLDER)
    found = diagnostics_of(Path(path.name))
    lines = enumerate(path.read_text().split("\n"), 1)
    marked = [(number, code) for number, line in lines for code in re.findall(r"//~ (E\d+)", line)]
    assert sorted((d.span.line, d.code.number) for d in found) == marked
    assert_current(path.with_suffix(".stderr"), "\n".join(map(render, found)))


def test_every_frontend_code_has_a_case():
    shown = {code for path in CASES for code in re.findall(r"//~ (E\d+)", path.read_text())}
    expected = {code.number for code in Code if "E0100" < code.number < "E0500"}
    assert expected - shown == {Code.NO_KERNEL.number}  # It has no line to mark: see test_files.py.


def test_json_has_rustc_fields_and_byte_offsets():
    source = in_kernel("/* é */ let y = oot;")
    (diagnostic,) = errors_of(source)
    line = render_json(diagnostic)
    data = json.loads(line)
    (span,) = data["spans"]
    assert "\n" not in line
    assert (data["level"], data["code"]["code"], data["rendered"]) == ("error", "E0201", render(diagnostic))
    assert source.encode()[span["byte_start"] : span["byte_end"]] == b"oot"
    assert (
        source.split("\n")[span["line_start"] - 1][span["column_start"] - 1 : span["column_end"] - 1] == "oot"
    )
    assert [(child["level"], child["message"]) for child in data["children"]] == [
        ("help", "did you mean `out`?")
    ]


def test_colour_adds_only_escapes():
    (diagnostic,) = errors_of(in_kernel("let y = nn;"))
    coloured = render(diagnostic, color=True)
    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[0-9;]*m", "", coloured) == render(diagnostic)


def test_without_source_text_only_the_position_shows():
    diagnostic = Diagnostic(Code.MALFORMED_IR, "bad", Span(Source("a.rs", "a.rs"), 3, 7, 3, 9))
    assert render(diagnostic) == "error[E0501]: bad\n --> a.rs:3:7\n"


def test_a_long_line_is_cut_around_the_carets():
    (diagnostic,) = errors_of(in_kernel("let a = 1; " * 100 + "nn; " + "let a = 1; " * 100))
    text, carets = render(diagnostic).split("\n")[3:5]
    assert len(text) < 200
    assert text[carets.index("^") :].startswith("nn;")


def test_control_characters_in_the_source_do_not_reach_the_terminal():
    (diagnostic,) = errors_of(in_kernel("/* \x1b[2J */ nn;"))
    assert "\x1b" not in render(diagnostic)
