"""Parses one item at a time with lark, and explains what does not parse."""

from __future__ import annotations

import contextlib
import functools
import pathlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import lark

from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic
from ..ir.errors import CompileError, error
from ..ir.folders import cache_folder
from . import syntax
from .automaton import Automaton
from .brackets import CLOSERS
from .items import (
    ITEM_STARTS,
    Attribute,
    Item,
    loop_attributes,
    read_attributes,
    read_visibility,
    scan_item,
    where_bounds,
)
from .kernel_macros import with_plain_pointers, with_tiles
from .lexer import Token, TokenFile, join
from .limits import MAX_NESTING, too_deep
from .recovery import Placed, Recovered, recover
from .tree_builder import LoopStart, NestedItem, TreeBuilder

_STARTS = ["header", "block", "constant", "alias", "struct_header", "impl_header", "type", "expression"]
_building = threading.Lock()


@functools.cache
def _parser() -> tuple[lark.Lark, dict[str, str]]:
    """The parser, and lark's name for each keyword and punctuation mark."""
    cache = cache_folder() / f"grammar-{lark.__version__}-{sys.implementation.cache_tag}.lark-cache"
    with contextlib.suppress(OSError):
        cache.parent.mkdir(parents=True, exist_ok=True)
    # lark rebuilds a cache that is stale or damaged, and goes on without one that it cannot write.
    parser = lark.Lark(
        pathlib.Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8"),
        parser="lalr",
        lexer="basic",
        start=_STARTS,
        transformer=TreeBuilder(),
        keep_all_tokens=True,
        maybe_placeholders=False,
        cache=str(cache),
    )
    return parser, {"END": "$END", **{terminal.pattern.value: terminal.name for terminal in parser.terminals}}


def _grammar_tokens(file: TokenFile, extent: range, raw_pointers: bool) -> Iterator[tuple[int, Token]]:
    """The tokens that the grammar sees, each with its index in the file."""
    tokens, index = file.tokens, extent.start
    opened: list[int] = []
    while index < extent.stop:
        attributes = read_attributes(file, index) if tokens[index].kind == "#" else None
        _, is_enabled, first = attributes or ((), True, index)
        token = tokens[first]
        if attributes and is_enabled and (on_loop := loop_attributes(file, attributes)):
            token = LoopStart(token.kind, token.text, token.start, file)
            token.attributes = [_with_arguments(file, each, range(index, first)) for each in on_loop]
        in_block = opened and tokens[opened[-1]].kind == "{"
        starts_statement = in_block and tokens[index - 1].kind in ("{", "}", ";")
        if starts_statement and tokens[first + (token.kind == "unsafe")].kind in ITEM_STARTS:
            nested = NestedItem("ITEM", token.text, token.start, file)
            nested.item = scan_item(file, index, file.closer[opened[-1]])
            if nested.item.name or nested.item.keyword in ("use", "impl") or not is_enabled:
                yield first, nested
                index = nested.item.extent.stop
                continue
        follows_range = tokens[index - 1].kind == ".." and tokens[index - 2].kind not in (",", "{")
        if follows_range and token.kind == "{" and tokens[file.after(first)].kind not in "{)":
            yield index, Token("ENDLESS", "..", tokens[index - 1].start, file)
        if not is_enabled:
            yield index, Token("DISABLED", "#", tokens[index].start, file)
        if first >= extent.stop:
            return
        if (
            not is_enabled
            and token.kind == "NAME"
            and tokens[first + 1].kind == "!"
            and first + 2 in file.closer
        ):
            yield first, token  # A macro call, which is parsed as a name.
            index = file.after(first + 2)
            continue
        if token.kind in CLOSERS:
            opened.append(first)
            if len(opened) > MAX_NESTING:
                raise too_deep(token.span)
        elif token.kind in (")", "]", "}"):
            opened.pop()
        elif raw_pointers and token.kind == "*" and tokens[first + 1].kind in ("mut", "const"):
            token = Token("RAW", token.text, token.start, file)
        yield first, token
        index = first + 1
        if (
            token.kind == "{"
            and tokens[index].kind == "#"
            and not read_attributes(file, index, inner=True).is_enabled
        ):
            yield index, Token("EMPTIED", "#", tokens[index].start, file)
            index = file.closer[first]


