"""Diagnostic codes. A released code keeps its number and its meaning."""

from __future__ import annotations

from enum import Enum


class Code(Enum):
    def __init__(self, number: str, meaning: str) -> None:
        self.number = number
        self.meaning = meaning

    UNREADABLE = "E0001", "A path is missing, or cannot be read as UTF-8 text."
    LIMIT = "E0002", "The input is past one of the compiler's limits."
    UNKNOWN_KERNEL = "E0003", "No kernel has the name that was asked for."
    BAD_DEFINE = "E0004", "A `-D` names nothing, or gives a value that does not fit."
    UNWRITABLE = "E0005", "The output cannot be written."

    MALFORMED_IR = "E0501", "IR text does not parse, or does not verify."
    UNKNOWN_PASS = "E0502", "No pass has the name that was asked for."
    ILLEGAL_DESCRIPTOR = "E0503", "Under `--descriptors strict`, a descriptor cannot use TMA."
    UNSUPPORTED_ON_TARGET = "E0504", "The target cannot run this op, or is not one that teenyc compiles for."
    BACKEND_FAILED = "E0505", "Triton or ptxas failed on the kernel."
    BAD_PACKAGE = "E0506", "A compiled package is damaged, or has a newer format."

    PROGRAMS_RACE = "W0001", "Programs may overwrite memory that other programs read."
    FLATTENED_ON_RETRY = "W0002", "The backend failed on a loop nest, so the nest was flattened."
    DOES_NOT_FIT = "W0003", "A kernel needs more shared memory than its target has."
