"""The disk cache. A damaged entry fails its checksum and counts as absent, so it costs only a recompile."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import itertools
import json
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ._version import __version__
from .ir.errors import TeenycError
from .ir.folders import cache_folder

DEFAULT_LIMIT_MB = 1024
_DIGEST_SIZE = hashlib.sha256().digest_size
_COMPILER_PACKAGES = ("driver", "ir", "frontend", "passes", "backend")
_TOOLCHAIN_SETTINGS = (
    "TRITON_",
    "DISABLE_",
    "ENABLE_",
    "LLVM_",
    "MLIR_",
    "NVPTX_",
    "PTXAS_",
    "ALLOW_LHS_TMEM",
    "USE_IR_LOC",
)


class Entry(NamedTuple):
    data: Any
    blobs: Sequence[bytes] = ()


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def _stamps(folder: Path) -> list[tuple[str, int, int]]:
    files = [(entry.name, entry.stat()) for entry in os.scandir(folder) if entry.is_file()]
    return sorted((name, status.st_size, status.st_mtime_ns) for name, status in files)


def _package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def _installation() -> str:
    """A fingerprint of the installed compilers, from their files' sizes and times.

    Hashing Triton would take longer than a compile.
    """
    folders = [Path(__file__).parent]
    for name in _COMPILER_PACKAGES:
        if package := _package_folder(f"{__package__}.{name}"):
            folders += sorted(init.parent for init in package.rglob("__init__.py"))
    if triton := _package_folder("triton"):
        folders += [
            triton / part
            for part in ("", "_C", "backends/nvidia", "backends/nvidia/bin", "backends/nvidia/lib")
        ]
    if llvmlite := _package_folder("llvmlite"):
        folders += [llvmlite, llvmlite / "binding"]
    return digest(__version__, [_stamps(folder) for folder in folders if folder.is_dir()])


def key(*parts: Any) -> str:
    """A cache key, which covers the parts, this compiler, Triton, llvmlite, and the variables that Triton reads."""
    settings = sorted(
        item
        for item in os.environ.items()
        if item[0].startswith(_TOOLCHAIN_SETTINGS) and item[0] != "TRITON_CACHE_DIR"
    )
    return digest(_installation(), settings, parts)


def entries_folder() -> Path:
    return cache_folder() / "kernels"


def limit_bytes() -> int:
    setting = os.environ.get("TEENYC_CACHE_LIMIT_MB", str(DEFAULT_LIMIT_MB))
    try:
        return int(float(setting) * 2**20)
    except (ValueError, OverflowError):
        raise TeenycError(f"TEENYC_CACHE_LIMIT_MB must be a number of megabytes, not {setting!r}") from None


def read(group: str) -> Iterator[Entry]:
    """The undamaged entries that were written under a key."""
    folder = entries_folder() / group
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return
    for name in names:
        try:
            contents = (folder / name).read_bytes()
        except OSError:
            continue
        payload = contents[_DIGEST_SIZE:]
        if contents[:_DIGEST_SIZE] != _checksum(group, payload):
            continue
        with contextlib.suppress(OSError):
            os.utime(folder / name)
        header, _, rest = payload.partition(b"\n")
        data, sizes = json.loads(header)
        ends = list(itertools.accumulate(sizes))
        yield Entry(data, [rest[end - size : end] for size, end in zip(sizes, ends, strict=True)])


def _checksum(group: str, payload: bytes) -> bytes:
    return hashlib.sha256(group.encode() + payload).digest()


def write(group: str, name: str, entry: Entry) -> None:
    payload = b"".join(
        [json.dumps([entry.data, [len(blob) for blob in entry.blobs]]).encode(), b"\n", *entry.blobs]
    )
    folder = entries_folder() / group
    # The checksum, not the rename, is what makes a half-written file harmless.
    partial = folder / f"{name}.{os.getpid()}.{threading.get_ident()}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(group, payload) + payload)
        partial.replace(folder / name)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
    else:
        _keep_within_limit(len(payload) + _DIGEST_SIZE)


def files() -> list[tuple[float, int, Path]]:
    """Each cache file's time of last use, size and path."""
    found = []
    for folder, _, names in os.walk(entries_folder()):
        for path in (Path(folder, name) for name in names):
            with contextlib.suppress(OSError):
                status = path.stat()
                found.append((status.st_mtime, status.st_size, path))
    return found


_room: dict[tuple[Path, int], int] = {}
"""How much this process may write before it measures the folder again."""


def _keep_within_limit(written: int) -> None:
    limit = limit_bytes()
    place = entries_folder(), limit
    _room[place] = _room.get(place, 0) - written
    if _room[place] >= 0:
        return
    found = sorted(files())
    total = sum(size for _, size, _ in found)
    for _, size, path in found:
        if total <= limit:
            break
        total -= size
        with contextlib.suppress(OSError):
            path.unlink()
            path.parent.rmdir()
    # Use only a sixteenth of the free room before measuring again, since other processes are writing too.
    _room[place] = (limit - total) // 16


def clear() -> None:
    shutil.rmtree(entries_folder(), ignore_errors=True)
