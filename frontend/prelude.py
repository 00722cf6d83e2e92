"""The names that need no definition: types, constants, enums and built-in functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from enum import Enum

from ..ir.diagnostics import Source
from ..ir.dtypes import FLOAT_FORMATS, DType
from ..ir.scalars import largest, round_float
from .items import scan_items
from .lexer import TokenFile
from .literals import SCALAR_TYPES
from .namespaces import Definition, Namespace
from .ops import METHODS, OPS, STATIC_METHODS
from .source_types import TRITON, ConstArgument, Ty, scalar_type
from .values import ENUMS, NONE, Group, Helper, Intrinsic, Variant


class Wrapper(Enum):
    """A built-in that is called on one value."""

    SOME = "Some"
    POINTER = "LlvmPointer"
    """Converts an entry point's raw pointer to a kernel's pointer. In teenyc those are the same thing."""


Meaning = Definition | Ty | ConstArgument | Variant | Group | Helper | Intrinsic | Wrapper

_MATH_CONSTANTS = {
    "PI": math.pi,
    "TAU": math.tau,
    "E": math.e,
    **{f"FRAC_PI_{n}": math.pi / n for n in (2, 4, 8)},
    "FRAC_PI_3": 1.0471975511965979,
    "FRAC_PI_6": 0.5235987755982989,
    "FRAC_1_PI": 1 / math.pi,
    "FRAC_2_PI": 2 / math.pi,
    "FRAC_2_SQRT_PI": 2 / math.sqrt(math.pi),
    "SQRT_2": math.sqrt(2),
    "FRAC_1_SQRT_2": math.sqrt(0.5),
    "LN_2": math.log(2),
    "LN_10": math.log(10),
    "LOG2_E": math.log2(math.e),
    "LOG2_10": math.log2(10),
    "LOG10_E": math.log10(math.e),
    "LOG10_2": math.log10(2),
}
_TRITON_TYPES = {
    "Tensor": Ty("Tensor"),
    "Pointer": Ty("Pointer"),
    "I32Tensor": Ty("Tensor", (scalar_type(DType.I32),)),
    "BoolTensor": Ty("Tensor", (scalar_type(DType.BOOL),)),
}
_STRUCTS = """\
pub struct Tile<T: Triton, E: Dtype> {
    pub tensor: T::Tensor<E>,
    pub mask: Option<T::BoolTensor>,
}
pub struct PhantomData<X>;
"""


def _built_in_structs() -> dict[str, Meaning]:
    file, namespace = TokenFile(Source("<built-in>", "<built-in>", _STRUCTS)), Namespace(None)
    items = scan_items(file, range(len(file.tokens) - 1))
    return {item.name: Ty("struct", struct=Definition(item, namespace)) for item in items}


PRELUDE: dict[str, Meaning] = {
    **_built_in_structs(),
    **{name: scalar_type(dtype) for name, dtype in SCALAR_TYPES.items()},
    **{name: Ty(name) for name in (*ENUMS, "Option", "fn", "_")},
    **dict.fromkeys(["T", "Triton", "LlvmTriton"], TRITON),
    "str": Ty("&str"),
    **{wrapper.value: wrapper for wrapper in Wrapper},
    "None": NONE,
    "min": Intrinsic(METHODS["min"]),
    "max": Intrinsic(METHODS["max"]),
}


def _constants_of(dtype: DType) -> dict[str, ConstArgument]:
    if dtype is DType.BOOL:
        return {}
    numbers: dict[str, int | float] = {"ZERO": 0, "ONE": 1, "MIN": dtype.min, "MAX": dtype.max}
    if dtype.is_float:
        digits, lowest, _ = FLOAT_FORMATS[dtype]
        numbers |= {
            "MIN": -largest(dtype),
            "MAX": largest(dtype),
            "EPSILON": math.ldexp(1.0, 1 - digits),
            "MIN_POSITIVE": math.ldexp(1.0, lowest),
        }
        numbers |= {"INFINITY": math.inf, "NEG_INFINITY": -math.inf, "NAN": math.nan}
    return {name: ConstArgument(number, dtype) for name, number in numbers.items()}


@functools.lru_cache
def members_of(owner: Ty, is_generic: bool) -> dict[str, Meaning]:
    if owner == TRITON:
        return TRITON_MEMBERS
    if owner.name in ENUMS:
        return {name: Variant(owner.name, name) for name in ENUMS[owner.name]}
    if owner.name == "Option":
        return {name: PRELUDE[name] for name in ("Some", "None")}
    if owner.name == "consts" and (dtype := owner.arguments[0].dtype):
        return {
            name: ConstArgument(round_float(number, dtype), dtype) for name, number in _MATH_CONSTANTS.items()
        }
    if owner.name.startswith("?"):  # A generic that could be any type.
        return members_of(scalar_type(DType.F32), is_generic) | TRITON_MEMBERS
    if not owner.dtype:
        return {}
    return {
        **{name: Intrinsic(method, owner) for name, method in (METHODS | STATIC_METHODS).items()},
        **_constants_of(owner.dtype),
        # teenygrad's `Num::BITS` is a u8, where Rust's own `i32::BITS` is a u32.
        "BITS": ConstArgument(owner.dtype.bits, DType.U8 if is_generic else DType.U32),
        **({"consts": Ty("consts", (owner,))} if owner.dtype.is_float else {}),
    }


TRITON_MEMBERS: dict[str, Meaning] = {**{name: Intrinsic(op) for name, op in OPS.items()}, **_TRITON_TYPES}


def builtin_at(path: Sequence[str]) -> Meaning | None:
    """The built-in that a path into another crate ends with, if any. teenyc does not read other crates."""
    start = next((index for index, name in enumerate(path) if name in PRELUDE), len(path))
    meaning = PRELUDE[path[start]] if start < len(path) else None
    if isinstance(meaning, Intrinsic) and start and path[start - 1] != "cmp":
        return None
    for name in path[start + 1 :]:
        meaning = members_of(meaning, False).get(name) if isinstance(meaning, Ty) else None
    return meaning
