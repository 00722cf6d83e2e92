"""`verify=True`: decides which launches are compared with their kernel's definition, and remembers the verdicts."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from ..ir.errors import KernelFault
from ..ir.plans import Variant
from . import cuda, forks
from .arguments import Call, Config
from .arrays import CPU, launch_stream

if TYPE_CHECKING:
    from ..ir.nodes import Function

ATTEMPTS = 3
"""How many launches of a variant may give no verdict before verifying stops, since each runs the slow executor."""


class _Record:
    def __init__(self, variant: Variant) -> None:
        self.variant = variant  # This keeps the variant's id from being reused.
        self.attempts_left: float = ATTEMPTS
        self.failure = ""
        self.reasons: set[str] = set()


class Verifier:
    """Verifies one kernel's launches.

    `definition` gives an instance's unoptimised IR or steps, or else the reason that it is not available.
    """

    def __init__(self, name: str, definition: Callable[[Config], Function | Variant | str]) -> None:
        self._name, self._definition = name, definition
        self._records: dict[tuple[int, int], _Record] = {}

    def _record(self, call: Call, variant: Variant) -> _Record:
        return self._records.setdefault((call.device, id(variant)), _Record(variant))

    def is_due(self, call: Call, variant: Variant) -> bool:
        """Whether this launch should be verified. It raises for a variant that has already failed."""
        record = self._record(call, variant)
        if record.failure:
            raise KernelFault(
                f"{record.failure}\nnote: that was in an earlier launch, so this one did not run"
            )
        return record.attempts_left > 0

    def watch(
        self, call: Call, variant: Variant, written: Collection[str], launch: Callable[[], None]
    ) -> None:
        """Makes the launch, and compares what it wrote."""
        record = self._record(call, variant)
        if call.device != CPU:
            device = cuda.device(call.device)
            if device.is_capturing(launch_stream(call.arrays.values(), call.stream, device)):
                launch()
                return self._skip(record, "a CUDA graph is being captured: launch it once before", 0)
        try:
            with forks.unforked():
                from .comparison import Comparison, NoVerdict
        except ImportError as missing:
            launch()
            return self._skip(record, f"that takes NumPy and ml_dtypes: {missing}", math.inf)
        definition = self._definition(call.config)
        if isinstance(definition, str):
            launch()
            return self._skip(record, definition, math.inf)
        try:
            comparison = Comparison(definition, call, written)
        except NoVerdict as reason:
            launch()
            return self._skip(record, str(reason), 1)
        launch()
        try:
            difference = comparison.difference()
        except NoVerdict as reason:
            return self._skip(record, str(reason), 1)
        if difference:
            place = "the CPU" if call.device == CPU else cuda.device(call.device).name
            record.failure = (
                f"`{self._name}` disagrees with its definition: {difference}\n"
                f"note: on {place}, with {call.config} and grid {call.grid}, "
                f"after the passes {', '.join(variant.plan.passes) or '(none)'}\n"
                "note: this is a fault in teenyc or in what it builds on, and `optimize=False` may avoid it"
            )
            raise KernelFault(record.failure)
        if comparison.has_outputs or not written:  # A launch that wrote nothing proves nothing.
            record.attempts_left = 0

    def _skip(self, record: _Record, reason: str, attempts_spent: float) -> None:
        if (cause := reason.partition("\n")[0]) not in record.reasons:
            warnings.warn(f"this launch of `{self._name}` cannot be verified: {reason}", stacklevel=1)
            record.reasons.add(cause)
        record.attempts_left -= attempts_spent
