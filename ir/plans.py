"""What the compiler hands to the host program, which launches a kernel from Python or from C.

Everything here is plain data, and a GPU launch imports nothing else of the IR.
"""

# Annotations here are not postponed: NamedTuple would compile each one, which slows every start.
from typing import TYPE_CHECKING, Any, NamedTuple

from .expr import Expr, Leaves, from_json, holds, show

if TYPE_CHECKING:
    from .nodes import Function

Grid = tuple[int, int, int]
GRID_LIMITS = (2**31 - 1, 65535, 65535)
ADDRESS_SPACE = 2**57
"""An upper bound on every address and every number of elements."""
ALIGNMENT = 16
"""In bytes: the widest access, and what TMA needs."""
SCRATCH_ALIGNMENT = 256


class Requirement(NamedTuple):
    """A launch for which `condition` is false is refused with `message`."""

    condition: Expr
    message: str


class Contract(NamedTuple):
    """What one instance of a kernel needs of every launch, whichever variant runs."""

    written: tuple[str, ...]
    requirements: tuple[Requirement, ...]
    read: tuple[str, ...] | None = None
    """The buffers that it may read: for a derived kernel, those that may not be None. Early packages do not say."""
    exposed: tuple[str, ...] = ()
    """The buffers that it hands to inline assembly with effects, which may write them."""

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Contract":
        read = None if data.get("read") is None else tuple(data["read"])
        requirements = _records(Requirement, data["requirements"])
        return Contract(tuple(data["written"]), requirements, read, tuple(data.get("exposed", ())))


class Computed(NamedTuple):
    """An integer argument that the host works out."""

    name: str
    dtype: str
    value: Expr


class Scratch(NamedTuple):
    """A buffer that lives for one launch and starts with no particular contents."""

    name: str
    dtype: str
    elements: Expr


class HostDescriptor(NamedTuple):
    """A TMA descriptor that the host builds over a pointer parameter or a scratch buffer."""

    name: str
    base: str
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    pad_nan: bool


class Step(NamedTuple):
    """One function and its grid. Each argument names a kernel parameter, or something that the plan makes."""

    ir: str
    arguments: tuple[str, ...]
    grid: tuple[Expr, ...]
    num_warps: int
    num_stages: int


class Plan(NamedTuple):
    guard: tuple[Expr, ...]
    steps: tuple[Step, ...]
    computed: tuple[Computed, ...] = ()
    scratch: tuple[Scratch, ...] = ()
    descriptors: tuple[HostDescriptor, ...] = ()
    passes: tuple[str, ...] = ()
    """The passes that changed something, for people to read."""
    fault_sites: tuple[str, ...] = ()
    """In a bounds-checked build, what each access is. The first scratch buffer then records a fault."""

    def admits(self, leaves: Leaves) -> bool:
        return all(holds(fact, leaves) for fact in self.guard)

    def describe_guard(self) -> str:
        return " and ".join(show(fact, 2) for fact in self.guard) or "always"

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Plan":
        return Plan(
            from_json(data["guard"]),
            _records(Step, data["steps"]),
            _records(Computed, data["computed"]),
            _records(Scratch, data["scratch"]),
            _records(HostDescriptor, data["descriptors"]),
            tuple(data["passes"]),
            tuple(data["fault_sites"]),
        )


FAULT_RECORD = ("site", "element", "x", "y", "z")
"""The i64 fields of a fault record. `site` counts from 1, and is 0 while nothing has gone wrong."""


class TensorMap(NamedTuple):
    """How a binary expects one host descriptor to be encoded, in the CUDA driver's numbering."""

    name: str
    data_type: int
    element_bytes: int
    box: tuple[int, ...]
    swizzle: int


_CPU_MACHINES = (b"\x3e\0", b"\xb7\0")
"""x86-64 and AArch64, as an ELF header has them."""


class Binary(NamedTuple):
    """One compiled step."""

    image: bytes
    """A cubin, or PTX text for the driver to compile."""
    symbol: str
    threads: int
    shared_bytes: int
    scratch_bytes: int
    """The bytes of global memory that each program needs to build its own TMA descriptors."""
    tensor_maps: tuple[TensorMap, ...]
    registers: int
    spilled_bytes: int

    @property
    def is_native(self) -> bool:
        """Whether it is for a CPU. `native.py` then says what the fields mean."""
        return self.image[18:20] in _CPU_MACHINES

    def to_json(self) -> dict[str, Any]:
        """All but the image."""
        return {name: to_json(value) for name, value in self._asdict().items() if name != "image"}

    @staticmethod
    def from_json(data: dict[str, Any], image: bytes) -> "Binary":
        fields: dict[str, Any] = data | {
            "image": image,
            "tensor_maps": _records(TensorMap, data["tensor_maps"]),
        }
        return Binary(**fields)


class Variant(NamedTuple):
    plan: Plan
    binaries: tuple[Binary, ...] = ()
    """A binary for each step, or none in a variant that was made for the executor."""
    functions: tuple["Function", ...] = ()
    """The steps' IR, if it is still in memory. Unlike parsed IR text, it can quote source lines in an error."""


def to_json(value: Any) -> Any:
    """Records become objects, and other tuples lists."""
    if hasattr(value, "_asdict"):
        return {name: to_json(field) for name, field in value._asdict().items()}
    return [to_json(item) for item in value] if isinstance(value, tuple | list) else value


def _records(record: Any, items: list[dict[str, Any]]) -> tuple[Any, ...]:
    return tuple(record(**{name: from_json(value) for name, value in item.items()}) for item in items)
