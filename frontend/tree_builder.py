"""Turns each rule of grammar.lark into a node. Every method gets all of its rule's children, tokens too."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from ..ir.codes import Code
from ..ir.diagnostics import Span
from ..ir.errors import error
from . import syntax
from .items import Item
from .lexer import Token, join
from .literals import read_literal
from .syntax import Node, Path, Segment, named

Children = list[Any]

COMPARISON_OPERATORS = ("==", "!=", "<", "<=", ">", ">=")
_LEVELS = [
    ("||",),
    ("&&",),
    COMPARISON_OPERATORS,
    ("|",),
    ("^",),
    ("&",),
    ("<<", ">>"),
    ("+", "-"),
    ("*", "/", "%"),
]
_PRECEDENCE = {operator: level for level, operators in enumerate(_LEVELS) for operator in operators}


class NestedItem(Token):
    """Stands for a whole item inside a block."""

    __slots__ = ("item",)
    item: Item


class LoopStart(Token):
    """The first token of a loop that has attributes."""

    __slots__ = ("attributes",)
    attributes: list[Segment]


def _span(children: Children) -> Span:
    return join(children[0].span, children[-1].span)


def _nodes(children: Children) -> list[Any]:
    return [child for child in children if isinstance(child, Node)]


def _is(child: Any, kind: str) -> bool:
    return isinstance(child, Token) and child.kind == kind


def _has(children: Children, kind: str) -> bool:
    return any(_is(child, kind) for child in children)


def _after(children: Children, kind: str) -> Any:
    """The child that follows the token of that kind, if there is one."""
    return next((after for before, after in pairwise(children) if _is(before, kind)), None)


def _label(children: Children) -> str:
    return next((child.text for child in children if _is(child, "LABEL")), "")


def _is_disabled(statement: Any) -> bool:
    if isinstance(statement, NestedItem):
        return not statement.item.is_enabled
    inner = statement.value if isinstance(statement, syntax.Discard) else statement
    inner = inner.body if isinstance(inner, syntax.Loop) else inner
    return isinstance(inner, syntax.Disabled) or _is(inner, "DISABLED")


class TreeBuilder:
    def nothing(self, children: Children) -> None:
        return None

    def header(self, children: Children) -> Node:
        parameters = [child for child in children if isinstance(child, syntax.Let)]
        return syntax.Header(
            children[1].span, children[1].name, children[2], parameters, _after(children, "->")
        )

    def constant(self, children: Children) -> Node:
        return syntax.Let(_span(children), named(children[1].span, children[1].name), *_nodes(children))

    def alias(self, children: Children) -> Node:
        return syntax.Header(children[1].span, children[1].name, children[2], [], children[4])

    def generics(self, children: Children) -> list[Node]:
        return _nodes(children)

    def type_generic(self, children: Children) -> Node:
        default = _after(children, "=")
        bounds = [bound.segments[-1] for bound in _nodes(children) if bound is not default]
        return syntax.Generic(children[0].span, children[0].name, bounds, None, default)

    def const_generic(self, children: Children) -> Node:
        return syntax.Generic(children[1].span, children[1].name, [], children[3], _after(children, "="))

    def parameter(self, children: Children) -> Node:
        return syntax.Let(_span(children), children[0], children[2], None)

    def receiver(self, children: Children) -> Node:
        span = next(child.span for child in children if _is(child, "SELF"))
        type_, is_mutable = _after(children, ":") or named(span, "Self"), _has(children, "mut")
        if is_mutable and _is(children[0], "&"):
            return syntax.Let(
                _span(children), named(span, "self"), syntax.Borrow(_span(children), type_), None
            )
        pattern = syntax.Binding(span, "self", None) if is_mutable else named(span, "self")
        return syntax.Let(_span(children), pattern, type_, None)

    def impl_header(self, children: Children) -> Node:
        return syntax.Header(children[0].span, "impl", children[1], [], children[2])

    def closure(self, children: Children) -> Node:
        parameters = [child for child in children if isinstance(child, syntax.Let)]
        return syntax.Closure(_span(children), parameters, _after(children, "->"), children[-1])

    def closure_parameter(self, children: Children) -> Node:
        return syntax.Let(_span(children), children[0], _after(children, ":"), None)

    def parenthesized(self, children: Children) -> Node:
        elements: list[Node] = _nodes(children)
        return elements[0] if elements and len(children) == 3 else syntax.Tuple(_span(children), elements)

    def array_type(self, children: Children) -> Node:
        return syntax.Repeat(_span(children), children[1], _after(children, ";"))

    repeat = array_type

    def reference(self, children: Children) -> Any:
        """Every value is `Copy`, so a shared reference is the value itself."""
        return syntax.Borrow(_span(children), children[-1]) if _has(children, "mut") else children[-1]

    def function_type(self, children: Children) -> Node:
        return named(_span(children), "fn")

    def impl_type(self, children: Children) -> Node:
        return named(children[0].span, "_")

    def raw_pointer(self, children: Children) -> Node:
        return syntax.RawPointer(_span(children), children[-1])

    def disabled(self, children: Children) -> Any:
        return children[0]

    def emptied(self, children: Children) -> Node:
        return syntax.Disabled(_span(children))

    def path(self, children: Children) -> Node:
        first, last = children[0], children[-1]
        if not isinstance(first, Path):
            return Path(_span(children), [Segment(last.span, last.name)], _after(children, "<"))
        if isinstance(last, Token):
            first.segments.append(Segment(last.span, last.name))
        else:
            first.segments[-1].arguments = last.elements
        first.span = _span(children)
        return first

    type_path = plain_path = path

    def arguments(self, children: Children) -> Node:
        return syntax.Tuple(_span(children), _nodes(children))

    def either(self, children: Children) -> Node:
        first, _, last = children
        earlier = first.alternatives if isinstance(first, syntax.Either) else [first]
        earlier.append(last)
        return syntax.Either(_span(children), earlier)

    def binding(self, children: Children) -> Node:
        name = children[1] if _is(children[0], "mut") else children[0]
        return syntax.Binding(name.span, name.name, _after(children, "@"))

    def range(self, children: Children) -> Node:
        start, end = (child if isinstance(child, Node) else None for child in (children[0], children[-1]))
        return syntax.Range(_span(children), start, end, _has(children, "..="))

    def block(self, children: Children) -> Node:
        children = [child for child in children if not _is_disabled(child)]
        statements, last = _nodes(children), children[-2]
        has_tail = isinstance(last, Node) and not isinstance(last, syntax.Let | syntax.Discard)
        tail = statements.pop() if has_tail else None
        items = [child.item for child in children if isinstance(child, NestedItem)]
        return syntax.Block(_span(children), statements, tail, items)

    def labelled_block(self, children: Children) -> Any:
        children[2].label = children[0].text
        return children[2]

    def let(self, children: Children) -> Node:
        return syntax.Let(_span(children), children[1], _after(children, ":"), _after(children, "="))

    def discard(self, children: Children) -> Node:
        return syntax.Discard(_span(children), children[0])

    def loop(self, children: Children) -> Node:
        head = _after(children, "in") or _after(children, "while")
        attributes = children[0].attributes if isinstance(children[0], LoopStart) else []
        return syntax.Loop(
            _span(children), _label(children), _after(children, "for"), head, children[-1], attributes
        )

    def match(self, children: Children) -> Node:
        subject, *arms = _nodes(children)
        return syntax.Match(_span(children), subject, arms)

    def arm(self, children: Children) -> Node | None:
        if _is(children[0], "DISABLED"):
            return None
        return syntax.Arm(
            _span(children), _nodes(children)[0], _after(children, "if"), _after(children, "=>")
        )

    def conditional(self, children: Children) -> Node:
        return syntax.If(_span(children), children[1], children[2], _after(children, "else"))

    def if_let(self, children: Children) -> Node:
        span, (pattern, subject, then) = _span(children), _nodes(children)[:3]
        otherwise = _after(children, "else") or syntax.Tuple(span, [])
        arms = [syntax.Arm(span, pattern, None, then), syntax.Arm(span, named(span, "_"), None, otherwise)]
        return syntax.Match(span, subject, arms)

    def assign(self, children: Children) -> Node:
        return syntax.Assign(_span(children), children[1].text[:-1], children[0], children[2])

    def jump(self, children: Children) -> Node:
        return syntax.Jump(
            _span(children), children[0].kind, _label(children), next(iter(_nodes(children)), None)
        )

    def operator(self, children: Children) -> Token:
        text = "".join(child.text for child in children)
        return Token(text, text, children[0].start, children[0].file)

    def chain(self, children: Children) -> Node:
        operands: list[Node] = [children[0]]
        waiting: list[Token] = []

        def group_last() -> None:
            right, left = operands.pop(), operands.pop()
            operands.append(syntax.Binary(join(left.span, right.span), waiting.pop().text, left, right))

        for operator, operand in zip(children[1::2], children[2::2], strict=True):
            while waiting and _PRECEDENCE[waiting[-1].text] >= _PRECEDENCE[operator.text]:
                if waiting[-1].text in COMPARISON_OPERATORS and operator.text in COMPARISON_OPERATORS:
                    raise error(
                        Code.SYNTAX,
                        "comparison operators cannot be chained",
                        join(waiting[-1].span, operator.span),
                        help="join comparisons with `&&`; write generic arguments as `name::<..>`",
                    )
                group_last()
            waiting.append(operator)
            operands.append(operand)
        while waiting:
            group_last()
        return operands[0]

    def cast(self, children: Children) -> Node:
        return syntax.Cast(_span(children), children[0], children[2])

    def unary(self, children: Children) -> Node:
        return syntax.Unary(_span(children), children[0].text, children[1])

    def array(self, children: Children) -> Node:
        return syntax.Array(_span(children), _nodes(children))

    def call(self, children: Children) -> Node:
        return syntax.Call(_span(children), children[0], _nodes(children[1:]))

    def method_call(self, children: Children) -> Node:
        turbofish = _after(children, "::")
        method = Segment(children[2].span, children[2].name, turbofish.elements if turbofish else [])
        return syntax.MethodCall(
            _span(children), children[0], method, _nodes(children[5 if turbofish else 3 :])
        )

    def field(self, children: Children) -> Node:
        return syntax.Field(_span(children), children[0], Segment(children[2].span, children[2].name))

    def field_value(self, children: Children) -> Node:
        name = children[_is(children[0], "mut")]
        alone = (
            named(name.span, name.name) if len(children) == 1 else syntax.Binding(name.span, name.name, None)
        )
        return syntax.FieldValue(
            _span(children), Segment(name.span, name.name), _after(children, ":") or alone
        )

    def struct(self, children: Children) -> Node:
        path, *fields = _nodes(children)
        rest = fields.pop() if isinstance(children[-2], syntax.Range) else None
        if early := next((each for each in fields if isinstance(each, syntax.Range)), None):
            raise error(
                Code.SYNTAX, "`..` must come last among the fields, with no comma after it", early.span
            )
        return syntax.Struct(_span(children), path, fields, rest)

    def index(self, children: Children) -> Node:
        return syntax.Index(_span(children), children[0], children[2])

    def literal(self, children: Children) -> Node:
        return read_literal(children[0])
