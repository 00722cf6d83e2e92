"""Escapes names, comments and strings for Rust and its lints, so that a user's text can never become code."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

_KEYWORDS = """
    abstract as async await become box break const continue crate do dyn else enum extern false final fn for gen if
    impl in let loop macro match mod move mut override priv pub ref return self Self static struct super trait true
    try type typeof unsafe unsized use virtual where while yield
"""
_RESERVED = (*_KEYWORDS.split(), "foo", "baz", "quux")
"""Clippy takes the last three for placeholders."""
_WORD = re.compile(r"[A-Z]+[0-9]*(?![a-z])|[A-Z]?[a-z0-9]+")


def _words(name: str) -> list[str]:
    words = _WORD.findall(name)
    return words if words and not words[0][0].isdigit() else ["x", *words]


def snake_case(name: str) -> str:
    return "_".join(_words(name)).lower()


def camel_case(name: str) -> str:
    return "".join(word.capitalize() for word in _words(name))


class Names:
    """Hands out identifiers for one scope, no two alike."""

    def __init__(self, *taken: str) -> None:
        self._taken = {*_RESERVED, *taken}

    def add(self, name: str, *suffixes: str) -> str:
        """A new identifier like `name`, which is reserved with each of the suffixes too.

        Any added underscores follow the suffix.
        """
        marks = ""
        while any(name + suffix + marks in self._taken for suffix in ("", *suffixes)):
            marks += "_"
        self._taken.update(name + suffix + marks for suffix in ("", *suffixes))
        return name + marks


def with_suffix(name: str, suffix: str) -> str:
    """Adds a suffix to a name from `Names`, before its trailing underscores.

    Two within a name would not be snake case.
    """
    stem = name.rstrip("_")
    return stem + suffix + name[len(stem) :]


def comment(text: str, marker: str = "//") -> Iterator[str]:
    for line in text.expandtabs(4).splitlines():
        yield f"{marker} {''.join(c if c.isprintable() else ascii(c)[1:-1] for c in line)}".rstrip()


def verbatim(text: str) -> str:
    """Fences the text for a doc comment. Otherwise it could contain a code block that cargo would run as a test."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def string(text: str) -> str:
    whole = text.encode(errors="backslashreplace").decode()
    escaped = (f"\\{c}" if c in '"\\' else c if " " <= c <= "~" else f"\\u{{{ord(c):x}}}" for c in whole)
    return f'"{"".join(escaped)}"'


def literal(value: bool | int) -> str:
    return str(value).lower()


def block(head: str, lines: Iterable[str], end: str = "}") -> Iterator[str]:
    yield f"{head} {{"
    yield from (f"    {line}".rstrip() for line in lines)
    yield end
