"""After a syntax error the parser reads on: the other errors are found, and none is made up.

`python -m tests.frontend.test_recovery COUNT` deletes that many more brackets from the project's kernels.
"""

import random
import sys

import numpy as np
import pytest

import teenyc
from teenyc.frontend.crate import make_source
from teenyc.frontend.limits import MAX_ERRORS
from teenyc.frontend.module import Module, read_module
from teenyc.ir.errors import CompileError
from tests.tools import command

SOURCES = sorted(
    path
    for folder in ("examples", "nn", "tests/frontend/kernels")
    for path in (command.ROOT / folder).rglob("*.rs")
)
HEADER = "#[kernel]\nfn k<T: Triton>(out: T::Pointer<i32>, n: i32) {\n"


def errors_in(text, path=None):
    """Each as its line and its message."""
    module = Module(make_source(text, "k.rs", "k.rs"), path, recovers=True)
    found = module.file_errors
    for name in module.kernels:
        try:
            module.check(name, {})
        except CompileError as failure:
            found += failure.diagnostics
    return sorted((each.span.line, each.message) for each in dict.fromkeys(found))


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ("let a = n + 1", "expected `;` or `,`, found `let`"),
        ("let a = n * ;", "expected an expression, found `;`"),
        ("let a =", "not finished"),
        ("let a = n.", "not finished"),
        ("let a = T::", "not finished"),
        ("let a = T::cdiv(n,", "unclosed delimiter `(`"),
        ("let a = T::cdiv(n 2);", "found `2`"),
        ("let a = T::sum(T::zeros::<i32>(&[4));", "unclosed delimiter `[`"),
        ("let a = T::sum(T::zeros::<i32(&[4]));", "found `(`"),
        ("let a = T::cdiv n, 2);", "unexpected closing delimiter `)`"),
        ("let (a, c = (n, n);", "unclosed delimiter `(`"),
        ("let a = if n > 0 { 1 } else { 2;", "unclosed delimiter `{`"),
        ("let a = 0 < n < 8;", "cannot be chained"),
        ("let a = 1x;", "invalid suffix"),
        ("let mut a: = = ) ;", "unexpected closing delimiter `)`"),
        ("let a = 1; assert!(n > 0);", "macros are not supported"),
        ('let a = 1; T::static_print("oh);', "unterminated string"),
        ("let a = 1; for i in 0.. { }", "ranges without an end"),
        ("let a = 1; if n n n { }", "found `n`"),
        ("let a; a = + + ;", "expected an expression, found `+`"),
    ],
)
def test_one_error_for_the_broken_statement_and_one_for_the_next(broken, message):
    text = f'{HEADER}    {broken}\n    let b = wrong;\n    T::store(out, a);\n    T::static_assert(true, "");\n}}\n'
    (first_line, first), second = errors_in(text)
    assert message in first
    assert first_line == 3
    assert second == (4, "cannot find value `wrong` in this scope")


def test_a_statement_that_lacks_only_its_semicolon_is_checked_and_keeps_its_type():
    text = f"{HEADER}    let a = 1.5_f32\n    let b = wrong\n    T::store(out, a);\n}}\n"
    assert [line for line, _ in errors_in(text)] == [3, 4, 4, 5]


def test_a_path_that_stops_at_the_end_of_a_line_is_blamed_there():
    text = f"{HEADER}    let a = n.\n    T::store(out, wrong);\n}}\n"
    assert errors_in(text) == [
        (3, "this statement is not finished"),
        (4, "cannot find value `wrong` in this scope"),
    ]


@pytest.mark.parametrize(
    "header",
    [
        "fn k<T: Triton>(out: T::Pointer<i32> n: i32) {",
        "fn k<T: Triton>(out: T::Pointer<i32, n: i32) {",
        "fn k<T: Triton>(out: T::Pointer<i32>, n i32) {",
        "fn k<T: Triton>(out: T::Pointer<i32>, n: i32 {",
        "fn k<T: Triton> out: T::Pointer<i32>, n: i32) {",
        "fn k<T: Triton(out: T::Pointer<i32>, n: i32) {",
        "fn k<T: Triton>(out: T::Pointer<i32>, n: i32)",
        "fn k<T: Triton>(out: T::Pointer<i32>, n: ) {",
        "fn k<T: Triton>(out: T::Pointer<, n: i32) {",
        "fn k<T: Triton>(out: T::Pointer<i32>, more, n: i32) {",
        "fn k<T: Triton, const B>(out: T::Pointer<i32>, n: i32) {",
        "fn k<T: Triton, const B: i32 = , const C: i32>(out: T::Pointer<i32>, n: i32) {",
    ],
)
def test_a_broken_header_does_not_hide_the_body(header):
    found = errors_in(f"#[kernel]\n{header}\n    let a = wrong;\n    T::store(out, n);\n}}\n")
    assert len(found) == 2
    assert (3, "cannot find value `wrong` in this scope") in found


