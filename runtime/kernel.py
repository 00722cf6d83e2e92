"""A kernel as users launch it, whether it is compiled on demand or comes from a package."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any

from ..ir import expr
from ..ir.errors import LaunchError, PerformanceWarning, TeenycError
from ..ir.plans import Variant
from ..ir.signature import Derivation
from . import cuda, forks, gradients, missed_facts, streams, torch_private
from .arguments import (
    SOURCE_GRID,
    Call,
    Request,
    Settings,
    check_request,
    const_keywords,
    name_arguments,
    params_among,
    spellings,
)
from .arrays import CPU, dispatch_mode_count, is_torch_tensor
from .code import INTERCEPTOR, KERNELS, WATCHERS, Choice, Chooser, Code, is_observed
from .entry import ABSENT, Entry
from .launcher import Launch, Launcher, has_no_work, kind_of

if TYPE_CHECKING:
    from .verifier import Verifier

_SWITCH = {"": False, "0": False, "false": False, "no": False, "off": False}
_SWITCH |= {"1": True, "true": True, "yes": True, "on": True}


def wants_verifying() -> bool:
    setting = os.environ.get("TEENYC_VERIFY", "")
    if setting.lower() not in _SWITCH:
        raise TeenycError(f"TEENYC_VERIFY is 1 or 0, not {setting!r}")
    return _SWITCH[setting.lower()]


def verifier_of(code: Code) -> Verifier:
    with forks.unforked():
        from .verifier import Verifier
    return Verifier(code.signature.name, code.definition)


def _is_traced() -> bool:
    # A program forbids an import by setting its entry to None.
    return (
        "torch" in sys.modules
        and sys.modules["torch"] is not None
        and sys.modules["torch"].compiler.is_dynamo_compiling()
    )


_serial_numbers = itertools.count()


class Kernel:
    """Launch it with `kernel[grid](*args, **consts)`, or without `[grid]` if its source gives one."""

    def __init__(
        self,
        code: Code,
        chooser: Chooser | None = None,
        tuned_copy: Callable[..., Kernel] | None = None,
        verifier: Verifier | None = None,
    ) -> None:
        self._verifier = verifier
        self._code, self._chooser, self._tuned_copy = code, chooser, tuned_copy
        self._signature = code.signature
        self._params = {spellings(code.signature)[param.name] for param in code.signature.params}
        self._candidates: Sequence[Settings] = chooser.candidates if chooser else [{}]
        self._tuned = {name for candidate in self._candidates for name in candidate}
        self._launchers: dict[Hashable, Launcher] = {}
        self._has_warned = False
        self._adding: Kernel | None = None
        self._entry = Entry(
            code.signature,
            params_among(code.signature, chooser.key if chooser else ()),
            self._general_path,
            self,
        )
        torch = sys.modules.get("torch")
        # Torch's own functions are quicker.
        self._is_traced = torch.compiler.is_dynamo_compiling if torch else _is_traced
        self._dispatch_modes = torch_private.dispatch_mode_count if torch else dispatch_mode_count
        self._token = f"{code.signature.name}#{next(_serial_numbers)}"
        KERNELS[self._token] = self
        self.__name__ = code.signature.name
        self.__doc__ = code.signature.doc

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        if self._is_traced():
            from .traced import launch_traced

            return functools.partial(launch_traced, self._token, grid)
        if self._dispatch_modes() and torch_private.is_traced_by_make_fx():
            return functools.partial(self._launch_in_graph, grid)
        return MethodType(self._entry.launch or self._entry.start(), SOURCE_GRID if grid is None else grid)

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        self[None](*args, **keywords)

    def tune(
        self,
        /,
        *,
        configs: Iterable[Mapping[str, int]] | None = None,
        key: Iterable[str] | None = None,
        **choices: Iterable[int],
    ) -> Kernel:
        """A kernel that is launched without the tuned consts, and finds the fastest for each card and key.

        The candidates are each of `configs` with every combination of `choices`.
        """
        if self._tuned_copy is None:
            raise TeenycError(
                f"`{self.__name__}` comes from a package, which cannot compile candidates: "
                "tune it through `teenyc.load`, then build it with `teenyc compile --tuned`"
            )
        return self._tuned_copy(configs, key, choices)

    def vjp(self, /, *, inputs: Iterable[str], outputs: Iterable[str], overwrite: bool = False) -> Kernel:
        """The backward pass of this kernel, derived from it.

        It takes this kernel's grid, arguments and consts, and then `grad_NAME` for each output and each input, laid
        out as `NAME` is. It adds to the inputs' gradients, or with `overwrite` sets them. A gradient may be None.
        """
        names = [[each] if isinstance(each, str) else list(each) for each in (inputs, outputs)]
        derived: Kernel = self._code.derived(names[0], names[1], bool(overwrite)).open()
        candidates: Sequence[Any] = self._candidates
        if self._chooser and self._tuned_copy:
            return derived.tune(configs=candidates, key=self._chooser.key)
        return derived

    def __repr__(self) -> str:
        return f"<teenyc kernel {self.__name__}({', '.join(spellings(self._signature).values())})>"

    def _variants(self) -> list[Variant]:
        return self._code.variants()

    def _launch_in_graph(self, grid: Any, /, *args: Any, **keywords: Any) -> None:
        self._general_path(grid, None, name_arguments(self._signature, args, keywords), (), {})

    def _general_path(
        self,
        grid: Any,
        settings: Hashable,
        named: Mapping[str, Any],
        extra: tuple[Any, ...],
        unknown: Mapping[str, Any],
    ) -> None:
        """The slow path, which launches any call or says what is wrong with it.

        `settings` is the entry point's key for the call's consts.
        """
        given = {name: value for name, value in named.items() if value is not ABSENT}
        if extra or unknown or not given.keys() >= self._params:
            args = [*given.values()][: len(self._signature.params)] + list(extra) if extra else []
            given = name_arguments(self._signature, args, given | dict(unknown))
        named = given
        grid = None if grid is SOURCE_GRID else grid
        if intercept := INTERCEPTOR.get(None):
            intercept(self, grid, named)
            return
        if is_observed():
            for watch in [*WATCHERS]:
                watch(self, named)
        firsts = (each[0] if isinstance(each, list | tuple) and each else each for each in named.values())
        tensors = [*filter(is_torch_tensor, firsts)]
        if tensors and (torch_private.is_traced_by_make_fx() or any(map(torch_private.is_fake, tensors))):
            from .traced import launch_traced

            launch_traced(self._token, grid, **named)
            return

        request = check_request(self._signature, grid, named, self._tuned)
        choice = self._chooser.choose(request) if self._chooser else None
        call = request.call(choice.settings if choice else {})
        if has_no_work(self._signature, call):
            # An instance that cannot be compiled is an error even for an empty grid.
            self._code.contract(call.config)
            return
        kind = kind_of(call)
        launcher = self._launchers.get(kind) or self._launchers.setdefault(kind, Launcher(self._code, call))
        launch = launcher.decide(call)
        if (derivation := self._signature.derivation) and self._spares_gaps(derivation, call, named):
            return
        if (path := os.environ.get("TEENYC_RECORD")) and 0 not in call.grid:
            self._record(path, request, choice, launcher, call)
        if launch is None:
            variant = launcher.variant_for(call)
            watched = self._warn_if_slow(launcher, variant, call, frames=3 if grid is None else 2)
            if self._verifier and 0 not in call.grid and self._verifier.is_due(call, variant):
                alone = functools.partial(_run, launcher, call, launcher.alone(variant, call))
                self._verifier.watch(call, variant, launcher.contract.written, alone)
                return
            launch = launcher.decide(call, launcher.admit(variant, watched))
            assert launch, "the host program does not take the launch that it grew for"
            self._entry.forget()
            settings = None  # A kernel that is launched once should not pay for a front.
        _run(launcher, call, launch)
        # A package may use one variant for launches that a recording has to tell apart, so none may bypass this path.
        must_see_all = path and not self._tuned_copy
        if settings and not (unknown or must_see_all or call.lists) and (choice is None or choice.recall):
            self._entry.learn(settings, call, named, launcher, choice)

    def _spares_gaps(self, derivation: Derivation, call: Call, named: Mapping[str, Any]) -> bool:
        """Checks the gradients' strides. Overwriting would zero the gaps of a view too, so for one that has any it
        zeroes the elements, launches the kernel that adds, and returns True.
        """
        gradients.require_layouts(derivation, call.arrays)
        written = [gradient for _, gradient in derivation.inputs]
        gapped = [name for name in written if derivation.overwrite and gradients.has_gaps(call.arrays[name])]
        if not gapped:
            return False
        if (code := self._code.adding()) is None:
            raise LaunchError(
                f"`{gapped[0]}` is a view with gaps, which `{self.__name__}` would zero too: "
                "zero the view yourself, and build the package without `overwrite`"
            )
        self._adding = self._adding or Kernel(code, None, None, self._verifier and verifier_of(code))
        options = {"num_warps": call.config.num_warps, "num_stages": call.config.num_stages}
        gradients.zero(written, call)
        _mark_written(written, call)
        self._adding[call.grid](**{**named, **const_keywords(self._signature, call.config), **options})
        return True

    def _warn_if_slow(self, launcher: Launcher, variant: Variant, call: Call, frames: int) -> expr.Expr:
        """Warns once about a slow variant, and returns the condition on which a later launch would warn.

        `frames` counts teenyc's stack frames above this one.
        """
        standing, leaves = self._code.standing(variant), launcher.leaves(call)
        is_slow = 0 if self._has_warned else missed_facts.is_slow(standing, call)
        if not expr.holds(is_slow, leaves):
            return is_slow
        self._has_warned = True
        text = missed_facts.slow_launch_warning(self.__name__, standing, leaves)
        warnings.warn(text, PerformanceWarning, stacklevel=frames + 2)
        return 0

    def _record(
        self, path: str, request: Request, choice: Choice | None, launcher: Launcher, call: Call
    ) -> None:
        with forks.unforked():
            from . import recording, winners

        tuning = None
        if self._chooser and choice and choice.settings:
            (card, _), key = winners.card_of(request), self._chooser.key
            tuning = recording.Tuning(
                card, dict(request.fixed), request.values_of(key), dict(choice.settings)
            )
        recording.record(
            path, self._code, call.config, launcher.leaves(call), launcher.device.target.arch, tuning
        )


def _run(launcher: Launcher, call: Call, launch: Launch) -> None:
    device = None if call.device == CPU else cuda.device(call.device)
    stream = streams.stream_for(call, device) if device else 0
    _mark_written(launcher.contract.written, call)
    launch(stream)
    if device:
        streams.hand_back(call, stream, device)


def _mark_written(names: Iterable[str], call: Call) -> None:
    tensors: list[Any] = []
    for name in names:
        items = call.lists.get(name)
        owners = items.owners if items else [call.arrays[name].owner]
        tensors += owners if items and not items.described else filter(is_torch_tensor, owners)
    if tensors:
        torch_private.bump_versions(tensors)
