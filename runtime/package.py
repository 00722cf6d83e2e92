"""Opens what `teenyc compile` writes. An import reads the manifest, and a launch only the files that it runs."""

from __future__ import annotations

import json
import math
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..ir.derived import NO_PROGRAMS, buffers_assumed, derived_name, derived_signature
from ..ir.errors import LaunchError, PerformanceWarning, TeenycError
from ..ir.expr import Expr, Leaves, from_json, holds
from ..ir.packages import (
    FORMAT_VERSION,
    MANIFEST,
    PTX,
    Instance,
    Notes,
    Package,
    PackedKernel,
    file_checksum,
    manifest_checksum,
    target_for,
)
from ..ir.plans import Binary, Contract, Plan, Variant
from ..ir.processors import PROCESSORS
from ..ir.signature import Derivation, Signature
from ..ir.targets import CARDS, DEFAULT_ARCH, Arch
from .arguments import Config
from .code import Origin, Standing
from .kernel import Kernel, verifier_of, wants_verifying
from .library import attribute_names
from .names import as_parsed, respelled
from .processors import REFERENCE, cpu_setting, runnable
from .winners import Pretuned, Winner

if TYPE_CHECKING:
    from ..ir.nodes import Function

_Json = dict[str, Any]
_Ladder = list[tuple[tuple[Expr, ...], _Json]]
"""Each variant's guard, and its entry in the manifest."""


def open_package(namespace: dict[str, Any]) -> None:
    """Gives a package's `__init__` its kernels. Every package ever built calls this, by this name."""
    manifest = Manifest(Path(namespace["__file__"]).absolute().parent)
    names = attribute_names(manifest.kernels)

    def kernel(attribute: str) -> Kernel:
        if (own := respelled(attribute, names)) != attribute:
            return namespace.setdefault(attribute, namespace.get(own) or kernel(own))  # type: ignore[no-any-return]
        if attribute not in names:
            known = ", ".join(names)
            raise AttributeError(f"`{namespace['__name__']}` has no kernel `{attribute}`; it has {known}")
        opened = PackageCode(manifest, manifest.kernels[names[attribute]]).open()
        return namespace.setdefault(attribute, opened)  # type: ignore[no-any-return]

    for attribute in {*names, *map(as_parsed, names)}:  # `importlib.reload` keeps the old ones.
        if isinstance(namespace.get(attribute), Kernel):
            del namespace[attribute]
    namespace.update(__getattr__=kernel, __dir__=lambda: list(names), __all__=list(map(as_parsed, names)))


class Manifest:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._data: _Json = {}
        try:
            self._data = dict(json.loads(self._read(MANIFEST)))
        except (ValueError, TypeError, RecursionError):
            raise self._damaged(f"{MANIFEST} is not a JSON object") from None
        version = self._data.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise self.error(
                f"has format version {version}, and this teenyc reads up to {FORMAT_VERSION}",
                "upgrade teenyc, or rebuild it with",
            )
        if self._data.get("checksum") != manifest_checksum(self._data):
            raise self._damaged(f"{MANIFEST} does not match its checksum")
        self.origin = Origin(self._data["source"], self._data.get("source_checksum", ""), {})
        self.kernels: dict[str, _Json] = {
            entry["signature"]["name"]: entry for entry in self._data["kernels"]
        }

    def error(self, problem: str, remedy: str = "rebuild it with", flags: str = "") -> LaunchError:
        command = f"{self._data.get('rebuild', 'teenyc compile')} {flags}".rstrip()
        return LaunchError(f"the package `{self.folder}` {problem}; {remedy} `{command}`")

    def _damaged(self, reason: str) -> LaunchError:
        return self.error(f"is damaged: {reason}")

    def _read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError as failure:
            raise self._damaged(f"cannot read {name}: {failure.strerror}") from None

    def _checked(self, name: str) -> bytes:
        contents = self._read(name)
        if file_checksum(contents) != self._data["files"][name]:
            raise self.error(
                f"is damaged, or was replaced after its import: {name} does not match its checksum"
            )
        return contents

    def variant(self, data: _Json) -> Variant:
        plan = Plan.from_json(data["plan"])
        steps = tuple(step._replace(ir=self._checked(step.ir).decode()) for step in plan.steps)
        binaries = tuple(
            Binary.from_json(binary, self._checked(binary["image"])) for binary in data["binaries"]
        )
        return Variant(plan._replace(steps=steps), binaries)

    def definition(self, instance: _Json) -> str:
        """The instance's unoptimised IR as text, or "" in a package from before that was stored."""
        return self._checked(instance["definition"]).decode() if "definition" in instance else ""

    def read_all(self) -> Package:
        def instance(data: _Json) -> Instance:
            targets = {name: tuple(map(self.variant, ladder)) for name, ladder in data["targets"].items()}
            contract = Contract.from_json(data["contract"])
            return Instance(
                data["bindings"],
                data["num_warps"],
                data["num_stages"],
                contract,
                targets,
                self.definition(data),
                {
                    name: tuple(Notes.from_json(data, each) for each in ladder)
                    for name, ladder in data["targets"].items()
                },
            )

        kernels = tuple(
            PackedKernel(
                _signature_of(entry),
                tuple(map(instance, entry["instances"])),
                tuple(entry["winners"]),
            )
            for entry in self.kernels.values()
        )
        return Package(
            self._data["source"], self._data["compiler"], self._data["rebuild"], kernels, self.origin.checksum
        )


