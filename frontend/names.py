"""What a path names: an item, a type, a variant, a constant or a built-in function."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from ..ir.codes import Code
from ..ir.diagnostics import Span, did_you_mean, error
from ..ir.errors import CompileError
from ..ir.scalars import FLOAT_FORMATS, round_float
from ..ir.types import DType
from . import syntax
from .context import ConstArgument, Context, Scope
from .literals import DTYPES
from .namespaces import Definition, External, Namespace
from .ops import METHODS, OPS, STATIC_METHODS
from .parser import header_of
from .values import ANY, ENUMS, NONE, TRITON, Group, Intrinsic, Ty, Variant, scalar_type


class SomeConstructor:
    pass


Meaning = Definition | Ty | ConstArgument | Variant | Group | Intrinsic | SomeConstructor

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
_TYPE_ARITY = {"Tensor": 1, "Pointer": 1, "Option": 1}
_TRITON_TYPES = {
    "Tensor": Ty("Tensor"),
    "Pointer": Ty("Pointer"),
    "I32Tensor": Ty("Tensor", (scalar_type(DType.I32),)),
    "BoolTensor": Ty("Tensor", (scalar_type(DType.BOOL),)),
}
_PRELUDE: dict[str, Meaning] = {
    **{name: scalar_type(dtype) for name, dtype in DTYPES.items()},
    **{name: Ty(name) for name in (*ENUMS, "Option", "fn", "_")},
    **dict.fromkeys(["T", "Triton", "LlvmTriton"], TRITON),
    "str": Ty("&str"),
    "Some": SomeConstructor(),
    "None": NONE,
    "min": Intrinsic(METHODS["min"]),
    "max": Intrinsic(METHODS["max"]),
}


def _constants_of(dtype: DType) -> dict[str, ConstArgument]:
    if dtype is DType.BOOL:
        return {}
    numbers: dict[str, int | float] = {"ZERO": 0, "ONE": 1, "MIN": dtype.min, "MAX": dtype.max}
    if dtype.is_float:
        digits, lowest, highest = FLOAT_FORMATS[dtype]
        epsilon = math.ldexp(1.0, 1 - digits)
        largest = math.ldexp(2 - epsilon, highest)
        numbers |= {
            "MIN": -largest,
            "MAX": largest,
            "EPSILON": epsilon,
            "MIN_POSITIVE": math.ldexp(1.0, lowest),
        }
        numbers |= {"INFINITY": math.inf, "NEG_INFINITY": -math.inf, "NAN": math.nan}
    return {name: ConstArgument(number, dtype) for name, number in numbers.items()}


@functools.lru_cache
def _members(owner: Ty, is_generic: bool) -> dict[str, Meaning]:
    if owner == TRITON:
        return _TRITON_MEMBERS
    if owner.name in ENUMS:
        return {name: Variant(owner.name, name) for name in ENUMS[owner.name]}
    if owner.name == "Option":
        return {name: _PRELUDE[name] for name in ("Some", "None")}
    if owner.name == "consts" and (dtype := owner.arguments[0].dtype):
        return {
            name: ConstArgument(round_float(number, dtype), dtype) for name, number in _MATH_CONSTANTS.items()
        }
    if not owner.dtype:
        return {}
    return {
        **{name: Intrinsic(method, owner) for name, method in (METHODS | STATIC_METHODS).items()},
        **_constants_of(owner.dtype),
        # teenygrad's `Num::BITS` is a u8, where Rust's own `i32::BITS` is a u32.
        "BITS": ConstArgument(owner.dtype.bits, DType.U8 if is_generic else DType.U32),
        **({"consts": Ty("consts", (owner,))} if owner.dtype.is_float else {}),
    }


_TRITON_MEMBERS: dict[str, Meaning] = {**{name: Intrinsic(op) for name, op in OPS.items()}, **_TRITON_TYPES}


def resolve(cx: Context, path: syntax.Path, scope: Scope, what: str = "value") -> Meaning:
    """Variables are not looked for. A helper's generic arguments are left to the caller."""
    first = path.segments[0]
    rest: Sequence[syntax.Segment] = path.segments[1:]
    is_generic = path.base is not None or first.name in scope.generics
    meaning: Meaning
    if path.base:
        meaning, rest = resolve_type(cx, path.base, scope), path.segments
    elif is_generic:
        meaning = scope.generics[first.name]
        if scope.generics is cx.kernel_generics:
            cx.reads |= {first.name}
    else:
        meaning, rest = _leading(cx, path.segments, scope, what)
    for segment in rest:
        members = _members(meaning, is_generic) if isinstance(meaning, Ty) else {}
        if segment.name not in members:
            owner = "T" if meaning == TRITON else meaning if isinstance(meaning, Ty) else first.name
            noun = "op" if meaning == TRITON and what != "type" else "item"
            message = f"no {noun} named `{segment.name}` in `{owner}`"
            raise error(Code.UNKNOWN_OP, message, segment.span, help=did_you_mean(segment.name, members))
        meaning = _applied(cx, members[segment.name], segment, scope)
    return meaning


def _leading(
    cx: Context, segments: Sequence[syntax.Segment], scope: Scope, what: str
) -> tuple[Meaning, Sequence[syntax.Segment]]:
    """The first thing on the path that is no module, and the segments after it."""
    module: Namespace | None = None
    imported: Sequence[str] = ()
    for index, segment in enumerate(segments):
        name, rest = segment.name, segments[index + 1 :]
        found = module.member(name, {}) if module else None if index else scope.namespace.visible(name, {})
        if isinstance(found, Definition) and not (
            found.item.keyword in ("struct", "enum") and name in _PRELUDE
        ):
            return _applied(cx, found, segment, scope), rest
        if isinstance(found, Namespace) and rest:
            module = found
            continue
        imported = found.path if isinstance(found, External) else (name,)
        # Other crates are not read: a path into one means whichever built-in it ends with.
        whole = (*(earlier.name for earlier in segments[:index]), *imported)
        for prefix in [(), *(() if index or found else scope.namespace.visible_globs())]:
            if builtin := _builtin_at((*prefix, *whole)):
                return _applied(cx, builtin, segment, scope), rest
        is_crate_path = imported[-1].islower() and (module is None or name in ("core", "std"))
        if not rest or not is_crate_path:
            break
        module = None
    raise _unknown(segment, segments[:index], module, scope, "module or type" if rest else what, imported)


