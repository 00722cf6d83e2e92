"""The values of literal tokens."""

from __future__ import annotations

import math
import re
import struct
from decimal import Decimal

from ..ir.codes import Code
from ..ir.dtypes import DTYPES, DType
from ..ir.errors import error
from .lexer import Token
from .syntax import Literal

SCALAR_TYPES = DTYPES | {"usize": DType.U64, "isize": DType.I64}

_NUMBER = re.compile(
    r"(?:(?P<radix>0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)|(?P<decimal>[0-9]+(?P<real>(\.[0-9]*)?([eE][+-]?[0-9]+)?)))"
    r"(?P<suffix>\w*)"
)
_ESCAPE = re.compile(r"\\(x[0-7][0-9a-fA-F]|u\{[0-9a-fA-F]{1,6}\}|\n\s*|.)")
_SIMPLE_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "0": "\0", "\\": "\\", '"': '"', "'": "'"}
_LONGEST_NUMBER = 400


def read_literal(token: Token) -> Literal:
    if token.kind == "NUMBER":
        return _number(token)
    if token.kind in ("true", "false"):
        return Literal(token.span, token.kind == "true", DType.BOOL)
    if token.text.startswith("b'"):
        is_hex = re.fullmatch(r"b'\\x[0-9a-fA-F]{2}'", token.text)
        text = chr(int(token.text[4:6], 16)) if is_hex else _unescape(token.text[2:-1], token)
        if len(text) != 1:
            raise error(Code.BAD_LITERAL, "a byte literal holds one byte", token.span)
        return Literal(token.span, ord(text), DType.U8)
    if token.kind == "CHAR" or token.text[0] in "bc":
        raise error(Code.UNSUPPORTED, "characters and byte strings are not supported", token.span)
    if token.text.startswith("r"):
        return Literal(token.span, token.text[1:].strip("#")[1:-1])
    return Literal(token.span, _unescape(token.text[1:-1], token))


def _number(token: Token) -> Literal:
    parts = _NUMBER.fullmatch(token.text.replace("_", ""))
    if parts is None or len(token.text) > _LONGEST_NUMBER:
        raise error(Code.BAD_LITERAL, "malformed number", token.span)
    if parts["suffix"] in ("i128", "u128"):
        raise error(Code.UNSUPPORTED, "128-bit integers are not supported", token.span)
    suffix = SCALAR_TYPES.get(parts["suffix"])
    fits = suffix and (
        suffix.is_int if parts["radix"] else suffix.is_float if parts["real"] else suffix.bits > 1
    )
    if parts["suffix"] and not fits:
        raise error(Code.BAD_LITERAL, f"invalid suffix `{parts['suffix']}` for this number", token.span)
    if parts["radix"]:
        return Literal(token.span, int(parts["radix"], 0), suffix)
    if parts["real"] or (suffix and suffix.is_float):
        return Literal(token.span, float(parts["decimal"]), suffix, parts["decimal"])
    return Literal(token.span, int(parts["decimal"]), suffix)


def _unescape(text: str, token: Token) -> str:
    def replacement(match: re.Match[str]) -> str:
        escape = match[1]
        if escape[0] == "\n":
            return ""
        if len(escape) > 1:
            point = int(escape[1:].strip("{}"), 16)
            if point <= 0x10FFFF and not 0xD800 <= point <= 0xDFFF:
                return chr(point)
        elif escape in _SIMPLE_ESCAPES:
            return _SIMPLE_ESCAPES[escape]
        raise error(Code.BAD_LITERAL, f"unknown escape `\\{escape}`", token.span)

    return _ESCAPE.sub(replacement, text)


def number_for(literal: Literal, dtype: DType) -> int | float:
    """The literal's value, ready to be rounded to `dtype` as if straight from its digits."""
    value = literal.value
    assert not isinstance(value, str)
    if not literal.digits or dtype is DType.F64 or not 0 < abs(value) < math.inf:
        return value
    # Round to odd first, so that the second rounding is not a double rounding.
    exact, nearest = Decimal(literal.digits), Decimal.from_float(abs(value))
    if exact == nearest or struct.pack("<d", value)[0] & 1:
        return value
    return math.nextafter(value, math.copysign(math.inf, value) if exact > nearest else 0.0)
