"""The messages between the caller and Triton's process. Neither side needs the other's imports to unpickle them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...ir.nodes import Function
from .pass_list import Settings


class Request(NamedTuple):
    function: Function
    settings: Settings
    disabled: frozenset[str]
    traced: bool


class Lowered(NamedTuple):
    ptx: str
    symbol: str
    threads: int
    shared_bytes: int
    scratch_bytes: int
    tensor_maps: Sequence[dict[str, Any]]
    ptxas: Sequence[str]
    """The ptxas command, with the options for this version of Triton."""
    nvdisasm: str
    texts: dict[str, str]


class Unsound(Exception):
    """Triton finished, but teenyc's checks found a fault in its output."""