def _with_arguments(file: TokenFile, attribute: Attribute, among: range) -> syntax.Segment:
    after = next(file.tokens[index + 1] for index in among if file.tokens[index].span == attribute.span)
    if after.kind == "=":
        help = "a count goes in parentheses, as in `#[unroll(4)]`"
        raise error(Code.BAD_ATTRIBUTE, f"`#[{attribute.name}]` takes no `=`", after.span, help=help)
    arguments = [parse(file, part, "expression") for part in file.split_at_commas(attribute.arguments)]
    return syntax.Segment(attribute.span, attribute.name, arguments)


def parse(file: TokenFile, extent: range, start: str) -> Any:
    return _parse_tokens(file, start, _tokens_to_parse(file, extent, start, raw_pointers=False))


def _tokens_to_parse(file: TokenFile, extent: range, start: str, raw_pointers: bool) -> list[Placed]:
    placed = [
        (index, Token("SELF", token.text, token.start, file))
        if start == "header" and token.text == "self" and file.tokens[index + 1].kind != "::"
        else (index, token)
        for index, token in _grammar_tokens(file, extent, raw_pointers)
    ]
    return [*placed, (extent.stop, Token("END", "", file.tokens[extent.stop].start, file))]


def _begin(start: str) -> tuple[Any, dict[str, str]]:
    with _building:
        parser, terminal_names = _parser()
    return parser.parse_interactive("", start).parser_state, terminal_names


def _parse_tokens(file: TokenFile, start: str, tokens: list[Placed]) -> Any:
    state, terminal_names = _begin(start)
    tree = None
    for index, token in tokens:
        if (
            token.kind == "{"
            and Automaton(state.parse_conf, terminal_names, state.state_stack).opens_fields()
        ):
            token = Token("FIELDS", token.text, token.start, file)
        token.type = terminal_names.get(token.kind, token.kind)
        try:
            tree = state.feed_token(token, token.kind == "END")
        except lark.UnexpectedToken as unexpected:
            kinds = {name: kind for kind, name in terminal_names.items()}
            expected = {kinds.get(name, name) for name in unexpected.expected}
            raise _unsupported(file, index, token, expected) or _unexpected(file, index, expected) from None
    return tree


def _parse_function_part(function: Item, extent: range, start: str) -> Any:
    """Parses a function's header or its body. If the file recovers from errors, they are kept for `body_of`."""
    file = function.file
    tokens = _tokens_to_parse(file, extent, start, function.is_entry_point)
    if not file.recovers:
        return _parse_tokens(file, start, tokens)
    state, terminal_names = _begin(start)
    automaton = Automaton(state.parse_conf, terminal_names, state.state_stack)
    recovered = recover(
        tokens, functools.partial(_parse_tokens, file, start), automaton, bool(function.kernel_attribute)
    )
    function.parsed.setdefault("recovered", []).append(recovered)
    return recovered.tree


def syntax_errors_of(function: Item) -> list[Diagnostic]:
    """The syntax errors that the parser recovered from, in the parts of the function parsed so far."""
    return [each for part in function.parsed.get("recovered", ()) for each in part.errors]


def _with_syntax_errors(function: Item, body: syntax.Block) -> syntax.Block:
    """Starts a mended body with a statement that reports what was wrong with it, or with the header."""
    header_of(function)
    parts: list[Recovered] = function.parsed.get("recovered", [])
    if errors := syntax_errors_of(function):
        guessed = [each for part in parts for each in part.guessed]
        # A parameter that was left out gets a value that fails, so that its uses are no further errors.
        lost = [
            syntax.Let(name.span, syntax.named(name.span, name.name), None, syntax.named(name.span, ""))
            for part in parts
            for name in part.lost
        ]
        body.statements[:0] = [syntax.Mended(body.span, errors, guessed), *lost]
    return body


