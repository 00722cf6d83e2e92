"""A kernel's header and attributes, as the `Signature` that callers see."""

from __future__ import annotations

from ..ir.codes import Code
from ..ir.errors import error
from ..ir.signature import ConstParam, DTypeParam, Param, Signature
from . import syntax
from .attributes import with_attributes
from .context import Context, Scope
from .literals import SCALAR_TYPES
from .names import const_argument, resolve_type
from .namespaces import Definition
from .parser import header_of
from .source_types import ANY, TRITON, Ty
from .typecheck import BOUNDS


def read_signature(cx: Context, kernel: Definition, name: str) -> Signature:
    header, scope = header_of(kernel.item), Scope(kernel.namespace)
    names = [(generic.name, generic.span) for generic in header.generics]
    names += [
        (_parameter_name(parameter, i), parameter.pattern.span)
        for i, parameter in enumerate(header.parameters)
    ]
    seen: set[str] = set()
    for own, span in names:
        if own in seen:
            raise error(Code.DUPLICATE_NAME, f"the kernel has two parameters named `{own}`", span)
        seen.add(own)

    dtypes, consts = [], []
    for generic in header.generics:
        if generic.name in SCALAR_TYPES:
            raise error(Code.DUPLICATE_NAME, f"`{generic.name}` is the name of a type", generic.span)
        if generic.const_type:
            consts.append(_const_parameter(cx, generic, generic.const_type, Scope(kernel.namespace)))
            scope.generics[generic.name] = ANY
        elif "Triton" in generic.traits or (generic.name == "T" and not generic.traits):
            scope.generics[generic.name] = TRITON
        else:
            dtypes.append(_dtype_parameter(generic))
            scope.generics[generic.name] = Ty("?" + generic.name)

    params = []
    for index, parameter in enumerate(header.parameters):
        assert parameter.type
        type_ = resolve_type(cx, parameter.type, scope)
        has_length = isinstance(parameter.type, syntax.Repeat) and parameter.type.length is not None
        is_list = type_.name == "array" and not has_length
        is_optional = type_.name == "Option"
        item = type_.arguments[0] if is_list or is_optional else type_
        if is_optional and item.name != "Pointer":
            message = f"an optional parameter must be an `Option<T::Pointer<..>>`, not `{type_}`"
            help = "pass a `bool` beside a scalar, and an empty list for none"
            raise error(Code.BAD_SIGNATURE, message, parameter.type.span, help=help)
        element = item.arguments[0] if item.name == "Pointer" else item
        if not (element.dtype or element.name.startswith("?")):
            message = (
                f"a kernel's parameter must be a scalar, a `T::Pointer` or a slice of either, not `{type_}`"
            )
            help = "pass its fields one by one, and build it in the kernel" if type_.struct else ""
            if type_.struct and type_.struct.item.name == "Tile":
                help = "in a `#[tiled_kernel]`, write `In<Tile<..>>` or `Out<Tile<..>>`"
            raise error(Code.BAD_SIGNATURE, message, parameter.type.span, help=help)
        params.append(
            Param(_parameter_name(parameter, index), str(element), element is not item, is_list, is_optional)
        )
    if header.result and resolve_type(cx, header.result, scope) != Ty("tuple"):
        help = "store the result through a pointer"
        raise error(Code.BAD_SIGNATURE, "a kernel cannot return a value", header.result.span, help=help)
    signature = Signature(name, tuple(params), tuple(dtypes), tuple(consts), kernel.item.doc.strip())
    return with_attributes(cx, signature, kernel)


def _parameter_name(parameter: syntax.Let, index: int) -> str:
    pattern = parameter.pattern
    if not isinstance(pattern, syntax.Path | syntax.Binding) or not pattern.name:
        raise error(Code.BAD_SIGNATURE, "a kernel's parameter must be a plain name", pattern.span)
    return f"_{index}" if pattern.name == "_" else pattern.name


def _const_parameter(cx: Context, generic: syntax.Generic, written: syntax.Node, scope: Scope) -> ConstParam:
    type_ = resolve_type(cx, written, scope)
    if not type_.dtype or type_.dtype.is_float:
        raise error(
            Code.BAD_SIGNATURE, f"a const generic must be an integer or a `bool`, not `{type_}`", written.span
        )
    default = const_argument(cx, generic.default, type_, scope).value if generic.default else None
    assert not isinstance(default, float)
    return ConstParam(generic.name, type_.name, default)


def _dtype_parameter(generic: syntax.Generic) -> DTypeParam:
    bounds = [BOUNDS[bound] for bound in generic.traits if bound in BOUNDS]
    allowed = tuple(str(dtype) for dtype in BOUNDS["Dtype"] if all(dtype in bound for bound in bounds))
    if not bounds or not allowed:
        message = (
            f"no dtype meets the bounds of `{generic.name}`" if bounds else f"`{generic.name}` needs a bound"
        )
        help = f"bound it by one of `Triton`, {', '.join(f'`{bound}`' for bound in BOUNDS)}"
        raise error(Code.BAD_SIGNATURE, message, generic.span, help=help)
    if generic.default:
        help = "the dtype comes from the arguments, or from `-D`"
        raise error(
            Code.UNSUPPORTED,
            "a default for a dtype parameter is not supported",
            generic.default.span,
            help=help,
        )
    return DTypeParam(generic.name, allowed)
