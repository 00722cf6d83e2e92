"""docs/ops.md and docs/errors.md are generated here, and the language page's example is compiled."""

import re
import sys
from itertools import groupby
from pathlib import Path

import numpy as np

import teenyc
from teenyc.frontend import limits
from teenyc.frontend.ops import METHODS, OPS, STATIC_METHODS
from teenyc.frontend.structure_methods import STRUCTURE_METHODS
from teenyc.frontend.values import ENUMS
from teenyc.ir.codes import Code
from teenyc.ir.types import MAX_ELEMENTS
from tests.agreement import assert_agrees
from tests.frontend.expected_files import assert_current

DOCS = Path(__file__).parents[2] / "docs"
GENERATED = "<!-- Generated from {}. To update: TEENYC_BLESS=1 pytest tests/frontend/test_docs.py -->"

OPS_INTRODUCTION = """\
# Ops

Ops are called as `T::name(..)`. The [language page](language.md) has the types and the broadcasting rules.

- `Tensor<E>` takes a scalar too, and the tensors of one call broadcast against each other.
- `const` marks an argument that must be known while compiling. So must every `Option`, enum and string.
- A trailing argument with `= value` may be left out.
- `A | B` takes either type, and `(..)` is a tuple.
- A negative axis counts from the last.
- `Float` is f16, bf16, f32, f64 and [fp8](language.md#fp8). `Int` is i8 to i64 and u8 to u64. `Num` is both.
  `Dtype` adds `bool`, and pointers in the ops that only move elements.
"""
ERRORS_INTRODUCTION = """\
# Errors and warnings

Each diagnostic has a code, whose number and meaning never change. Diagnostics go to stderr in rustc's layout.

Errors in the E04 group can depend on the values of consts, so `teenyc check` holds one back if it may come from a
const that you did not give. If several kernels have the same problem, it is reported once, with their number and the
first few names. So the command prints its diagnostics only after it has seen every kernel.

`--message-format json` gives rustc's JSON form instead, with each diagnostic by itself as soon as it is found. Its
offsets count the bytes of the file as it is saved, and each "did you mean" also comes as a replacement that an editor
can apply.
"""
CODE_GROUPS = {
    "E00": "Input and output",
    "E01": "Syntax",
    "E02": "Names",
    "E03": "Types",
    "E04": "Shapes and constants",
    "E05": "IR, targets and packages",
    "E06": "Gradients",
    "W00": "Warnings",
}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def builtin_table(builtins):
    return table(["Signature", "Meaning"], [[f"`{builtin.signature}`", builtin.doc] for builtin in builtins])


def topic(builtin):
    """The docstring of the module that lowers it."""
    return sys.modules[getattr(builtin.lower, "func", builtin.lower).__module__].__doc__.rstrip(".")


def test_the_op_reference_is_current():
    sections = {title: builtin_table(ops) for title, ops in groupby(OPS.values(), topic)}
    others = ", ".join(f"`{name}`" for name in STRUCTURE_METHODS)
    sections["Methods"] = (
        "Those that Rust's scalars have keep Rust's meaning, and work on tensors too. They may also be called as "
        f"`f32::max(a, b)`.\n\n{builtin_table(METHODS.values())}\n"
        f"Values, ranges, arrays and options also have these, as in Rust: {others}.\n"
    )
    sections["Functions of a scalar type"] = "Called as `E::name(..)`.\n\n" + builtin_table(
        STATIC_METHODS.values()
    )
    sections["Enums"] = table(
        ["Enum", "Variants"], [[f"`{name}`", ", ".join(each)] for name, each in ENUMS.items()]
    )
    parts = [
        GENERATED.format("frontend/ops/"),
        OPS_INTRODUCTION,
        *(f"## {t}\n\n{text}" for t, text in sections.items()),
    ]
    assert all(f"`{name}" in "".join(parts) for name in OPS)
    assert_current(DOCS / "ops.md", "\n".join(parts))


def test_the_error_codes_are_current():
    parts = [GENERATED.format("ir/codes.py"), ERRORS_INTRODUCTION]
    for prefix, codes in groupby(sorted(Code, key=lambda code: code.number), lambda code: code.number[:3]):
        rows = [[code.number, code.meaning] for code in codes]
        parts.append(f"## {CODE_GROUPS[prefix]}\n\n{table(['Code', 'Meaning'], rows)}")
    assert_current(DOCS / "errors.md", "\n".join(parts))


def test_the_language_page_states_the_limits():
    stated = (DOCS / "language.md").read_text().partition("## Limits")[2]
    numbers = [MAX_ELEMENTS, limits.MAX_RANK, limits.MAX_FILES, limits.MAX_NESTING, limits.MAX_EXPRESSIONS]
    for number in (*numbers, limits.MAX_TOKENS, limits.MAX_OPS, limits.MAX_AGGREGATE, limits.MAX_ERRORS):
        assert f"| {number:,} |" in stated
    assert f"| {limits.MAX_FILE_BYTES >> 20} MiB |" in stated


def test_the_language_page_example_runs(launch):
    source = re.search(r"```rust\n(.*?)```", (DOCS / "language.md").read_text(), re.DOTALL)[1]
    x, y = np.random.default_rng(0).normal(size=(3, 300)).astype(np.float32), np.zeros(3, np.float32)
    launch(teenyc.loads(source).row_norms, 3, x, y, 3, 300)
    assert_agrees(y, np.linalg.norm(x.astype(np.float64), axis=1))
