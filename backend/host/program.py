"""The statements of a host program.

A program is a flat list of them, and ends at the first refusal or branch that is taken.
"""

# Annotations here are not postponed: NamedTuple would compile each one, which slows every start.
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ...ir.dtypes import DTYPES
from ...ir.expr import Expr
from ...ir.lists import WORD_BYTES
from ...ir.plans import Binary, TensorMap
from .values import Node, Value

if TYPE_CHECKING:
    from ...ir.nodes import Function

_MOST_LEVELS = 12
"""The deepest nesting of one statement's value. Python's parser limits how deeply brackets nest."""


class Cause(Enum):
    BAD_ARGUMENT = auto()
    BAD_GRID = auto()
    NO_CODE = auto()


class Compute(NamedTuple):
    """Computes a value once, and names it for the rest of the block."""

    value: Node


class Refuse(NamedTuple):
    when: Value
    cause: Cause
    message: str
    about: Expr = 0
    """The values of its leaves may be added to the message."""


class Branch(NamedTuple):
    """A guarded block that takes scratch, encodes descriptors, uploads tables and runs steps.

    Any refusals in it come first.
    """

    when: Value
    block: Sequence["Statement"]
    comment: str


class TakeScratch(NamedTuple):
    size: Value
    fault_sites: tuple[str, ...] = ()
    """If there are any, the memory starts with a record in which the steps report a fault."""


class Parameter(NamedTuple):
    """A scalar parameter of the kernel, as the caller gave it."""

    name: str
    dtype: str


class Integer(NamedTuple):
    value: Value


class Pointer(NamedTuple):
    name: str
    dtype: str
    is_in_scratch: bool
    """If so, `address` counts from the start of the scratch memory."""
    address: Value
    before: Value
    extent: Value


class Encode(NamedTuple):
    """Encodes a TMA descriptor. A step's arguments refer to the descriptor by this statement."""

    when: Value
    base: Pointer
    sizes: tuple[Value, ...]
    """Innermost first, as the driver lists axes."""
    pitches: tuple[Value, ...]
    """The strides in bytes, in that order too."""
    span: Value
    """The bytes from its first element to the end of its last."""
    pad_nan: bool
    layout: TensorMap | None
    """How the binary expects the descriptor to be encoded. None for the executor."""


class Table(NamedTuple):
    """The items of a list parameter, as the caller gave them.

    A CPU's step takes this directly, and a GPU's needs an `Upload`.
    """

    name: str
    dtype: str
    is_of_pointers: bool
    is_of_extents: bool = False
    """If so, it has each member's extent in place of its address."""

    @property
    def item_bytes(self) -> int:
        return WORD_BYTES if self.is_of_pointers else DTYPES[self.dtype].bytes


class Upload(NamedTuple):
    """Writes tables to a GPU's scratch memory, one after another. `uploads.py` says how."""

    offset: Value
    tables: tuple[Table, ...]


Argument: TypeAlias = Parameter | Integer | Pointer | Encode | Table
StepCode: TypeAlias = "Binary | Function | str"
"""What a step runs: a binary, or for the executor the IR or its text."""


class RunStep(NamedTuple):
    when: Value
    grid: tuple[Value, ...]
    arguments: tuple[Argument, ...]
    code: StepCode
    ir: "Function | str" = ""
    """The IR that the binary was compiled from, which is used to word a native step's faults."""


Statement: TypeAlias = Compute | Refuse | Branch | TakeScratch | Encode | Upload | RunStep


def values_in(statement: Statement | Argument) -> Sequence[Value]:
    """The values that a statement uses directly, without those of its block or of a descriptor that it is passed."""
    match statement:
        case Compute(value=node):
            return node.operands
        case Refuse(when=value) | Branch(when=value) | TakeScratch(size=value) | Integer(value=value):
            return [value]
        case Upload(offset=offset):
            return [offset]
        case Pointer(address=address, before=before, extent=extent):
            return [address, before, extent]
        case Encode(when=when, base=base, sizes=sizes, pitches=pitches, span=span):
            return [when, *values_in(base), *sizes, *pitches, span]
        case RunStep(when=when, grid=grid, arguments=arguments):
            passed = (each for each in arguments if not isinstance(each, Encode))
            return [when, *grid, *(value for each in passed for value in values_in(each))]
    return []


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if isinstance(statement, Branch):
            yield from walk(statement.block)


def uses_in(statements: Sequence[Statement], *results: Value) -> Counter[Node]:
    """Every node that they need, with its number of users."""
    uses: Counter[Node] = Counter()
    used = (values_in(each) for each in walk(statements) if not isinstance(each, Compute))
    pending = [*results, *(value for values in used for value in values)]
    while pending:
        if isinstance(value := pending.pop(), Node):
            uses[value] += 1
            if uses[value] == 1:
                pending += value.operands
    return uses


def needs_device(statement: Statement) -> bool:
    """Whether the statement needs the device. A launch that is empty, or refused early, then needs no CUDA context."""
    if isinstance(statement, Branch) and any(isinstance(each, RunStep) for each in statement.block):
        return True
    uses = uses_in([], statement.value) if isinstance(statement, Compute) else uses_in([statement])
    return any(node.head == "input" and node.detail[0] == "device" for node in uses)


def with_computes(statements: Sequence[Statement], *results: Value) -> list[Statement]:
    """Adds a `Compute` for each value that has several users, just before the first of them.

    `results` count as used last.
    """
    uses = uses_in(statements, *results)

    def visit(value: Value, named: set[Node], into: list[Statement]) -> int:
        """Names the value if it needs a name, and returns how deeply its printed form nests."""
        if isinstance(value, int) or value in named or value.head == "input":
            return 0
        levels = 1 + max([visit(operand, named, into) for operand in value.operands])
        if uses[value] == 1 and levels < _MOST_LEVELS and value.head != "apart":
            return levels
        named.add(value)
        into.append(Compute(value))
        return 0

    def scheduled(block: Sequence[Statement], named: set[Node], last: Sequence[Value]) -> list[Statement]:
        result: list[Statement] = []
        for statement in block:
            for value in values_in(statement):
                visit(value, named, result)
            if isinstance(statement, Branch):
                statement = statement._replace(block=scheduled(statement.block, set(named), ()))
            result.append(statement)
        for value in last:
            visit(value, named, result)
        return result

    return scheduled(statements, set(), results)
