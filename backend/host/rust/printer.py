"""Prints an instance's host program as a module of safe Rust, in the terms of plans.rs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ....ir.packages import Instance, file_checksum
from ....ir.plans import ALIGNMENT, Binary
from ....ir.signature import Signature
from ...package import GENERATED
from ..program import (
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
from ..standalone import Standalone
from ..uploads import UPLOADER
from .text import block, camel_case, comment, literal, string
from .values import ValuePrinter


class InstanceModule:
    """`lines` define `PROGRAM`. They include the file `code_name`, which must hold `code`."""

    def __init__(self, signature: Signature, instance: Instance) -> None:
        host = Standalone(signature, instance)
        self.dtypes = host.dtypes
        self._values = ValuePrinter(self.dtypes)
        self._images = {binary: f"IMAGE{n}" for n, binary in enumerate(_all_binaries(host))}
        self._has_device = False

        code, starts = bytearray(GENERATED.encode() + b"\n"), []
        for binary in self._images:
            code += bytes(-len(code) % ALIGNMENT)
            starts.append(len(code))
            code += binary.image + b"\0"
        # The file is named by its contents, so that an interrupted rebuild cannot pair one program with another's
        # code.
        self.code, self.code_name = bytes(code), f"code-{file_checksum(bytes(code))[:16]}.bin"

        decide = [*self._source_grid(host)] if signature.grid else ["let grid = call.grid;"]
        self.lines = [
            "use super::*;",
            "pub const PROGRAM: Program = Program { decide, images };",
            f'static CODE: Aligned<[u8; {len(code)}]> = Aligned(*include_bytes!("{self.code_name}"));',
            *map(self._image, self._images, starts),
            *block("fn decide(call: Call) -> Result<Plan, Error>", [*decide, *self._body(host.program())]),
            *block("fn images(device: &Device) -> Result<Vec<&'static Image>, Error>", self._loading(host)),
        ]

    def _image(self, binary: Binary, start: int) -> str:
        fields = f"code: &CODE, start: {start}, symbol: c{string(binary.symbol)}, threads: {binary.threads}"
        rest = f"shared_bytes: {binary.shared_bytes}, loaded: Loaded::not_yet()"
        return f"static {self._images[binary]}: Image = Image {{ {fields}, {rest} }};"

    def _source_grid(self, host: Standalone) -> Iterator[str]:
        statements, sizes = host.source_grid()
        yield from self._lines(statements)
        yield f"let grid: [i128; 3] = {self._values.array(sizes)};"

    def _loading(self, host: Standalone) -> Iterator[str]:
        self._values.named, self._has_device = set(), True
        for when, binaries in host.loads():
            images = ", ".join(f"&{self._images[binary]}" for binary in binaries)
            yield f"if {self._values.condition(when)} {{ return Ok(vec![{images}]); }}"
        yield from self._body(host.no_code())

    def _body(self, statements: Sequence[Statement]) -> Iterator[str]:
        *rest, last = statements
        assert isinstance(last, Refuse) and last.when == 1
        yield from self._lines(rest)
        yield _error(last)

    def _lines(self, statements: Sequence[Statement]) -> Iterator[str]:
        for statement in statements:
            if not self._has_device and needs_device(statement):
                self._has_device = True
                yield "let device = Device::current()?;"
            if isinstance(statement, Compute):
                yield self._values.binding(statement.value)
            elif isinstance(statement, Refuse):
                yield f"if {self._values.condition(statement.when)} {{ return {_error(statement)}; }}"
            elif isinstance(statement, Branch):
                outer, head = set(self._values.named), f"if {self._values.condition(statement.when)}"
                yield from comment(statement.comment)
                yield from block(head, [*self._lines(statement.block), *self._plan(statement.block)])
                self._values.named = outer

    def _plan(self, statements: Sequence[Statement]) -> Iterator[str]:
        (take,) = (each for each in statements if isinstance(each, TakeScratch))
        steps = [each for each in statements if isinstance(each, RunStep)]
        yield "let steps = vec![" + "];" * (not steps)
        for step in steps:
            assert isinstance(step.code, Binary)
            fields = f"runs: {self._values.condition(step.when)}, image: &{self._images[step.code]}"
            yield f"    Step {{ {fields}, grid: {self._values.array(step.grid)}, arguments: vec!["
            yield from (f"        {self._argument(argument)}," for argument in step.arguments)
            yield "    ] },"
        yield from ["];"] * bool(steps)
        for upload in (each for each in statements if isinstance(each, Upload)):
            slots = [self._values.slots[table.name] for table in upload.tables]
            where = f"&{self._images[UPLOADER]}, {self._values.integer(upload.offset)}"
            yield f"let steps = call.after_uploads({where}, &{slots}, steps);"
        device = "Some(device)" if steps else "None"
        yield f"return Ok(Plan {{ scratch_bytes: {self._values.integer(take.size)}, steps, device: {device} }});"

    def _argument(self, argument: Argument) -> str:
        match argument:
            case Parameter(name=name):
                return f"Argument::Bits(call.unsigned({self._values.slots[name]}))"
            case Pointer(is_in_scratch=True, address=offset):
                return f"Argument::InScratch({self._values.integer(offset)})"
            case Pointer(address=value) | Integer(value=value):
                return f"Argument::Bits({self._values.integer(value)})"
        assert isinstance(argument, Encode)
        return f"Argument::Descriptor(Box::new({self._descriptor(argument)}))"

    def _descriptor(self, encode: Encode) -> str:
        """The Rust expression for a descriptor, which is encoded only for a step that runs."""
        assert encode.layout
        _, data_type, _, box, swizzle = encode.layout
        axes = ", ".join(
            f"Axis {{ size: {self._values.integer(size)}, pitch: {self._values.integer(pitch)}, block: {count} }}"
            for size, pitch, count in zip(encode.sizes, encode.pitches, reversed(box), strict=True)
        )
        place = f"base: {self._argument(encode.base)}, axes: vec![{axes}], span: {self._values.integer(encode.span)}"
        layout = f"data_type: {data_type}, swizzle: {swizzle}, pads_with_nan: {literal(bool(encode.pad_nan))}"
        return f"Descriptor {{ {place}, {layout} }}"


def _all_binaries(host: Standalone) -> dict[Binary, None]:
    return dict.fromkeys(binary for _, binaries in host.loads() for binary in binaries)


def _error(refusal: Refuse) -> str:
    return f"Err(Error::{camel_case(refusal.cause.name)}({string(refusal.message)}))"
