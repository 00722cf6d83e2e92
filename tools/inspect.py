"""`teenyc inspect`: lists a package's instances and variants, with their guards."""

from __future__ import annotations

import argparse
import os
import textwrap
from collections.abc import Iterator
from pathlib import Path

from ..ir.codes import Code
from ..ir.errors import LaunchError, error
from ..ir.expr import show
from ..ir.packages import MANIFEST, Package, PackedKernel, describe_settings
from ..ir.plans import Variant
from ..runtime.package import Manifest
from .console import Console
from .describe import host_lines, resources

_WIDTH = 110


def run(args: argparse.Namespace, console: Console) -> None:
    root: Path = args.folder
    if not os.path.isdir(root):
        raise error(Code.UNREADABLE, f"`{root}` is not a folder")
    is_package = any(os.path.exists(root / name) for name in (MANIFEST, "__init__.pyi"))
    folders = [root] if is_package else sorted(path.parent for path in root.glob(f"*/{MANIFEST}"))
    if not folders:
        raise error(Code.UNREADABLE, f"`{root}` holds no package", help="`teenyc compile` writes one")
    for folder in folders:
        with console.reporting():
            try:
                package = Manifest(folder).read_all()
            except LaunchError as failure:
                raise error(Code.BAD_PACKAGE, str(failure)) from None
            console.write("\n".join(_package_lines(folder, package)) + "\n\n")


def _package_lines(folder: Path, package: Package) -> Iterator[str]:
    yield f"package {folder}, from {package.source}, by {package.compiler}"
    yield f"rebuild: {package.rebuild}"
    for kernel in package.kernels:
        yield from ("", *_kernel_lines(kernel))


def _kernel_lines(kernel: PackedKernel) -> Iterator[str]:
    params = [f"{p.name}: {p.shown_type}" for p in kernel.signature.params]
    yield from _wrapped(f"kernel {kernel.signature.name}(", params, ", ", ")")
    if kernel.signature.derivation:
        yield f"  {kernel.signature.doc}"
    if kernel.signature.disable:
        yield from _wrapped("  disabled passes: ", list(kernel.signature.disable), ", ")
    for winner in kernel.winners:
        key, chosen = (describe_settings(winner[part], None, None) for part in ("key", "chosen"))
        yield f"  tuned on {winner['card']}{f' at {key}' if key else ''}: {chosen}"
    for instance in kernel.instances:
        yield f"  instance {describe_settings(*instance[:3]) or 'with no consts'}"
        yield f"    writes: {', '.join(instance.contract.written) or 'nothing'}"
        for target, variants in instance.targets.items():
            for number, variant in enumerate(variants, 1):
                is_recorded = instance.notes[target][number - 1].recorded
                yield f"    {target} variant {number}{', as recorded' * is_recorded}"
                yield from _variant_lines(variant)


def _variant_lines(variant: Variant) -> Iterator[str]:
    plan = variant.plan
    yield from _wrapped("      guard: ", [show(fact, 2) for fact in plan.guard] or ["always"], " and ")
    yield from _wrapped("      passes: ", list(plan.passes) or ["none"], ", ")
    yield from (f"      {line}" for line in host_lines(plan))
    for number, (step, binary) in enumerate(zip(plan.steps, variant.binaries, strict=True), 1):
        used = ", ".join(f"{count} {what}" for what, count in resources(step, binary).items())
        yield f"      {f'step {number}' if binary.is_native else binary.symbol}: {used}"


def _wrapped(start: str, items: list[str], separator: str, end: str = "") -> list[str]:
    """Breaks lines only between items."""
    text = separator.join(item.replace(" ", "\0") for item in items) + end
    indent = " " * min(len(start), 14)
    lines = textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=start,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines]
