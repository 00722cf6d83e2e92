"""Prints a host program as the body of a C function of a `Call *c`, which calls into c_support.c."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ...ir.dtypes import DType
from ...ir.plans import Binary
from .c_text import blob, comment, integer, string
from .program import (
    Argument,
    Branch,
    Compute,
    Encode,
    Integer,
    Parameter,
    Pointer,
    Refuse,
    RunStep,
    Statement,
    TakeScratch,
    Upload,
    needs_device,
)
from .uploads import UPLOADER
from .values import Node, Value

_DEVICE_FIELDS = {"sms": "sms", "arch": "arch", "driver": "driver", "shared_bytes": "sharedBytes"}
_INFIX = {"and": "&&", "or": "||", "+": "+", "-": "-"}
# These operators are printed as calls, since C compilers warn of comparisons whose results they can predict.
_CALLS = {"*": "times", "//": "floorDiv", "mod": "floorMod", "==": "isEqual", "!=": "differs", "<": "isBelow"}
_CALLS["<="] = "isAtMost"


class Images:
    def __init__(self) -> None:
        self._names: dict[Binary, str] = {}

    def name(self, binary: Binary) -> str:
        return self._names.setdefault(binary, f"image{len(self._names)}")

    def definitions(self) -> Iterator[str]:
        for binary, name in self._names.items():
            yield f"static const char {name}Bytes[] __attribute__((aligned(16))) =\n{blob(binary.image)};\n"
            fields = f"{name}Bytes, {string(binary.symbol)}, {binary.threads}, {binary.shared_bytes}, NULL, 0"
            yield f"static Image {name} = {{{fields}}};\n"


class Printer:
    """`dtypes` has the kernel's parameters in order."""

    def __init__(self, dtypes: dict[str, DType], images: Images, *, has_device: bool = False) -> None:
        self._dtypes, self._images = dtypes, images
        self._slots = {name: slot for slot, name in enumerate(dtypes)}
        self._named: set[Node] = set()
        self._has_device = has_device

    def text(self, value: Value) -> str:
        if isinstance(value, int):
            return integer(value)
        if value in self._named:
            return f"value{value.number}"
        if value.head == "input":
            return f"(Wide){self._input(*value.detail)}"
        parts = [self.text(operand) for operand in value.operands]
        if value.head == "if":
            return f"({parts[0]} ? (Wide){parts[1]} : (Wide){parts[2]})"
        if value.head == "not":
            return f"(!{parts[0]})"
        if value.head in _CALLS:
            return f"{_CALLS[value.head]}({', '.join(parts)})"
        return "((Wide)" + f" {_INFIX[value.head]} ".join(parts) + ")"

    def _input(self, kind: str, name: Any) -> str:
        if kind == "grid":
            return f"c->grid[{name}]"
        if kind == "device":
            return f"c->{_DEVICE_FIELDS[name]}"
        sign = "(int64_t)" * (kind == "arg" and self._dtypes[name].is_signed)
        return f"{sign}c->{'lengths' if kind == 'extent' else 'values'}[{self._slots[name]}]"

    def _list(self, type_: str, values: Sequence[Value]) -> str:
        return "{" + ", ".join(f"({type_}){self.text(value)}" for value in values) + "}"

    def lines(self, statements: Sequence[Statement]) -> Iterator[str]:
        for statement in statements:
            if not self._has_device and needs_device(statement):
                self._has_device = True
                yield "TRY(findDevice(c));"
            if isinstance(statement, Compute):
                yield from self._compute(statement.value)
            elif isinstance(statement, Refuse):
                test = "" if statement.when == 1 else f"if ({self.text(statement.when)}) "
                yield f"{test}return fail(TEENYC_{statement.cause.name}, {string(statement.message)});"
            elif isinstance(statement, Branch):
                outer = set(self._named)
                yield comment(statement.comment)
                yield f"if ({self.text(statement.when)}) {{"
                yield from (
                    f"  {line}" for line in (*self.lines(statement.block), *self._launch(statement.block))
                )
                yield "}"
                self._named = outer

    def _compute(self, value: Node) -> Iterator[str]:
        name, result = f"value{value.number}", ""
        if value.head == "apart":
            may_share, *bounds = value.operands
            pairs = ", ".join(f"{a}, {b}" for a, b in value.detail)
            yield f"static const int {name}Pairs[] = {{{pairs}}};"
            yield f"const Wide {name}Bounds[] = {self._list('Wide', bounds)};"
            counts = f"{len(value.detail)}, {name}Bounds, {len(bounds) // 2}"
            result = f"areApart({name}Pairs, {counts}, {self.text(may_share)})"
        yield f"__attribute__((unused)) const Wide {name} = {result or self.text(value)};"
        self._named.add(value)

    def _launch(self, block: Sequence[Statement]) -> Iterator[str]:
        """Prints a branch's block, with everything that can fail before the first launch."""
        (take,) = (each for each in block if isinstance(each, TakeScratch))
        yield f"TRY(takeScratch(c, {self.text(take.size)}));"
        yield "if (c->sizeWanted) return TEENYC_OK;"
        places: dict[Argument, str] = {}
        for encode in (each for each in block if isinstance(each, Encode)):
            name = places[encode] = f"map{len(places)}"
            yield from self._encode(encode, name)
        launches = []
        for number, step in enumerate(each for each in block if isinstance(each, RunStep)):
            assert isinstance(step.code, Binary)
            for argument in step.arguments:
                if argument not in places:
                    places[argument] = f"argument{len(places)}"
                    yield f"uint64_t {places[argument]} = {self._argument(argument)};"
            image, pointers = self._images.name(step.code), ", ".join(f"&{places[a]}" for a in step.arguments)
            yield f"void *function{number} = NULL, *arguments{number}[] = {{{pointers}}};"
            yield f"const unsigned grid{number}[] = {self._list('unsigned', step.grid)};"
            yield f"if ({self.text(step.when)}) TRY(load(c, &{image}, &function{number}));"
            launches.append(
                f"if (function{number}) TRY(launch(c, &{image}, function{number}, grid{number}, arguments{number}));"
            )
        for upload in (each for each in block if isinstance(each, Upload)):
            slots = ", ".join(str(self._slots[table.name]) for table in upload.tables)
            yield f"static const int tables[] = {{{slots}}};"
            address = f"c->scratch + (uint64_t){self.text(upload.offset)}"
            yield f"TRY(upload(c, &{self._images.name(UPLOADER)}, {address}, tables, {len(upload.tables)}));"
        yield from (*launches, "return TEENYC_OK;")

    def _encode(self, encode: Encode, name: str) -> Iterator[str]:
        assert encode.layout
        _, data_type, _, box, swizzle = encode.layout
        fields = (
            f"{data_type}, {swizzle}, {encode.pad_nan:d}, {len(box)}, {self._list('uint32_t', box[::-1])}"
        )
        yield f"TensorMap {name};"
        yield f"const Layout {name}Layout = {{{fields}}};"
        yield f"const uint64_t {name}Axes[] = {self._list('uint64_t', (*encode.sizes, *encode.pitches, 0))};"
        values = f"{self._argument(encode.base)}, {name}Axes, {self.text(encode.span)}"
        yield f"if ({self.text(encode.when)}) TRY(encode(&{name}, &{name}Layout, {values}));"

    def _argument(self, argument: Argument) -> str:
        match argument:
            case Parameter(name=name):
                return f"c->values[{self._slots[name]}]"
            case Pointer(is_in_scratch=is_in_scratch, address=address):
                return "c->scratch + " * is_in_scratch + f"(uint64_t){self.text(address)}"
        assert isinstance(argument, Integer)
        return f"(uint64_t){self.text(argument.value)}"
