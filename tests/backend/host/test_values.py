"""In each language, a lowered expression has the value that `evaluate` gives, and is defined where that is."""

import os
import random
from ctypes import CFUNCTYPE, c_void_p
from pathlib import Path

import numpy as np
from llvmlite import ir

from teenyc.backend.cpu.library.values import I128, ValuePrinter
from teenyc.backend.cpu.library.writing import BASELINES, Writer
from teenyc.backend.cpu.loading import Loaded
from teenyc.backend.cpu.machine_code import object_file
from teenyc.backend.cpu.words import Word
from teenyc.backend.host import c, python
from teenyc.backend.host.program import with_computes
from teenyc.backend.host.rust import values as rust
from teenyc.backend.host.values import Values
from teenyc.ir import expr
from teenyc.ir.dtypes import DTYPES
from teenyc.ir.signature import Param, Signature
from tests.packages.mock_driver import STRICT, build_mock, compiler
from tests.tools.command import run_program, write

TYPES = {name: DTYPES[name] for name in ("i64", "u64", "i32", "u8", "bool")}
SIGNATURE = Signature("k", tuple(Param(name, name, False) for name in TYPES))
EDGES = [
    0,
    1,
    -1,
    2,
    -2,
    7,
    -7,
    16,
    255,
    2**31 - 1,
    2**31,
    -(2**31),
    2**32,
    3037000500,
    2**62,
    2**63 - 1,
    -(2**63),
]
BEYOND = [2**63, 2**64 - 1, -(2**63) - 1, -(2**70)]
ARITY = dict.fromkeys(expr.STRICT_OPERATORS, 2) | {"not": 1, "abs": 1, "i32": 1, "disjoint": 4}
ARITY |= {"and": 3, "or": 2, "if": 3}


