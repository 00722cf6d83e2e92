"""Writes a static library: just enough of ELF, and the `ar` format with its index of symbols."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate

_MAGIC = b"!<arch>\n"
_SECTION = struct.Struct("<4xI16xQQI20x")
"""From a section's header: its type, offset, size and link."""
_SECTION_PLACE_AT = 24
_SYMBOL = struct.Struct("<IBBH16x")
"""From a symbol's entry: its name, its binding and type, its visibility, and its section."""
_SYMBOL_TABLE, _HIDDEN = 2, 2


class _Object:
    """A 64-bit, little-endian ELF object."""

    def __init__(self, image: bytes) -> None:
        (start,), (count,) = struct.unpack_from("<Q", image, 0x28), struct.unpack_from("<H", image, 0x3C)
        headers = range(start, start + count * _SECTION.size, _SECTION.size)
        sections = [_SECTION.unpack_from(image, at) for at in headers]
        _, offset, size, link = next(each for each in sections if each[0] == _SYMBOL_TABLE)
        _, names_offset, names_size, _ = sections[link]
        self._image, self._symbols = image, range(offset, offset + size, _SYMBOL.size)
        self.names, self.names_header = image[names_offset:][:names_size], headers[link]

    def exports(self) -> Iterator[tuple[int, bytes]]:
        """Each symbol that it defines for other objects: where its entry is, and its name."""
        for at in self._symbols:
            name, kind, _, section = _SYMBOL.unpack_from(self._image, at)
            if kind >> 4 and section:
                yield at, self.names[name : self.names.index(0, name)]


def with_prefix(image: bytes, prefix: str) -> bytes:
    """The object with `prefix` on every exported name.

    The names get hidden visibility, so a shared library does not export them.
    """
    parsed, result = _Object(image), bytearray(image)
    names = parsed.names
    for at, name in parsed.exports():
        struct.pack_into("<I", result, at, len(names))
        result[at + 5] = _HIDDEN
        names += prefix.encode() + name + b"\0"
    struct.pack_into("<QQ", result, parsed.names_header + _SECTION_PLACE_AT, len(result), len(names))
    return bytes(result) + names


def archive(objects: Sequence[bytes]) -> bytes:
    """An archive of the objects in the form of `ar rcsD`, which has no dates and no owners."""
    members = [_member(f"{number}.o/", image) for number, image in enumerate(objects)]
    exports = [(number, name) for number, image in enumerate(objects) for _, name in _Object(image).exports()]

    def index(offsets: Sequence[int]) -> bytes:
        places = struct.pack(
            f">{len(exports) + 1}I", len(exports), *(offsets[number] for number, _ in exports)
        )
        return _member("/", places + b"".join(name + b"\0" for _, name in exports))

    first = len(_MAGIC) + len(index([0] * len(members)))
    return _MAGIC + index([*accumulate(map(len, members), initial=first)]) + b"".join(members)


def _member(name: str, contents: bytes) -> bytes:
    header = f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(contents):<10}`\n"
    return header.encode() + contents + b"\n" * (len(contents) % 2)
