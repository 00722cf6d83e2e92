"""Custom derivatives: `#[derivative(f)]` has `f` give a helper's gradients, whatever the helper's body does."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..ir.builder import broadcast_shapes
from ..ir.codes import Code
from ..ir.diagnostics import Label, Span
from ..ir.errors import CompileError, error
from ..ir.nodes import Block, Value
from ..ir.opcodes import Opcode
from ..ir.types import Shape
from . import syntax
from .arguments import Argument
from .context import Context, Diverged, Scope
from .items import Item
from .ops.derivatives import with_slopes
from .parser import derivative_of, header_of
from .source_types import ANY, Ty
from .typecheck import BOUNDS
from .values import (
    Closure,
    Group,
    Helper,
    Intrinsic,
    Listed,
    Loose,
    Object,
    leaves,
    show_shape,
    type_of,
    with_leaves,
)

Function = Helper | Intrinsic | Closure
Inline = Callable[[Context, Function, Sequence[Argument], Span, Span], Object]


def rule_of(cx: Context, item: Item, scope: Scope) -> Function | None:
    """The function that the attribute names.

    Its generics take the values of the helper's generics of the same names.
    """
    if cx.is_in_derivative or not (node := derivative_of(item)):
        return None
    rule = cx.evaluate(node, scope.without_variables())
    if isinstance(rule, Helper) and rule.definition.item.keyword == "fn":
        declared = header_of(rule.definition.item).generics
        pairs = zip(declared, rule.generics or [ANY] * len(declared), strict=True)
        shared = (_shared(each, scope) if given == ANY else given for each, given in pairs)
        return replace(rule, generics=tuple(shared))
    if not isinstance(rule, Intrinsic | Closure):
        raise error(Code.BAD_ATTRIBUTE, f"a derivative is a function, not `{type_of(rule)}`", node.span)
    return rule


def _shared(generic: syntax.Generic, scope: Scope) -> object:
    own = scope.generics.get(generic.name, ANY)
    return own if isinstance(own, Ty) != bool(generic.const_type) else ANY


def _is_float(value: Value) -> bool:
    return value.type.is_number and value.dtype.is_float


def _numbers_in(value: Object) -> Iterator[Object]:
    if isinstance(value, Group):
        for element in value.elements:
            yield from _numbers_in(element)
    elif isinstance(value, Value | Loose) and value.dtype.is_float:
        yield value


@dataclass
class OwnDerivative:
    """One call of such a helper."""

    cx: Context
    helper: Item
    rule: Function
    arguments: Sequence[Object]
    span: Span
    inline: Inline

    def marked(self, result: Object) -> Object:
        """The helper's result, marked with its derivative.

        The rule is lowered even where nothing is differentiated, to report its errors.
        """
        cx, b = self.cx, self.cx.b
        if cx.is_differentiated and any(each.constant is None for _, each in self._inputs()):
            return self._marked(result)
        with b.inside(Block()):
            self._marked(result)
        return result

    @property
    def _at(self) -> Span:
        node = derivative_of(self.helper)
        assert node
        return node.span

    def _error(self, message: str, help: str = "") -> CompileError:
        label = Label(self.span, f"in this use of `{self.helper.name}`")
        return error(Code.BAD_ATTRIBUTE, message, self._at, secondary=[label], help=help)

    def _inputs(self) -> list[tuple[syntax.Let, Value]]:
        """The floats among the arguments, each with its parameter."""
        found = []
        for parameter, argument in zip(header_of(self.helper).parameters, self.arguments, strict=True):
            values = leaves(argument, self.cx.b)
            # The rule would drop any gradient that came in through these.
            if isinstance(parameter.type, syntax.Borrow) or _reaches_memory(argument, values):
                message = "a helper with a `#[derivative]` takes values, not pointers, lists or `&mut`"
                raise error(Code.BAD_ATTRIBUTE, message, parameter.span, help="load and store in its caller")
            found += [(parameter, each) for each in values if _is_float(each)]
        return found

    def _marked(self, result: Object) -> Object:
        b, name, inputs = self.cx.b, self.helper.name, self._inputs()
        values = leaves(result, b)
        outputs = [each for each in values if _is_float(each)]
        if not inputs or not outputs:
            if any(BOUNDS.keys() & each.traits for each in header_of(self.helper).generics):
                return result  # The rule is only for the calls that give the helper floats.
            raise self._error(f"`{name}` {'gives' if inputs else 'takes'} no float, so it has no derivative")
        extra = self._parameter_count() - len(self.arguments)
        if extra == 0:
            new = [self._with_slopes(inputs, outputs)]
        elif extra == len(outputs) or (extra == 1 and len(outputs) == len(values)):
            new = self._with_gradients(inputs, outputs, None if extra == len(outputs) else result)
        else:
            own = len(self.arguments)
            raise self._error(
                f"the derivative of `{name}` must have {own + len(outputs)} parameters, not {own + extra}",
                help=f"it takes the arguments of `{name}`, and then the gradient of each float that it gives",
            )
        marks = iter(new)
        marked: Object = with_leaves(result, (next(marks) if _is_float(each) else each for each in values), b)
        return marked

    def _parameter_count(self) -> int:
        if isinstance(self.rule, Helper):
            return len(header_of(self.rule.definition.item).parameters)
        return (
            len(self.rule.node.parameters) if isinstance(self.rule, Closure) else self.rule.builtin.required
        )

    def _run(self, inputs: Sequence[tuple[syntax.Let, Value]], *gradients: Object) -> list[Value]:
        """Inlines the rule, and returns its gradient for each input.

        If it calls the helper itself, that call is a plain one.
        """
        cx = self.cx
        arguments = [(each, self._at) for each in (*self.arguments, *gradients)]
        outer = cx.is_differentiated, cx.is_in_derivative
        cx.is_differentiated, cx.is_in_derivative = False, True
        try:
            given = [*_numbers_in(self.inline(cx, self.rule, arguments, self.span, self._at))]
        except Diverged:
            raise self._error("this derivative never returns") from None
        finally:
            cx.is_differentiated, cx.is_in_derivative = outer
        if len(given) != len(inputs):
            count = f"{len(inputs)} float{'s' * (len(inputs) > 1)}"
            raise self._error(
                f"the derivative of `{self.helper.name}` must give {count}, not {len(given)}",
                help="it gives one for each float argument, in a tuple if there are several, and `0.0` will do",
            )
        for each, (_, like) in zip(given, inputs, strict=True):
            # A literal takes its argument's type, if nothing else has settled it.
            if isinstance(each, Loose):
                cx.inference.decide(each.type, like.dtype)
        return [leaf for each in given for leaf in leaves(each, cx.b)]

    def _with_slopes(self, inputs: Sequence[tuple[syntax.Let, Value]], outputs: Sequence[Value]) -> Value:
        shape, operands = outputs[0].shape, [each for _, each in inputs]
        if len(outputs) > 1 or broadcast_shapes(*(each.shape for each in operands)) != shape:
            raise self._error(
                f"`{self.helper.name}` does not work lane by lane, so its derivative needs its result's gradient",
                help="add a parameter for that, and give the gradient of each float argument",
            )
        slopes = self._run(inputs)
        for (parameter, _), slope in zip(inputs, slopes, strict=True):
            if broadcast_shapes(slope.shape, shape) != shape:
                raise self._wrong_shape(parameter, slope, shape)
        return with_slopes(self.cx, outputs[0], operands, slopes)

    def _with_gradients(
        self, inputs: Sequence[tuple[syntax.Let, Value]], outputs: Sequence[Value], as_one: Object | None
    ) -> list[Value]:
        """The outputs, marked with the rule.

        `as_one` is the whole result, if the rule takes its gradients in one parameter of that form.
        """
        b = self.cx.b

        def gradients(*seeds: Value) -> list[Value]:
            given = seeds if as_one is None else [with_leaves(as_one, iter(seeds), b)]
            found = []
            for (parameter, value), gradient in zip(inputs, self._run(inputs, *given), strict=True):
                # A gradient that is larger than its argument is summed, as for a broadcast.
                if (shape := broadcast_shapes(gradient.shape, value.shape)) is None:
                    raise self._wrong_shape(parameter, gradient, value.shape)
                found.append(b.broadcast(gradient, shape))
            return found

        region = b.region([each.type for each in outputs], gradients)
        spread = []
        for (_, value), gradient in zip(inputs, region.yields, strict=True):
            ones = (1,) * (gradient.type.rank - value.type.rank)
            spread.append(b.broadcast(value, (*ones, *value.shape)) if value.shape else value)
        return b.emit(Opcode.DERIVE_BY, [*outputs, *spread], regions=[region])

    def _wrong_shape(self, parameter: syntax.Let, found: Value, wanted: Shape) -> CompileError:
        message = f"the derivative gives shape {show_shape(found.shape)} where {show_shape(wanted)} is needed"
        label = Label(parameter.span, "for this parameter")
        return error(Code.SHAPE_MISMATCH, message, self._at, secondary=[label])


def _reaches_memory(argument: Object, values: Sequence[Value]) -> bool:
    if isinstance(argument, Group) and any(_reaches_memory(each, ()) for each in argument.elements):
        return True
    return isinstance(argument, Listed) or any(each.type.is_pointer for each in values)
