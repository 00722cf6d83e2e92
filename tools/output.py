"""Writes results whole or not at all, and never over what someone else made."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..backend.package import GENERATED
from ..ir.codes import Code
from ..ir.diagnostics import error
from ..ir.packages import MANIFEST

_COMPILED_SUFFIXES = (".cubin", ".ptx", ".ir")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise error(Code.UNWRITABLE, f"cannot write `{path}`: {failure.strerror or failure}") from None


@contextmanager
def _beside(path: Path) -> Iterator[Path]:
    """A folder from which a rename reaches the path."""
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
    """Replaces the package. Files that someone has added to its folder stay."""
    require_replaceable(folder)
    real = Path(os.path.realpath(folder))
    with writing(folder), _beside(real) as work:
        new, old = work / "new", work / "old"
        if real.exists():
            ours = _files_of_package(real) | set(files)
            shutil.copytree(real, new, symlinks=True, ignore=lambda at, _: ours if at == str(real) else ())
        new.mkdir(exist_ok=True)
        for name, contents in files.items():
            (new / name).write_bytes(contents)
        try:
            if real.exists():
                real.rename(old)
            new.rename(real)
        finally:
            if old.exists() and not real.exists():
                old.rename(real)


def _is_generated(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return GENERATED.encode() in file.readline(200)


def _files_of_package(folder: Path) -> set[str]:
    paths = list(folder.iterdir())
    try:
        listed = set(json.loads((folder / MANIFEST).read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError):
        listed = {path.name for path in paths if path.suffix in _COMPILED_SUFFIXES}
    return listed | {path.name for path in paths if _is_generated(path)} | {"__pycache__"}
