"""Input past a limit is refused by name, and input just within it compiles."""

import pytest

from teenyc.frontend import limits
from teenyc.frontend.module import read_module
from teenyc.ir.codes import Code
from teenyc.ir.errors import CompileError
from teenyc.ir.opcodes import Opcode
from tests.frontend.helpers import errors_of, in_kernel, lower, ops_of

DEEP = 5000
DOUBLING = "fn f0(x: i32) -> i32 { BODY }" + "".join(
    f"fn f{i + 1}(x: i32) -> i32 {{ f{i}(f{i}(x)) }}" for i in range(30)
)
CHAIN = "fn f0() {}" + "".join(f"fn f{i + 1}() {{ f{i}() }}" for i in range(200))

TOO_MUCH = {
    "parentheses": (in_kernel("(" * DEEP + "n" + ")" * DEEP + ";"), "nested"),
    "blocks": (in_kernel("if n > 0 {" * DEEP + "}" * DEEP), "nested"),
    "prefixes": (in_kernel("-" * DEEP + "n;"), "nested"),
    "methods": (in_kernel("n" + ".abs()" * DEEP + ";"), "nested"),
    "types": (in_kernel("let a: " + "Option<" * DEEP + "i32" + ">" * DEEP + " = None;"), "nested"),
    "modules": ("mod a {" * DEEP + "}" * DEEP, "nested"),
    "cfg": ("#[cfg(" + "not(" * DEEP + "a" + ")" * DEEP + ")] fn f() {}", "nested"),
    "calls": (in_kernel("f200();", CHAIN), "nested"),
    "inlined expressions": (in_kernel("f30(n);", DOUBLING.replace("BODY", "x;" * 200 + "x")), "expressions"),
    "inlined ops": (in_kernel("f30(n);", DOUBLING.replace("BODY", "T::randint(1, x, 64)")), "operations"),
    "tuples": (in_kernel("let a = n;" + "let a = (a, a);" * 50), "values"),
    "arrays": (in_kernel("[0; 2_000_000_000];"), "values"),
    "tokens": (in_kernel("n;" * limits.MAX_TOKENS), "tokens"),
    "file": ("// " + "x" * limits.MAX_FILE_BYTES, "MiB"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_past_a_limit(name):
    source, word = TOO_MUCH[name]
    (diagnostic,) = errors_of(source)
    assert diagnostic.code is Code.LIMIT and word in diagnostic.message and "limit of" in diagnostic.message


def test_a_broadcast_past_the_limit_on_elements():
    body = "T::expand_dims(T::arange(0, 512), 1) + T::arange(0, 512);"
    assert [diagnostic.code for diagnostic in errors_of(in_kernel(body))] == [Code.TENSOR_TOO_LARGE]


def test_too_many_module_files(tmp_path):
    count = limits.MAX_FILES
    for index in range(count):
        (tmp_path / f"m{index}.rs").write_text("pub const A: i32 = 1;")
    (tmp_path / "main.rs").write_text(
        in_kernel(f"m{count - 1}::A;", "".join(f"mod m{i};" for i in range(count)))
    )
    with pytest.raises(CompileError, match="module files than the limit"):
        read_module(tmp_path / "main.rs").check("k", {})


def test_errors_stop_at_their_limit():
    assert len(errors_of(in_kernel("unknown;" * 500))) == limits.MAX_ERRORS


def test_loops_nest_up_to_the_limit():
    depth = limits.MAX_NESTING - 2
    function = lower(in_kernel("for i in 0..n {" * depth + "T::store(out, i);" + "}" * depth))
    assert len(ops_of(function, Opcode.FOR)) == depth


def test_a_long_sum_is_not_nesting():
    function = lower(in_kernel("T::store(out, n" + " + n" * 2000 + ");"))
    assert len(ops_of(function, Opcode.ADD)) == 2000
