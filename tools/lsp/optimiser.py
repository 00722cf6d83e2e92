"""Runs the passes on a kernel, to tell what they did to a loop or a memory access. No code is generated."""

from __future__ import annotations

import contextlib
import io
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ...frontend.module import Module
from ...ir.diagnostics import Diagnostic
from ...ir.errors import CompileError
from ...ir.nodes import Function
from ...ir.opcodes import Opcode
from ...ir.options import Options
from ...ir.pass_names import kernel_options
from ...ir.signature import Bindings, Signature
from ...passes.ladder import Rung
from ...passes.pipeline import plan_function
from ...passes.shared.context import Context
from ...passes.shared.facts import Fact, Facts
from ..console import diagnostics_of

_STAND_IN_SIZES = (64, 32, 16)
_USUAL_LAUNCH = frozenset(Fact) - {Fact.COLUMN_MAJOR, Fact.INCIDENTAL, Fact.SLIGHT}
"""Large, with aligned row-major tensors that do not overlap. A package is planned for that launch first."""


class Outcome(NamedTuple):
    remarks: tuple[Diagnostic, ...] = ()
    passes: tuple[str, ...] = ()
    """Those that changed the kernel."""
    failure: str = ""
    inherited: tuple[Diagnostic, ...] = ()
    """The remarks on each descriptor, such as whether it uses TMA, repeated at the accesses through it."""


class Optimised:
    """Making one is quick. Its `outcome` may take a second, and can be asked for on another thread."""

    def __init__(self, module: Module, kernel: str, bindings: Bindings, arch: int) -> None:
        self.arch = arch
        self.stand_ins: Bindings = {}
        """For the consts that have no value, since the passes need one."""
        self._kernel: tuple[Function, Signature] | None = None
        for size in _STAND_IN_SIZES:
            with contextlib.suppress(CompileError), contextlib.redirect_stderr(io.StringIO()):
                signature = module.signature(kernel)
                missing = [const for const in signature.consts if const.name not in bindings]
                self.stand_ins = {const.name: const.dtype == "bool" or size for const in missing}
                self._kernel = module.instantiate(kernel, bindings | self.stand_ins), signature
            if self._kernel or not self.stand_ins:
                break

    @cached_property
    def outcome(self) -> Outcome:
        if not self._kernel:
            return Outcome(failure="it runs once the kernel has no errors")
        function, signature = self._kernel
        try:
            options = kernel_options(Options(), signature, function.span)
            context = Context(Facts(Rung(_USUAL_LAUNCH)), options, self.arch, is_thrifty=True)
            planned = plan_function(function, context, signature.num_warps, signature.num_stages)
        except Exception as failure:
            return Outcome(failure=diagnostics_of(failure)[0].message)
        inherited = [
            replace(remark, span=op.span)
            for op in function.walk()
            if op.operands and (descriptor := op.operands[0].made_by(Opcode.DESCRIPTOR))
            for remark in planned.remarks
            if remark.span == descriptor.span
        ]
        return Outcome(planned.remarks, planned.plan.passes, inherited=tuple(inherited))
