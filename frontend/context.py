"""The state of lowering one instance of one kernel."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from ..ir.builder import Builder
from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, Label, Span
from ..ir.dtypes import DType
from ..ir.errors import CompileError, error
from ..ir.nodes import Block, Value
from ..ir.opcodes import Opcode
from ..ir.rules import NoArithmetic
from ..ir.signature import Bindings
from ..ir.types import MAX_ELEMENTS, Shape, Type, padded
from .inference import Decisions, Family, Inference, OpenType
from .items import Item
from .limits import MAX_ERRORS, MAX_EXPRESSIONS, MAX_NESTING, MAX_OPS, MAX_RANK, too_deep
from .namespaces import Definition, Namespace
from .source_types import ConstArgument, Ty
from .syntax import Node
from .values import Loose, Object, show_shape


class Diverged(Exception):
    """Raised where control cannot continue, because every path to this point has jumped."""


class AlreadyReported(Exception):
    """Raised for an expression that depends on one whose error has already been reported."""


class Abandoned(Exception):
    """Raised to stop checking, where going on to the next statement would be of no use."""


@dataclass(eq=False, slots=True)
class Variable:
    name: str
    span: Span
    depth: int
    """How many regions were open where the variable was declared."""
    is_mutable: bool = False
    value: Object | None = None
    declared: Ty | None = None
    origin: Span | None = None
    """The source position of the variable's latest value."""
    reads: frozenset[str] = frozenset()
    """The kernel's generics that its value may depend on."""
    is_poisoned: bool = False
    is_borrowed: bool = False
    """Whether it is a `&mut` parameter, whose last value goes back to the caller."""
    is_captured: bool = False


@dataclass(eq=False, slots=True)
class Target:
    """Where a jump lands: after a function, loop or labelled block, or at the end of an iteration."""

    result: Variable
    unset: frozenset[Variable] = frozenset()
    """The variables that some jump here leaves without a value."""


class Exit(NamedTuple):
    """How `break` and `continue` see an enclosing loop or labelled block."""

    label: str
    after: Target
    next_iteration: Target | None
    takes_value: bool


