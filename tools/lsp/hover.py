"""What the editor shows for the name under the mouse."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from lsprotocol import types

from ...frontend import syntax
from ...frontend.attribute_check import OUR_ATTRIBUTES
from ...frontend.context import Variable
from ...frontend.lexer import TokenFile
from ...frontend.namespaces import Definition, External
from ...frontend.ops import memory
from ...frontend.parser import body_of
from ...ir.diagnostics import Diagnostic, Span
from ...ir.errors import CompileError
from .descriptions import Description, describe, describe_attribute, meaning_in_attribute
from .optimiser import Optimised
from .program import Program
from .settings import show_bindings
from .symbols import Symbol, before_generic_arguments, in_attribute
from .workspace import Cursor, Document, Workspace

_LOOPS = ("for", "while", "loop")
_MOST_SHAPES = 4
_RAISING = "schedule_formulas"


class Draft(NamedTuple):
    """A hover, but for the part that the optimiser has yet to run for. That is slow, so it has its own thread."""

    sections: list[str]
    range: types.Range
    optimiser: Callable[[], str] | None = None

    def finish(self) -> types.Hover:
        sections = [*self.sections, self.optimiser() if self.optimiser else ""]
        text = "\n\n---\n\n".join(filter(None, sections))
        return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text), self.range)


def hover(workspace: Workspace, document: Document, params: types.HoverParams) -> Draft | None:
    cursor = workspace.cursor(document, params.position)
    if not cursor or (index := cursor.word) is None:
        return None
    token, program = cursor.file.tokens[index], cursor.program
    at = workspace.range(token.span)
    if token.kind in _LOOPS:
        loop = _innermost(cursor, index, syntax.Loop)
        optimiser = loop and _optimiser(program, loop.span, "loop")
        return Draft([], at, optimiser) if optimiser else None
    symbols = [
        each for each in cursor.symbols.at(cursor.file, index) if not isinstance(each.target, External)
    ]
    if not symbols:
        section = _in_attribute(cursor, index) or _shapes(program, token.span, token.name)
        return Draft([section], at) if section else None
    symbol, optimiser = symbols[0], None
    sections = [_about(cursor, index, symbol)]
    if (end := _end_of_call(cursor.file, index)) is not None and not isinstance(symbol.target, Variable):
        if shapes := program.shapes_ending_with(cursor.file.tokens[end].span):
            given = " or ".join(f"`{each.text}`" for each in shapes[:_MOST_SHAPES])
            sections += [f"Here it gives {given}."] * (given != "`()`")
        if _accesses_memory(symbol) and (call := _innermost(cursor, end, syntax.Call)):
            optimiser = _optimiser(program, call.span, "access")
    if any(kernel.item.name_token is token for kernel in program.kernels.values()):
        optimiser = _optimiser(program, token.span, "kernel")
    return Draft(sections, at, optimiser)


def _in_attribute(cursor: Cursor, index: int) -> str:
    name = cursor.file.tokens[index].name
    if in_attribute(cursor.file, index) is None:
        return ""
    if name in OUR_ATTRIBUTES:
        return describe_attribute(name).markdown
    return Description(f"{name} = ..", meaning).markdown if (meaning := meaning_in_attribute(name)) else ""


def _about(cursor: Cursor, index: int, symbol: Symbol) -> str:
    token, program, target = cursor.file.tokens[index], cursor.program, symbol.target
    if isinstance(target, Variable):
        name = f"let {'mut ' * target.is_mutable}{target.name}"
        found = _shapes(program, token.span, name) or _shapes(program, target.span, name)
        _, scopes = cursor.symbols.scope_at(cursor.file, index)
        let = scopes.lets.get(target) if scopes else None
        written = f"{name}: {let.type.span.text}" if let and let.type else name
        why = "Its shape is not known: its value has an error, or no kernel compiles this code with these consts."
        return found or Description(written, why).markdown
    description = describe(token.name, target)
    if isinstance(target, syntax.FieldDeclaration):
        return _shapes(program, token.span, token.name) or description.markdown
    if isinstance(target, syntax.Generic) and "Triton" not in target.traits:
        return description._replace(prose=_value_of_generic(program, target)).markdown
    return description.markdown


def _shapes(program: Program, name_span: Span, name: str) -> str:
    if not (shapes := program.shapes_ending_with(name_span)):
        return ""
    kernels = program.kernels_using(name_span)
    instance = program.instance(kernels[0]) if len(kernels) == 1 else None
    values = f"With {show_bindings(instance.bindings)}." if instance and instance.bindings else ""
    return Description("\n".join(f"{name}: {each.text}" for each in shapes[:_MOST_SHAPES]), values).markdown


def _value_of_generic(program: Program, generic: syntax.Generic) -> str:
    owners = (name for name, kernel in program.kernels.items() if kernel.item.covers(generic.span))
    if not (instance := next(map(program.instance, owners), None)):
        return ""
    if generic.name not in instance.bindings:
        return "It has no value here, so shapes show it by name. Give it a default, or set `teenyc.consts`."
    value = show_bindings({generic.name: instance.bindings[generic.name]})
    return f"Checked with {value}, from {instance.origins[generic.name]}."


def _end_of_call(file: TokenFile, index: int) -> int | None:
    """The `)` of the call, if the token names what is called."""
    tokens = file.tokens
    if tokens[index - 1].kind == "fn" or tokens[index + 1].kind not in ("(", "::"):
        return None
    opener = next((at for at in range(index + 1, len(tokens)) if tokens[at].kind == "("), None)
    if opener is None or before_generic_arguments(file, opener - 1) not in (index, index + 1):
        return None
    return file.closer[opener]


def _accesses_memory(symbol: Symbol) -> bool:
    lower = symbol.builtin.lower if symbol.builtin else None
    return getattr(getattr(lower, "func", lower), "__module__", "") == memory.__name__


def _innermost(cursor: Cursor, index: int, kind: type[syntax.Node]) -> syntax.Node | None:
    """The node of that kind around the token."""
    holder: Definition | None = cursor.symbols.holder(cursor.file, index)
    if not holder or holder.item.keyword != "fn":
        return None
    try:
        nodes = [node for node in body_of(holder.item).walk() if isinstance(node, kind)]
    except CompileError:
        return None
    start = cursor.file.tokens[index].span.start
    around = (node for node in nodes if node.span.start <= start < node.span.end)
    return max(around, key=lambda node: node.span.start, default=None)


# What the optimiser did


def _optimiser(program: Program, span: Span, noun: str) -> Callable[[], str] | None:
    for kernel in program.kernels_using(span):
        # Of the kernels that mention a helper, not all compile it.
        is_own = program.kernels[kernel].item.covers(span)
        if (instance := program.instance(kernel)) and (is_own or _compiles(program, kernel, span)):
            optimised, then = program.optimised(kernel, instance)
            now = program.dependencies(program.kernels[kernel])
            name = program.kernels[kernel].item.name_token.span
            return partial(_remarks, optimised, partial(now.moved_from, then), name, span, noun)
    return None


def _compiles(program: Program, kernel: str, span: Span) -> bool:
    place = program.dependencies(program.kernels[kernel]).place(span.source, *span.start)
    return bool(place) and any(place and each[0] == place[0] for each in program.shapes(kernel).at)


def _remarks(
    optimised: Optimised, moved: Callable[[Diagnostic], Diagnostic], kernel: Span, span: Span, noun: str
) -> str:
    outcome = optimised.outcome
    if outcome.failure:
        return f"**The optimiser** did not run: {outcome.failure}."
    remarks = list(map(moved, outcome.remarks))
    general = [each for each in remarks if not each.span or each.span == kernel]
    if noun == "kernel":
        lines = [_bullet(each, with_line=each not in general) for each in remarks]
    elif _RAISING in outcome.passes:
        # The compiler's own loops and accesses replace the author's, and have the spans of the stores.
        lines = [f"The whole kernel is rescheduled, so the compiler's own tiles replace this {noun}.\n"]
        lines += [_bullet(each) for each in remarks if each.span == span or each.message.startswith(_RAISING)]
    else:
        lines = [_bullet(each) for each in (*map(moved, outcome.inherited), *remarks) if each.span == span]
        lines = lines or [f"No pass has a remark on this {noun}."]
        if inside := [each for each in remarks if each.span and each.span != span and span.holds(each.span)]:
            lines += ["\nInside it:\n", *(_bullet(each, with_line=True) for each in inside)]
        lines += ["\nOn the kernel as a whole:\n", *map(_bullet, general)] if general else []
    changed = ", ".join(f"`{name}`" for name in outcome.passes) or "none"
    stand_ins = f", taking {show_bindings(optimised.stand_ins)}" if optimised.stand_ins else ""
    title = f"**The optimiser**, for a large launch of `{kernel.text}` on sm_{optimised.arch}{stand_ins}:\n"
    return "\n".join([title, *dict.fromkeys(lines), f"\nPasses that changed the kernel: {changed}."])


def _bullet(remark: Diagnostic, with_line: bool = False) -> str:
    name, _, message = remark.message.partition(": ")
    sentence, _, listing = message.partition("\n")
    block = Description(listing).markdown.replace("rust", "text", 1) if listing else ""
    where = f"line {remark.span.line}, " if with_line and remark.span else ""
    return f"- {where}`{name}`: {sentence}" + "".join(f"\n  {line}" for line in block.splitlines())
