"""Lowers one instance of a kernel to IR."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, Span
from ..ir.dtypes import DType
from ..ir.errors import CompileError, error
from ..ir.lists import length_of
from ..ir.nodes import Function, Value
from ..ir.optional import presence_of
from ..ir.rewrite import remove_dead_code
from ..ir.signature import Bindings, Signature
from ..ir.types import BOOL, I32, Kind, Type
from ..ir.verify import verify
from . import closures as closures  # Importing these registers their rules.
from . import loops as loops
from .calls import run_function
from .context import Abandoned, AlreadyReported, Context, Diverged, Scope
from .half_sums import widen_half_sums
from .inference import Decisions
from .limits import MAX_ERRORS, MAX_INFERENCE_ROUNDS, too_deep
from .namespaces import Definition
from .parser import body_of, header_of
from .source_types import TRITON, ConstArgument, Ty
from .values import Listed, Maybe, Object

_T = TypeVar("_T")
_KINDS = {
    (False, False): Kind.NUMBER,
    (True, False): Kind.POINTER,
    (False, True): Kind.NUMBERS,
    (True, True): Kind.POINTERS,
}
"""The kind of a parameter's IR type, by whether it is of pointers and whether it is a list."""


def run_checked(
    action: Callable[[Context], _T],
    span: Span,
    bindings: Bindings,
    stand_ins: frozenset[str] = frozenset(),
    context: type[Context] = Context,
) -> _T | None:
    """Repeats the action until its guesses at open types are right, and raises the errors of that last run.

    It returns None if an error was held back, because a made-up value for a const may have caused it.
    """
    decisions: Decisions = {}
    for _ in range(MAX_INFERENCE_ROUNDS):
        cx, result = context(bindings, stand_ins, decisions), None
        try:
            result = action(cx)
        except CompileError as failure:
            cx.errors += failure.diagnostics
        except (AlreadyReported, Abandoned):
            pass
        except Diverged:
            raise error(Code.NOT_CONSTANT, "a constant's value is a loop that never ends", span) from None
        except RecursionError:
            # The limits are each within Python's stack, but not all of them at once.
            raise too_deep(span) from None
        if (revised := cx.inference.revised_decisions()) is None:
            break
        decisions = revised
    else:
        message = f"the literals' types are not settled within the limit of {MAX_INFERENCE_ROUNDS} rounds"
        raise error(Code.LIMIT, message, span, help="give them suffixes, as in `1.0_f32`")
    for check in cx.late_checks:
        try:
            check()
        except CompileError as failure:
            cx.errors += failure.diagnostics
    if cx.errors:
        raise CompileError(*unique(cx.errors))
    return result


def unique(diagnostics: Iterable[Diagnostic], most: int | None = MAX_ERRORS) -> list[Diagnostic]:
    """The diagnostics without duplicates. A helper's error would otherwise come once for every call."""
    first: dict[Hashable, Diagnostic] = {}
    for diagnostic in diagnostics:
        first.setdefault((diagnostic.span, diagnostic.message, diagnostic.label), diagnostic)
    return list(first.values())[:most]


def lower_kernel(cx: Context, kernel: Definition, signature: Signature) -> Context:
    header, body = header_of(kernel.item), body_of(kernel.item)
    scope = Scope(kernel.namespace, cx.kernel_generics)
    scope.generics.update({generic.name: TRITON for generic in header.generics})
    scope.generics.update({param.name: Ty(str(cx.bindings[param.name])) for param in signature.dtypes})
    for const in signature.consts:
        scope.generics[const.name] = ConstArgument(int(cx.bindings[const.name]), DType(const.dtype))
    for param in signature.params:
        dtype = DType(str(cx.bindings.get(param.dtype, param.dtype)))
        if dtype.is_fp8 and not param.is_pointer:
            message = f"the scalar parameter `{param.name}` cannot be `{dtype}`"
            raise error(Code.BAD_SIGNATURE, message, header.span, help="pass it as an `f32`")
        cx.parameters.append(Value(Type(dtype, (), _KINDS[param.is_pointer, param.is_list]), name=param.name))
    arguments: list[Object] = [*cx.parameters]
    for place, param in enumerate(signature.params):
        if param.is_list:
            cx.parameters.append(length := Value(I32, name=length_of(param.name)))
            arguments[place] = Listed(cx.parameters[place], length)
        elif param.is_optional:
            cx.parameters.append(flag := Value(BOOL, name=presence_of(param.name)))
            arguments[place] = Maybe("Option", (cx.parameters[place],), is_some=flag)

    cx.b.span, cx.calls = header.span, ((kernel.item, header.span),)
    cx.reads = frozenset(param.name for param in signature.dtypes)
    with contextlib.suppress(Diverged):
        run_function(cx, header, body, arguments, Ty("tuple"), scope)
    return cx


class Lowered(NamedTuple):
    function: Function
    reached: list[Definition]
    """The items that the kernel names."""
    warnings: list[Diagnostic]


def instantiate(
    kernel: Definition, signature: Signature, bindings: Bindings, is_differentiated: bool = False
) -> Lowered:
    def lower(cx: Context) -> Context:
        cx.is_differentiated = is_differentiated
        return lower_kernel(cx, kernel, signature)

    span = kernel.item.name_token.span
    cx = run_checked(lower, span, bindings)
    assert cx
    for message in cx.printed:
        print(message, file=sys.stderr)
    function = Function(signature.name, cx.b.block, span)
    function = widen_half_sums(function, cx.unrolled_values)
    remove_dead_code(function)
    verify(function)
    return Lowered(function, list(cx.reached), list(cx.warnings))
