"""What a launch knows of a list parameter. No plan depends on its length, so the host program sees only a summary.

| Leaf | Value |
|---|---|
| `arg("xs.len")` | the number of items |
| `address("xs")` | the bits of all the members' addresses, or-ed. So it is aligned only if each is |
| `arg("xs")`, of integers | likewise, a number that a power of two divides only if it divides each |
| `extent("xs")` | that of the largest member |
| `arg("xs.shared")` | 0 only if no member has a byte in common with another member, or with any other argument |
"""

from .optional import presence_of
from .signature import Param, Signature

MAX_ITEMS = 2**16
WORD_BYTES = 8
"""A table has a word for each pointer. That of scalars has them side by side, and ends on a word."""


def length_of(name: str) -> str:
    return f"{name}.len"


def sharing_of(name: str) -> str:
    return f"{name}.shared"


def extents_of(name: str) -> str:
    """A list of i64 with each member's extent, which only a GPU's sanitizer asks for."""
    return f"{name}.extents"


def member_name(name: str, index: int | str) -> str:
    return f"{name}[{index}]"


def parameter_of(buffer: str) -> str:
    """Of a member's name, or of a plain pointer's."""
    return buffer.partition("[")[0]


def summaries(signature: Signature) -> tuple[Param, ...]:
    """The scalars that the launcher works out. In a host program they follow the kernel's own parameters."""
    lists = [param for param in signature.params if param.is_list]
    lengths = (Param(length_of(param.name), "i32", False) for param in lists)
    flags = [sharing_of(param.name) for param in lists if param.is_pointer]
    flags += [presence_of(param.name) for param in signature.params if param.is_optional]
    return (*lengths, *(Param(name, "bool", False) for name in flags))


def host_params(signature: Signature) -> tuple[Param, ...]:
    return signature.params + summaries(signature)
