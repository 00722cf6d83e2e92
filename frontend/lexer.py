"""Splits any Rust file into tokens and pairs its brackets, so that items can be skipped unparsed."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import NamedTuple

from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, Label, Source, Span
from ..ir.errors import CompileError, error
from .brackets import CLOSERS, OPENERS, STRAY, Mend, next_mend
from .limits import MAX_ERRORS, MAX_TOKENS, too_many_tokens

KEYWORDS = frozenset(
    """as async await break const continue dyn else enum extern false fn for if impl in let loop match mod
    move mut pub ref return static struct trait true type unsafe use where while""".split()  # noqa: SIM905
)

# Each `>` is a token of its own, since `>>` may close two generic lists. Its kind tells what follows it.
RIGHT_ANGLES = frozenset({">", "SHR_ASSIGN_START", "SHR_START", "GE_START"})

_TOKEN = re.compile(
    r"""\s*(?:
      (?P<line_comment>//[^\n]*)
    | (?P<block_comment>/\*)
    | (?P<raw_string>[bc]?r\#*")
    | (?P<STRING>[bc]?"(?:[^"\\]++|\\.)*+")
    | (?P<open_string>")
    | (?P<CHAR>b?'(?:[^'\\\n]|\\[^\n][^'\n]{0,9})')
    | (?P<LABEL>'[^\W\d]\w*)
    | (?P<NAME>(?:r\#)?[^\W\d]\w*)
    | (?P<NUMBER>(?<=\.)(?<!\.\.)[0-9]+ | 0[xob]\w*
        | [0-9][0-9_]* (?:\.[0-9][0-9_]* | \.(?![.\w]))? (?:[eE][+-][0-9_]+)? \w*)
    | (?P<SHR_ASSIGN_START>>(?=>=)) | (?P<SHR_START>>(?=>)) | (?P<GE_START>>(?==))
    | (?P<punctuation>\.\.[.=] | <<= | :: | -> | => | \.\. | && | \|\| | << | [-+*/%^&|=!<]= | \S)
    )""",
    re.VERBOSE | re.DOTALL,
)
_SHEBANG = re.compile(r"#! */(?![/*])[^\n]*")
_COMMENT_EDGE = re.compile(r"/\*|\*/")


class Token:
    """`kind` is the text itself for keywords and punctuation. `type` is lark's name for it."""

    __slots__ = ("file", "kind", "start", "text", "type")
    type: str

    def __init__(self, kind: str, text: str, start: int, file: TokenFile) -> None:
        self.kind, self.text, self.start, self.file = kind, text, start, file

    @property
    def span(self) -> Span:
        return self.file.span(self.start, self.start + len(self.text))

    @property
    def name(self) -> str:
        return self.text.removeprefix("r#")


def join(first: Span, last: Span) -> Span:
    return Span(first.source, first.line, first.column, last.end_line, last.end_column)


class _Lexed(NamedTuple):
    """A text's tokens, before any bracket was mended."""

    text: str
    tokens: list[Token]
    docs: dict[int, list[str]]

    def compared_with(self, new: str) -> tuple[int, int, int]:
        """Compares with an edited text.

        Returns how many leading tokens are unchanged, where the unchanged tail starts, and how far it moved.
        """
        old, sizes = self.text, range(min(len(self.text), len(new)) + 1)
        head = bisect_left(sizes, True, key=lambda size: old[:size] != new[:size]) - 1
        tail = bisect_left(sizes, True, key=lambda size: old[len(old) - size :] != new[len(new) - size :]) - 1
        # A token can depend on the rest of its line, and on the two characters before it.
        line = old.rfind("\n", 0, head)
        kept = bisect_right(self.tokens, line, key=lambda token: token.start + len(token.text))
        return kept, len(new) - tail + 2, len(new) - len(old)

    def tokens_from(self, offset: int) -> range:
        """The tokens from `offset` on, or none unless one starts just there.

        The range has one more, for the doc comments at the end.
        """
        index = bisect_left(self.tokens, offset, key=lambda token: token.start)
        starts_there = index < len(self.tokens) and self.tokens[index].start == offset
        return range(index, len(self.tokens) + 1) if starts_there else range(0)


class TokenFile:
    def __init__(
        self,
        source: Source,
        most_tokens: int = MAX_TOKENS,
        *,
        recovers: bool = False,
        earlier: TokenFile | None = None,
    ) -> None:
        """Lexes the source. With `recovers`, an unclosed string or bracket is repaired and put in `errors`.

        `earlier` is the same file before an edit. Only the part that differs is then lexed again.
        """
        self.source, self.recovers = source, recovers
        self.errors: list[Diagnostic] = []
        self.guesses: set[Token] = set()
        """The tokens that a repair added or changed, whose statements may now mean something else."""
        self.tokens: list[Token] = []
        self.docs: dict[int, list[str]] = {}
        """The lines of doc comments, by the index of the token that follows them."""
        self.closer: dict[int, int] = {}
        """The index of each opening bracket's partner."""
        self._line_starts = [0, *accumulate(len(line) + 1 for line in source.text.split("\n"))]
        self._is_cut_short = False
        self._split(most_tokens, earlier._unmended if earlier else None)
        self._unmended: _Lexed | None = (
            None if self.errors else _Lexed(source.text, list(self.tokens), self.docs)
        )
        self._mend_brackets()
        self.errors.sort(key=lambda each: each.span.start if each.span else (0, 0))
        if self.errors and not recovers:
            raise CompileError(*self.errors)
        self.tokens.append(Token("END", "", len(source.text.rstrip()), self))

    def report(self, failure: CompileError) -> None:
        """Records an error that need not stop the reading of the file. It is raised unless the file `recovers`."""
        if not self.recovers:
            raise failure
        self.errors += failure.diagnostics

    def span(self, start: int, end: int) -> Span:
        starts = self._line_starts
        line, end_line = bisect_right(starts, start), bisect_right(starts, end)
        return Span(self.source, line, start - starts[line - 1] + 1, end_line, end - starts[end_line - 1] + 1)

    def offset(self, line: int, column: int) -> int:
        return self._line_starts[line - 1] + column - 1

    def after(self, index: int) -> int:
        """The index past this token, or past the whole group that it opens."""
        return self.closer.get(index, index) + 1

    def inside(self, opener: int) -> range:
        return range(opener + 1, self.closer[opener])

    def split_at_commas(self, extent: range, *, in_types: bool = False) -> list[range]:
        parts, start, index, angles = [], extent.start, extent.start, 0
        while index < extent.stop:
            kind = self.tokens[index].kind
            angles += in_types * angle_change(kind)
            if kind == "," and not angles:
                parts.append(range(start, index))
                start = index + 1
            index = self.after(index)
        return [part for part in (*parts, range(start, extent.stop)) if part]

    def _copy_tokens(self, earlier: _Lexed, extent: range, shift: int) -> None:
        """Reuses a range of the earlier tokens, and the doc comments between them."""
        moved = len(self.tokens) - extent.start
        self.docs |= {at + moved: list(lines) for at, lines in earlier.docs.items() if at in extent[1:]}
        self.tokens += [
            Token(t.kind, t.text, t.start + shift, self) for t in earlier.tokens[extent.start : extent.stop]
        ]

    def _split(self, most_tokens: int, earlier: _Lexed | None) -> None:
        text = self.source.text
        position = shebang.end() if (shebang := _SHEBANG.match(text)) else 0
        kept, same_from, shift = earlier.compared_with(text) if earlier else (0, len(text), 0)
        if earlier and kept:
            self.docs = {0: list(earlier.docs[0])} if 0 in earlier.docs else {}
            self._copy_tokens(earlier, range(kept), 0)
            position = self.tokens[-1].start + len(self.tokens[-1].text)
        while match := _TOKEN.match(text, position):
            kind = str(match.lastgroup)
            start, position = match.span(kind)
            word = match[kind]
            if kind == "punctuation" or word in KEYWORDS:
                kind = word
            elif kind == "line_comment":
                if "\r" in word.rstrip() and "\n" not in text:
                    message = "the file's lines end in a bare CR, so this comment never ends"
                    raise error(
                        Code.UNCLOSED, message, self.span(start, start + 2), help="save it with LF or CRLF"
                    )
                if word.startswith("///") and not word.startswith("////"):
                    self._add_doc([word[3:]])
                continue
            elif kind == "block_comment":
                position = self._end_of_comment(start)
                if re.match(r"/\*\*[^*/]", text[start : start + 4]):
                    lines = text[start + 3 : position - 2].strip().split("\n")
                    self._add_doc([line.strip().removeprefix("*") for line in lines])
                continue
            elif kind in ("raw_string", "open_string"):
                closing = '"' + "#" * word.count("#")
                end = text.find(closing, position) if kind == "raw_string" else -1
                if end < 0:
                    position = self._end_open_string(start, position)
                    continue
                kind, position = "STRING", end + len(closing)
                word = text[start:position]
            if earlier and start >= same_from and (rest := earlier.tokens_from(start - shift)):
                self._copy_tokens(earlier, rest, shift)
                position = len(text)
            else:
                self.tokens.append(Token(kind, word, start, self))
            if len(self.tokens) > most_tokens:
                raise too_many_tokens(self.tokens[most_tokens].span)

    def _end_open_string(self, start: int, end: int) -> int:
        """Ends a string with its line, and returns where that is.

        A string that lacks its closing quote runs on to the next string. So if an earlier one spans lines, and
        does not say so with a backslash, it is taken to be at fault.
        """
        for index, token in enumerate(self.tokens):
            first_line, newline, _ = token.text.partition("\n")
            if newline and first_line[0] == '"' and not first_line.endswith("\\"):
                start, end = token.start, token.start + 1
                del self.tokens[index:]
                self.docs = {at: lines for at, lines in self.docs.items() if at <= index}
                break
        self.errors.append(Diagnostic(Code.UNCLOSED, "unterminated string", self.span(start, end)))
        if len(self.errors) >= MAX_ERRORS:
            raise CompileError(*self.errors)
        word = self.source.text[start:].partition("\n")[0]
        self.tokens.append(Token("STRING", word, start, self))
        self.guesses.add(self.tokens[-1])
        return start + len(word)

    def _add_doc(self, lines: list[str]) -> None:
        self.docs.setdefault(len(self.tokens), []).extend(line.removeprefix(" ").rstrip() for line in lines)

    def _end_of_comment(self, start: int) -> int:
        depth = 0
        for edge in _COMMENT_EDGE.finditer(self.source.text, start):
            depth += 1 if edge[0] == "/*" else -1
            if not depth:
                return edge.end()
        self.errors.append(
            Diagnostic(Code.UNCLOSED, "unterminated block comment", self.span(start, start + 2))
        )
        self._is_cut_short = True
        return len(self.source.text)

    def _pair_brackets(self) -> bool:
        """Fills `closer`. False if some bracket has no partner."""
        opened: list[int] = []
        self.closer.clear()
        for index, token in enumerate(self.tokens):
            if token.kind in CLOSERS:
                opened.append(index)
            elif token.kind in OPENERS:
                if not opened or self.tokens[opened[-1]].kind != OPENERS[token.kind]:
                    return False
                self.closer[opened.pop()] = index
        return not opened

    def _mend_brackets(self) -> None:
        for _ in range(MAX_ERRORS):
            if self._pair_brackets():
                return
            self._mend(next_mend(self.tokens, self.source.text))
        raise CompileError(*self.errors)

    def _mend(self, mend: Mend) -> None:
        partner = self.tokens[mend.partner]
        labels = []
        if mend.kind == STRAY:
            token = self.tokens[mend.place] = Token(STRAY, partner.text, partner.start, self)
        else:
            before = self.tokens[mend.place - 1]
            self.tokens.insert(
                mend.place, token := Token(mend.kind, "", before.start + len(before.text), self)
            )
            self.docs = {at + (at >= mend.place): lines for at, lines in self.docs.items()}
            labels = [Label(token.span, f"a `{mend.kind}` seems to be missing here")]
        if mend.kind not in "{}" or token.span.line == partner.span.line:
            self.guesses.add(token)
        # An unclosed string swallows the brackets of its line, and an unclosed comment those of the rest of the file.
        if not self._is_cut_short and all(
            each.span and each.span.line != partner.span.line for each in self.errors
        ):
            problem = "unclosed delimiter" if mend.kind in OPENERS else "unexpected closing delimiter"
            self.errors.append(
                Diagnostic(Code.UNCLOSED, f"{problem} `{partner.text}`", partner.span, "", tuple(labels))
            )


def angle_change(kind: str) -> int:
    """How many generic lists a token opens, where it stands in a type."""
    return -1 if kind in RIGHT_ANGLES else {"<": 1, "<<": 2}.get(kind, 0)