_UNSUPPORTED_TOKENS = {
    "?": "the `?` operator is",
    "async": "`async` is",
    "await": "`async` is",
    "dyn": "trait objects are",
    "ref": "`ref` patterns are",
    "DISABLED": "a `#[cfg]` in this position is",
    "EMPTIED": "a `#![cfg]` in this position is",
}


def _unsupported(file: TokenFile, index: int, token: Token, expected: set[str]) -> CompileError | None:
    """Names the Rust feature that the unexpected token is part of, if it is one that we know."""
    before, after = (file.tokens[min(max(index + step, 0), len(file.tokens) - 1)] for step in (-1, 1))
    span, help = token.span, ""
    if token.kind in _UNSUPPORTED_TOKENS:
        feature = _UNSUPPORTED_TOKENS[token.kind]
    elif token.kind == "ENDLESS":
        feature, help = "ranges without an end are", "use `loop` and a counter"
    elif (
        token.kind == "!"
        and before.kind == "NAME"
        and (after.kind in CLOSERS or before.text == "macro_rules")
    ):
        feature, span = "macros are", join(before.span, span)
        if "assert" in before.text or "print" in before.text:
            help = "use `T::static_assert`, `T::device_assert` or `T::device_print`"
    elif token.kind == "*" and after.kind in ("mut", "const"):
        feature, help = "raw pointers are", "use `T::Pointer<..>`"
    elif token.kind == "let" and before.kind in ("while", "&&"):
        feature = "`while let` and `let` chains are"
    elif token.kind == "else" and ";" in expected and before.kind != "}":
        feature = "`let ... else` is"
    else:
        return None
    return error(Code.UNSUPPORTED, f"{feature} not supported in kernels", span, help=help)


def _unexpected(file: TokenFile, index: int, expected: set[str]) -> CompileError:
    token, before = file.tokens[index], file.tokens[max(index - 1, 0)]
    shown = token.text if token.text.isprintable() and len(token.text) < 40 else ascii(token.text[:20])
    found = f"`{shown}`" if token.text else "the end of the file"
    name, brace = file.tokens[max(index - 3, 0)], file.tokens[max(index - 2, 0)]
    if token.kind in (":", ",") and brace.kind == "{" and name.text[:1].isupper() and ";" in expected:
        help = "put it in parentheses"
        return error(
            Code.SYNTAX, "a struct literal is not allowed here", join(name.span, token.span), help=help
        )
    if ";" in expected and "NUMBER" not in expected and token.span.line > before.span.end_line:
        end = before.start + len(before.text)
        return error(
            Code.SYNTAX, f"expected `;` or `,`, found {found}", file.span(end, end + 1), label="missing here"
        )
    if "NUMBER" in expected and "NAME" in expected and "(" in expected:
        wanted = "an expression" if "if" in expected else "a type" if "fn" in expected else "a pattern"
    elif "fn" in expected and "NAME" in expected:
        wanted = "a type"
    elif ":" in expected and "@" in expected:
        wanted = "`:`" if token.kind == "NAME" else ""
    elif "+" in expected and "as" in expected:
        wanted = "an operator or the end of the expression"
    else:
        words = sorted(
            "a name" if kind == "NAME" else f"`{kind}`"
            for kind in expected
            if not kind.isupper() or kind == "NAME"
        )
        wanted = (
            " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]])) if 0 < len(words) <= 6 else ""
        )
    message = f"expected {wanted}, found {found}" if wanted else f"did not expect {found} here"
    return error(Code.SYNTAX, message, token.span)


def _parsed(item: Item, extent: range, start: str) -> Any:
    if start not in item.parsed:
        tree = parse(item.file, extent, start)
        _spell_out_self(tree, item)
        item.parsed[start] = tree
    return item.parsed[start]


def _spell_out_self(tree: syntax.Node, item: Item) -> None:
    """Puts the type of the item's `impl` in place of each `Self`."""
    type_ = item.owner and header_of(item.owner).result
    if isinstance(type_, syntax.Path):
        for node in list(tree.walk()):
            if isinstance(node, syntax.Path) and (first := node.segments[0]).name == "Self" and not node.base:
                node.segments[:1] = [replace(segment, span=first.span) for segment in type_.segments]