def _builtin_at(path: Sequence[str]) -> Meaning | None:
    start = next((index for index, name in enumerate(path) if name in _PRELUDE), len(path))
    meaning = _PRELUDE[path[start]] if start < len(path) else None
    if isinstance(meaning, Intrinsic) and start and path[start - 1] != "cmp":
        return None
    for name in path[start + 1 :]:
        meaning = _members(meaning, False).get(name) if isinstance(meaning, Ty) else None
    return meaning


def _unknown(
    segment: syntax.Segment,
    before: Sequence[syntax.Segment],
    module: Namespace | None,
    scope: Scope,
    what: str,
    imported: Sequence[str],
) -> CompileError:
    name, place = segment.name, "::".join(earlier.name for earlier in before)
    if name in ("i128", "u128", "char", "Vec", "String", "Box"):
        return error(Code.UNSUPPORTED, f"`{name}` is not supported in kernels", segment.span)
    if module:
        help = did_you_mean(name, [*module.items, *module.modules])
    elif before or len(imported) > 1:
        help = "only this file and its `mod name;` files are read"
    elif name in _TRITON_MEMBERS:
        help = f"did you mean `T::{name}`?"
    else:
        variables = [name for outer in scope.outward() for name in outer.variables] * (what == "value")
        help = did_you_mean(name, [*_PRELUDE, *scope.namespace.visible_names(), *scope.generics, *variables])
    message = f"cannot find {what} `{name}` in {f'`{place}`' if place else 'this scope'}"
    return error(Code.UNKNOWN_NAME, message, segment.span, help=help)


def _applied(cx: Context, meaning: Meaning, segment: syntax.Segment, scope: Scope) -> Meaning:
    if isinstance(meaning, Definition):
        if meaning.item.keyword in ("struct", "enum"):
            message = f"{meaning.item.keyword}s of your own are not supported in kernels"
            raise error(Code.UNSUPPORTED, message, segment.span, help="use tuples and integer consts")
        return _aliased(cx, meaning, segment, scope) if meaning.item.keyword == "type" else meaning
    if isinstance(meaning, Intrinsic):
        return with_generics(cx, meaning, segment, scope)
    if not isinstance(meaning, Ty):
        return meaning
    if meaning == Ty("Option") and not segment.arguments:
        return Ty("Option", (ANY,))
    arity = 0 if meaning.arguments else _TYPE_ARITY.get(meaning.name, 0)
    require_count(segment.name, "generic argument", arity, len(segment.arguments), segment.span)
    if not arity:
        return meaning
    inner = resolve_type(cx, segment.arguments[0], scope)
    holds_it = inner.dtype or inner == ANY or inner.name.startswith("?")
    if not (holds_it or meaning.name == "Option" or (meaning.name, inner.name) == ("Tensor", "Pointer")):
        raise error(
            Code.TYPE_MISMATCH, f"a `{meaning.name}` cannot hold `{inner}`", segment.arguments[0].span
        )
    return Ty(meaning.name, (inner,))


def with_generics(cx: Context, callee: Intrinsic, segment: syntax.Segment, scope: Scope) -> Intrinsic:
    # `load` and `store` have the length of `boundary_check` as a last generic, which says nothing new.
    written = segment.arguments[:1] if callee.builtin.name in ("load", "store") else segment.arguments
    if not written:
        return callee
    expected = len(callee.builtin.generics) - bool(callee.owner)
    require_count(callee.builtin.name, "generic argument", expected, len(written), segment.span)
    return replace(callee, generics=tuple((resolve_type(cx, node, scope), node.span) for node in written))


def require_count(callee: str, noun: str, expected: int, found: int, span: Span, *notes: str) -> None:
    if found != expected:
        given = f"{found} {'was' if found == 1 else 'were'} given"
        message = f"`{callee}` takes {expected} {noun}{'s' * (expected != 1)}, but {given}"
        raise error(Code.ARGUMENT_COUNT, message, span, notes=notes)


def _aliased(cx: Context, alias: Definition, segment: syntax.Segment, scope: Scope) -> Ty:
    arguments = [resolve_type(cx, argument, scope) for argument in segment.arguments]
    header = header_of(alias.item)
    require_count(segment.name, "generic argument", len(header.generics), len(arguments), segment.span)
    assert header.result
    inner = Scope(
        alias.namespace, {g.name: type_ for g, type_ in zip(header.generics, arguments, strict=True)}
    )
    with cx.calling(alias.item, segment.span):
        return resolve_type(cx, header.result, inner)


def resolve_type(cx: Context, node: syntax.Node, scope: Scope) -> Ty:
    cx.count(node.span)
    if isinstance(node, syntax.Tuple):
        return Ty("tuple", tuple([resolve_type(cx, element, scope) for element in node.elements]))
    if isinstance(node, syntax.Repeat):
        return Ty("array", (resolve_type(cx, node.element, scope),))
    meaning = resolve(cx, node, scope, "type") if isinstance(node, syntax.Path) else None
    if not isinstance(meaning, Ty) or meaning.name == "consts":
        raise error(Code.TYPE_MISMATCH, "expected a type, found a value", node.span)
    return meaning