class Scope:
    __slots__ = ("exits", "generics", "home", "namespace", "parent", "returns", "variables")

    def __init__(self, namespace: Namespace, generics: dict[str, Ty | ConstArgument] | None = None) -> None:
        self.namespace = namespace
        self.home = namespace
        """The namespace in which the function is defined. Those nested inside it belong to the function's blocks."""
        self.generics = {} if generics is None else generics
        self.returns: Target | None = None
        self.exits: tuple[Exit, ...] = ()
        self.parent: Scope | None = None
        self.variables: dict[str, Variable] = {}

    def without_variables(self) -> Scope:
        scope = Scope(self.namespace, self.generics)
        scope.home = self.home
        return scope

    def child(self, *exits: Exit) -> Scope:
        scope = self.without_variables()
        scope.returns, scope.exits, scope.parent = self.returns, self.exits + exits, self
        return scope

    def outward(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent


class _BoundedBuilder(Builder):
    op_count = 0

    def emit(
        self,
        code: Opcode,
        operands: Sequence[Value] = (),
        type_: Type | None = None,
        regions: Sequence[Block] = (),
        **attrs: Any,
    ) -> list[Value]:
        before = len(self.block.ops)
        results = super().emit(code, operands, type_, regions, **attrs)
        self.op_count += len(self.block.ops) - before
        if self.op_count > MAX_OPS:
            raise error(
                Code.LIMIT, f"the inlined kernel is past the limit of {MAX_OPS} operations", self.span
            )
        return results


@dataclass(eq=False, repr=False)
class Guarded(Node):
    """An expression that a jump may have skipped."""

    inner: Node


Rule = Callable[["Context", Any, Scope], Object]
_R = TypeVar("_R", bound=Rule)
RULES: dict[type[Node], Rule] = {}


def lowers(kind: type[Node]) -> Callable[[_R], _R]:
    """Registers how one kind of node is evaluated."""

    def register(rule: _R) -> _R:
        RULES[kind] = rule
        return rule

    return register


class Context:
    def __init__(self, bindings: Bindings, stand_ins: frozenset[str], decisions: Decisions) -> None:
        """`stand_ins` names the consts that `check` was not given, and for which it made up values."""
        self.b: Builder = _BoundedBuilder(Block())
        self.parameters = self.b.block.args
        self.inference = Inference(decisions)
        self.bindings, self.stand_ins = bindings, stand_ins
        self.is_differentiated = False
        """Whether the IR is for `differentiate`, and so keeps what the source says about derivatives."""
        self.is_in_derivative = False
        """Whether this is the code that a `#[derivative]` names, which is not differentiated itself."""
        self.kernel_generics: dict[str, Ty | ConstArgument] = {}
        self.errors: list[Diagnostic] = []
        self.warnings: dict[Diagnostic, None] = {}
        self.reached: dict[Definition, None] = {}
        """The items that paths have named."""
        self.guessed: set[Span] = set()
        """The statements that were repaired after a syntax error. Their other errors may be caused by the repair."""
        self.printed: list[str] = []
        self.unrolled_values: list[tuple[Value, Value]] = []
        """The values of each 16-bit variable before an unrolled loop and after it, for `half_sums.py`."""
        self.late_checks: list[Callable[[], None]] = []
        """Checks to run once every open type is decided."""
        self.constants: dict[Item, ConstArgument] = {}
        self.places_assigned: dict[Node, list[tuple[str, ...]]] = {}
        """A cache of the places that each block assigns, so that nested loops do not each search the innermost."""
        self.calls: tuple[tuple[Item, Span], ...] = ()
        self.reads: frozenset[str] = frozenset()
        """The kernel's generics that the present statement may depend on."""

        self.jumps: dict[Target, Value] = {}
        """The jumps that may have been taken on the way here, each with the condition under which it was."""
        self.unset: frozenset[Variable] = frozenset()
        self.journals: list[dict[Variable, tuple[Object | None, Span | None]]] = []
        """For each open region, the earlier values of the outer variables that it has written."""
        self._depth = self._expressions = 0

    def count(self, span: Span) -> None:
        self._expressions += 1
        if self._expressions > MAX_EXPRESSIONS:
            message = f"the inlined kernel is past the limit of {MAX_EXPRESSIONS} expressions"
            raise error(Code.LIMIT, message, span)

    def evaluate(self, node: Node, scope: Scope) -> Object:
        """Lowers the node, on the paths that have not jumped."""
        if self.jumps:
            return RULES[Guarded](self, Guarded(node.span, node), scope)
        self.count(node.span)
        if self._depth > 3 * MAX_NESTING or len(self.journals) > MAX_NESTING:
            raise too_deep(node.span)
        outer, self.b.span = self.b.span, node.span
        self._depth += 1
        try:
            return RULES[type(node)](self, node, scope)
        except NoArithmetic as lack:
            raise error(Code.BAD_OPERAND, str(lack), node.span, help="cast it to `f32` first") from None
        finally:
            self._depth -= 1
            self.b.span = outer

    def open_type(self, place: Hashable, family: Family, default: DType) -> OpenType:
        return self.inference.open((self.calls, place), family, default)

    def built(self, value: Object) -> Object:
        """The value as IR. A number whose type is still open gets the type that it has so far."""
        return value.build(self.b) if isinstance(value, Loose) else value

    def declare(self, name: str, span: Span, *, is_mutable: bool = False) -> Variable:
        return Variable(name, span, len(self.journals), is_mutable)

    def write(self, variable: Variable, value: Object | None, origin: Span | None) -> None:
        if variable.depth < len(self.journals):
            self.journals[-1].setdefault(variable, (variable.value, variable.origin))
        variable.value, variable.origin = value, origin
        variable.reads |= self.reads

    def check_shape(self, shape: Shape, span: Span) -> Shape:
        for size in shape:
            if size < 1:
                culprits = [
                    name for name, value in self.bindings.items() if name in self.reads and value == size
                ]
                label = f"the shape is {show_shape(shape)}" + "".join(
                    f", and `{c}` is {size}" for c in culprits[:1]
                )
                raise error(Code.BAD_SIZE, f"a tensor cannot have size {size}", span, label=label)
        if len(shape) > MAX_RANK or math.prod(padded(shape)) > MAX_ELEMENTS:
            limit = f"{MAX_RANK} axes" if len(shape) > MAX_RANK else f"{MAX_ELEMENTS} elements"
            message = f"the shape {show_shape(shape)} is past the limit of {limit}"
            notes = [f"it counts as {show_shape(padded(shape))}"] if padded(shape) != shape else []
            raise error(Code.TENSOR_TOO_LARGE, message, span, notes=notes)
        return shape

    @contextmanager
    def calling(self, item: Item, span: Span) -> Iterator[None]:
        if any(item is caller for caller, _ in self.calls):
            message = (
                "recursion is not supported" if item.keyword == "fn" else "a definition depends on itself"
            )
            raise error(Code.RECURSION, f"{message}: `{item.name}` reaches itself", span)
        if len(self.calls) > MAX_NESTING:
            raise too_deep(span)
        outer, self.calls = self.calls, (*self.calls, (item, span))
        try:
            yield
        except CompileError as failure:
            self.report(failure)
            raise AlreadyReported from None
        finally:
            self.calls = outer

    def report(self, failure: CompileError) -> None:
        """Records the error with its instance and call chain, unless a made-up const or a repair may be its cause."""
        for diagnostic in failure.diagnostics:
            group = diagnostic.code.number[:3] if diagnostic.code else ""
            if group == "E04" and self.reads & self.stand_ins:
                continue
            places = [diagnostic.span, *(span for _, span in self.calls[1:])]
            if any(place and guessed.holds(place) for guessed in self.guessed for place in places):
                continue
            said = set(re.findall(r"\w+", f"{diagnostic.message} {diagnostic.label}"))
            shown = [
                f"{name} = {str(value).lower()}"
                for name, value in self.bindings.items()
                if name in self.reads - self.stand_ins
                and (group == "E03" and value in said if isinstance(value, str) else group == "E04")
            ]
            calls = [Label(span, f"in this use of `{item.name}`") for item, span in self.calls[:0:-1][:8]]
            self.errors.append(
                replace(
                    diagnostic,
                    secondary=(*diagnostic.secondary, *calls),
                    notes=(*diagnostic.notes, *[f"with {', '.join(shown)}"] * bool(shown)),
                )
            )
            if diagnostic.code is Code.LIMIT or len(self.errors) >= MAX_ERRORS:
                raise Abandoned