class PackageCode:
    """One kernel's variants, as a `Kernel` asks for them."""

    sanitize = False

    def __init__(self, manifest: Manifest, entry: _Json) -> None:
        self.signature = _signature_of(entry)
        self._manifest, self.origin, self.cpu = manifest, manifest.origin, cpu_setting()
        self._instances: list[_Json] = entry["instances"]
        self._winners = [Winner.from_json(data) for data in entry["winners"]]
        self._contracts: dict[Config, Contract] = {}
        self._ladders: dict[tuple[Config, Arch, str | None], _Ladder] = {}
        self._variants: dict[object, Variant] = {}
        self._standings: dict[int, Standing] = {}

    def processor(self, config: Config) -> str | None:
        built = self._instance(config)["targets"]
        own = [name for name in built if name in PROCESSORS]
        if not own or self.cpu == REFERENCE:  # This case needs no llvmlite.
            return None
        if find_spec("llvmlite") is None:
            problem = LaunchError(
                f"the CPU code of the package `{self._manifest.folder}` needs `llvmlite` installed"
            )
        elif found := [name for name in runnable(self.cpu) if name in own]:
            return found[0]
        else:
            wanted = runnable(self.cpu)[:1]
            problem = self._manifest.error(
                f"has no code of `{self.signature.name}` for {wanted[0] if wanted else 'this processor'}, "
                f"only for {', '.join(built)}",
                flags=f"--arch {wanted[0] if wanted else f'sm_{DEFAULT_ARCH}'}",
            )
        if len(own) == len(built):
            raise problem
        message = f"{problem}. Until then CPU arrays run on the executor, which is many times slower"
        warnings.warn(message, PerformanceWarning, stacklevel=1)
        return None

    def contract(self, config: Config) -> Contract:
        if config not in self._contracts:
            self._contracts[config] = Contract.from_json(self._instance(config)["contract"])
        return self._contracts[config]

    def variant(self, config: Config, leaves: Leaves, arch: Arch) -> Variant:
        return self._first_admitted(config, leaves, arch, None)

    def launch_class(self, config: Config, leaves: Leaves, arch: Arch) -> object:
        """The facts that the launch misses.

        Launches that fall to one variant for different reasons may each deserve their own.
        """
        facts = dict.fromkeys(fact for guard, _ in self._ladder(config, arch, None) for fact in guard)
        return [fact for fact in facts if not holds(fact, leaves)]

    def portable_variant(self, config: Config, leaves: Leaves, arch: int) -> Variant | None:
        return (
            self._first_admitted(config, leaves, arch, PTX)
            if PTX in self._instance(config)["targets"]
            else None
        )

    def _first_admitted(self, config: Config, leaves: Leaves, arch: Arch, target: str | None) -> Variant:
        key = config, arch, target
        ladder = self._ladder(*key)
        place = next(at for at, (guard, _) in enumerate(ladder) if all(holds(fact, leaves) for fact in guard))
        if (key, place) not in self._variants:
            variant, instance = self._manifest.variant(ladder[place][1]), self._instance(config)
            notes = [Notes.from_json(instance, data) for _, data in ladder]
            rungs = tuple(
                (("and", *guard), own.recorded) for (guard, _), own in zip(ladder, notes, strict=True)
            )
            rivals = tuple(guard for guard, _ in rungs[:place])
            self._standings[id(variant)] = Standing(rivals, rungs, notes[place].remarks)
            self._variants.setdefault((key, place), variant)
        return self._variants[key, place]

    def standing(self, variant: Variant) -> Standing:
        return self._standings[id(variant)]

    def variants(self) -> list[Variant]:
        return list(self._variants.values())

    def sources(self) -> tuple[()]:
        return ()

    def derived(self, inputs: Sequence[str], outputs: Sequence[str], overwrite: bool) -> PackageCode:
        name, wanted = self.signature.name, derived_signature(self.signature, inputs, outputs, overwrite)
        entry = self._manifest.kernels.get(derived_name(name))
        if entry and _signature_of(entry).derivation == wanted.derivation:
            return PackageCode(self._manifest, entry)
        settings = (
            f"inputs = [{', '.join(inputs)}], outputs = [{', '.join(outputs)}]"
            + ", overwrite = true" * overwrite
        )
        raise TeenycError(
            f"`{name}` comes from a package that lacks this backward pass, and cannot compile it: "
            f"mark the kernel `#[differentiable({settings})]`, and rebuild the package"
        )

    def sole_derivation(self) -> Derivation | None:
        entry = self._manifest.kernels.get(derived_name(self.signature.name))
        return _signature_of(entry).derivation if entry else None

    def rereads(self, config: Config) -> Sequence[str]:
        ladders = self._instance(config)["targets"].values()
        return buffers_assumed(from_json(data["plan"]["guard"]) for each in ladders for data in each)

    def adding(self) -> None:
        return None

    def open(self) -> Kernel:
        verifier = verifier_of(self) if wants_verifying() else None
        return Kernel(
            self, Pretuned(self.signature, self._winners) if self._winners else None, None, verifier
        )

    def definition(self, config: Config) -> Function | Variant | str:
        from .on_cpu import parsed

        if self.signature.derivation:
            variant = self._manifest.variant(self._ladder(config, None, None)[-1][1])
            return variant._replace(functions=tuple(parsed(step.ir) for step in variant.plan.steps))
        text = self._manifest.definition(self._instance(config))
        return (
            parsed(text) if text else str(self._manifest.error("was built without its kernels' definitions"))
        )

    def _ladder(self, config: Config, arch: Arch, target: str | None) -> _Ladder:
        if (key := (config, arch, target)) not in self._ladders:
            self._ladders[key] = self._read_ladder(*key)
        return self._ladders[key]

    def _read_ladder(self, config: Config, arch: Arch, target: str | None) -> _Ladder:
        """The ladder of the target, or with no target, of the one that suits the card best."""
        targets = self._instance(config)["targets"]
        if isinstance(arch, str):
            target = arch
        elif arch is None:
            target = f"sm_{DEFAULT_ARCH}" if f"sm_{DEFAULT_ARCH}" in targets else next(iter(targets))
        elif (target := target or target_for(arch, targets)) is None:
            raise self._manifest.error(
                f"has no code of `{self.signature.name}` for sm_{arch}, only for {', '.join(targets)}",
                flags=f"--arch sm_{arch}",
            )
        *guarded, last = targets[target]
        if arch is None and target in PROCESSORS:
            # Use only the last variant: the executor would take minutes over a CPU schedule's single vectors.
            guarded = [data for data in guarded if from_json(data["plan"]["guard"]) == (NO_PROGRAMS,)]
        # Skip variants that need too much shared memory, since the code may have been compiled for a card with more.
        room = CARDS[arch].shared_bytes if isinstance(arch, int) and arch in CARDS else math.inf
        fitting = [data for data in guarded if all(each["shared_bytes"] <= room for each in data["binaries"])]
        return [(from_json(data["plan"]["guard"]), data) for data in (*fitting, last)]

    def _instance(self, config: Config) -> _Json:
        bindings = dict(config.bindings)
        settings = {"num_warps": config.num_warps, "num_stages": config.num_stages}
        same_consts = [data for data in self._instances if data["bindings"] == bindings]
        exact = [data for data in same_consts if all(data[name] == value for name, value in settings.items())]
        close = [
            data
            for data in same_consts
            if all(value is None or value in _values_of(name, data) for name, value in settings.items())
        ]
        if exact or close:
            return (exact or close)[0]
        built = [
            Config(tuple(d["bindings"].items()), d["num_warps"], d["num_stages"]) for d in self._instances
        ]
        flags = []
        for name, value in bindings.items():
            values = list(dict.fromkeys(data["bindings"][name] for data in self._instances))
            if value not in values:
                flags.append(f"-D {name}={','.join(str(each).lower() for each in [*values, value])}")
        flags += [f"--{name.replace('_', '-')} {value}" for name, value in settings.items() if value]
        raise self._manifest.error(
            f"has no `{self.signature.name}` with {config}, only with {' or with '.join(map(str, built))}",
            flags=" ".join(flags),
        )


def _signature_of(entry: _Json) -> Signature:
    return Signature.from_json(entry["signature"]).disabling(entry.get("disabled", ()))


def _values_of(setting: str, instance: _Json) -> set[int]:
    """The `num_warps` or `num_stages` that the instance was built with, whoever chose them."""
    if instance[setting]:
        return {instance[setting]}
    ladders = instance["targets"].values()
    return {step[setting] for ladder in ladders for variant in ladder for step in variant["plan"]["steps"]}
