"""Maps the names of kernels, parameters and consts to valid Python identifiers."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection, Iterable

from ..ir.signature import python_name


def as_parsed(name: str) -> str:
    """The identifier as Python normalises it (NFKC): a micro sign becomes a mu, and a ligature two letters."""
    return name if name.isascii() else unicodedata.normalize("NFKC", name)


def python_names(names: Iterable[str], reserved: Collection[str]) -> dict[str, str]:
    """A distinct, valid Python identifier for each name. A name that needs no change stays as it is."""
    names = list(names)
    taken, result = {*reserved, "__debug__"}, {}
    for name in names:
        spelled = python_name(name)
        while (
            (parsed := as_parsed(spelled)) in taken
            or python_name(parsed) != parsed
            or (parsed != name and parsed in names)
        ):
            spelled += "_"
        taken.add(parsed)
        result[name] = spelled
    return result


def respelled(keyword: str, known: Collection[str]) -> str:
    """The known name that Python takes for the same as this one, if there is one."""
    return (
        keyword
        if keyword in known
        else next((n for n in known if as_parsed(n) == as_parsed(keyword)), keyword)
    )
