"""One instance of a kernel on one device. It owns the host program, which grows as launches need more variants."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence

from ..backend.host.lower import Lowering, Rung
from ..backend.host.program import Cause, Parameter, Refuse, Statement, Table
from ..backend.host.python import Decider, Device, decider
from ..backend.host.values import Value
from ..ir import drivers, expr
from ..ir.derived import runs_without_programs
from ..ir.errors import LaunchError
from ..ir.plans import Variant
from ..ir.signature import Signature
from ..ir.targets import PORTABLE_ARCH
from . import cuda, forks, on_gpu
from .arguments import Call
from .arrays import CPU
from .code import Code
from .lists import among

Launch = Callable[[int], None]
"""A prepared launch, which takes the stream."""


class Launcher:
    """Launches all the calls that have the same `kind_of` as the one that it was created for."""

    def __init__(self, code: Code, call: Call) -> None:
        self.code, self.config, self.contract = code, call.config, code.contract(call.config)
        self._gpu = None if call.device == CPU else cuda.device(call.device)
        self.device: Device
        if self._gpu:
            self.device = on_gpu.Gpu(self._gpu, on_gpu.allocator_for(call.arrays))
        elif processor := code.processor(call.config):
            with forks.unforked():
                from .on_native import Native
            self.device = Native(processor, code.sources, on_gpu.has_torch_tensor(call.arrays))
        else:
            with forks.unforked():
                # This keeps LLVM, NumPy and the executor out of a GPU launch's imports.
                from .on_cpu import Executor
            self.device = Executor(code.sanitize)
        known = {expr.SM_COUNT: self.device.target.cores}
        if not call.reaches_below:
            known |= dict.fromkeys(map(expr.before, call.arrays), 0)
        self._lowering = Lowering(code.signature, dict(call.config.bindings), known)
        scalars = (Parameter(name, call.dtypes[name]) for name in call.scalars if name not in call.lists)
        self._scalars: list[Parameter | Table] = [*scalars, *self._lowering.tables.values()]
        self._rungs: dict[int, Rung] = {}
        self._locks = forks.Locks()
        self.program = self._program([])

    def _program(self, rungs: Sequence[Rung]) -> Decider:
        with self._locks["lowering"]:
            statements = self._lowering.program(self.contract, rungs)
        return decider(statements, self.code.signature, self._scalars, self.device)

    def source_grid(self) -> tuple[list[Statement], list[Value]]:
        with self._locks["lowering"]:
            return self._lowering.source_grid()

    def leaves(self, call: Call) -> dict[expr.Expr, int]:
        return call.leaves(self.device.target.cores)

    def decide(self, call: Call, program: Decider | None = None) -> Launch | None:
        """Runs the host program.

        It raises if the call breaks the contract, and returns None if the program has no variant for it.
        """
        for name in self.contract.written:
            if not call.arrays[name].writable:
                members = call.lists[name].members(name) if name in call.lists else call.arrays
                culprit = next(each for each in among(members, [name]) if not members[each].writable)
                raise LaunchError(f"`{culprit}` is read-only, and the kernel writes to it")
        (decide, inputs, unread, _), leaves = program or self.program, self.leaves(call)
        run = decide(*map(leaves.__getitem__, inputs))
        if isinstance(run, Refuse):
            if run.cause is Cause.NO_CODE:  # An empty grid, before its variant has been admitted.
                return None
            values = expr.show_leaves(run.about, leaves)
            raise LaunchError(f"{run.message} ({values})" if values else run.message)
        scalars = [(call.lists if isinstance(each, Table) else call.scalars)[each.name] for each in unread]
        return None if run is None else lambda stream: run(stream, *scalars)

    def variant_for(self, call: Call) -> Variant:
        """The call's variant, which may have to be compiled or loaded.

        The call must meet the contract, and must have work to do.
        """
        leaves, gpu = self.leaves(call), self._gpu
        variant = self.code.variant(self.config, leaves, self.device.target.arch)
        if gpu and not _can_load(variant.binaries[0].image):
            reason = gpu.too_old_for(variant.binaries[0])
            has_a_way = cuda.driver_version() >= drivers.OLDEST and gpu.arch >= PORTABLE_ARCH
            portable = self.code.portable_variant(self.config, leaves, gpu.arch) if has_a_way else None
            if portable is None:
                raise LaunchError(reason)
            warnings.warn(
                f"{reason}. Until then it runs as PTX for sm_{PORTABLE_ARCH}, which can be slower",
                stacklevel=1,
            )
            variant = portable
        if gpu:
            on_gpu.check_fit(variant, self.config, gpu)
        return variant

    def admit(self, variant: Variant, unless: expr.Expr) -> Decider:
        """Adds the variant to the host program, for the launches that it is best for and that do not meet `unless`."""
        rung = Rung(self._for_device(variant), unless=(*self.code.standing(variant).rivals, unless))
        with self._locks["growing"]:
            rungs = self._rungs | {id(variant): rung}
            self.program, self._rungs = self._program([*rungs.values()]), rungs
            return self.program

    def alone(self, variant: Variant, call: Call) -> Launch:
        """Prepares a launch of a variant that was already chosen for this call, without changing the host program."""
        unguarded = self._for_device(variant)._replace(plan=variant.plan._replace(guard=()))
        launch = self.decide(call, self._program([Rung(unguarded)]))
        assert launch
        return launch

    def _for_device(self, variant: Variant) -> Variant:
        return variant if self.device.target.arch else variant._replace(binaries=())


def has_no_work(signature: Signature, call: Call) -> bool:
    return 0 in call.grid and not runs_without_programs(signature.derivation)


def kind_of(call: Call) -> tuple[object, ...]:
    return call.config, call.device, call.reaches_below, on_gpu.has_torch_tensor(call.arrays)


def resolve(code: Code, call: Call) -> tuple[Launcher, Variant]:
    """What would run a call that has work to do.

    It raises where the launch would, and leaves the kernel's host program unchanged.
    """
    launcher = Launcher(code, call)
    launcher.decide(call)
    return launcher, launcher.variant_for(call)


@functools.lru_cache(maxsize=1024)
def _can_load(image: bytes) -> bool:
    """Whether the driver may be able to load the image. PTX is always worth a try."""
    return cuda.driver_version() >= (drivers.needed_by(image) if drivers.is_cubin(image) else drivers.OLDEST)
