"""Takes one function through Triton, to PTX, and checks what comes back. It runs in Triton's own process."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from ...ir.analysis.structure import contains
from ...ir.dtypes import DType
from ...ir.nodes import Function
from ...ir.opcodes import Opcode
from ...ir.targets import CARDS
from . import async_products, mend_layouts, mend_ptx, mend_ttir, pass_list, stagger, workarounds
from .bindings import VERSION, Toolchain, disassembler, get_ptxas, ir
from .line_table import with_true_lines
from .messages import Lowered, Request, Unsound
from .pass_list import Way
from .ttgir import Module
from .ttir import build_module, symbol_of

_TENSOR_MEMORY_COLUMNS = 512
_MENDS: dict[str, Callable[[Module], bool]] = {
    "register_operands": async_products.wait_for_register_operands,
    "shared_operands": async_products.wait_for_shared_operands,
    "copy_fences": async_products.fence_copies,
    "tensor_memory_barriers": async_products.wait_for_readers,
    "reduce_layouts": mend_layouts.mend_reductions,
    "scan_layouts": mend_layouts.mend_scans,
    "histogram_layouts": mend_layouts.mend_histograms,
}
"""The TTGIR workarounds. Each edits the finished TTGIR if its bug shows there, and returns whether it did."""


def warm_up() -> None:
    """Fills Triton's cache of ptxas versions, so that later compiles need not run ptxas to ask."""
    for arch in (80, 100):
        get_ptxas(arch)


def lower(request: Request) -> Lowered:
    return _Lowering(request).run()


