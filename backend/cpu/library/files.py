"""Puts a package's steps, the device and each instance's entry into an archive for each machine."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain

from llvmlite import ir

from ....ir.analysis.structure import Structure
from ....ir.diagnostics import Source
from ....ir.native import IN_ORDER
from ....ir.opcodes import LOOPS, Opcode
from ....ir.packages import Package
from ....ir.plans import Binary
from ....ir.processors import PROCESSORS
from ....ir.text import parse_functions
from ...host.c_header import instance_name
from ...host.c_text import Names
from ..machine_code import object_file
from .archive import archive, with_prefix
from .device import define_device
from .entry import SIZE_SUFFIX, Entry, StepInLibrary, define_entry
from .faults import fault_table
from .header import header
from .writing import BASELINES

_SHARED_FROM_ELEMENTS = 2**16
"""A step that touches fewer elements runs on one thread, since waking others would take about as long."""


RunAll = Callable[[Sequence[Callable[[], list[bytes]]]], Iterable[list[bytes]]]
"""Runs the jobs, possibly in parallel, and returns their results in order."""


def library_files(
    stem: str, package: Package, sources: Sequence[Source], run_all: RunAll
) -> dict[str, bytes]:
    """The library's files, for a package with only CPU code.

    If it has both machines', AArch64's archive has that in its name.
    """
    built = package.kernels[0].instances[0].targets
    machines: dict[str, list[str]] = {}
    for name in filter(built.__contains__, PROCESSORS):
        machines.setdefault(PROCESSORS[name].machine, []).append(name)
    # NAME.h has a function for each kernel too.
    names = Names(*(f"{stem}_{kernel.signature.name}" for kernel in package.kernels))
    library, target = Names().add(f"{stem}_cpu"), names.add(f"{stem}_cpu_target")
    instances = [
        (names.add(instance_name(f"{stem}_cpu", kernel, instance), SIZE_SUFFIX), kernel.signature, instance)
        for kernel in package.kernels
        for instance in kernel.instances
    ]
    files: dict[str, bytes] = {}
    links = []
    for machine, targets in machines.items():
        name = f"{stem}_cpu{f'_{machine}' * bool(files)}.a"
        define_device(module := ir.Module(library), library, machine, targets, target)
        parts = run_all(
            [partial(_objects, Entry(*each, targets), library, machine, sources) for each in instances]
        )
        files[name] = archive([object_file(module, BASELINES[machine]), *chain.from_iterable(parts)])
        links.append(f"{name} for {' and '.join(sorted(targets))}")
    return files | {f"{stem}_cpu.h": header(library, target, ", or ".join(links), instances).encode()}


def _objects(entry: Entry, library: str, machine: str, sources: Sequence[Source]) -> list[bytes]:
    """The object files of one instance. Instances share none, so that the linker takes only those that are called."""
    steps: dict[tuple[Binary, str], StepInLibrary] = {}
    objects = []
    for variant, _, _ in entry.rungs():
        for step, binary in zip(variant.plan.steps, variant.binaries, strict=True):
            if (binary, step.ir) in steps:
                continue
            prefix = f"{entry.name}.{len(steps) + 1}."
            structure = Structure(parse_functions(step.ir, Source("step", "step", step.ir))[0])
            steps[binary, step.ir] = StepInLibrary(
                prefix + binary.symbol,
                fault_table(entry.signature.name, structure, {each.name: each for each in sources}),
                None if binary.threads == IN_ORDER else _shared_from(structure),
            )
            objects.append(with_prefix(binary.image, prefix))
    define_entry(module := ir.Module(entry.name), entry, library, machine, steps)
    return [*objects, object_file(module, BASELINES[machine])]


def _shared_from(step: Structure) -> int:
    """The fewest programs that are worth several threads.

    The C library times nothing, so any loop is assumed to be long.
    """
    if step.having(*LOOPS, Opcode.DOT):
        return 2
    return _SHARED_FROM_ELEMENTS // max(1, sum(op.operands[0].type.size for op in step.accesses))
