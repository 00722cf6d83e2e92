"""Takes the text of the PTX out of a cubin. It is over half of the file, and only a profiler's PTX view reads it."""

from __future__ import annotations

import struct

_TEXT_SECTION = b".nv_debug_ptx_txt\0"
_ALIGNMENT = 1024
"""The data after the removed text moves by a multiple of this, to stay aligned."""
_TABLES = struct.Struct("<32xQQ6xHHHHH")
"""From an ELF64 header: the segment and section tables' offsets, strides and lengths, and the names' section."""
_TABLE_STARTS = 32, 40
_SEGMENT_START, _SECTION_START, _SECTION_SIZE = 8, 24, 32


def without_ptx_text(cubin: bytes) -> bytes:
    """The cubin without its embedded PTX. The table of source lines stays."""
    image = bytearray(cubin)
    segments, sections, segment_stride, segment_count, stride, count, names = _TABLES.unpack_from(image)

    def word(place: int) -> int:
        return int.from_bytes(image[place : place + 8], "little")

    headers = range(sections, sections + stride * count, stride)
    names_start = word(headers[names] + _SECTION_START)
    named = (each for each in headers if image.startswith(_TEXT_SECTION, names_start + word(each) % 2**32))
    if (header := next(named, None)) is None:
        return cubin
    start, size = word(header + _SECTION_START), word(header + _SECTION_SIZE)
    if sum(start <= word(each + _SECTION_START) < start + size for each in headers) > 1:
        return cubin  # From sm_100 on, another section has the same bytes.
    cut = (size - 1) // _ALIGNMENT * _ALIGNMENT
    places = [*_TABLE_STARTS, *(each + _SECTION_START for each in headers)]
    places += range(segments + _SEGMENT_START, segments + segment_stride * segment_count, segment_stride)
    for place in places:
        if word(place) > start:
            struct.pack_into("<Q", image, place, word(place) - cut)
    struct.pack_into("<Q", image, header + _SECTION_SIZE, 1)
    return bytes(image[:start] + bytes(size - cut) + image[start + size :])
