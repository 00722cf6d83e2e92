"""The versions of Triton that need each workaround below TTIR. docs/architecture.md says what each is for.

Those that rewrite the IR are in passes/workarounds/, and run for every version.
"""

from __future__ import annotations

VERSIONS = (6, 7, 8, 9)
"""The supported versions of Triton 3."""

FAULTS: dict[str, tuple[int, ...]] = {
    "combine": VERSIONS,
    "thread_locality": VERSIONS,
    "packed_assembly": VERSIONS,
    "fp_fusion": VERSIONS,
    "reduce_layouts": (6, 7),
    "scan_layouts": VERSIONS,
    "operand_widths": VERSIONS,
    "register_operands": (6, 7, 8),
    "shared_operands": VERSIONS,
    "copy_fences": (6, 7),
    "early_reads": VERSIONS,
    "early_writes": VERSIONS,
    "f64_in_tensor_memory": (6, 7),
    "histogram_layouts": VERSIONS,
    "conditional_redux": VERSIONS,
    "packed_additions": (6, 7, 8),
    "ors_of_flags": VERSIONS,
    "invariant_operands": VERSIONS,
    "fp8_pairs": VERSIONS,
    "descriptor_sums": (6, 7),
    "tensor_memory_barriers": (6, 7, 8),
    "detours": VERSIONS,
}

DISABLED: set[str] = set()
"""Tests put names here, to show that the fault comes back."""


def needed(version: int, disabled: frozenset[str]) -> frozenset[str]:
    return frozenset(name for name, versions in FAULTS.items() if version in versions) - disabled
