"""`teenyc compile`: builds packages from source files, or prints a phase of the compile."""

from __future__ import annotations

import argparse
import itertools
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from .._version import __version__
from ..backend.host.c_api import c_files
from ..backend.host.rust.crate import rust_files
from ..backend.package import package_files
from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic
from ..ir.errors import error
from ..ir.options import Options
from ..ir.packages import Package, PackedKernel, only
from ..ir.processors import PROCESSORS
from ..ir.signature import Signature, python_name
from ..ir.targets import CARDS, nearest_target
from ..runtime.arguments import Config, without_own_tiles
from ..runtime.cuda import present_arch
from ..runtime.processors import runnable
from ..runtime.recording import text_checksum
from ..runtime.winners import Winner
from ..tuning.results import name_for, winners
from .building import Built, Request, Settings, build, plain_requests, target_name
from .console import Console, counted
from .describe import plan_lines
from .launches import Recorded, option_warnings, recorded_launches, winners_among
from .output import require_replaceable, write_package
from .package_names import crate_diagnostics, name_diagnostics
from .selection import MAX_INSTANCES, Define, SourceFile, defined_values, generic_names, instances_of, select
from .stubs import stub_of
from .workers import run_each

_WITHOUT_A_GPU = " (the default with no GPU)"
_MOST_FAILURES_NAMED = 5


def run(args: argparse.Namespace, console: Console) -> None:
    started = time.monotonic()
    files, defines = select(args.paths, args.kernels, args.defines, console)
    if args.emit == "ast":
        for module, name in [(file.module, name) for file in files for name in file.kernels]:
            with console.reporting():
                console.write(f"// {name}\n{module.show_ast(name)}\n")
        return
    settings = Settings.from_arguments(args)._replace(
        portable=not args.emit,
        assemble=args.emit != "ir",
        traced=args.emit not in (None, "ir"),
        with_sass=args.emit == "sass",
    )
    if args.emit:
        settings = settings._replace(
            archs=_archs_having(args.emit, settings.archs, are_given=bool(args.arch))
        )
    origin = "" if args.arch else " (this machine's GPU)" if present_arch() else _WITHOUT_A_GPU
    recorded = recorded_launches(args.launches, files, console) if args.launches and files else {}
    if recorded:
        console.report(*option_warnings(recorded, settings.options))
        files = [
            narrowed
            for file in files
            if (narrowed := _buildable(file, recorded, defines, args, console)).kernels
        ]
        cards = {nearest_target(each.arch) for found in recorded.values() for each in found if each.arch}
        if not args.arch and cards.intersection(CARDS):
            settings, origin = settings._replace(archs=tuple(sorted(cards & CARDS.keys()))), " (as recorded)"
    if args.rust_api:
        _check_crate_archs(settings, console)
    jobs = [_FileJob(file, defines, recorded, args, console) for file in files]
    results = build([request for job in jobs for request in job.requests], settings, console)
    compiled = written = 0
    failed: dict[Path, Path] = {}
    for job in jobs:
        kernels = list(job.kernels(results))
        compiled += len(kernels)
        if args.emit:
            continue
        folder = args.output / job.file.package
        if len(kernels) < len(job.file.kernels):
            failed[job.file.path] = folder
            continue
        with console.reporting():
            job.write(kernels, settings, folder)
            written += 1
    results.close()
    console.report(*_consts_without_values([request for job in jobs for request in job.requests]))
    for path, folder in list(failed.items())[:_MOST_FAILURES_NAMED]:
        console.say(f"{path}: failed" + f", and {folder} is unchanged" * folder.exists())
    if (more := len(failed) - _MOST_FAILURES_NAMED) > 0:
        console.say(f"{counted(more, 'more file')} failed, and no package of theirs is changed")
    if files and not args.emit:
        if written and origin == _WITHOUT_A_GPU:
            console.say("CPU arrays will run on the executor: `--arch cpu` would give them native code")
        total = sum(len(file.kernels) for file in files)
        console.say(
            f"compiled {compiled} of {counted(total, 'kernel')} for "
            f"{', '.join(map(target_name, settings.archs))}{origin}, "
            f"and wrote {counted(written, 'package')} in {time.monotonic() - started:.1f} s"
        )


