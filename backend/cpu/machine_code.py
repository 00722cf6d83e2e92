"""LLVM's own work: optimising a module, and making an object file of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir

from ...ir.processors import Processor

Listener = Callable[[str, str], None]
"""Gets each phase's name and text."""

# The tuning features turn off instructions that are slow on some processors of a level, whichever LLVM tunes for.
_MACHINES = {
    "x86-64-v4": ("x86-64-v4", "-prefer-256-bit"),
    "x86-64-v3": ("x86-64-v3", "+prefer-no-gather"),
    "aarch64": ("generic", "+neon,-outline-atomics"),
    "x86-64": ("x86-64", ""),  # For the part of a C library that picks among the others.
}
# The code is in vectors and loops already, so it needs only tidying. LLVM's usual list would take several times as
# long, and turn loops into calls of `memset`.
_PASSES = (
    "add_sroa_pass",
    "add_instruction_combine_pass",
    "add_simplify_cfg_pass",
    "add_new_gvn_pass",
    "add_instruction_combine_pass",
)


@functools.cache
def _target_machine(processor: Processor, level: int = 2) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    cpu, features = _MACHINES[processor.name]
    target = binding.Target.from_triple(f"{processor.machine}-unknown-linux-gnu")
    return target.create_target_machine(cpu, features, opt=level, reloc="pic", codemodel="small")


def object_file(
    module: ir.Module, processor: Processor, listener: Listener | None = None, *, level: int = 2
) -> bytes:
    """Optimises the module and emits an object file. `level` 0 compiles several times faster, and gives slower code."""
    machine = _target_machine(processor, level)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    with binding.create_context() as context, binding.parse_assembly(str(module), context) as parsed:
        parsed.verify()
        passes = binding.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(passes, name)()
        passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        if listener:
            listener("llir", str(parsed))
            listener("asm", machine.emit_assembly(parsed.clone()))
        image: bytes = machine.emit_object(parsed)
        return image
