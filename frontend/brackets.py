"""Guesses where a bracket is missing in a file whose brackets do not pair up.

Counting shows that one is missing, but not where: a lost `}` is noticed only at the end of the file. People
indent what they mean, so the guess goes by the indentation, and by tokens such as `;` that end a call.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

CLOSERS = {"(": ")", "[": "]", "{": "}"}
OPENERS = {closer: opener for opener, closer in CLOSERS.items()}
STRAY = "STRAY"
"""The kind that a closing bracket gets when it closes nothing."""
_LEADING_SPACE = re.compile(r"^[ \t]*", re.MULTILINE)


class Lexeme(Protocol):
    kind: str
    text: str
    start: int


class Mend(NamedTuple):
    """One repair: a bracket of this kind is inserted before the token at `place`, or that token is marked `STRAY`."""

    place: int
    kind: str
    partner: int
    """The bracket that had no partner."""


class _Pairs(NamedTuple):
    closer: dict[int, int]
    """The index of each opening bracket's partner, in the order of the closing ones."""
    unclosed: list[int]
    strays: list[int]


def next_mend(tokens: Sequence[Lexeme], text: str) -> Mend:
    """The next repair to make. Braces are repaired first, since they bound the search for the other brackets."""
    layout = _Layout(tokens, text)
    if layout.braces.strays:
        return layout.missing_opening_brace(layout.braces.strays[0])
    if layout.braces.unclosed:
        return layout.missing_closing_brace(layout.braces.unclosed[-1])
    blocks = [*layout.braces.closer.items(), (-1, len(tokens))]
    blocks.sort(key=lambda block: _is_balanced(layout.kinds[block[0] + 1 : block[1]]))  # Only to save time.
    return next(filter(None, (layout.mend_in_block(opener + 1, closer) for opener, closer in blocks)))


def _is_balanced(kinds: list[str]) -> bool:
    return kinds.count("(") == kinds.count(")") and kinds.count("[") == kinds.count("]")


