"""Reads the recordings that `--launches` names, and finds the kernel that each line is about."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..ir import expr
from ..ir.codes import Code
from ..ir.derived import derived_name
from ..ir.diagnostics import Diagnostic
from ..ir.dtypes import DType
from ..ir.errors import CompileError, LaunchError, error
from ..ir.lists import host_params
from ..ir.options import Options
from ..ir.plans import GRID_LIMITS
from ..ir.signature import Signature
from ..runtime.arguments import MAX_STAGES, WARP_COUNTS
from ..runtime.recording import BYTE_ORDER_MARK, FORMAT_VERSION, LINE_START, Launch, params_of, text_checksum
from ..runtime.winners import Winner
from .console import Console
from .selection import SourceFile, fits, generic_names

MAX_RECORDING_BYTES = 16 << 20
_FOR_A_DERIVED_KERNEL = "a package has only the backward pass that `#[differentiable(..)]` asks for"

Recorded = dict[tuple[Path, str], list[Launch]]
"""The recorded launches, by source file and kernel."""


def recorded_launches(paths: Sequence[Path], files: Sequence[SourceFile], console: Console) -> Recorded:
    """Reads the recordings.

    It reports the launches that it leaves out, and raises CompileError if that is all of them.
    """
    launches = [launch for path in paths for launch in _read(path, console)]
    checksums = {file.path: text_checksum(file.module.source.text) for file in files}
    found: Recorded = {}
    foreign = Counter[str]()
    for launch in launches:
        source, checksum, _ = launch.origin
        owners = [file for file in files if checksums[file.path] == checksum]
        owners = owners or [file for file in files if file.path.name == source]
        if not owners:
            foreign[f"`{source}`" if source else "a string given to `loads`"] += 1
        for file in owners:
            if launch.kernel in file.module.kernels and launch.kernel not in file.kernels:
                continue  # `-k` leaves it out.
            if reason := _misfit(launch, file):
                message = f"a recorded launch of `{launch.kernel}` is left out, since {reason}"
                is_derived = launch.kernel in map(derived_name, file.module.kernels)
                help = _FOR_A_DERIVED_KERNEL if is_derived else "record it again"
                console.report(Diagnostic(None, message, help=help, level="warning"))
                continue
            if checksum and checksum != checksums[file.path]:
                message = f"`{file.path}` has changed since it was recorded: its launches are planned afresh"
                console.report(Diagnostic(None, message, level="note"))
            found.setdefault((file.path, launch.kernel), []).append(launch)
    names = ", ".join(f"`{path}`" for path in paths)
    if not found:
        kernels = dict.fromkeys(f"`{each.kernel}` of {each.origin.source or 'a string'}" for each in launches)
        raise error(
            Code.BAD_RECORDING,
            f"no launch in {names} fits a kernel that is being compiled",
            notes=[f"it has {', '.join([*kernels][:12])}" if kernels else "it is empty"],
        )
    if foreign:
        sources = ", ".join(f"{count} of {source}" for source, count in foreign.items())
        console.report(Diagnostic(None, f"launches of other sources are left out: {sources}", level="note"))
    return found


def _read(path: Path, console: Console) -> Iterator[Launch]:
    try:
        with path.open("rb") as stream:
            contents = stream.read(MAX_RECORDING_BYTES + 1)
    except OSError as failure:
        help = "a program writes it when it runs with `TEENYC_RECORD` set to that path"
        raise error(Code.UNREADABLE, f"cannot read `{path}`: {failure.strerror}", help=help) from None
    if len(contents) > MAX_RECORDING_BYTES:
        raise error(Code.LIMIT, f"`{path}` is larger than the limit of {MAX_RECORDING_BYTES >> 20} MiB")
    torn = []
    for number, line in enumerate(contents.split(b"\n"), 1):
        if not (line := line.removeprefix(BYTE_ORDER_MARK).strip()):
            continue
        place = f"line {number} of `{path}`"
        try:
            data = json.loads(line.decode())
        except (ValueError, RecursionError):
            if not LINE_START.startswith(line[: len(LINE_START)]):
                raise _not_a_launch(place, "it is not JSON") from None
            torn.append(place)
            continue
        yield _parsed(data, place)
    if torn:
        message = f"{torn[0]} is cut short, and is left out" + f", as are {len(torn) - 1} more" * (
            len(torn) > 1
        )
        console.report(Diagnostic(None, message, help="its process may have been killed", level="warning"))


def _parsed(data: object, place: str) -> Launch:
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise _not_a_launch(place, "it has no `format_version`")
    if version > FORMAT_VERSION:
        message = f"{place} has format version {version}, and this teenyc reads up to {FORMAT_VERSION}"
        raise error(Code.BAD_RECORDING, message, help="upgrade teenyc, or record again with this one")
    try:
        return Launch.from_json(data)
    except ValueError as failure:
        raise _not_a_launch(place, str(failure)) from None


def _not_a_launch(place: str, reason: str) -> CompileError:
    help = "`--launches` takes a file that `TEENYC_RECORD` wrote"
    return error(Code.BAD_RECORDING, f"{place} is not a recorded launch: {reason}", help=help)


def _misfit(launch: Launch, file: SourceFile) -> str:
    """Why the kernel, as it is now, could not be launched as recorded. Empty if it could."""
    if launch.kernel not in file.module.kernels:
        return f"`{file.path}` has no such kernel"
    signature = file.module.signature(launch.kernel)
    if launch.params != params_of(signature):
        return (
            "it has other gradients or parameters"
            if signature.derivation
            else "the kernel's parameters have changed"
        )
    for name, value in launch.bindings.items():
        if not fits(signature, name, value):
            return f"the kernel takes no `{name}={str(value).lower()}`"
    defaults = {const.name for const in signature.consts if const.default is not None}
    if missing := [name for name in generic_names(signature) if name not in {*launch.bindings, *defaults}]:
        return f"it has no value for `{missing[0]}`"
    if launch.num_warps not in (None, *WARP_COUNTS) or launch.num_stages not in (
        None,
        *range(1, MAX_STAGES + 1),
    ):
        return "its `num_warps` or `num_stages` is out of range"
    for leaf, allowed in _leaf_ranges(signature, launch):
        if leaf not in launch.leaves or launch.leaves[leaf] not in allowed:
            return f"its `{expr.show(leaf)}` is missing or out of range"
    return ""


def _leaf_ranges(signature: Signature, launch: Launch) -> Iterator[tuple[expr.Expr, range]]:
    yield expr.SM_COUNT, range(1, 2**12)
    yield from ((expr.grid(axis), range(1, limit + 1)) for axis, limit in enumerate(GRID_LIMITS))
    for name, dtype, is_pointer, *_ in host_params(signature):
        if is_pointer:
            yield from ((leaf(name), range(2**64)) for leaf in (expr.address, expr.extent, expr.before))
        elif not (type_ := DType(str(launch.bindings.get(dtype, dtype)))).is_float:
            yield expr.arg(name), type_.range


def winners_among(launches: Sequence[Launch], signature: Signature) -> list[Winner]:
    """What tuning chose, so that callers of the package can leave those settings out too."""
    found = {}
    for launch in launches:
        if launch.tuning:
            card, fixed, key, chosen = launch.tuning
            winner = Winner(card, launch.arch or 0, fixed, key, chosen)
            with suppress(LaunchError, ValueError):  # Someone may have edited the line.
                if launch.bindings.items() <= set(winner.config(signature).bindings):
                    found[repr((card, fixed, key))] = winner
    return [found[case] for case in sorted(found)]


def option_warnings(recorded: Recorded, options: Options) -> Iterator[Diagnostic]:
    """Warnings for launches that were recorded with other options.

    A package has one set of options, which is the command's.
    """
    given = options._asdict() | {"disable": ",".join(sorted(options.disabled))}
    for (path, _), launches in recorded.items():
        for name, value in dict.fromkeys(item for each in launches for item in each.origin.options.items()):
            if (own := given.get(name, value)) != value:
                message = f"`{path}` was recorded with `{name}={value!r}`, and is compiled with {own!r}"
                flag = "-O0" if name == "optimize" else f"--{name.replace('_', '-')}"
                help = f"`{flag}` sets that"
                yield Diagnostic(None, message, help=help, level="warning")
