"""Whatever is done to a kernel's tokens, it compiles or gets a diagnostic at a place in the source.

`python -m tests.frontend.test_mutants COUNT` tries more.
"""

import random
import re
import sys
from pathlib import Path

import pytest

from teenyc.frontend.lexer import TokenFile
from teenyc.frontend.module import parse_module
from teenyc.ir.codes import Code
from teenyc.ir.diagnostics import Source
from teenyc.ir.errors import CompileError
from teenyc.ir.render import render, render_json

SEEDS = sorted(Path(__file__).with_name("kernels").glob("*.rs"))
STRANGERS = re.findall(
    r"\S+",
    """0 -1 3 1.5 1e999 99999999999999999999 true () _ None f64 bool u64 bf16 return break loop{} 'a
    "text" .. ..= => :: # ! ? | || & * as mut fn const é \\ &[] Some(1) T::arange(0,2) T::Pointer<f32>""",
)


def mutate(tokens, rng):
    words = [token.text + " " * (not token.kind.endswith("_START")) for token in tokens]
    # Most changes to punctuation stop at the parser, and like for like gets furthest.
    (at,) = rng.choices(
        range(len(tokens)), [{"NAME": 6, "NUMBER": 20}.get(token.kind, 1) for token in tokens]
    )
    alike = [token.text for token in tokens if token.kind == tokens[at].kind]
    operators = ["+", "-", "*", "/", "%", "<", "==", "&&", "<<", "^", "=", "+="]
    peers = alike if tokens[at].kind.isupper() else operators
    replacements = ["", words[at] * 2, rng.choice(words), *rng.sample(STRANGERS, 3), *rng.choices(peers, k=6)]
    words[at] = f" {rng.choice(replacements)} "
    return "".join(words)


def outcome(source):
    try:
        module = parse_module(source)
        for name in module.kernels:
            assert all("^" in render(each) for each in module.file_warnings + module.kernel_warnings(name)), (
                source
            )
            module.check(name, {})
    except CompileError as failure:
        for diagnostic in failure.diagnostics:
            assert diagnostic.code is not Code.MALFORMED_IR, source
            assert "^" in render(diagnostic) and render_json(diagnostic), source
        return failure.diagnostics[0].code.number[:3]
    return "compiles"


@pytest.mark.parametrize("path", SEEDS, ids=lambda path: path.stem)
def test_each_mutant_compiles_or_gets_a_diagnostic(path, count=80):
    source, rng = path.read_text(), random.Random(path.stem)
    assert outcome(source) == "compiles"
    tokens = TokenFile(Source("seed", "seed", source)).tokens[:-1]
    outcomes = {outcome(mutate(tokens, rng)) for _ in range(count)}
    assert outcomes >= {"compiles", "E01", "E02", "E03", "E04"}


if __name__ == "__main__":
    for seed in SEEDS:
        test_each_mutant_compiles_or_gets_a_diagnostic(seed, int(sys.argv[1]))
