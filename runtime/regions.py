"""Groups a launch's arrays into regions of overlapping memory.

Copying a region keeps its arrays overlapping as they did.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..ir.dtypes import DTYPES
from .arrays import Array


class Region(NamedTuple):
    start: int
    end: int
    spans: dict[str, range]
    """The addresses of each array in it."""


def regions_of(arrays: Mapping[str, Array]) -> list[Region]:
    spans = {}
    for name, array in arrays.items():
        if array.extent:
            width = DTYPES[str(array.dtype)].bytes
            spans[name] = range(array.address - array.before * width, array.address + array.extent * width)
    regions: list[Region] = []
    for name, span in sorted(spans.items(), key=lambda item: item[1].start):
        if regions and span.start < regions[-1].end:
            start, end, inside = regions.pop()
            regions.append(Region(start, max(end, span.stop), inside | {name: span}))
        else:
            regions.append(Region(span.start, span.stop, {name: span}))
    return regions
