"""How guards see a list parameter `xs`. No plan depends on a list's length, so the host program gets only this summary:

| Leaf | Value |
|---|---|
| `arg("xs.len")` | the number of items |
| `address("xs")` | the bitwise OR of the members' addresses, which is aligned only if they all are |
| `arg("xs")`, of integers | likewise, a number that a power of two divides only if it divides every item |
| `extent("xs")` | the extent of the largest member |
| `arg("xs.shared")` | 0 only if no member overlaps another member, or any other argument |
"""

from .optional import presence_of
from .signature import Param, Signature

MAX_ITEMS = 2**16
WORD_BYTES = 8
"""A list reaches the device as a table. Each pointer takes one word. Scalars are packed, and padded to a whole word."""


def length_of(name: str) -> str:
    return f"{name}.len"


def sharing_of(name: str) -> str:
    return f"{name}.shared"


def extents_of(name: str) -> str:
    """The name of an i64 list of the members' extents, which only the GPU's sanitizer uses."""
    return f"{name}.extents"


def member_name(name: str, index: int | str) -> str:
    return f"{name}[{index}]"


def parameter_of(buffer: str) -> str:
    """The parameter that a buffer belongs to: `xs` for `xs[2]`, and `x` for `x`."""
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
