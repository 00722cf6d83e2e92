"""From a step's IR to an object file."""

from __future__ import annotations

from collections.abc import Callable

from ...ir.nodes import Function
from ...ir.plans import Binary
from ...ir.processors import Processor


def compile_function(
    function: Function, processor: Processor, listener: Callable[[str, str], None] | None = None
) -> Binary:
    raise NotImplementedError
