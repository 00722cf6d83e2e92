"""The parameters of the call or the attribute that is being typed."""

from __future__ import annotations

import re
from typing import NamedTuple

from lsprotocol import types

from ...frontend import syntax
from ...frontend.attribute_check import OUR_ATTRIBUTES
from ...frontend.context import Variable
from ...frontend.lexer import TokenFile
from ...frontend.namespaces import Definition
from ...frontend.prelude import Wrapper
from .descriptions import Description, describe, describe_attribute
from .symbols import Symbol, before_generic_arguments, in_attribute
from .workspace import Cursor, Document, Workspace

_OPENING, _CLOSING = ("(", "[", "{"), (")", "]", "}")


class Call(NamedTuple):
    name: str
    callee: Symbol | None
    position: int
    """Which parameter the cursor is at. A method's receiver is the first."""
    setting: str
    """In an attribute, the `grid` of `grid = ..`."""


def call_around(cursor: Cursor) -> Call | None:
    """The innermost one. It reads back from the cursor, since what follows may not have been typed yet."""
    file, tokens = cursor.file, cursor.file.tokens
    index, depth, commas, argument = cursor.before, 0, 0, None
    while index > 0:
        text = tokens[index].text
        if text in _CLOSING:
            depth += 1
        elif text in _OPENING and depth:
            depth -= 1
            index = _callee(file, index) + 1 if text == "(" and not depth else index
        elif (
            text == "("
            and tokens[name := _callee(file, index)].kind == "NAME"
            and tokens[name - 1].kind != "fn"
        ):
            callee = next(iter(cursor.symbols.at(file, name)), None)
            if not callee or callee.target is not Wrapper.SOME:
                first = index + 1 if argument is None else argument
                setting = (
                    tokens[first].name if first < cursor.before and tokens[first + 1].kind == "=" else ""
                )
                return Call(tokens[name].name, callee, commas + (tokens[name - 1].kind == "."), setting)
            commas, argument = 0, None
        elif text in ("(", "["):
            commas, argument = 0, None
        elif not depth and text in ("{", "#", "let", ";"):
            break
        elif not depth and text == ",":
            commas, argument = commas + 1, argument or index + 1
        index -= 1
    return None


def _callee(file: TokenFile, opener: int) -> int:
    """The token before a `(` and its `::<..>`."""
    index = before_generic_arguments(file, opener - 1)
    return index - 1 if index < opener - 1 and file.tokens[index].kind == "::" else opener - 1


def signature_help(
    workspace: Workspace, document: Document, params: types.SignatureHelpParams
) -> types.SignatureHelp | None:
    cursor = workspace.cursor(document, params.position)
    if not cursor or not (call := call_around(cursor)):
        return None
    position = call.position
    if (
        not call.callee
        and call.name in OUR_ATTRIBUTES
        and in_attribute(cursor.file, cursor.before) is not None
    ):
        description, settings = describe_attribute(call.name), OUR_ATTRIBUTES[call.name]
        position = settings.index(call.setting) if call.setting in settings else len(settings)
    elif not call.callee or not (found := _signature(cursor, call.name, call.callee)):
        return None
    else:
        description = found
    parameters = [types.ParameterInformation(each) for each in _parameters(description.code)]
    prose = types.MarkupContent(types.MarkupKind.Markdown, description.prose) if description.prose else None
    return types.SignatureHelp([types.SignatureInformation(description.code, prose, parameters)], 0, position)


def _signature(cursor: Cursor, name: str, callee: Symbol) -> Description | None:
    if isinstance(callee.target, Variable):
        _, scopes = cursor.symbols.scope_at(cursor.file, cursor.before)
        let = scopes.lets.get(callee.target) if scopes else None
        if not let or not isinstance(let.value, syntax.Closure):
            return None
        return Description(f"{name}({', '.join(each.span.text for each in let.value.parameters)})")
    return describe(name, callee.target) if callee.builtin or isinstance(callee.target, Definition) else None


def _parameters(signature: str) -> list[str]:
    """What stands between the commas of its first parentheses outside a generic list."""
    found, depth, start = [], 0, None
    for mark in re.finditer(r"->|[<>()\[\]{},]", signature.removeprefix("#[").rjust(len(signature))):
        if start is not None and depth == 1 and mark[0] in ",)":
            found.append(signature[start : mark.start()].strip())
            start = mark.end()
            if mark[0] == ")":
                break
        elif mark[0] == "(" and not depth:
            start = mark.end()
        depth += (mark[0] in "<([{") - (mark[0] in ">)]}")
    return [each for each in found if each]
