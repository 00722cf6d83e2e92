"""Tuning's winners on disk, one JSON file each. They lie beside the cache, out of reach of its size limit."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from pathlib import Path
from typing import Any

from .. import cache
from ..ir.folders import cache_folder
from ..ir.signature import Signature
from ..runtime.winners import Winner
from ..source_file import SourceFile

FORMAT = 1


def results_folder() -> Path:
    return cache_folder() / "tuning"


def _folder(file: SourceFile, kernel: str) -> Path:
    return results_folder() / cache.digest(file.identity, kernel)


def name_for(signature: Signature) -> str:
    """What a kernel's results are filed under. One kernel has many backward passes, which share a name."""
    derivation = signature.derivation
    return signature.name + (f" {json.dumps(derivation[1:])}" if derivation else "")


def _read(path: Path) -> tuple[float, Winner] | None:
    """When the result was tuned, and what won. A file that is damaged or of another format counts as absent."""
    try:
        data = json.loads(path.read_bytes())
        return (float(data["time"]), Winner.from_json(data)) if data["format"] == FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def find(file: SourceFile, kernel: str, contest: str) -> Winner | None:
    """`contest` is a digest of the card, the key, the candidates and the options."""
    found = _read(_folder(file, kernel) / f"{contest}.json")
    return found[1] if found else None


def save(file: SourceFile, kernel: str, contest: str, winner: Winner, seconds: float) -> None:
    """Stores a winner. If the file cannot be written, the next process just tunes again."""
    data: dict[str, Any] = {"format": FORMAT, "kernel": kernel, **winner.to_json()}
    data |= {"microseconds": round(seconds * 1e6, 2), "time": time.time()}
    folder = _folder(file, kernel)
    partial = folder / f"{contest}.{os.getpid()}.{threading.get_ident()}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")
        partial.replace(folder / f"{contest}.json")
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def newest(file: SourceFile, kernel: str) -> list[Winner]:
    stored = [found for path in _folder(file, kernel).glob("*.json") if (found := _read(path))]
    latest = {
        json.dumps([winner.card, winner.fixed, winner.key], sort_keys=True): winner
        for _, winner in sorted(stored, key=lambda found: found[0])
    }
    return [latest[case] for case in sorted(latest)]


def winners(source_file: Path, kernel: str) -> list[Winner]:
    """The stored winners for the file's present text: the newest for each card, fixed settings and key."""
    return newest(SourceFile.read(source_file), kernel)