def _consts_without_values(requests: Sequence[Request]) -> Iterator[Diagnostic]:
    """One diagnostic that names all the missing consts.

    Where several kernels lack some, only the first one's error is shown.
    """
    missing = {
        (request.file.path, request.kernel, const.name)
        for request in requests
        for const in request.file.module.signature(request.kernel).consts
        if const.name not in request.bindings
    }
    if len({each[:2] for each in missing}) > 1:
        names = Counter(sorted(name for *_, name in missing)).most_common()
        message = f"these consts have no value: {', '.join(f'`{name}`' for name, _ in names)}"
        help = "one `-D` can serve many, as `-D 'BLOCK*=32'` and `-D '*=true'` do"
        yield Diagnostic(None, message, help=help, level="note")


def _archs_having(phase: str, archs: Sequence[int | str], *, are_given: bool) -> tuple[int | str, ...]:
    if phase in ("ir", "llir"):
        return tuple(archs)
    is_native = phase == "asm"
    if is_native and not are_given:
        archs = runnable()[:1]
    if not (kept := tuple(arch for arch in archs if isinstance(arch, str) == is_native)):
        owner, example = ("a CPU", "x86-64-v3") if is_native else ("a GPU", "sm_90")
        message = f"`--emit {phase}` is a phase of {owner}'s code, and `--arch` names none"
        raise error(Code.UNSUPPORTED_ON_TARGET, message, help=f"add `--arch {example}`")
    return kept


def _check_crate_archs(settings: Settings, console: Console) -> None:
    if not settings.has_gpu:
        message = "`--rust-api` writes a crate for GPUs, and `--arch` names none"
        raise error(
            Code.UNSUPPORTED_ON_TARGET, message, help="add `--arch sm_90`, or call the CPU's `--c-api`"
        )
    if processors := [arch for arch in settings.archs if isinstance(arch, str)]:
        message = f"a crate is for GPUs: it leaves out the package's code for {', '.join(processors)}"
        console.report(Diagnostic(None, message, level="note"))


def _buildable(
    file: SourceFile, recorded: Recorded, defines: list[Define], args: argparse.Namespace, console: Console
) -> SourceFile:
    """The file without the kernels that were not recorded and have a const with no value, unless `-k` asks for them."""

    def is_known(name: str) -> bool:
        if args.kernels or (file.path, name) in recorded:
            return True
        signature = file.module.signature(name)
        if args.tuned and _winners_of(file, signature):
            return True
        return all(const.name in instances_of(signature, defines)[0] for const in signature.consts)

    kept = tuple(filter(is_known, file.kernels))
    if left_out := [f"`{name}`" for name in file.kernels if name not in kept]:
        message = f"left out of `{file.path}`, as not recorded: {', '.join(left_out)}"
        console.report(Diagnostic(None, message, help="`-D` gives their consts values", level="note"))
    return file._replace(kernels=kept)


def _winners_of(file: SourceFile, signature: Signature) -> list[Winner]:
    """A derived kernel that has not been tuned itself takes its forward kernel's."""
    own = winners(file.path, name_for(signature))
    return own or (winners(file.path, signature.derivation.forward) if signature.derivation else [])


