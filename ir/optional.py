"""What a launch knows of an optional pointer `p`: the pointer, which is null if it is not given, and a flag.

The flag is a further `bool` parameter, `p.is_some`, which the launcher works out. The address would not do in its
place, since an empty tensor is given and may have none.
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