def test_a_parameter_that_is_left_out_is_not_missed_by_an_attribute():
    text = "#[launch(grid = [n])]\n" + HEADER.replace("n: i32", "n: ") + "}"
    assert errors_in(text) == [(3, "expected a type, found `)`")]


def test_an_item_without_its_semicolon_does_not_swallow_the_next():
    items = "const A: i32 = 1\nconst B: f32 = 2.0;\n"
    found = errors_in(f"{items}{HEADER}    T::store(out, A);\n    T::store(out, B);\n}}\n")
    assert [line for line, _ in found] == [1, 6]
    assert found[1][1] == "mismatched types"


def test_a_helper_s_syntax_error_is_given_once_and_hides_nothing():
    helper = "fn twice(x: i32) -> i32 {\n    let y = x +\n    let z = wrong;\n    y * 2\n}\n"
    found = errors_in(
        f"{helper}{HEADER}    let a = twice(n);\n    let b = twice(2);\n    let c = lost;\n}}\n"
    )
    assert [line for line, _ in found] == [2, 3, 10]


@pytest.mark.parametrize("broken", ["let a = 1\nlet b = 2;", "let a = (1;", "if false { let a = ; }"])
def test_a_mended_kernel_is_never_compiled(broken):
    text = f"{HEADER}{broken}\n}}\n"
    with pytest.raises(CompileError):
        Module(make_source(text, "k.rs", "k.rs"), recovers=True).instantiate("k", {})
    with pytest.raises(CompileError):
        teenyc.loads(text).k[1](np.zeros(1, np.int32), 1)


@pytest.mark.parametrize("flood", ["(", "{", "}", "#[", '"a\n', "let a = n\n"])
def test_it_gives_up_on_a_flood_of_errors(flood):
    with pytest.raises(CompileError) as raised:
        Module(make_source(f"{HEADER}{flood * 501}}}", "k.rs", "k.rs"), recovers=True).check("k", {})
    assert 1 <= len(raised.value.diagnostics) <= MAX_ERRORS


def test_the_command_reports_every_error(tmp_path):
    body = "    let a = n + 1\n    let b = T::cdiv(a, 2;\n    T::store(oot, b);\n}\n"
    result = command.teenyc("check", command.write(tmp_path / "k.rs", HEADER + body))
    assert result.status == 1
    assert "3 errors" in result.out
    assert all(f"k.rs:{line}:" in result.err for line in (3, 4, 5))


def with_one_mark_deleted(rng):
    """A kernel of the project that lacks a `;` or a bracket, and has a wrong name in its last line."""
    while not (module := read_module(path := rng.choice(SOURCES))).kernels:
        pass
    item, text = module.definition(rng.choice(module.kernels)).item, module.source.text
    tokens = [item.file.tokens[index] for index in item.extent]
    lost, end = rng.choice([token for token in tokens[:-1] if token.kind in ";()[]{}"]), tokens[-1].start
    return (
        path,
        f"{text[: lost.start]} {text[lost.start + 1 : end]}    let planted = wrong_name;\n{text[end:]}",
    )


def outcomes(count):
    rng, hidden, made_up = random.Random(0), 0, 0
    for _ in range(count):
        path, text = with_one_mark_deleted(rng)
        messages = [message for _, message in errors_in(text, path)]
        hidden += not any("wrong_name" in message for message in messages)
        made_up += len(messages) > 2
    return hidden, made_up


def test_a_lost_semicolon_or_bracket_hides_no_error_and_makes_none_up():
    assert outcomes(25) == (0, 0)


if __name__ == "__main__":
    print("hid the planted error: {}, made an error up: {}".format(*outcomes(int(sys.argv[1]))))
