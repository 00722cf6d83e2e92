"""Parses on after a syntax error, so that the rest of a function is still checked.

The tokens are edited until they parse. The first choice is a small edit at the error, such as adding the `;` of
`let a = 1` or a placeholder for the operand of `a * ;`. Failing that, a placeholder takes the place of the
whole statement. Either way the error is reported, so a mended function is never compiled.

An edit is a guess, and the checker may well object to what comes of it. So the statement is marked as
*guessed*, and its other errors are left out. Only a `;` or `,` at the end of a line is taken for certain.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, Span
from ..ir.errors import CompileError
from .automaton import Automaton
from .brackets import CLOSERS, OPENERS, STRAY
from .lexer import Token, join
from .limits import MAX_ERRORS

Placed = tuple[int, Token]
"""A token as the grammar sees it, with its index in the file."""

_HOLE = "NAME"
"""The placeholder is an empty name. Nothing has that name, so its statement fails with no further diagnostic."""
_IN_BODY = [[_HOLE], [","], [_HOLE, ";"], [":"], ["="], [">"], [";"]]
_IN_HEADER = [[","], [":"], [">"]]
_TEXTS = {">": ">", "NUMBER": "2"}
"""The texts of those added tokens that the tree keeps the text of.

The others are empty, and take no room in the file.
"""
_WITH_A_HEAD = ("if", "while", "for", "match")


class Recovered(NamedTuple):
    tree: Any
    errors: list[Diagnostic]
    guessed: list[Span]
    lost: list[Token]
    """The names of the parameters that were left out."""


class _Edit(NamedTuple):
    start: int
    stop: int
    tokens: Sequence[Placed]
    """What takes the place of those from `start` to `stop`."""
    is_certain: bool = False


def recover(
    tokens: list[Placed], parse: Callable[[list[Placed]], Any], start: Automaton, is_kernel: bool
) -> Recovered:
    """Edits the tokens until they parse, and raises the errors if no edit helps. The last token must be `END`."""
    file = tokens[0][1].file
    whole = file.span(tokens[0][1].start, tokens[-1][1].start)
    errors = [each for each in file.errors if each.span and whole.holds(each.span)]
    guessed: list[Span] = []
    lost: list[Token] = []
    for _ in range(MAX_ERRORS):
        try:
            tree = parse(tokens)
            break
        except CompileError as failure:
            complaint = failure.diagnostics[0]
        mender = _Mender(tokens, start)
        # What the tree's builder refuses, such as `a < b < c`, fits the grammar, so the automaton accepts all of it.
        at = mender.accepted if mender.accepted < len(tokens) else mender.token_at(complaint.span)
        edit = next(mender.small_edits(at), None) or mender.without_statement(at)
        # A helper needs all its parameters, or each call of it would get an error.
        if not edit and is_kernel and (edit := mender.without_parameter(at)):
            lost += [token for _, token in tokens[edit.start : edit.stop] if token.kind == "NAME"][:1]
        around = mender.guessed_around(at, edit)
        if complaint.span and complaint.span.start < around.start:  # As for `if Point { x: 1 }.x > 0 {`.
            around = mender.line_around(at)
        follows_a_guess = any(around.holds(token.span) for token in file.guesses) or any(
            each.line <= mender.spans[at].line <= each.end_line for each in guessed
        )
        if not (errors and follows_a_guess):
            errors.append(complaint if not edit or edit.is_certain else _blamed_within(around, complaint))
        if not edit:
            raise CompileError(*errors)
        guessed += [] if edit.is_certain else [around]
        tokens = [*tokens[: edit.start], *edit.tokens, *tokens[edit.stop :]]
    else:
        raise CompileError(*errors)
    if brackets := [at for at, (_, token) in enumerate(tokens) if token in file.guesses]:
        guessed += map(_Mender(tokens, start).guessed_around, brackets)
    return Recovered(tree, errors, guessed, lost)


def _blamed_within(statement: Span, complaint: Diagnostic) -> Diagnostic:
    """Moves an error to the end of its unfinished statement.

    The parser notices only on the next line, which is not at fault.
    """
    if not complaint.span or complaint.span.line <= statement.end_line:
        return complaint
    end = statement._replace(line=statement.end_line, column=statement.end_column - 1)
    return Diagnostic(Code.SYNTAX, "this statement is not finished", end, "something is missing after this")


class _Mender:
    def __init__(self, tokens: list[Placed], start: Automaton) -> None:
        self.tokens, self.start = tokens, start
        self.kinds = [token.kind for _, token in tokens]
        self.spans = [token.span for _, token in tokens]
        self.is_body = self.kinds[0] == "{"
        self.accepted = 0
        self.statements: set[int] = set()
        """Where statements start, as far as the tokens are accepted."""
        automaton = start.copy()
        for index, kind in enumerate(self.kinds):
            follows_one = index and self.kinds[index - 1] in (";", "{", "}", "ITEM") and kind != "else"
            if follows_one and automaton.accepts("let"):
                self.statements.add(index)
            if not automaton.feed([kind]):
                break
            self.accepted += 1

    def token_at(self, span: Span | None) -> int:
        return max((i for i, each in enumerate(self.spans) if span and each.start <= span.start), default=0)

    def _starts_line(self, index: int) -> bool:
        return index > 0 and self.spans[index].line > self.spans[index - 1].end_line

    def line_around(self, at: int) -> Span:
        on_it = [span for span in self.spans if span.line == self.spans[at].line]
        return join(on_it[0], on_it[-1])

    def _new(self, place: int, kinds: Sequence[str]) -> list[Placed]:
        """Tokens to put right after the one before the place."""
        index, before = self.tokens[max(place - 1, 0)]
        return [
            (index, Token(kind, _TEXTS.get(kind, ""), before.start + len(before.text), before.file))
            for kind in kinds
        ]

    # Small edits

    def small_edits(self, at: int) -> Iterator[_Edit]:
        """The small edits that get the parser to the end of the line or the statement, the likeliest first."""
        if self.accepted == len(self.kinds):
            return
        later = range(at + 1, len(self.kinds))
        goal = next((i for i in later if self._starts_line(i) or self.kinds[i - 1] == ";"), len(self.kinds))
        line = next((i for i in range(at, 0, -1) if self._starts_line(i)), 0)
        first = max(min(line, at - 2), 0)
        before = self.start.copy()
        before.feed(self.kinds[:first])
        for edit in self._candidates(at, line):
            if self.kinds[edit.start - 1] == "<" and edit.tokens and edit.tokens[0][1].kind == ">":
                continue  # `Pointer<>` parses, but is never what was meant.
            stop = max(min(goal, at + 2) if edit.is_certain else goal, edit.stop + 1)
            new = [token.kind for _, token in edit.tokens]
            kinds = [*self.kinds[first : edit.start], *new, *self.kinds[edit.stop : stop]]
            if before.copy().feed(kinds) == len(kinds):
                yield edit

    def _candidates(self, at: int, line: int) -> Iterator[_Edit]:
        kind = self.kinds[at]
        if STRAY in self.kinds[at:]:
            index, stray = self.tokens[end := self.kinds.index(STRAY, at)]
            closer = index, Token(stray.text, stray.text, stray.start, stray.file)
            # Its opening bracket may belong where the parser stopped, or else be that of a slice, `&[..]`.
            slices = [i + 1 for i in range(line, at) if self.kinds[i] == "&" and stray.text == "]"]
            for place in [at] * (at < end) + slices[::-1]:
                opener = self._new(place, [OPENERS[stray.text]])
                yield _Edit(place, end + 1, [*opener, *self.tokens[place:end], closer])
        if at == line or kind == "let":
            yield from (_Edit(at, at, self._new(at, [each]), is_certain=True) for each in ";,")
        if kind == STRAY:
            yield _Edit(at, at + 1, [])
        if kind == "ENDLESS":
            yield _Edit(at, at + 1, self._new(at, ["NUMBER"]))
        if self.is_body and 0 < line < at and self.kinds[line - 1] in (".", "::"):
            yield _Edit(line, line, self._new(line, [_HOLE, ";"]))
        yield from (_Edit(at, at, self._new(at, each)) for each in (_IN_BODY if self.is_body else _IN_HEADER))
        # In `T::Pointer<f32, n: i32`, the parser takes `n` for a type and stops only at the `:`.
        yield _Edit(place := max(at - 2, 0), place, self._new(place, [">"]))
        if self.is_body and kind not in (*CLOSERS, *OPENERS, "END"):
            yield _Edit(at, at + 1, [])

    # Whole statements

    def _outermost(self, start: int) -> Iterator[int]:
        """The tokens from there on that no bracket holds. The last one closes the block, or is the `END`."""
        depth = 0
        for index in range(start, len(self.kinds)):
            if not depth:
                yield index
            depth += (self.kinds[index] in CLOSERS) - (self.kinds[index] in OPENERS)
            if depth < 0:
                return

    def _statement(self, at: int) -> range | None:
        """The innermost statement that holds the token, or that ends too early just before it."""
        depth = lowest = 0
        for start in range(at, 0, -1):
            may_hold_it = depth == lowest and self.kinds[start] not in ("}", "END")
            if may_hold_it and start in self.statements:
                return range(start, self._end_of_statement(start, at))
            depth += (self.kinds[start - 1] in OPENERS) - (self.kinds[start - 1] in CLOSERS)
            lowest = min(lowest, depth)
        return None

    def _end_of_statement(self, start: int, at: int) -> int:
        *inside, last = self._outermost(start)
        for index in (index for index in inside if index >= at):
            kind, before = self.kinds[index], self.kinds[index - 1]
            if kind == ";":
                return index + 1
            is_outdented = self._starts_line(index) and self.spans[index].column <= self.spans[start].column
            is_next = kind in ("let", "ITEM") and before not in ("if", "while", "&&")
            if index > start and (is_next or (is_outdented and kind not in ("{", "else", STRAY))):
                return index
        return last

    def _body_after(self, statement: range, at: int) -> int | None:
        """The `{` of an `if` or a loop, if the token is in its head."""
        braces = (i for i in self._outermost(statement.start) if self.kinds[i] == "{" and i in statement)
        brace = next(braces, None) if self.kinds[statement.start] in _WITH_A_HEAD else None
        return brace if brace is not None and at <= brace else None

    def guessed_around(self, at: int, edit: _Edit | None = None) -> Span:
        """The span to mark as guessed: the token's statement, the head of an `if` or a loop, or a whole header."""
        statement = self._statement(at) or range(len(self.kinds))
        last = self._body_after(statement, at) or statement.stop - 1
        ends_it = edit and edit.start == edit.stop and edit.tokens[-1][1].kind == ";"
        if edit and ends_it and self._starts_line(edit.start):
            last = edit.start - 1
        return join(self.spans[statement.start], self.spans[last])

    def without_statement(self, at: int) -> _Edit | None:
        """An edit that replaces the statement.

        It keeps what later ones depend on: the names that it binds, and whether it may jump.
        """
        if not self.is_body or not (statement := self._statement(at)):
            return None
        start, stop, kinds = statement.start, statement.stop, self.kinds[statement.start : statement.stop]
        brace = self._body_after(statement, at)
        head = start + kinds.index("in") + 1 if kinds[0] == "for" and "in" in kinds else start + 1
        if brace and head <= at < brace and self.tokens[at][1].text and (kinds[0] != "for" or "in" in kinds):
            return _Edit(head, brace, self._new(head, [_HOLE]))
        kept: list[Placed] = []
        if kinds[0] == "let":
            end = next((i for i in self._outermost(start) if self.kinds[i] in ("=", ":", ";")), stop)
            names = [
                i
                for i in range(start, min(end, stop))
                if self.kinds[i] == "NAME" and self.kinds[i + 1] not in ("(", "{", "::")
            ]
            kept = [self.tokens[start], *self._new(start + 1, ["("])]
            for index in names:
                kept += [self.tokens[index], *self._new(index + 1, [","])]
            kept += self._new(names[-1] + 1 if names else start + 1, [")", "="])
        elif kinds[:2] == ["NAME", "="]:
            kept = self.tokens[start : start + 2]
        elif {"return", "break", "continue"}.intersection(kinds):
            kept = self._new(stop, ["return"])
        is_tail = not kept and kinds[-1] != ";" and self.kinds[stop] == "}"
        return _Edit(start, stop, [*kept, *self._new(stop, [_HOLE] if is_tail else [_HOLE, ";"])])

    # Whole parameters

    def without_parameter(self, at: int) -> _Edit | None:
        """Leaves out the parameter or the generic that holds the token, or that ends too early just before it."""
        if self.is_body:
            return None
        kinds = self.kinds
        # Each starts with `name:` or a keyword. The commas do not tell, since `Pointer<` may be left open.
        starts = [
            i
            for i in range(3, len(kinds) - 1)
            if kinds[i - 1] in ("<", "(", ",") or self._starts_line(i)
            if kinds[i] in ("const", "mut")
            or (kinds[i] == "NAME" and kinds[i + 1] in (":", ",", ")"))
            or (kinds[i] == "NAME" and self._starts_line(i))
        ]
        if (start := max((i for i in starts if i < at), default=None)) is None:
            return None
        ends = (i for i in range(at, len(kinds) - 1) if i in starts or (kinds[i], kinds[i + 1]) == (">", "("))
        stop = min(next(ends, len(kinds)), list(self._outermost(start))[-1])
        return _Edit(start, stop, [])
