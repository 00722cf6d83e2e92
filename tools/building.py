"""Compiles instances to ladders of variants, for `compile` and `report`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..backend.triton import server
from ..backend.triton.trimming import without_ptx_text
from ..driver import Compiled, Job
from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic
from ..ir.drivers import is_cubin
from ..ir.errors import error
from ..ir.expr import SM_COUNT, Leaves
from ..ir.nodes import Function
from ..ir.options import Options
from ..ir.packages import PTX, Instance, Notes, describe_settings
from ..ir.pass_names import CannotDisable, disabling, keeping_tiles, kernel_options
from ..ir.plans import Contract, Variant
from ..ir.processors import PROCESSORS
from ..ir.signature import Bindings, Signature
from ..ir.targets import CARDS, CPU_CORES, DEFAULT_ARCH, PORTABLE_ARCH, nearest_target
from ..ir.text import print_function
from ..passes.race_warning import race_warnings
from ..runtime.cuda import present_arch
from ..runtime.recording import Launch
from .console import Console, diagnostics_of
from .output import write_file, writing
from .selection import Define, SourceFile, instances_of
from .workers import Outcome, Task, run_groups

_MOST_SHARES = 6
_SAID_OF_PTX_TOO = (Code.NO_ROOM, Code.OPTIMISER_DROPPED, Code.FLATTENED_ON_RETRY, Code.PLAINER_WAY)
_DUMP_NAME = re.compile(r"\d\d-[\w-]+\.(ast|ir|ttir|ttgir|llir|ptx|sass|asm)")


class Request(NamedTuple):
    """One instance to compile."""

    file: SourceFile
    kernel: str
    bindings: Bindings
    num_warps: int | None
    num_stages: int | None
    dump_folder: Path | None = None
    launches: tuple[Launch, ...] = ()
    """The recorded launches, whose variants go ahead of the ladder."""
    keeps_tiles: bool = False

    def __str__(self) -> str:
        settings = describe_settings(self.bindings, self.num_warps, self.num_stages)
        return f"{self.kernel}<{settings}>" if settings else self.kernel


def plain_requests(
    file: SourceFile, signature: Signature, defines: Sequence[Define], args: argparse.Namespace
) -> list[Request]:
    """The instances that `-D` asks for."""
    warps, stages = args.num_warps or signature.num_warps, args.num_stages or signature.num_stages
    return [Request(file, signature.name, each, warps, stages) for each in instances_of(signature, defines)]


class Settings(NamedTuple):
    options: Options
    archs: tuple[int | str, ...]
    """GPUs by number, and then processors by name."""
    workers: int
    portable: bool = False
    """Whether to add PTX for other cards."""
    assemble: bool = True
    """False stops at the plans, and needs no Triton."""
    traced: bool = False
    with_sass: bool = False
    with_native_lines: bool = False

    @staticmethod
    def from_arguments(args: argparse.Namespace) -> Settings:
        options = Options(args.optimize != 0, args.flatten_loops, args.descriptors, False, args.deterministic)
        try:
            options = disabling(options, args.disable)
        except CannotDisable as refusal:
            raise error(Code.NEEDED_PASS, refusal.message) from None
        return Settings(options, in_order(args.arch) or (default_arch(),), args.jobs)

    @property
    def has_gpu(self) -> bool:
        return any(isinstance(arch, int) for arch in self.archs)


def in_order(archs: Iterable[int | str]) -> tuple[int | str, ...]:
    return tuple(sorted(set(archs), key=lambda arch: (isinstance(arch, str), arch)))


def target_name(arch: int | str) -> str:
    return arch if isinstance(arch, str) else f"sm_{arch}"


class Built(NamedTuple):
    request: Request
    contract: Contract
    ladders: dict[str, list[Compiled]]
    warnings: Sequence[Diagnostic] = ()
    """The warnings about the source, as opposed to those about one variant."""
    definition: str = ""

    def packed(self) -> Instance:
        request = self.request
        targets = {
            target: tuple(_trimmed(each.variant) for each in ladder)
            for target, ladder in self.ladders.items()
        }
        notes = {target: tuple(map(_notes_of, ladder)) for target, ladder in self.ladders.items()}
        settings = request.bindings, request.num_warps, request.num_stages
        return Instance(*settings, self.contract, targets, self.definition, notes)

    def remarks(self) -> Iterator[Diagnostic]:
        """The remarks, each once, with a note of the variants that it is about."""
        where: dict[Diagnostic, dict[str, list[str]]] = {}
        for target, ladder in self.ladders.items():
            for number, compiled in enumerate(ladder if target != PTX else (), 1):
                for remark in compiled.remarks:
                    where.setdefault(remark, {}).setdefault(target, []).append(str(number))
        for remark, targets in where.items():
            places = "; ".join(
                f"{target} variant {', '.join(numbers)}" for target, numbers in targets.items()
            )
            yield replace(remark, notes=(*remark.notes, f"in `{self.request}`, {places}"))


def _trimmed(variant: Variant) -> Variant:
    binaries = (
        each._replace(image=without_ptx_text(each.image)) if is_cubin(each.image) else each
        for each in variant.binaries
    )
    return variant._replace(binaries=tuple(binaries))


def _notes_of(compiled: Compiled) -> Notes:
    return Notes(compiled.remark_lines, compiled.is_recorded)


def default_arch() -> int:
    return nearest_target(present_arch() or DEFAULT_ARCH)


class _Share(NamedTuple):
    """What one worker made of one ladder."""

    contract: Contract
    variants: dict[int, Compiled]


def build(
    requests: Sequence[Request], settings: Settings, console: Console
) -> Generator[Built | None, None, None]:
    """Each request's result in order, or None if it failed. Errors and warnings are reported on the way."""
    targets = {target_name(arch): arch for arch in settings.archs}
    if settings.portable and settings.has_gpu and settings.options.descriptors != "strict":
        targets[PTX] = PORTABLE_ARCH
    # With cores to spare, several workers share a ladder.
    shares = max(1, min(_MOST_SHARES, settings.workers // (len(requests) * len(targets) or 1)))

    def groups() -> Iterator[tuple[tuple[Request, Sequence[Diagnostic], str], list[Task]]]:
        for request in requests:
            try:
                function = request.file.module.instantiate(request.kernel, request.bindings)
                signature = request.file.module.signature(request.kernel)
                own = settings._replace(options=kernel_options(settings.options, signature, function.span))
                warnings = [*request.file.module.instance_warnings(function), *race_warnings(function)]
            except Exception as failure:
                yield (request, diagnostics_of(failure), ""), []
                continue
            if settings.assemble and settings.has_gpu:  # Do this once here, and not in every worker.
                server.start()
            tasks = [
                Task(
                    partial(_compile_share, request, function, own, target, arch, slice(start, None, shares)),
                    f"`{request}` for {target}",
                    function.span,
                )
                for target, arch in targets.items()
                for start in range(shares)
            ]
            yield (request, warnings, "" if function.derivation else print_function(function)), tasks

    if requests:
        console.progress(0, len(requests), requests[0].kernel)
    for done, ((request, early, definition), outcomes) in enumerate(
        run_groups(groups(), settings.workers), 1
    ):
        console.report(*early, kernel=request.kernel)
        by_target = {target: outcomes[i * shares :][:shares] for i, target in enumerate(targets)}
        built = _collect(request, by_target, console) if outcomes else None
        yield built and built._replace(warnings=early, definition=definition)
        if done < len(requests):
            console.progress(done, len(requests), requests[done].kernel)


def _collect(request: Request, by_target: dict[str, list[Outcome]], console: Console) -> Built | None:
    ladders = {}
    for target, outcomes in by_target.items():
        if all(outcome.value for outcome in outcomes):
            variants = {index: each for outcome in outcomes for index, each in outcome.value.variants.items()}
            ladders[target] = [variants[index] for index in sorted(variants)]
        found = [each for outcome in outcomes for each in outcome.diagnostics]
        found += [warning for compiled in ladders.get(target, ()) for warning in compiled.warnings]
        for diagnostic in found:
            if target != PTX or diagnostic.code in _SAID_OF_PTX_TOO:
                notes = (*diagnostic.notes, f"in `{request}` for {target}")
                console.report(replace(diagnostic, notes=notes, kernel=request.kernel))
        # With more disk space, there would have been PTX.
        if any(diagnostic.code is Code.NO_ROOM for diagnostic in found):
            return None
    if any(target not in ladders for target in by_target if target != PTX):
        return None
    if PTX in by_target and PTX not in ladders:
        cause = next(outcome.diagnostics[0] for outcome in by_target[PTX] if not outcome.value)
        message = f"`{request.kernel}` gets no PTX, so it runs only on {', '.join(ladders)}"
        console.report(
            Diagnostic(None, message, cause.span, notes=(cause.message,), level="warning"),
            kernel=request.kernel,
        )
    return Built(request, next(iter(by_target.values()))[0].value.contract, ladders)


def _compile_share(
    request: Request, function: Function, settings: Settings, target: str, arch: int | str, share: slice
) -> _Share:
    dumps = request.dump_folder if target != PTX else None
    options, processor = keeping_tiles(settings.options, request.keeps_tiles), PROCESSORS.get(target)
    job = Job(
        function,
        options._replace(descriptors="auto")
        if processor
        else options,  # A CPU has no TMA to be strict about.
        arch if isinstance(arch, int) else DEFAULT_ARCH,
        request.num_warps,
        request.num_stages,
        as_ptx=target == PTX,
        traced=settings.traced or dumps is not None,
        with_sass=settings.with_sass or dumps is not None,
        with_native_lines=settings.with_native_lines,
        processor=processor,
        max_registers=request.file.module.signature(request.kernel).max_registers,
    )
    contract, variants = job.contract(), {}
    judges = job.ladder(short=target == PTX, launches=_leaves_for(request.launches, target, arch))
    for index, judge in list(enumerate(judges))[share]:
        folder = dumps and dumps / f"{target}.{index + 1}"
        # Dump first, so that what led up to a crash of the backend is there.
        if folder and settings.assemble:
            planned = job.plan(judge)
            _dump(
                folder,
                request,
                planned if processor else job.for_triton(planned, planned.variant.functions)[0],
            )
        compiled = job.compile(judge) if settings.assemble else job.plan(judge)
        if folder:
            _dump(folder, request, compiled)
        trace = compiled.trace if settings.traced else ()
        variants[index] = compiled._replace(variant=compiled.variant._replace(functions=()), trace=trace)
    return _Share(contract, variants)


def _leaves_for(launches: Sequence[Launch], target: str, arch: int | str) -> list[Leaves]:
    """The recorded launches' values for one target.

    One from another card is assumed to be the same here. The PTX gets those of unknown cards.
    """
    if target == PTX:
        return [each.leaves for each in launches if each.arch and each.arch not in CARDS]
    cores = CARDS[arch].sms if isinstance(arch, int) else CPU_CORES
    return [each.leaves | ({} if each.arch == arch else {SM_COUNT: cores}) for each in launches]


def _dump(folder: Path, request: Request, compiled: Compiled) -> None:
    named = [("source.ast", request.file.module.show_ast(request.kernel))]
    has_steps = len(compiled.variant.plan.steps) > 1
    for phase, step, text, _ in compiled.trace:
        name = f"{phase}.ir" if step is None else f"{f'step{step + 1}-' * has_steps}{phase}.{phase}"
        said = [each.message for each in compiled.remarks if each.message.startswith(f"{phase}: ")]
        named.append(
            (name, text + "".join(f"// {line}\n" for message in said for line in message.splitlines()))
        )
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.iterdir():
            if _DUMP_NAME.fullmatch(stale.name):
                stale.unlink()
        for number, (name, text) in enumerate(named):
            write_file(folder / f"{number:02}-{name}", text)