def header_of(item: Item) -> syntax.Header:
    """The header of a function, a struct, a type alias or an `impl`. A method's generics start with its `impl`'s."""
    if item.keyword == "type":
        alias: syntax.Header = _parsed(item, item.extent, "alias")
        return alias
    if "header" not in item.parsed:
        end = item.find("where") or item.body or item.extent.stop
        start = "impl_header" if item.keyword == "impl" else "header"
        parsed: syntax.Header = (
            _struct_header(item, end)
            if item.keyword == "struct"
            else _parse_function_part(item, range(item.extent.start, end), start)
            if item.keyword == "fn"
            else parse(item.file, range(item.extent.start, end), start)
        )
        if item.owner:
            _spell_out_self(parsed, item)
            parsed.generics[:0] = [
                replace(each, bounds=list(each.bounds)) for each in header_of(item.owner).generics
            ]
        bounds = list(where_bounds(item))
        for generic in parsed.generics:
            generic.bounds += [
                syntax.Segment(bound.span, bound.name)
                for subject, bound in bounds
                if subject.name == generic.name
            ]
        item.parsed["header"] = with_plain_pointers(item, parsed) if item.kernel_attribute else parsed
    header: syntax.Header = item.parsed["header"]
    return header


def _struct_header(item: Item, end: int) -> syntax.Header:
    file, is_tuple = item.file, item.body is None
    opener = item.find("(") if is_tuple else item.body
    end = min(end, opener or item.find(";") or end)
    header: syntax.Header = parse(file, range(item.extent.start, end), "struct_header")
    names: set[str] = set()
    for extent in file.split_at_commas(file.inside(opener), in_types=True) if opener else ():
        _, is_enabled, index = read_attributes(file, extent.start)
        if not is_enabled:
            continue
        visibility, index = read_visibility(file, index)
        first = file.tokens[index]
        if not is_tuple and (first.kind, file.tokens[index + 1].kind) != ("NAME", ":"):
            raise error(Code.SYNTAX, "expected a field, as in `name: Type`", first.span)
        type_ = parse(file, range(index + 2 * (not is_tuple), extent.stop), "type")
        name, span = (str(len(names)), type_.span) if is_tuple else (first.name, first.span)
        if name in names:
            raise error(Code.DUPLICATE_NAME, f"field `{name}` is already declared", span)
        names.add(name)
        header.parameters.append(
            syntax.FieldDeclaration(span, syntax.named(span, name), type_, None, name, visibility)
        )
    return header


def body_of(function: Item) -> syntax.Block:
    if "block" not in function.parsed:
        start = function.body
        if start is None:
            raise error(Code.SYNTAX, f"function `{function.name}` has no body", function.name_token.span)
        extent = range(start, function.extent.stop)
        written = _with_syntax_errors(function, _parse_function_part(function, extent, "block"))
        _spell_out_self(written, function)
        function.parsed["block"] = (
            with_tiles(header_of(function), written) if function.kernel_attribute else written
        )
    body: syntax.Block = function.parsed["block"]
    return body


def derivative_of(function: Item) -> syntax.Node | None:
    """The expression in the function's `#[derivative(..)]`, or None."""
    if "derivative" not in function.parsed:
        found = [each for each in function.attributes if each.name == "derivative"]
        if len(found) > 1 or not all(each.arguments for each in found):
            help = "write `#[derivative(name_of_function)]`"
            raise error(Code.BAD_ATTRIBUTE, "a helper has one derivative", found[-1].span, help=help)
        if node := parse(function.file, found[0].arguments, "expression") if found else None:
            _spell_out_self(node, function)
        function.parsed["derivative"] = node
    named: syntax.Node | None = function.parsed["derivative"]
    return named


def constant_of(item: Item) -> syntax.Let:
    constant: syntax.Let = _parsed(item, item.extent, "constant")
    return constant
