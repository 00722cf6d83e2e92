import math
import random
import re
import struct

import pytest

from teenyc.ir.builder import Builder
from teenyc.ir.codes import Code
from teenyc.ir.diagnostics import Source, Span
from teenyc.ir.dtypes import DType
from teenyc.ir.errors import CompileError
from teenyc.ir.nodes import Block, Function, Value
from teenyc.ir.opcodes import Combine, Opcode
from teenyc.ir.text import MAX_DEPTH, print_function
from teenyc.ir.types import BOOL, Type
from tests.ir.samples import EVERY_FORM, kernel, parsed


def test_text_prints_back_as_it_was():
    assert print_function(parsed(EVERY_FORM)[0]) == EVERY_FORM


@pytest.mark.parametrize("dtype", DType)
def test_every_dtype_is_read_in_every_kind_of_type(dtype):
    text = (
        f"teenyc-ir 1\nkernel k(%p: ptr<{dtype}>, %ps: ptrs<{dtype}>, %xs: list<{dtype}>, %x: {dtype}) {{\n"
        f"  %0: {dtype}[2x4] = broadcast %x\n  %1: ptr<{dtype}>[8] = broadcast %p\n}}\n"
    )
    assert print_function(parsed(text)[0]) == text


def test_parsing_gives_names_spans_and_enums():
    (function,) = parsed(EVERY_FORM)
    ops = function.body.ops
    assert (function.name, ops[1].result.name, ops[3].regions[0].args[1].name) == (
        "sum of rows",
        "é 1",
        "total",
    )
    assert ops[1].span == Span(Source("my dir/a:b.rs", ""), 3, 9, 3, 14)
    assert ops[2].span is None
    assert ops[-1].attrs["kind"] is Combine.ADD


def test_spans_can_be_left_out():
    assert print_function(parsed(EVERY_FORM)[0], spans=False) == re.sub(r"  @ .*", "", EVERY_FORM)


def test_comments_crlf_tabs_and_several_functions():
    text = f"\ufeff// première\n{EVERY_FORM}\n// second\n{EVERY_FORM}".replace("\n  ", "\n\t").replace(
        "\n", "\r\n"
    )
    assert [print_function(function) for function in parsed(text)] == [EVERY_FORM] * 2


@pytest.mark.parametrize(
    "number", [math.nan, -math.nan, math.inf, -math.inf, -0.0, 5e-324, 0.1, 1e308, 2.0**64]
)
def test_floats_keep_their_bits(number):
    function = Function("k", Block())
    Builder(function.body).const(number, Type(DType.F64))
    found = parsed(print_function(function))[0].body.ops[0].attrs["value"]
    assert struct.pack("d", found) == struct.pack("d", number)


@pytest.mark.parametrize("text", ["true", "add", "nan", "inf", "7", "a.1", "yield", 'é\0\n"\\ // @ 😀\u2028'])
def test_any_string_is_a_name_a_message_or_a_file(text):
    span = Span(Source(text, text), 1, 2, 3, 4)
    function = Function(text, Block([Value(BOOL, name=text)]), span)
    Builder(function.body).emit(Opcode.ASSERT, function.params, message=text)
    (found,) = parsed(print_function(function))
    assert (found.name, found.params[0].name, found.body.ops[0].attrs["message"]) == (text, text, text)
    assert found.span == span


def refusal(parse, text):
    with pytest.raises(CompileError) as caught:
        parse(text)
    (diagnostic,) = caught.value.diagnostics
    assert diagnostic.code is Code.MALFORMED_IR
    return f"{diagnostic.span}: {diagnostic.message}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "1:1: expected the header `teenyc-ir 1`, found the end of the text"),
        ("teenyc-ir 2\nwho knows", "1:11: this IR has version 2, and this teenyc reads version 1"),
        ("teenyc-ir 1\nkernel k() {", "2:13: expected an op or `}`, found the end of the text"),
        ("teenyc-ir 1\nkernel k(%a: i33) {\n}", "2:14: `i33` is no type"),
        ("teenyc-ir 1\nkernel k(%a: i32, %a: i32) {\n}", "2:19: `%a` is defined twice"),
    ],
)
def test_malformed_files(text, expected):
    assert refusal(parsed, text) == f"k.ir:{expected}"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("barier", "3:3: unknown op `barier`"),
        ("assume %d", "3:10: `%d` is not defined"),
        ('assert %c message="\\q"', "3:21: this string has a bad escape"),
        ("%0: i32 = const value=1 value=2", "3:27: `value` is given twice"),
        (f"%0: f32 = const value={'9' * 5000}", "3:25: expected an attribute's value"),
        ("assume %n  @ rows.rs:70:1-2", "3:3: invalid `assume`: needs a condition"),
        ("%0: i8 = const value=128", "3:12: invalid `const`: 128 is no i8"),
        ("%0: i64 = add %n, %n", "3:13: invalid `add`: it gives (i32), not (i64)"),
        ("%0: i32 = add %0, %n", "3:13: invalid `add`: it uses a value that is not in scope"),
        ("%0: i32[0] = arange start=0", "3:16: invalid `arange`: i32[0] is empty"),
        ("%0: i32 = program_id axis=3", "3:13: invalid `program_id`: axis 3 is out of range"),
        ("%0: i32 = program_id", "3:13: invalid `program_id`: needs the attribute `axis`"),
        ("%0: i32 = atomic %x, %n, %c kind=mul", "3:13: invalid `atomic`: `kind` cannot be 'mul'"),
        ("store %x, %c, %n", "3:3: invalid `store`: needs i32 and bool after its pointers"),
        ("if %c {\n%0: bool = not %c\n} else {\n}\nassume %0", "7:3: invalid `assume`: it uses a value"),
        ("%0: i32 = if %c {\nyield %n\n} else {\n}", "3:13: invalid `if`: a region yields the wrong types"),
        ("for %n, %n {\n}", "3:3: invalid `for`: a region's arguments have the wrong types"),
        ("yield %n", "2:8: invalid kernel `k`: it cannot yield"),
    ],
    ids=lambda text: text[:30],
)
def test_errors_point_into_the_ir_text(body, expected):
    assert refusal(kernel, body).startswith(f"k.ir:{expected}")


def test_nesting_has_a_limit():
    def nested(depth):
        return "if %c {\n" * depth + "} else {\n}\n" * depth

    assert print_function(kernel(nested(MAX_DEPTH))).count("if %c") == MAX_DEPTH
    assert f"nest more than {MAX_DEPTH} deep" in refusal(kernel, nested(5000))


def test_every_mutant_parses_or_gets_a_diagnostic():
    rng, tokens = random.Random(0), re.findall(r"[%\w.]+|\s+|.", EVERY_FORM)
    vocabulary = [*tokens, *Opcode, "-1", "0", "[]", "nan", "true"]
    refused = 0
    for _ in range(1500):
        mutant = tokens[:]
        place = rng.randrange(len(tokens))
        mutant[place : place + rng.randrange(3)] = rng.choices(vocabulary, k=rng.randrange(2))
        try:
            printed = print_function(parsed("".join(mutant))[0])
        except CompileError as error:
            assert error.diagnostics[0].span.source.name == "k.ir"
            refused += 1
        else:
            assert print_function(parsed(printed)[0]) == printed
    assert 500 < refused < 1400
