"""What `check` refuses for every GPU is what the backend cannot compile."""

import pytest

from teenyc.ir.dtypes import DType
from teenyc.ir.gpu_support import gpu_refusals
from tests.frontend.helpers import lower

# From the PTX manual's `atom`: never 8 bits. With 16, `cas` can stand in for the rest.
NARROW = {"i8": "", "u8": "", "bool": ""}


def refusals(statement, dtype="f32"):
    function = lower(f"#[kernel] fn k<T: Triton>(p: T::Pointer<{dtype}>, x: {dtype}) {{ {statement} }}")
    return [each.message for each in gpu_refusals(function)]


@pytest.mark.parametrize("dtype", [each for each in DType if not each.is_fp8], ids=str)
def test_atomics(dtype):
    kinds = (
        ["xchg", "cas"]
        + ["add", "max", "min"] * (dtype is not DType.BOOL)
        + ["and", "or", "xor"] * dtype.is_int
    )
    calls = [f"T::atomic_{kind}(p, x{', x' * (kind == 'cas')});" for kind in kinds]
    missing = [kind for kind in kinds if kind not in NARROW.get(str(dtype), kind).split()]
    assert refusals("".join(calls), dtype) == [
        f"the GPU has no `atomic_{kind}` for {dtype}" for kind in missing
    ]


@pytest.mark.parametrize(
    ("text", "constraints", "operand", "said"),
    [
        ("mov.b32 $0, $1; // $$5", "=f, f,~{memory}", "x", []),
        ("neg.f32 $0, $0;", "=r,0", "x", []),
        ("mov.b32 $0, $1;", "=r,n", "1", []),
        ("mov.b32 $0, $1;", "=r,n", "x", ["the constraint `n` needs a constant operand"]),
        ("mov.b32 $0, $1;", "=v,v", "x", ["the GPU has no constraint `=v`"]),
        ("mov.b32 $0, $1;", "f,=f", "x", ["an output's constraint follows an input's"]),
        ("mov.b32 $0, $2;", "=f,f", "x", ["the assembly names `$2`, which has no constraint"]),
    ],
)
def test_inline_assembly(text, constraints, operand, said):
    call = f'T::inline_asm_elementwise::<f32>("{text}", "{constraints}", true, 1, {operand})'
    assert refusals(f"T::store(p, {call});") == said
