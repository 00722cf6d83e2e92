"""`load` and `loads`: kernels that are compiled just in time, when first launched, through the disk cache.

While the cache has what a launch needs, nothing here imports the compiler.
"""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from . import cache
from .ir.derived import NO_PROGRAMS, derived_signature
from .ir.errors import TeenycError
from .ir.expr import Expr, Leaves, from_json, holds
from .ir.options import Options
from .ir.pass_names import disabling, keeping_tiles, kernel_options
from .ir.plans import Binary, Contract, Plan, Variant, to_json
from .ir.processors import PROCESSORS
from .ir.signature import Signature
from .ir.targets import CARDS, DEFAULT_ARCH, Arch, nearest_target
from .runtime.arguments import Config, spellings
from .runtime.code import Origin, Standing
from .runtime.forks import Locks, unforked
from .runtime.kernel import Kernel, verifier_of, wants_verifying
from .runtime.library import Library, attribute_names
from .runtime.processors import cpu_setting, runnable
from .source_file import SourceFile

if TYPE_CHECKING:
    from .driver import Job
    from .ir.diagnostics import Source
    from .ir.nodes import Function


def load(
    path: str | os.PathLike[str],
    *,
    optimize: bool = True,
    flatten_loops: str = "auto",
    descriptors: str = "auto",
    sanitize: bool = False,
    deterministic: bool = False,
    verify: bool | None = None,
    disable: str | Iterable[str] = (),
    cpu: str | None = None,
) -> Library:
    """The kernels of a Rust file. Each variant is compiled on first use, and cached."""
    options = disabling(Options(optimize, flatten_loops, descriptors, sanitize, deterministic), disable)
    with unforked():
        return _library(SourceFile.read(Path(path)), options, verify, cpu)


def loads(
    text: str,
    *,
    optimize: bool = True,
    flatten_loops: str = "auto",
    descriptors: str = "auto",
    sanitize: bool = False,
    deterministic: bool = False,
    verify: bool | None = None,
    disable: str | Iterable[str] = (),
    cpu: str | None = None,
) -> Library:
    """Like `load`, with the source as a string."""
    options = disabling(Options(optimize, flatten_loops, descriptors, sanitize, deterministic), disable)
    return loads_with(text, options, verify, cpu)


def loads_with(text: str, options: Options, verify: bool | None = None, cpu: str | None = None) -> Library:
    if not isinstance(text, str):
        raise TypeError(f"`loads` takes the source as a str, not {type(text).__name__}")
    with unforked():
        return _library(SourceFile(text, None), options, verify, cpu)


def _library(file: SourceFile, options: Options, verify: bool | None, cpu: str | None) -> Library:
    options.check()
    cpu = cpu_setting(cpu)
    # Neither is part of the options, since those are in the keys of the cache and of stored tuning results.
    verify, voice = wants_verifying() if verify is None else verify, _Voice()
    voice.say(file.warnings)
    library = Library(
        file.shown_as, file.kernels, lambda name: SourceKernel(file, name, options, verify, cpu, voice).open()
    )
    # Open the kernels now. torch.compile can look one up, but could not trace its opening.
    for attribute, name in attribute_names(file.kernels).items():
        if file.has_sound_signature(name):
            getattr(library, attribute)
    return library


