"""The IR's text form, which parses back to the same IR. docs/ir.md describes it."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from .codes import Code
from .diagnostics import Source, Span, did_you_mean
from .dtypes import DTYPES
from .errors import CompileError, error
from .nodes import Block, Function, Op, Value
from .opcodes import Combine, Hint, Opcode, Precision
from .types import Kind, Type
from .verify import verify

VERSION = 1
MAX_DEPTH = 200

_HEADER = "teenyc-ir"
_NAME = r"[A-Za-z_]\w*"
_FILE = r"[\w./-]+"
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_FREE_TEXT = ("message", "prefix", "asm", "constraints")
_SECOND_REGION = {Opcode.IF: "else", Opcode.WHILE: "do"}


def print_function(function: Function, *, spans: bool = True) -> str:
    return _Printer(spans).function(function)


def parse_functions(text: str, source: Source) -> list[Function]:
    """The verified functions of the text. `source` is the IR file itself, which errors point into."""
    return _Parser(text.removeprefix("\ufeff"), source).file()


def _quoted(text: str, unless: str) -> str:
    return text if re.fullmatch(unless, text, re.ASCII) else json.dumps(text)


def _attribute_text(name: str, value: Any) -> str:
    if name in _FREE_TEXT or isinstance(value, bool | tuple):
        return json.dumps(value)
    if isinstance(value, float) and math.isnan(value) and math.copysign(1, value) < 0:
        return "-nan"
    return str(value)


class _Printer:
    def __init__(self, spans: bool) -> None:
        self.spans = spans
        self.lines = [f"{_HEADER} {VERSION}"]
        self.labels: dict[Value, str] = {}
        self.uses_of_name: Counter[str] = Counter()

    def function(self, function: Function) -> str:
        self.line(
            0, f"kernel {_quoted(function.name, _NAME)}({self.typed(function.params)}) {{", function.span
        )
        self.block(function.body, 1)
        return "\n".join([*self.lines, "}\n"])

    def label(self, value: Value) -> str:
        if value not in self.labels:
            earlier = self.uses_of_name[value.name]
            self.uses_of_name[value.name] += 1
            suffix = f".{earlier}" if earlier else ""
            self.labels[value] = f"%{_quoted(value.name, _NAME)}{suffix}" if value.name else f"%{earlier}"
        return self.labels[value]

    def typed(self, values: list[Value]) -> str:
        return ", ".join(f"{self.label(value)}: {value.type}" for value in values)

    def line(self, depth: int, text: str, span: Span | None = None) -> None:
        if span and self.spans:
            text += f"  @ {_quoted(span.source.name, _FILE)}:{span.line}:{span.column}"
            text += (
                f"-{span.end_column}" if span.end_line == span.line else f"-{span.end_line}:{span.end_column}"
            )
        self.lines.append("  " * depth + text)

    def opening(self, region: Block) -> str:
        return f"({self.typed(region.args)}) {{" if region.args else "{"

    def block(self, block: Block, depth: int) -> None:
        for op in block.ops:
            words = [
                f"{self.typed(op.results)} =" if op.results else "",
                op.code,
                ", ".join(map(self.label, op.operands)),
                *(f"{name}={_attribute_text(name, value)}" for name, value in op.attrs.items()),
                self.opening(op.regions[0]) if op.regions else "",
            ]
            self.line(depth, " ".join(filter(None, words)), op.span)
            for position, region in enumerate(op.regions):
                if position:
                    self.line(depth, f"}} {_SECOND_REGION[op.code]} {self.opening(region)}")
                self.block(region, depth + 1)
            if op.regions:
                self.line(depth, "}")
        if block.yields:
            self.line(depth, f"yield {', '.join(map(self.label, block.yields))}")


_COUNT = r"\d{1,9}"
_TOKENS = re.compile(
    "|".join(
        f"(?P<{kind}>{pattern})"
        for kind, pattern in {
            "blank": r"[ \t\r]+|//.*",
            "newline": r"\n",
            "value": rf"%(?:\d+|(?:{_NAME}|{_STRING})(?:\.\d+)?)",
            "span": rf"@ ?(?:{_FILE}|{_STRING}):{_COUNT}:{_COUNT}-{_COUNT}(?::{_COUNT})?",
            "type": r"(?:ptrs?|desc|list)<\w+>(?:\[\w*\])?|\w{1,8}\[\w*\]",
            "number": r"-?(?:\d{1,40}(?:\.\d+)?(?:e[+-]?\d+)?|inf|nan)\b",
            "word": rf"{_HEADER}|{_NAME}",
            "string": _STRING,
            "mark": r".",
        }.items()
    ),
    re.ASCII,
)
_TYPE = re.compile(rf"(?:(ptrs?|desc|list)<(\w+)>|(\w+))(?:\[({_COUNT}(?:x{_COUNT}){{0,31}})\])?", re.ASCII)
_OPCODES = {code.value: code for code in Opcode}
_WORDS: dict[str, Any] = {
    "true": True,
    "false": False,
    **{member.value: member for words in (Combine, Hint, Precision) for member in words},
}
_Item = TypeVar("_Item")


class _Token(NamedTuple):
    kind: str
    text: str
    span: Span


def _tokens(text: str, source: Source) -> list[_Token]:
    tokens, line, line_start = [], 1, 0
    for match in _TOKENS.finditer(text + "\n"):
        if match.lastgroup != "blank":
            span = Span(source, line, match.start() - line_start + 1, line, match.end() - line_start + 1)
            tokens.append(_Token(str(match.lastgroup), match[0], span))
        if match.lastgroup == "newline":
            line, line_start = line + 1, match.end()
    return [*tokens, _Token("end", "", tokens[-1].span)]


def _malformed(message: str, token: _Token, help: str = "") -> CompileError:
    return error(Code.MALFORMED_IR, message, token.span, help=help)


def _unquoted(text: str, token: _Token) -> str:
    try:
        return str(json.loads(text)) if text.startswith('"') else text
    except json.JSONDecodeError:
        raise _malformed("this string has a bad escape or a control character", token) from None


class _Parser:
    def __init__(self, text: str, source: Source) -> None:
        self.pending = _tokens(text, source)[::-1]
        self.values: dict[str, Value] = {}
        self.written_spans: dict[Op | Function, Span | None] = {}

    @property
    def next(self) -> _Token:
        return self.pending[-1]

    def accept(self, text: str) -> bool:
        return self.next.text == text and bool(self.pending.pop())

    def unexpected(self, wanted: str) -> CompileError:
        endings = {"newline": "the end of the line", "end": "the end of the text"}
        found = endings.get(self.next.kind, f"`{self.next.text[:40]}`")
        return _malformed(f"expected {wanted}, found {found}", self.next)

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.unexpected(f"`{text}`")

    def take(self, wanted: str, *kinds: str) -> _Token:
        if self.next.kind not in kinds:
            raise self.unexpected(wanted)
        return self.pending.pop()

    def separated(self, item: Callable[[], _Item]) -> list[_Item]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def skip_empty_lines(self) -> None:
        while self.accept("\n"):
            pass

    def end_line(self) -> None:
        self.take("the end of the line", "newline")
        self.skip_empty_lines()

    def file(self) -> list[Function]:
        self.skip_empty_lines()
        functions: list[Function] = []
        while not functions or self.next.kind != "end":
            if not functions or self.next.text == _HEADER:
                self.header()
            functions.append(self.function())
        return functions

    def header(self) -> None:
        if not self.accept(_HEADER):
            raise self.unexpected(f"the header `{_HEADER} {VERSION}`")
        token = self.next
        if (version := self.integer()) != VERSION:
            message = f"this IR has version {version}, and this teenyc reads version {VERSION}"
            raise _malformed(message, token, "upgrade teenyc" if version > VERSION else "")
        self.end_line()

    def function(self) -> Function:
        self.values, self.written_spans = {}, {}
        self.expect("kernel")
        name = self.take("the kernel's name", "word", "string", "number")
        function = Function(_unquoted(name.text, name), self.opening(), name.span)
        self.written_spans[function] = self.span()
        self.fill(function.body, 0)
        self.end_line()
        # Spans point into the IR text until verification has passed, so that its errors point there.
        verify(function)
        for item, span in self.written_spans.items():
            item.span = span
        return function

    def opening(self) -> Block:
        block = Block()
        if self.accept("(") and not self.accept(")"):
            block.args = self.separated(self.definition)
            self.expect(")")
        self.expect("{")
        return block

    def fill(self, block: Block, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise _malformed(f"regions nest more than {MAX_DEPTH} deep", self.next)
        self.end_line()
        while self.next.text not in ("}", "yield"):
            block.ops.append(self.op(depth))
        if self.accept("yield"):
            block.yields = self.separated(self.use)
            self.end_line()
        self.expect("}")

    def op(self, depth: int) -> Op:
        results = []
        if self.next.kind == "value":
            results = self.separated(self.definition)
            self.expect("=")
        word = self.take("an op or `}`", "word")
        if word.text not in _OPCODES:
            raise _malformed(f"unknown op `{word.text}`", word, did_you_mean(word.text, _OPCODES))
        operands = self.separated(self.use) if self.next.kind == "value" else []
        op = Op(_OPCODES[word.text], operands, {}, word.span, results=results)
        for result in results:
            result.op = op
        while self.next.kind == "word":
            name = self.pending.pop()
            if name.text in op.attrs:
                raise _malformed(f"`{name.text}` is given twice", name)
            self.expect("=")
            op.attrs[name.text] = self.attribute()
        if self.next.text in ("(", "{"):
            op.regions.append(self.opening())
        self.written_spans[op] = self.span()
        if op.regions:
            self.fill(op.regions[0], depth + 1)
            if op.code in _SECOND_REGION:
                self.expect(_SECOND_REGION[op.code])
                op.regions.append(self.opening())
                self.fill(op.regions[1], depth + 1)
        self.end_line()
        return op

    def definition(self) -> Value:
        token = self.take("a value", "value")
        if token.text in self.values:
            raise _malformed(f"`{token.text}` is defined twice", token)
        self.expect(":")
        name = _unquoted(re.sub(r"^%\d*|\.\d+$", "", token.text), token)
        self.values[token.text] = Value(self.type(), name=name)
        return self.values[token.text]

    def use(self) -> Value:
        token = self.take("a value", "value")
        if token.text not in self.values:
            raise _malformed(f"`{token.text}` is not defined", token)
        return self.values[token.text]

    def type(self) -> Type:
        token = self.take("a type", "type", "word")
        match = _TYPE.fullmatch(token.text)
        dtype = DTYPES.get(match[2] or match[3]) if match else None
        if match is None or dtype is None:
            raise _malformed(f"`{token.text[:40]}` is no type", token)
        shape = tuple(map(int, match[4].split("x"))) if match[4] else ()
        return Type(dtype, shape, Kind(match[1]) if match[1] else Kind.NUMBER)

    def integer(self) -> int:
        if self.next.kind != "number" or not self.next.text.lstrip("-").isdigit():
            raise self.unexpected("an integer")
        return int(self.pending.pop().text)

    def attribute(self) -> Any:
        if self.accept("["):
            items = self.separated(self.integer)
            self.expect("]")
            return tuple(items)
        token = self.take("an attribute's value", "number", "word", "string")
        if token.kind == "number":
            return int(token.text) if token.text.lstrip("-").isdigit() else float(token.text)
        return _WORDS.get(token.text, token.text) if token.kind == "word" else _unquoted(token.text, token)

    def span(self) -> Span | None:
        if self.next.kind != "span":
            return None
        token = self.pending.pop()
        start, _, end = token.text.removeprefix("@").lstrip().rpartition("-")
        quoted_name, line, column = start.rsplit(":", 2)
        end_line, _, end_column = end.rpartition(":")
        name = _unquoted(quoted_name, token)
        return Span(Source(name, name), int(line), int(column), int(end_line or line), int(end_column))