def random_expression(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        leaves = [expr.arg(rng.choice([*TYPES])) for _ in range(3)]
        return rng.choice([*leaves, rng.choice(EDGES + BEYOND), rng.randint(-20, 20)])
    if rng.random() < 0.1:
        return ("==", ("%", random_expression(rng, depth - 1), rng.choice([0, 1, 4, -4])), 0)
    head = rng.choice([*ARITY])
    return (head, *(random_expression(rng, depth - 1) for _ in range(ARITY[head])))


def cases(count, row_count):
    rng = random.Random(0)
    numbers = [*EDGES, *BEYOND, *range(-9, 10)]
    rows = [
        [rng.choice([n for n in numbers if n in dtype.range]) for dtype in TYPES.values()]
        for _ in range(row_count)
    ]
    rows += [[-(2**63), 2**63, -1, 0, 1]]
    pairs = [(expr.arg(a), expr.arg(b)) for a in ("i64", "i32", "u8") for b in ("i64", "i32", "u8")]
    expressions = [(head, *[a, b, b, a][:arity]) for head, arity in ARITY.items() for a, b in pairs]
    expressions += [("+", 0, random_expression(rng, 4)) for _ in range(count)]
    return [*expressions, expr.add(*[expr.arg("i32")] * 150)], rows


def lowered(expression):
    """Its statements, and its value, whether it is defined, and whether it holds."""
    values = Values({expr.arg(name): (dtype.min, dtype.max) for name, dtype in TYPES.items()})
    results = (*values.of(expression), values.holds(expression))
    return with_computes([], *results), results


def check(expressions, rows, results):
    undefined = 0
    for expression in expressions:
        for row in rows:
            leaves, (value, is_defined, holds) = (
                dict(zip(map(expr.arg, TYPES), row, strict=True)),
                next(results),
            )
            try:
                expected = expr.evaluate(expression, leaves)
            except expr.Undefined:
                expected, undefined = None, undefined + 1
            assert (value if is_defined else None, holds) == (expected, bool(expected)), (expression, row)
    assert 0.1 < undefined / len(rows) / len(expressions) < 0.7


def test_python():
    def results(expression):
        printer, (statements, outputs) = python.Printer(SIGNATURE), lowered(expression)
        body = [*printer.lines(statements), f"return {python.listed(map(printer.text, outputs))}"]
        lines = ["def f(arg0, arg1, arg2, arg3, arg4):", *python.indented(body)]
        function = python.defined("f", lines, printer.scope, "test")
        return [function(*row) for row in rows]

    expressions, rows = cases(1000, 30)
    check(expressions, rows, (result for each in expressions for result in results(each)))


def test_c(tmp_path):
    def function(number, expression):
        printer, (statements, outputs) = c.Printer(TYPES, c.Images()), lowered(expression)
        shown = ", ".join(f"(long long){printer.text(each)}" for each in outputs)
        return (
            f"static void f{number}(void) {{ EACH_ROW {{\n"
            + "\n".join(printer.lines(statements))
            + f'printf("%lld %lld %lld\\n", {shown}); }} }}\n'
        )

    expressions, rows = cases(100, 30)
    table = ", ".join("{" + ", ".join(f"{value % 2**64}u" for value in row) + "}" for row in rows)
    program = f"""#include <stdint.h>
        #include <stdio.h>
        enum {{ TEENYC_OK, TEENYC_BAD_ARGUMENT, TEENYC_BAD_SCRATCH, TEENYC_DOES_NOT_FIT, TEENYC_SCRATCH_ALIGNMENT }};
        struct CUstream_st;
        #include "{Path(c.__file__).with_name("c_support.c")}"
        #define EACH_ROW for (int i = 0; i < {len(rows)} && (c->values = rows[i]); i++)
        static uint64_t rows[][5] = {{{table}}};
        static Call call, *c = &call;
        {"".join(function(*each) for each in enumerate(expressions))}
        int main(void) {{ {"".join(f"f{number}();" for number in range(len(expressions)))} }}"""
    source = write(tmp_path / "values.c", program)
    run_program(compiler(), *STRICT, "-ftrapv", source, build_mock(tmp_path), "-o", tmp_path / "values")
    check(
        expressions, rows, (map(int, line.split()) for line in run_program(tmp_path / "values").splitlines())
    )


def test_rust(tmp_path):
    """Built with its checks for overflow."""

    def closure(expression):
        printer, (statements, outputs) = rust.ValuePrinter(TYPES), lowered(expression)
        return f"|call| {{ {''.join(printer.binding(each.value) for each in statements)} {printer.array(outputs)} }}"

    expressions, rows = cases(100, 30)
    modules = "".join(
        f'#[path = "{Path(rust.__file__).with_name(name)}.rs"] mod {name};'
        for name in ("types", "plans", "driver")
    )
    program = f"""{modules}
        use plans::*;
        fn main() {{
            let functions: &[fn(&Call) -> [i128; 3]] = &[{", ".join(map(closure, expressions))}];
            let rows: &[[u64; 5]] = &{[[value % 2**64 for value in row] for row in rows]};
            for function in functions {{
                for row in rows {{
                    let [a, b, c] = function(&Call {{ grid: [1; 3], slots: &row.map(scalar) }});
                    println!("{{a}} {{b}} {{c}}");
                }}
            }}
        }}"""
    run_program(
        compiler("rustc"), "--edition=2021", "--out-dir", tmp_path, write(tmp_path / "values.rs", program)
    )
    check(
        expressions, rows, (map(int, line.split()) for line in run_program(tmp_path / "values").splitlines())
    )


def test_llvm():
    def define(module, number, expression):
        code = Writer(module, machine, f"f{number}", 2)
        row, out = code.parameters

        def read(leaf):
            word = row[[*TYPES].index(leaf[1])].value
            return word if TYPES[leaf[1]].is_signed else code.zext(word, I128)

        printer = ValuePrinter(code, read)
        for place, output in enumerate(lowered(expression)[1]):
            out[3 * number + place] = Word(code, printer.of(output))
        code.give()
        return code

    machine, module, (expressions, rows) = os.uname().machine, ir.Module(), cases(100, 30)
    every = Writer(module, machine, "every", 2, is_public=True)
    for each in enumerate(expressions):
        every.run(define(module, *each), *every.parameters)
    every.give()
    code = Loaded(object_file(module, BASELINES[machine]), "every")
    results = np.zeros((len(rows), len(expressions), 3), np.int64)
    for row, out in zip(rows, results, strict=True):
        words = np.array([value % 2**64 for value in row], np.uint64)
        CFUNCTYPE(None, c_void_p, c_void_p)(code.address)(words.ctypes.data, out.ctypes.data)
    check(expressions, rows, iter(results.swapaxes(0, 1).reshape(-1, 3).tolist()))
