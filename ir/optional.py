"""How an optional pointer `p` is passed: as a pointer, which is null if it is not given, and a flag.

The flag is an extra `bool` parameter, `p.is_some`, which the launcher computes. Testing the address for null would
not do, since an empty tensor counts as given and may have a null address.
"""

from .expr import Expr, leaves_of

_SUFFIX = ".is_some"


def presence_of(pointer: str) -> str:
    return pointer + _SUFFIX


def is_presence(name: str) -> bool:
    return name.endswith(_SUFFIX)


def pointer_of(presence: str) -> str:
    return presence.removesuffix(_SUFFIX)


def is_about_presence(fact: Expr) -> bool:
    """Whether it says only which optional pointers are given."""
    return all(kind == "arg" and is_presence(name) for kind, name in leaves_of(fact))
