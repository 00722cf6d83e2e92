"""Escapes names, comments, strings and numbers for C, so that text from a user's source can never become code."""

from __future__ import annotations

import re
from collections.abc import Sequence

_KEYWORDS_AND_MACROS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield
    compl concept const const_cast consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace
    new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
    restrict return short signed sizeof static static_assert static_cast struct switch template this thread_local
    throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual void volatile while xor
    xor_eq aligned_alloc quick_exit at_quick_exit complex errno imaginary linux noreturn stderr stdin stdout unix
    BUFSIZ EOF I INFINITY NAN NDEBUG NULL M_E M_PI
"""
_RESERVED = frozenset(_KEYWORDS_AND_MACROS.split())
_RESERVED_FORMS = re.compile(
    r"_[A-Z_].*|(u?int\w+|size|ptrdiff|char\d+|wchar|max_align|nullptr)_t|(teenyc|TEENYC)_.*"
    r"|(U?(INT|L?LONG|SHRT|CHAR)\w*|SIZE|SSIZE|PTRDIFF|RAND|FLT|DBL|WCHAR|WINT)_(MAX|MIN|WIDTH)"
)
_BYTES = [chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in range(256)]
_BYTES_PER_LINE = 64


class Names:
    """Hands out identifiers that C and C++ both take, and no two alike."""

    def __init__(self, *taken: str) -> None:
        self._taken = set(taken)

    def add(self, wanted: str, *suffixes: str) -> str:
        """A new identifier like `wanted`. The same identifier with each of the suffixes is reserved too."""
        name = re.sub(r"\W|^(?=\d)|^$", "_", wanted, flags=re.ASCII)
        if name in _RESERVED or _RESERVED_FORMS.fullmatch(name):
            name += "_"
        while any(name + suffix in self._taken for suffix in ("", *suffixes)):
            name += "_"
        self._taken.update(name + suffix for suffix in ("", *suffixes))
        return name


def comment(text: str) -> str:
    # `??/` is a backslash to a compiler that reads trigraphs.
    apart = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text.expandtabs(4))
    lines = ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in apart.splitlines()]
    if len(lines) == 1:
        return f"/* {lines[0]} */"
    return "/*\n" + "".join(f" * {line}".rstrip() + "\n" for line in lines) + " */"


def string(text: str) -> str:
    return _quoted(text.encode(errors="backslashreplace"))


def blob(data: bytes) -> str:
    """The bytes as C string literals, which compile many times faster than a list of numbers."""
    return "\n".join(_quoted(data[at : at + _BYTES_PER_LINE]) for at in range(0, len(data), _BYTES_PER_LINE))


def _quoted(data: bytes) -> str:
    return f'"{"".join(map(_BYTES.__getitem__, data))}"'


def integer(value: int) -> str:
    if abs(value) < 2**63:
        return str(value) if value >= 0 else f"({value})"
    high, low = divmod(value, 2**63)
    return f"((Wide){integer(high)} * ((Wide)1 << 63) + {low})"


def function(head: str, lines: Sequence[str]) -> str:
    return f"{head} {{\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
