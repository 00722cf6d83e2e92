"""An instance's complete host program, with every variant, for callers that run without teenyc. C and Rust print it."""

from __future__ import annotations

from collections.abc import Iterator

from ...ir import drivers, expr
from ...ir.expr import Expr
from ...ir.packages import PTX, Instance, PackedKernel, target_for
from ...ir.plans import Binary
from ...ir.signature import Signature
from ...ir.targets import CARDS, PORTABLE_ARCH
from .lower import ARCH, DRIVER, SHARED_BYTES, Lowering, Rung
from .program import Refuse, Statement
from .uploads import UPLOADER
from .values import Value

Settings = dict[str, bool | int | str | None]


def own_settings(kernel: PackedKernel, instance: Instance) -> Settings:
    """This instance's values of the settings in which the kernel's instances differ.

    None means that the compiler chose.
    """

    def settings(of: Instance) -> Settings:
        return {**of.bindings, "num_warps": of.num_warps, "num_stages": of.num_stages}

    return {
        name: value
        for name, value in settings(instance).items()
        if any(settings(other)[name] != value for other in kernel.instances)
    }


class Standalone:
    """A host program that covers every GPU target that was built. Each launch picks one by the card and its driver."""

    def __init__(self, signature: Signature, instance: Instance) -> None:
        self._name, self._instance = signature.name, instance
        # The caller gives each pointer's length, so no element lies below its address.
        known = {expr.before(param.name): 0 for param in signature.params}
        self._lowering = Lowering(signature, instance.bindings, known)
        self.dtypes, self.source_grid = self._lowering.dtypes, self._lowering.source_grid
        self._targets = sorted(instance.targets, key=lambda target: target == PTX)

    def program(self) -> list[Statement]:
        return self._lowering.program(self._instance.contract, [*self._rungs()], self.no_code())

    def loads(self) -> Iterator[tuple[Value, list[Binary]]]:
        """A condition and the binaries for each target.

        The first whose condition holds has all the code that the device can need.
        """
        for target in self._targets:
            binaries = (binary for variant in self._instance.targets[target] for binary in variant.binaries)
            uploader = [UPLOADER] if self._lowering.tables else []
            yield self._lowering.holds(self._runs(target)), [*dict.fromkeys(binaries), *uploader]

    def no_code(self) -> list[Refuse]:
        """The refusals for a device that can run none of the targets. The last is unconditional."""
        refusals = []
        for target in self._targets:
            if drivers.needed_by(sample := self._sample(target)) > drivers.OLDEST:
                demand = drivers.demand(sample, None if target == PTX else int(target.removeprefix("sm_")))
                refusals.append((self._is_for(target), f"the code of `{self._name}` for this GPU {demand}"))
        built = ", ".join(self._targets)
        last = f"`{self._name}` has no code for this GPU, only for {built}: compile it with another `--arch`"
        return [self._lowering.no_code(*each) for each in (*refusals, (1, last))]

    def _sample(self, target: str) -> bytes:
        """One image of the target, which stands for all of them, since one assembler made them."""
        return self._instance.targets[target][0].binaries[0].image

    def _is_for(self, target: str) -> Expr:
        if target == PTX:
            return expr.at_most(PORTABLE_ARCH, ARCH)
        cards = (arch for arch in CARDS if target_for(arch, self._targets) == target)
        return expr.any_of(*(expr.equal(ARCH, arch) for arch in cards))

    def _runs(self, target: str) -> Expr:
        """The condition that the device runs a target.

        PTX is tried last, so it also serves a driver that is too old for the cubins.
        """
        version = drivers.needed_by(self._sample(target))
        return expr.all_of(
            self._is_for(target), expr.at_most(version, DRIVER) if version > drivers.OLDEST else 1
        )

    def _rungs(self) -> Iterator[Rung]:
        for target in self._targets:
            *guarded, last = self._instance.targets[target]
            runs = self._runs(target)
            for variant in guarded:
                fits = expr.at_most(max(binary.shared_bytes for binary in variant.binaries), SHARED_BYTES)
                yield Rung(variant, (runs, fits))
            yield Rung(last, (runs,))