class _FileJob:
    def __init__(
        self,
        file: SourceFile,
        defines: list[Define],
        recorded: Recorded,
        args: argparse.Namespace,
        console: Console,
    ) -> None:
        self._recorded = {name: recorded.get((file.path, name), []) for name in file.kernels}
        self.file, self._defines, self._args, self._console = file, defines, args, console
        self._winners: dict[str, list[Winner]] = {}
        self._requests: dict[str, list[Request]] = {}
        with console.reporting():
            if not args.emit:
                require_replaceable(args.output / file.package)
            for name in file.kernels:
                with console.reporting(name):
                    self._requests[name] = self._requests_for(file.module.signature(name))
        self.requests = [request for requests in self._requests.values() for request in requests]

    def _requests_for(self, signature: Signature) -> list[Request]:
        args, name = self._args, signature.name
        found = self._winners[name] = _winners_of(self.file, signature) if args.tuned else []
        if args.tuned and not found and not self._recorded[name]:
            message = f"`{name}` has no tuning results for the present text of its file"
            help = "launch it once through `.tune(..)` or `#[tune(..)]`"
            self._console.report(Diagnostic(None, message, help=help, level="warning"), kernel=name)
        configs = dict.fromkeys(winner.config(signature)._replace(keeps_tiles=False) for winner in found)
        requests = [Request(self.file, name, dict(c.bindings), c.num_warps, c.num_stages) for c in configs]
        for request in plain_requests(self.file, signature, self._defines, args):
            is_complete = all(const.name in request.bindings for const in signature.consts)
            is_asked_for = is_complete and defined_values(signature, self._defines)
            if not (found or self._recorded[name]) or (is_asked_for and request not in requests):
                requests.append(request)
        requests = self._with_recorded(signature, requests)
        found += [each for each in winners_among(self._recorded[name], signature) if each not in found]
        requests = [
            _as_tuned(request, [winner.config(signature) for winner in found]) for request in requests
        ]
        if not args.dump_dir:
            return requests
        folder = args.dump_dir / self.file.package
        return [
            request._replace(dump_folder=folder / (python_name(name) + f"-{number}" * (len(requests) > 1)))
            for number, request in enumerate(requests, 1)
        ]

    def _with_recorded(self, signature: Signature, requests: list[Request]) -> list[Request]:
        """The requests, with the recorded instances first, each with its launches."""
        args, (defaults,) = self._args, instances_of(signature, [])
        found: dict[str, Request] = {}
        for launch in self._recorded[signature.name]:
            request = Request(
                self.file,
                signature.name,
                {name: (defaults | launch.bindings)[name] for name in generic_names(signature)},
                launch.num_warps or args.num_warps or signature.num_warps,
                launch.num_stages or args.num_stages or signature.num_stages,
            )
            earlier = found.get(str(request), request)
            found[str(request)] = earlier._replace(launches=(*earlier.launches, launch))
        if len(found) > MAX_INSTANCES:
            message = (
                f"`{signature.name}` has {len(found)} recorded instances, past the limit of {MAX_INSTANCES}"
            )
            raise error(Code.LIMIT, message)
        return [found[name] for name in sorted(found)] + [each for each in requests if str(each) not in found]

    def kernels(self, results: Iterator[Built | None]) -> Iterator[PackedKernel]:
        """Takes this file's results, and gives the kernels whose every instance compiled."""
        for name, requests in self._requests.items():
            instances = []
            for built in filter(None, itertools.islice(results, len(requests))):
                if self._args.remarks:
                    self._console.report(*built.remarks())
                if self._args.emit:
                    self._console.write("".join(_emitted(built, self._args.emit)))
                instances.append(built.packed())
            if len(instances) == len(requests):
                found = tuple(
                    w._replace(chosen=without_own_tiles(w.chosen)).to_json() for w in self._winners[name]
                )
                yield PackedKernel(self._signature_as_built(name), tuple(instances), found)

    def _signature_as_built(self, name: str) -> Signature:
        """The package's signature for a kernel. A const that was built with only one value has that as its default."""
        signature, consts = self.file.module.signature(name), []
        for const in signature.consts:
            only, *others = {request.bindings[const.name] for request in self._requests[name]}
            consts.append(const if others or isinstance(only, str) else const._replace(default=only))
        return signature.disabling(self._args.disable)._replace(
            consts=tuple(consts),
            num_warps=None if self._args.num_warps else signature.num_warps,
            num_stages=None if self._args.num_stages else signature.num_stages,
        )

    def write(self, kernels: Sequence[PackedKernel], settings: Settings, folder: Path) -> None:
        command = shlex.join(["teenyc", "compile", *self._rebuilding_arguments(settings)])
        package = Package(
            self.file.path.name,
            f"teenyc {__version__}",
            command,
            tuple(kernels),
            text_checksum(self.file.module.source.text),
        )
        texts = {"__init__.pyi": stub_of(package)}
        for_gpus = only(package, lambda target: target not in PROCESSORS)
        if self._args.c_api and for_gpus:
            texts |= c_files(self.file.package, for_gpus)
        files = package_files(package) | {name: text.encode() for name, text in texts.items()}
        if self._args.c_api and (for_cpus := only(package, PROCESSORS.__contains__)):
            from ..backend.cpu.library.files import library_files  # This imports llvmlite.

            in_workers = partial(run_each, subject="the C library", limit=settings.workers)
            files |= library_files(self.file.package, for_cpus, self.file.module.sources, in_workers)
        if self._args.rust_api and for_gpus:
            files |= rust_files(self.file.package, for_gpus)
            self._console.report(*crate_diagnostics(self.file.path, self.file.package))
        write_package(folder, files)
        self._console.report(
            *name_diagnostics(self.file.path, self.file.package, f"{self.file.package}.h" in files)
        )
        instances = sum(len(kernel.instances) for kernel in kernels)
        counts = [counted(len(kernels), "kernel")] + [counted(instances, "instance")] * (
            instances > len(kernels)
        )
        for suffix, noun in ((".cubin", "cubin"), (".o", "object file")):
            if count := sum(name.endswith(suffix) for name in files):
                counts.append(counted(count, noun))
        self._console.say(f"{self.file.path} -> {folder} ({', '.join(counts)})", more_to_come=True)

    def _rebuilding_arguments(self, settings: Settings) -> Iterator[str]:
        """The arguments that would rebuild the package.

        They have only what affects it, and no folder, so that its bytes are reproducible.
        """
        args, module, name = self._args, self.file.module, self.file.path.name
        yield f"./{name}" if name.startswith("-") else name
        for kernel in self.file.kernels if len(self.file.kernels) < len(module.kernels) else ():
            yield from ("-k", kernel)
        for define in self._defines:
            if any(defined_values(module.signature(kernel), [define]) for kernel in self.file.kernels):
                yield from ("-D", str(define))
        for path in args.launches if any(self._recorded.values()) else ():
            yield f"--launches={path.name}"
        for arch in settings.archs:
            yield from ("--arch", target_name(arch))
        yield from ["-O0"] * (not settings.options.optimize)
        if settings.options.disabled:
            yield from ("--disable", ",".join(sorted(settings.options.disabled)))
        for option in (
            "flatten_loops",
            "descriptors",
            "num_warps",
            "num_stages",
            "deterministic",
            "tuned",
            "c_api",
            "rust_api",
        ):
            value = getattr(args, option)
            if value and value != getattr(Options(), option, None):
                yield from [f"--{option.replace('_', '-')}"] + [str(value)] * (value is not True)


def _as_tuned(request: Request, winners: Sequence[Config]) -> Request:
    """The request, set to keep its own tiles if those won for every key that these settings won.

    A package has only one instance for them.
    """
    settings = request.bindings, request.num_warps, request.num_stages
    own = [each for each in winners if (dict(each.bindings), each.num_warps, each.num_stages) == settings]
    return request._replace(keeps_tiles=bool(own) and all(each.keeps_tiles for each in own))


def _emitted(built: Built, phase: str) -> Iterator[str]:
    for target, ladder in built.ladders.items():
        comment = ";" if phase == "llir" else "#" if phase == "asm" and target.startswith("x86") else "//"
        for number, compiled in enumerate(ladder, 1):
            plan = compiled.variant.plan
            for line in (f"{built.request}, {target}, variant {number} of {len(ladder)}", *plan_lines(plan)):
                yield f"{comment} {line}\n"
            texts = [trace.text for trace in compiled.trace if trace.phase == phase]
            for text in [step.ir for step in plan.steps] if phase == "ir" else texts:
                yield text.rstrip("\n") + "\n\n"
