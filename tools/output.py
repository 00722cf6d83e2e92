"""Writes output files and packages atomically, and never overwrites a file that teenyc did not make."""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..backend.package import GENERATED, interim_manifest
from ..ir.codes import Code
from ..ir.errors import error
from ..ir.packages import MANIFEST, file_checksum
from ..ir.processors import PROCESSORS

_COMPILED_SUFFIXES = (".cubin", ".ptx", ".o", ".ir")
_COMPILED_NAME = re.compile(rf".*\.(cubin|ptx|ir|({'|'.join(PROCESSORS)})\.\w+(\.\w+)?\.o)")
"""The names of teenyc's own files, for a folder whose manifest is lost.

Any other object file there belongs to the user.
"""
_LIBRARY_NAME = re.compile(r".*_cpu(_aarch64)?\.a")
_UNFINISHED = ".teenyc-unfinished-"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise error(Code.UNWRITABLE, f"cannot write `{path}`: {failure.strerror or failure}") from None


@contextmanager
def _beside(path: Path) -> Iterator[Path]:
    """A temporary folder beside the path, from which a rename can reach it."""
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".teenyc-", dir=path.parent) as folder:
        yield Path(folder)


def write_file(path: Path, text: str) -> None:
    contents, real = text.encode(errors="backslashreplace"), Path(os.path.realpath(path))
    with writing(path):
        if path.exists() and not path.is_file():  # Such as /dev/stdout, which a rename would replace.
            path.write_bytes(contents)
            return
        with _beside(real) as work:
            (work / "new").write_bytes(contents)
            (work / "new").replace(real)


def require_replaceable(folder: Path) -> None:
    with writing(folder):
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return
        if not any(_is_generated(folder / name) for name in ("__init__.py", "__init__.pyi")):
            raise error(
                Code.UNWRITABLE,
                f"`{folder}` exists, and is not a package that teenyc wrote",
                help="move it, or choose another folder with `-o`",
            )


def write_package(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes a package.

    If this is killed at any point, the old package or the new one is there. Files that someone added are not touched.
    """
    require_replaceable(folder)
    real = Path(os.path.realpath(folder))
    with writing(folder):
        if not real.parent.exists():
            real.parent.mkdir(parents=True, exist_ok=True)
        with _locked(real.parent):
            (_replace if real.exists() and any(real.iterdir()) else _create)(real, files)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder, or another compile would take our unfinished work for a killed one's.

    The system frees the lock on any exit.
    """
    with ExitStack() as cleanup:
        with suppress(OSError):  # Network file systems may have no locks on folders.
            descriptor = os.open(folder, os.O_RDONLY)
            cleanup.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _fill(folder: Path, files: Mapping[str, bytes]) -> None:
    folder.mkdir()
    for name, contents in files.items():
        (folder / name).write_bytes(contents)


def _create(folder: Path, files: Mapping[str, bytes]) -> None:
    work = folder.with_name(_UNFINISHED + file_checksum(os.fsencode(folder.name))[:16])
    shutil.rmtree(work, ignore_errors=True)
    try:
        _fill(work, files)
        work.rename(folder)
    finally:
        shutil.rmtree(work, ignore_errors=True)


def _replace(folder: Path, files: Mapping[str, bytes]) -> None:
    """Replaces a package's files one by one, since no rename can replace a folder.

    New files have the old ones' names. So while they move in, an interim manifest points to a second copy of them.
    """
    ours = {name for name in _files_of_package(folder) | set(files) if "/" not in name}
    work = folder / f"{_UNFINISHED}{uuid.uuid4().hex}"
    try:
        _fill(work, {"new": interim_manifest(files[MANIFEST], f"{work.name}/copy", ours)})
        _fill(work / "copy", {name: files[name] for name in files if name.endswith(_COMPILED_SUFFIXES)})
        _fill(work / "final", files)
        (work / "new").rename(folder / MANIFEST)
        # New names go first, since a replaced file may include one of them.
        for name in sorted(files.keys() - {MANIFEST}, key=lambda name: ((folder / name).exists(), name)):
            (work / "final" / name).rename(folder / name)
        for path in folder.iterdir():
            if path.name in ours and path.name not in files and not path.is_dir():
                path.unlink()
        (work / "final" / MANIFEST).rename(folder / MANIFEST)
    finally:
        in_use = {name.partition("/")[0] for name in _files_of_package(folder)}
        for path in [*folder.glob(f"{_UNFINISHED}*"), folder / "__pycache__"]:
            if path.name not in in_use:
                shutil.rmtree(path, ignore_errors=True)


def _is_generated(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return GENERATED.encode() in (
            file.read() if _LIBRARY_NAME.fullmatch(path.name) else file.readline(200)
        )


def _files_of_package(folder: Path) -> set[str]:
    paths = list(folder.iterdir())
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        listed = {str(name) for name in (*manifest["files"], *manifest.get("replaces", ()))}
    except (OSError, ValueError, LookupError, TypeError):
        listed = {path.name for path in paths if _COMPILED_NAME.fullmatch(path.name)}
    return listed | {path.name for path in paths if _is_generated(path)}
