"""What a compiled package holds, and what its writer and its readers agree on. docs/deploying.md has the format."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from .plans import Contract, Variant
from .signature import Bindings, Signature
from .targets import PORTABLE_ARCH

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
PTX = "ptx"
"""The target whose images are PTX, which the driver compiles for the card that is present.

The other targets are `sm_NN` and the names in `PROCESSORS`.
"""

# The older cubins that a card can also run. sm_87 is absent: it is Jetson's, which runs no desktop cubin.
_ALSO_RUNS = {86: (80,), 89: (86, 80)}


class Notes(NamedTuple):
    """Human-readable notes on one variant. Packages from early releases have none."""

    remarks: tuple[str, ...] = ()
    """Each is `line N: pass: message`."""
    recorded: bool = False
    """Whether the variant was built for a recorded launch.

    Its guard then also requires that the facts which that launch lacked are false.
    """

    @staticmethod
    def from_json(instance: dict[str, Any], variant: dict[str, Any]) -> Notes:
        remarks = tuple(instance["remarks"][index] for index in variant.get("remarks", ()))
        return Notes(remarks, variant.get("recorded", False))


class Instance(NamedTuple):
    bindings: Bindings
    num_warps: int | None
    """None if the compiler chose the number."""
    num_stages: int | None
    contract: Contract
    targets: dict[str, tuple[Variant, ...]]
    """For each target, the variants in the order in which a launch tries them."""
    definition: str = ""
    """The frontend's IR as text, against which a launch can be verified. Early packages have none."""
    notes: Mapping[str, tuple[Notes, ...]] = {}
    """The notes for each variant of `targets`, in the same order."""


class PackedKernel(NamedTuple):
    signature: Signature
    instances: tuple[Instance, ...]
    winners: tuple[dict[str, Any], ...] = ()
    """Tuning results, as JSON."""


class Package(NamedTuple):
    source: str
    """The name of the source file, without its folder."""
    compiler: str
    rebuild: str
    kernels: tuple[PackedKernel, ...]
    source_checksum: str = ""
    """A recording of launches identifies its source file by this checksum."""


def only(package: Package, is_kept: Callable[[str], bool]) -> Package | None:
    """The package with just those targets, or None if it has none of them."""

    def narrowed(instance: Instance) -> Instance:
        return instance._replace(
            targets={name: each for name, each in instance.targets.items() if is_kept(name)}
        )

    kernels = tuple(each._replace(instances=tuple(map(narrowed, each.instances))) for each in package.kernels)
    has_code = any(instance.targets for kernel in kernels for instance in kernel.instances)
    return package._replace(kernels=kernels) if has_code else None


def target_for(arch: int, built: Collection[str]) -> str | None:
    """Which of the built targets a card runs."""
    wanted = [f"sm_{each}" for each in (arch, *_ALSO_RUNS.get(arch, ()))] + [PTX] * (arch >= PORTABLE_ARCH)
    return next((target for target in wanted if target in built), None)


def describe_settings(bindings: Bindings, num_warps: int | None, num_stages: int | None) -> str:
    """The settings as text, spelled as for `-D`."""
    settings = [*bindings.items(), ("num_warps", num_warps), ("num_stages", num_stages)]
    return ", ".join(f"{name}={str(value).lower()}" for name, value in settings if value is not None)


def file_checksum(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def manifest_checksum(manifest: Mapping[str, Any]) -> str:
    """A checksum of the manifest's values and not its text, so that reformatting the file keeps it valid."""
    rest = {key: value for key, value in manifest.items() if key != "checksum"}
    return file_checksum(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())