class _Lowering:
    def __init__(self, request: Request) -> None:
        self.function, self.settings, self.traced = request.function, request.settings, request.traced
        self.faults = workarounds.needed(VERSION, request.disabled)
        self.codes = {op.code for op in self.function.walk()}
        if _needs_thread_locality(self.function, self.settings.arch):
            self.faults -= {"thread_locality"}
        if not any(op.code is Opcode.INLINE_ASM and op.attrs["pack"] > 1 for op in self.function.walk()):
            self.faults -= {"packed_assembly"}
        self.toolchain = Toolchain(self.settings, fuses_floats="fp_fusion" not in self.faults)
        self.texts: dict[str, str] = {}

    def run(self) -> Lowered:
        toolchain, metadata = self.toolchain, self.toolchain.metadata
        specializes = self.settings.way is Way.WITH_SPECIALIZED_WARPS
        module = build_module(self.function, toolchain.context, self.settings.arch, specializes)
        if not module.verify():
            raise RuntimeError("the TTIR does not verify")
        if {Opcode.DESCRIPTOR_LOAD, Opcode.RESHAPE} <= self.codes:
            text = Module(module.str())
            module = toolchain.parse(str(text)) if mend_ttir.fold_reshapes_into_loads(text) else module
        toolchain.run(module, pass_list.chosen(pass_list.TTIR, VERSION, self.settings, self.faults))
        self._show("ttir", module.str)
        module = self._checked(self._laid_out(module))
        if specializes and "ttg.warp_specialize(" not in module.str():
            raise Unsound("Triton finds no way to divide the work")
        self._show("ttgir", module.str)
        metadata["tensordesc_meta"] = module.get_tensordesc_metadata()
        llvm = toolchain.phases["llir"](module, metadata)
        self._show("llir", lambda: llvm)
        if (metadata["tmem_size"] or 0) > _TENSOR_MEMORY_COLUMNS:
            raise Unsound("its accumulators do not fit in tensor memory")
        ptx = with_true_lines(toolchain.phases["ptx"](llvm, metadata), self.function)
        if "conditional_redux" in self.faults:
            ptx = mend_ptx.without_conditional_redux(ptx, self.function)
        if "packed_additions" in self.faults:
            ptx = mend_ptx.without_packed_additions(ptx)
        if "ors_of_flags" in self.faults:
            ptx = mend_ptx.without_ors_of_flags(ptx)
        if "descriptor_sums" in self.faults:
            ptx = mend_ptx.without_shared_descriptor_sums(ptx)
        if "invariant_operands" in self.faults:
            ptx = mend_ptx.without_invariant_operands(ptx)
        if "fp8_pairs" in self.faults:
            ptx = mend_ptx.without_merged_fp8_pairs(ptx)
        ptx = stagger.with_staggered_barriers(ptx)
        self._show("ptx", lambda: ptx)
        return Lowered(
            # File names appear in the PTX's comments, and ptxas takes only ASCII.
            ptx.encode("ascii", "backslashreplace").decode(),
            symbol_of(self.function),
            32 * metadata["num_warps"],
            metadata["shared"],
            metadata["global_scratch_size"] or 0,
            metadata["tensordesc_meta"] or [],
            toolchain.ptxas,
            disassembler() if self.traced else "",
            self.texts,
        )

    def _show(self, phase: str, text: Callable[[], str]) -> None:
        if self.traced:
            self.texts[phase] = text()

    def _laid_out(self, module: Any) -> Any:
        settings, toolchain = self.settings, self.toolchain
        if settings.max_registers is not None:
            module.set_attr("ttg.maxnreg", ir.builder(module.context).get_int32_attr(settings.max_registers))
        # Triton has no other switches for these, and this process compiles nothing else.
        if settings.way >= Way.WITHOUT_ASYNCHRONOUS_PRODUCTS:
            os.environ.update(DISABLE_MMA_V3="1", DISABLE_MMA_V5="1")
        if "f64_in_tensor_memory" in self.faults and any(
            op.code is Opcode.DOT and op.result.dtype is DType.F64 for op in self.function.walk()
        ):
            os.environ["DISABLE_MMA_V5"] = "1"
        chosen = list(pass_list.chosen(pass_list.TTGIR, VERSION, settings, self.faults))
        if any(op.attrs.get("alone") for op in self.function.walk()):
            # Inline only after `coalesce`, which compares each access with all that are linked to it, in cubic time.
            chosen.insert(
                [each.name for each in chosen].index("coalesce") + 1, pass_list.TritonPass("inliner")
            )
        names = [each.name for each in chosen]
        if Opcode.DOT in self.codes and "operand_widths" in self.faults and "accelerate_matmul" in names:
            done = names.index("accelerate_matmul") + 1
            toolchain.run(module, chosen[:done])
            text = Module(module.str())
            if mend_layouts.narrow_dot_operands(text):
                module = toolchain.parse(str(text))
            del chosen[:done]
        toolchain.run(module, chosen)
        return module

    def _checked(self, module: Any) -> Any:
        if not self.codes & {Opcode.REDUCE, Opcode.FOLD, Opcode.SCAN, Opcode.HISTOGRAM, Opcode.DOT}:
            return module
        self.toolchain.run(module, pass_list.BEFORE_CHECKS)
        text = Module(module.str())
        mends = [mend for fault, mend in _MENDS.items() if fault in self.faults]
        for edit in (*mends, stagger.mark_places):
            if edit(text):
                module = self.toolchain.parse(str(text))
                text = Module(module.str())
        rehearsal = async_products.rehearsed(text)
        if "early_reads" in self.faults and rehearsal.reads_too_early:
            raise Unsound("it would read a product before the tensor cores have finished it")
        if "early_writes" in self.faults and rehearsal.overtaken:
            raise Unsound("it would overwrite an operand that the tensor cores are still reading")
        return module


def _needs_thread_locality(function: Function, arch: int) -> bool:
    """Whether Triton's `thread_locality` pass must run.

    Without it, a gather's whole source goes through shared memory.
    """
    ops = list(function.walk())
    gathers = [(op.operands[0].type, op.result.type) for op in ops if op.code is Opcode.GATHER]
    return (
        any(source.size * source.dtype.bits // 8 > CARDS[arch].shared_bytes for source, _ in gathers)
        and all(result.size <= source.size for source, result in gathers)  # The pass aborts on others.
        and not any(op.code is Opcode.FOR and contains(op, (Opcode.REDUCE, Opcode.FOLD)) for op in ops)
    )