class _Voice:
    """Gives a loaded file's diagnostics as Python warnings, each once."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._locks = Locks()

    def say(self, texts: Iterable[str]) -> None:
        with self._locks["saying"]:  # Tuning asks about its candidates from several threads.
            for text in texts:
                if text not in self._said:
                    warnings.warn(text, stacklevel=1)
                    self._said.add(text)


class _Candidate(NamedTuple):
    variant: Variant
    refused: tuple[Expr, ...]
    remarks: tuple[str, ...]
    is_stopgap: bool = False
    """Whether the compiler fell back on this variant after a failure.

    Another try may do better, so it lasts only for this process.
    """

    def is_best_for(self, leaves: Leaves) -> bool:
        """Whether compiling for this launch would give this variant again."""
        if holds(NO_PROGRAMS, leaves):
            return self.variant.plan.guard == (NO_PROGRAMS,)
        return self.variant.plan.admits(leaves) and not any(holds(fact, leaves) for fact in self.refused)


class SourceKernel:
    def __init__(
        self,
        file: SourceFile,
        name: str,
        options: Options,
        verify: bool,
        cpu: str,
        voice: _Voice,
        derived: Signature | None = None,
    ) -> None:
        self.cpu, self._voice = cpu, voice
        self.file, self.name, self.options, self.sanitize = file, name, options, options.sanitize
        self._as_written = derived or file.signature(name)
        self.signature = self._as_written.disabling(options.disabled)
        # A set's order would differ from run to run.
        self.options_key = (options._replace(disabled=frozenset()), sorted(options.disabled))
        self._functions: dict[Any, Function] = {}
        self._contracts: dict[Any, Contract] = {}
        self._candidates: dict[tuple[Config, Arch], list[_Candidate]] = {}
        self._locks, self._say = Locks(), voice.say
        self._verifier = verifier_of(self) if verify else None
        self._derived: dict[Signature, SourceKernel] = {}

    def open(self) -> Kernel:
        return (
            self._tuned(None, None, {})
            if self.signature.tune
            else Kernel(self, None, self._tuned, self._verifier)
        )

    def derived(self, inputs: Sequence[str], outputs: Sequence[str], overwrite: bool) -> SourceKernel:
        signature = derived_signature(self._as_written, inputs, outputs, overwrite)
        return self._with_signature(signature)

    def sole_derivation(self) -> None:
        return None

    def rereads(self, config: Config) -> Sequence[str]:
        what = ("rereads", self.name, self.signature.derivation, config, self.options_key)
        data = self.file.remembered(what, lambda: {"buffers": self._job(config).rereads()})
        return [*data["buffers"]]

    def adding(self) -> SourceKernel:
        derivation = self.signature.derivation
        assert derivation
        return self._with_signature(
            self._as_written._replace(derivation=derivation._replace(overwrite=False))
        )

    def _with_signature(self, signature: Signature) -> SourceKernel:
        verify = self._verifier is not None
        made = SourceKernel(self.file, signature.name, self.options, verify, self.cpu, self._voice, signature)
        return self._derived.setdefault(signature, made)

    def _tuned(
        self,
        configs: Iterable[Mapping[str, int]] | None,
        key: Iterable[str] | None,
        choices: Mapping[str, Any],
    ) -> Kernel:
        """A tuned copy of the kernel. Candidates or a key that are not given come from the source."""
        with unforked():
            from .tuning.tuner import Tuner, candidates_of, key_of

        signature, spelled = self.signature, spellings(self.signature)
        if configs is None and not choices:
            choices = {spelled.get(name, name): values for name, values in signature.tune}
        if key is None:
            key = [spelled[name] for name in signature.tune_key]
        tuner = Tuner(self, candidates_of(signature, configs, choices), key_of(signature, key))
        return Kernel(self, tuner, self._tuned, self._verifier)

    def definition(self, config: Config) -> Function | Variant:
        return self._job(config).as_written().variant if self.signature.derivation else self._function(config)

    def _function(self, config: Config) -> Function:
        with unforked():  # The frontend has locks and half-filled tables of its own.
            if config.bindings not in self._functions:
                module, bindings = self.file.module, dict(config.bindings)
                self._functions[config.bindings] = (
                    module.derive(self._as_written, bindings)
                    if self.signature.derivation
                    else module.instantiate(self.name, bindings)
                )
        return self._functions[config.bindings]

    def sources(self) -> list[Source]:
        try:
            with unforked():
                return self.file.module.sources
        except TeenycError:  # A module has changed since it was loaded.
            return []

    def _job(self, config: Config, arch: Arch = None) -> Job:
        with unforked():
            from .driver import Job

        card = arch if isinstance(arch, int) else DEFAULT_ARCH
        function, target = self._function(config), nearest_target(card)
        return Job(
            function,
            keeping_tiles(kernel_options(self.options, self._as_written, function.span), config.keeps_tiles),
            target,
            config.num_warps,
            config.num_stages,
            as_ptx=target != card,
            max_registers=self.signature.max_registers,
            processor=PROCESSORS[arch] if isinstance(arch, str) else None,
        )

    def processor(self, config: Config) -> str | None:
        return self.best_processor

    @property
    def best_processor(self) -> str | None:
        return None if self.sanitize else next(iter(runnable(self.cpu)), None)

    def contract(self, config: Config) -> Contract:
        if config.bindings not in self._contracts:
            what = (
                "contract",
                self.name,
                self.signature.derivation,
                config.bindings,
                self.options.descriptors,
            )
            data = self.file.remembered(what, lambda: self._examine(config))
            self._say(data["warnings"])
            self._contracts[config.bindings] = Contract.from_json(data["contract"])
        return self._contracts[config.bindings]

    def _examine(self, config: Config) -> dict[str, Any]:
        """The instance's contract and warnings, which hold for every launch.

        Warnings are kept as text, so showing them needs no compiler.
        """
        job = self._job(config)
        with unforked():
            from .ir.render import render
            from .passes.race_warning import race_warnings

            of_source = self.file.module.instance_warnings(job.function)
        found = [*of_source, *race_warnings(job.function)]
        return {"contract": to_json(job.contract()), "warnings": [render(each) for each in found]}

    def is_scheduled(self, config: Config, leaves: Leaves, arch: Arch) -> bool:
        with unforked():
            from .passes.shared.facts import judge_by_launch

        plan = self._job(config, arch).plan(judge_by_launch(leaves)).variant.plan
        return "schedule_formulas" in plan.passes

    def has_stopgap(self, config: Config) -> bool:
        return any(
            each.is_stopgap
            for (own, _), found in list(self._candidates.items())
            if own == config
            for each in found
        )

    def standing(self, variant: Variant) -> Standing:
        candidates = (each for found in list(self._candidates.values()) for each in found)
        own = next(each for each in candidates if each.variant is variant)
        return Standing(own.refused, remarks=own.remarks)

    def variants(self) -> list[Variant]:
        return [candidate.variant for candidates in self._candidates.values() for candidate in candidates]

    @functools.cached_property
    def origin(self) -> Origin:
        from .runtime.recording import text_checksum

        names = ("optimize", "flatten_loops", "descriptors", "deterministic")
        options = {name: getattr(self.options, name) for name in names}
        options["disable"] = ",".join(sorted(self.options.disabled))
        return Origin(self.file.path.name if self.file.path else "", text_checksum(self.file.text), options)

    def launch_class(self, config: Config, leaves: Leaves, arch: Arch) -> object:
        candidate = self._candidate(config, leaves, arch)
        return candidate.variant.plan.guard, candidate.refused

    def variant(self, config: Config, leaves: Leaves, arch: Arch) -> Variant:
        return self._candidate(config, leaves, arch).variant

    def _candidate(self, config: Config, leaves: Leaves, arch: Arch) -> _Candidate:
        with self._locks[config, arch]:
            candidates = self._candidates.setdefault((config, arch), [])
            found = next((candidate for candidate in candidates if candidate.is_best_for(leaves)), None)
            if found is None:
                found = self._compiled(config, leaves, arch) if arch else self._for_executor(config, leaves)
                candidates.append(found)
            return found

    def portable_variant(self, config: Config, leaves: Leaves, arch: int) -> Variant | None:
        # Portable PTX is what a card gets that is newer than any we know. It has no TMA, which `strict` needs.
        return None if self.options.descriptors == "strict" else self.variant(config, leaves, max(CARDS) + 1)

    def best_guard(self, config: Config, leaves: Leaves, arch: Arch) -> tuple[Expr, ...]:
        """The guard that this launch would get if all its arrays were aligned and disjoint, and its sizes round."""
        with unforked():
            from .passes.shared.facts import Fact

        def judge(kind: Fact, condition: Expr) -> bool:
            return kind in (Fact.ALIGNED, Fact.DIVISIBLE, Fact.APART) or holds(condition, leaves)

        return self._job(config, arch).plan(judge).variant.plan.guard

    def _for_executor(self, config: Config, leaves: Leaves) -> _Candidate:
        with unforked():
            from .passes.shared.facts import judge_by_launch

        job = self._job(config)
        is_as_written = self.sanitize and not holds(NO_PROGRAMS, leaves)
        compiled = job.as_written() if is_as_written else job.plan(judge_by_launch(leaves))
        return _Candidate(compiled.variant, compiled.refused, compiled.remark_lines)

    def _compiled(self, config: Config, leaves: Leaves, arch: int | str) -> _Candidate:
        what = ("variants", self.name, self.signature.derivation, config, self.options_key, arch)
        for data, images in self.file.entries(what):
            binaries = tuple(map(Binary.from_json, data["binaries"], images))
            variant = Variant(Plan.from_json(data["plan"]), binaries)
            stored = _Candidate(variant, from_json(data["refused"]), tuple(data["remarks"]))
            if stored.is_best_for(leaves):
                self._say(data["warnings"])
                return stored

        with unforked():
            from .ir.codes import Code
            from .ir.render import render
            from .passes.shared.facts import judge_by_launch

        # LLVM runs in this process, under a lock that a fork would leave held.
        with unforked() if isinstance(arch, str) else contextlib.nullcontext():
            compiled = self._job(config, arch).compile(judge_by_launch(leaves))
        # If the kernel does not fit, the launch is about to say so for the real card.
        setbacks = [each for each in compiled.warnings if each.code is not Code.DOES_NOT_FIT]
        self._say(said := [render(each) for each in setbacks])
        # A variant that is too large always will be, so its fallback can be cached. Any other failure may be this
        # machine's.
        if any(each.code is not Code.OPTIMISED_TOO_LARGE for each in setbacks):
            return _Candidate(compiled.variant, compiled.refused, compiled.remark_lines, is_stopgap=True)
        plan, binaries, _ = compiled.variant
        data = {
            "plan": to_json(plan),
            "binaries": [b.to_json() for b in binaries],
            "refused": compiled.refused,
            "remarks": compiled.remark_lines,
            "warnings": said,
        }
        self.file.store(
            what, (plan.guard, compiled.refused), cache.Entry(data, [binary.image for binary in binaries])
        )
        return _Candidate(compiled.variant, compiled.refused, compiled.remark_lines)
