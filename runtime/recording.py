"""The file that `TEENYC_RECORD` names, and `teenyc compile --launches` reads. docs/deploying.md has the format.

A line holds one launch: what picked its instance, and the integers that guards are evaluated on. Planning for those
again gives the variant that `load` would build, so a line outlives an edit of the source and an upgrade of teenyc.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import warnings
from typing import Any, NamedTuple

from ..ir.expr import Expr, Leaves
from ..ir.signature import Bindings, Signature
from ..ir.targets import Arch
from .arguments import Config
from .code import Code, Origin

FORMAT_VERSION = 1
LINE_START = b'{"format_version"'
BYTE_ORDER_MARK = b"\xef\xbb\xbf"

_written: set[tuple[str, str]] = set()
_unwritable: set[str] = set()


class Tuning(NamedTuple):
    """How tuning chose a launch's settings, as in a `Winner`."""

    card: str
    fixed: Bindings
    key: dict[str, int]
    chosen: Bindings


class Launch(NamedTuple):
    """One line of a recording."""

    origin: Origin
    kernel: str
    params: dict[str, str]
    bindings: Bindings
    num_warps: int | None
    """None where the source or the compiler chose."""
    num_stages: int | None
    arch: int | None
    """The GPU's architecture, or None for the CPU."""
    tuning: Tuning | None
    leaves: dict[Expr, int]

    def to_json(self) -> dict[str, Any]:
        values: dict[str, dict[str, int]] = {}
        for leaf, value in self.leaves.items():
            assert isinstance(leaf, tuple)
            values.setdefault(leaf[0], {})[str(leaf[1])] = int(value)
        nested = {"origin": self.origin._asdict(), "tuning": self.tuning and self.tuning._asdict()}
        return self._asdict() | nested | {"leaves": values}

    @staticmethod
    def from_json(data: Any) -> Launch:
        """Raises ValueError, with the field's name, unless every field is there and of its type."""
        origin, tuning = _field(data, "origin", dict), _field(data, "tuning", dict | None)
        values = _table(data, "leaves", dict)
        return Launch(
            Origin(
                _field(origin, "source", str),
                _field(origin, "checksum", str),
                _table(origin, "options", str | bool),
            ),
            _field(data, "kernel", str),
            _table(data, "params", str),
            _table(data, "bindings", int | str),
            _field(data, "num_warps", int | None),
            _field(data, "num_stages", int | None),
            _field(data, "arch", int | None),
            None
            if tuning is None
            else Tuning(
                _field(tuning, "card", str),
                _table(tuning, "fixed", int | str),
                _table(tuning, "key", int),
                _table(tuning, "chosen", int | str),
            ),
            {
                (kind, int(name) if kind == "grid" else name): value
                for kind in values
                for name, value in _table(values, kind, int).items()
            },
        )


def _field(data: dict[str, Any], name: str, type_: Any) -> Any:
    if not isinstance(data.get(name, ...), type_):
        raise ValueError(f"`{name}` is missing, or of the wrong type")
    return data[name]


def _table(data: dict[str, Any], name: str, type_: Any) -> dict[str, Any]:
    return {key: _field(data[name], key, type_) for key in _field(data, name, dict)}


def params_of(signature: Signature) -> dict[str, str]:
    return {param.name: param.shown_type for param in signature.params}


def text_checksum(text: str) -> str:
    """The checksum of a source's text, which must have no byte order mark, and LF line ends."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def record(
    path: str,
    code: Code,
    config: Config,
    leaves: Leaves,
    arch: Arch,
    tuning: Tuning | None = None,
) -> None:
    """Appends a launch that met its contract, unless the file has one of its class. Tuning trials are left out.

    A file that cannot be written gives one warning and no error, since the program's own work matters more.
    """
    # A package uses the nearest tuning key, so only a key's magnitude tells launches apart.
    tuned = tuning and (tuning.card, tuning.chosen, [value.bit_length() for value in tuning.key.values()])
    signature = code.signature
    kernel = (signature.name, signature.derivation) if signature.derivation else signature.name
    what = (code.origin, kernel, config, arch, tuned, code.launch_class(config, leaves, arch))
    identity = text_checksum(repr(what))
    if (path, identity) in _written or path in _unwritable:
        return
    launch = Launch(
        code.origin,
        code.signature.name,
        params_of(code.signature),
        dict(config.bindings),
        None if config.num_warps == code.signature.num_warps else config.num_warps,
        None if config.num_stages == code.signature.num_stages else config.num_stages,
        arch if isinstance(arch, int) else None,
        tuning,
        dict(leaves),
    )
    line = json.dumps({"format_version": FORMAT_VERSION, "id": identity} | launch.to_json())
    try:
        _append(path, identity.encode(), line.encode())
        _written.add((path, identity))
    except OSError as failure:
        _unwritable.add(path)
        reason = failure.strerror or failure
        warnings.warn(f"TEENYC_RECORD: launches are not recorded to `{path}`: {reason}", stacklevel=1)


def _append(path: str, identity: bytes, line: bytes) -> None:
    with open(path, "a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            file.seek(0)
            # Read by size, since a device such as /dev/zero never ends.
            present = file.read(os.fstat(file.fileno()).st_size).removeprefix(BYTE_ORDER_MARK).lstrip()
            if not LINE_START.startswith(present[: len(LINE_START)].partition(b"\n")[0].rstrip()):
                raise OSError("it holds something else")
            if not any(identity in each and _is_whole(each) for each in present.splitlines()):
                # A process that was killed may have left half a line.
                file.write(b"\n" * (present[-1:] not in b"\n") + line + b"\n")
                file.flush()
        finally:
            # Closing would not be enough, if another thread has forked meanwhile.
            fcntl.flock(file, fcntl.LOCK_UN)


def _is_whole(line: bytes) -> bool:
    try:
        return bool(json.loads(line))
    except ValueError:
        return False