class _Layout:
    def __init__(self, tokens: Sequence[Lexeme], text: str) -> None:
        self.tokens, self.text = tokens, text
        self.kinds = [token.kind for token in tokens]
        self._margins = list(_LEADING_SPACE.finditer(text))
        self.braces = self._pairs("{", range(len(tokens)))

    def _pairs(self, opener: str, indices: Iterable[int]) -> _Pairs:
        """Pairs one kind of bracket by counting alone."""
        pairs, closer = _Pairs({}, [], []), CLOSERS[opener]
        for index in indices:
            if self.kinds[index] == opener:
                pairs.unclosed.append(index)
            elif self.kinds[index] == closer and pairs.unclosed:
                pairs.closer[pairs.unclosed.pop()] = index
            elif self.kinds[index] == closer:
                pairs.strays.append(index)
        return pairs

    def _starts_line(self, index: int) -> bool:
        if not 0 < index < len(self.kinds):
            return True
        before = self.tokens[index - 1]
        return "\n" in self.text[before.start + len(before.text) : self.tokens[index].start]

    def _line_start(self, index: int) -> int:
        """The first token of the token's line."""
        return next(i for i in range(index, -1, -1) if self._starts_line(i))

    def _indent(self, index: int) -> int:
        margin = self._margins[bisect_right(self._margins, self.tokens[index].start, key=re.Match.start) - 1]
        return len(margin[0].expandtabs(4))

    def _outside_braces(self, start: int, stop: int) -> Iterator[int]:
        """The tokens of a stretch. A nested block shows only as its `{`."""
        while start < stop:
            yield start
            start = self.braces.closer.get(start, start) + 1

    def _margin(self, brace: int) -> int:
        """The indentation of the statement or the item that a `{` belongs to."""
        first = brace
        while first and self.kinds[first - 1] not in (";", "{", "}"):
            first -= 1
        return min(map(self._indent, range(first, brace + 1)))

    def missing_closing_brace(self, unclosed: int) -> Mend:
        """Finds where a `}` is missing.

        The block that lost it was paired with that of the enclosing block, which is indented less.
        """
        end = self._end_by_indentation(unclosed)
        robbers = (
            opener
            for opener, closer in self.braces.closer.items()
            if unclosed < opener < end and self._starts_line(closer)
            if self._indent(closer) < self._margin(opener)
        )
        opener = next(robbers, unclosed)
        while (outer := self._block_around(opener)) >= unclosed and self._end_by_indentation(outer) < opener:
            opener = outer  # The outer block ended at an `else` that has no `}` before it.
        end = self._end_by_indentation(opener)
        line = self._line_start(opener)
        if self.kinds[line] in ("let", "use") and self._line_start(end - 1) == line:
            end -= self.kinds[end - 1] == ";"
        return Mend(end, "}", opener)

    def _block_around(self, index: int) -> int:
        openers = (i for i in reversed(range(index)) if self.kinds[i] == "{")
        return next((i for i in openers if self.braces.closer.get(i, index + 1) > index), -1)

    def _end_by_indentation(self, opener: int) -> int:
        stop, margin = self.braces.closer.get(opener, len(self.kinds)), self._margin(opener)
        is_flat = not margin and opener + 1 < stop and not self._indent(opener + 1)
        for index in self._outside_braces(opener + 1, stop):
            kind = self.kinds[index]
            if kind == "else" and self.kinds[index - 1] != "}":
                return index
            # In a function that is not indented at all, only the next item shows where it ends.
            may_follow = not is_flat or kind in ("#", "fn", "pub", "struct", "impl", "mod")
            if self._starts_line(index) and self._indent(index) <= margin and may_follow:
                return index
        return stop

    def missing_opening_brace(self, stray: int) -> Mend:
        """Finds where a `{` is missing.

        The `}` that lost it was paired with the enclosing block, which is indented less.
        """
        start = self._line_above(stray) or 0
        for opener, closer in self.braces.closer.items():
            is_spread = self._starts_line(opener + 1) and self.tokens[closer].text
            if start < closer < stray and is_spread and self._indent(closer) > self._margin(opener):
                stray = closer
                break
        head = self._line_above(stray) if self._starts_line(stray) else None
        if head is not None:
            body = self._next_line(head)
            has_bounds = self.kinds[body - 1] == "where"
            while has_bounds and body < stray and self.kinds[self._next_line(body) - 1] == ",":
                body = self._next_line(body)
            if self.kinds[body - 1] not in (";", "{", "}", STRAY):
                return Mend(body, "{", stray)
        return Mend(stray, STRAY, stray)

    def _line_above(self, index: int) -> int | None:
        """The start of the nearest earlier line that is indented no more than the token's."""
        earlier = reversed(range(self._line_start(index)))
        return next(
            (i for i in earlier if self._starts_line(i) and self._indent(i) <= self._indent(index)), None
        )

    def _next_line(self, index: int) -> int:
        return next(i for i in range(index + 1, len(self.kinds) + 1) if self._starts_line(i))

    def mend_in_block(self, start: int, stop: int) -> Mend | None:
        """A repair for the round and square brackets directly between two braces, or None if they pair up."""
        indices = list(self._outside_braces(start, stop))
        round_, square = self._pairs("(", indices), self._pairs("[", indices)
        if strays := round_.strays + square.strays:
            return Mend(min(strays), STRAY, min(strays))
        suspect = min(round_.unclosed + square.unclosed, default=stop)
        opened: list[int] = []
        for index in indices:
            kind = self.kinds[index]
            if kind in OPENERS and self.kinds[opened[-1]] == OPENERS[kind]:
                opened.pop()
            elif kind in OPENERS or (
                opened and index > suspect and self._cannot_be_inside(index, opened[-1])
            ):
                return self._closing(opened[-1], index)
            elif kind in ("(", "["):
                opened.append(index)
        return self._closing(opened[-1], stop) if opened else None

    def _cannot_be_inside(self, index: int, opener: int) -> bool:
        if self.kinds[index] == ";":  # A `;` may stand within a line, in `[value; length]`.
            return self.kinds[opener] == "(" or self._starts_line(index + 1)
        is_outdented = self._starts_line(index) and self._indent(index) <= self._indent(opener)
        return is_outdented or (self.kinds[index] == "let" and self.kinds[index - 1] != "if")

    def _closing(self, opener: int, end: int) -> Mend:
        """Where a missing closer goes: before a pattern's `=`, or before the body after a header or a condition."""
        if self.kinds[opener - 1] in ("let", "for"):
            enders = ["=", "in"]
        else:
            enders = [] if self.kinds[end : end + 1] in ([";"], [")"], ["]"]) else ["{", "where", "->"]
        depth = 0
        for index in self._outside_braces(opener + 1, end):
            if not depth and self.kinds[index] in enders:
                return Mend(index, CLOSERS[self.kinds[opener]], opener)
            depth += (self.kinds[index] in ("(", "[")) - (self.kinds[index] in OPENERS)
        return Mend(end, CLOSERS[self.kinds[opener]], opener)
