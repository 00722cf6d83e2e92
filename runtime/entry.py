"""Generates the function that `kernel[grid]` calls. It tries the fronts (fast paths) that earlier calls have left.

A call that no front launches, for whatever reason, takes the general path in `kernel.py`. That checks the call
afresh, and reports what is wrong with it.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

from ..backend.host.python import defined, indented, listed
from ..ir.signature import Signature
from . import forks
from .arguments import LAUNCH_KEYWORDS, Call, given_name, spellings
from .code import Choice, is_observed
from .launcher import Launcher
from .names import as_parsed, python_names

if TYPE_CHECKING:
    from .fronts import Front

ABSENT = object()
_MOST_FRONTS = 64
"""The most fronts for one set of consts. Further kinds of call take the general path."""

_DISPATCH = """\
settings = num_warps, num_stages, {consts_and_types}
try:
    candidates = () if extra or unknown or is_observed() else fronts[settings]
except (KeyError, TypeError):
    candidates = ()
for fits, declines in candidates:
    if fits({tested}) and not declines(grid, stream, {params}):
        return
general(grid, settings, dict(zip(keywords, ({params}{consts}num_warps, num_stages, stream))), extra, unknown)
"""


@functools.cache
def _fronts() -> Any:
    with forks.unforked():
        from . import fronts  # A first launch does not need this import.
    return fronts


class Entry:
    """A kernel's generated entry point. It calls `general(grid, settings, named, extra, unknown)` if no front launches.

    `tuning_key` has the parameters that a tuned kernel's choice may depend on.
    """

    def __init__(
        self, signature: Signature, tuning_key: Sequence[str], general: Callable[..., None], kernel: object
    ) -> None:
        self._signature, self._tuning_key, self._general = signature, tuning_key, general
        self._params = [given_name(param.name, signature) for param in signature.params]
        self._consts = [f"const{number}" for number in range(len(signature.consts))]
        self._tested = [*(param.name for param in signature.params if param.is_pointer), *tuning_key]
        self._fronts: dict[Hashable, tuple[tuple[Callable[..., bool], Callable[..., bool]], ...]] = {}
        self._functions: dict[Hashable, Callable[..., bool]] = {}
        self._learnt: Counter[Hashable] = Counter()
        self._kernel = kernel
        self.launch: Callable[..., None] | None = None
        """The entry point, or None until it is first needed, since most of a file's kernels may never be.

        An older one stays valid.
        """

    def start(self) -> Callable[..., None]:
        self.launch = self._entry_point([], {})
        return self.launch

    def forget(self) -> None:
        """Drops all the fronts, which is needed when a host program has been replaced."""
        self._fronts.clear()
        self._functions.clear()
        self._learnt.clear()

    def learn(
        self, settings: Any, call: Call, named: Mapping[str, Any], launcher: Launcher, choice: Choice | None
    ) -> None:
        """Adds a front for calls like this one, if its arrays can be read quickly."""
        tested = {name: named[spellings(self._signature)[name]] for name in self._tested}
        present, decide = self._fronts.get(settings, ()), launcher.program.decide
        if len(present) >= _MOST_FRONTS or any(
            other.__globals__["decide"] is decide and fits(*tested.values()) for fits, other in present
        ):
            return
        key = {name: tested[name] for name in self._tuning_key}
        if not (front := _fronts().front_for(call, launcher, choice, key, self._learnt[settings])):
            return
        if (declines := self._functions.get(code := (front.scope["decide"], *front.lines))) is None:
            head, body = f"def declines(grid, stream, {listed(self._params)}):", [*front.lines, "return True"]
            declines = self._functions[code] = self._defined("declines", head, body, front.scope)
        head = f"def fits({listed(given_name(name, self._signature) for name in self._tested)}):"
        fits = self._defined("fits", head, [f"return {front.test}"], front.scope)
        self._learnt[settings] += 1
        # The first front accepts only one size, so the second replaces it.
        self._fronts[settings] = (*(() if self._learnt[settings] == 2 else present), (fits, declines))
        self.launch = self._with_inlined(front, settings)

    def _with_inlined(self, front: Front, settings: Sequence[Any]) -> Callable[..., None]:
        """An entry point with this front inlined.

        Most kernels are only ever called in one way, and this saves a tenth of their launch time.
        """
        tests, scope = ["not (extra or unknown or is_observed())"], dict(front.scope)
        values = (*settings[:2], *settings[2::2])
        for name, value in zip(["num_warps", "num_stages", *self._consts], values, strict=True):
            scope |= {f"usual_{name}": value, f"type_of_{name}": type(value)}
            tests.append(
                f"({name} is usual_{name} or type({name}) is type_of_{name} and {name} == usual_{name})"
            )
        return self._entry_point([f"if {' and '.join([*tests, front.test])}:", *indented(front.lines)], scope)

    def _entry_point(self, first: Sequence[str], scope: Mapping[str, Any]) -> Callable[..., None]:
        keywords = [*spellings(self._signature).values(), *LAUNCH_KEYWORDS]
        params, consts = (
            listed(f"{name}=absent" for name in names) for names in (self._params, self._consts)
        )
        head = f"def launch(grid, /, {params}*extra, {consts}num_warps=None, num_stages=None, stream=None, **unknown):"
        dispatch = _DISPATCH.format(
            # The types are part of the key, since 1, 1.0 and True are equal.
            consts_and_types=listed(f"{name}, type({name})" for name in self._consts),
            tested=listed(given_name(name, self._signature) for name in self._tested),
            params=listed(self._params),
            consts=listed(self._consts),
        )
        helpers = {"absent": ABSENT, "fronts": self._fronts, "general": self._general, "keywords": keywords}
        helpers["is_observed"] = is_observed
        launch = self._defined("launch", head, [*first, *dispatch.splitlines()], {**scope, **helpers})
        # The user's names are put in only now, so that none can shadow a global of ours. Our locals are renamed if
        # they clash.
        names = dict(zip([*self._params, *self._consts], map(as_parsed, keywords), strict=False))
        names = python_names(set(launch.__code__.co_varnames) - set(names), {*names.values()}) | names
        code = launch.__code__.replace(co_varnames=tuple(map(names.get, launch.__code__.co_varnames)))
        renamed = FunctionType(code, launch.__globals__, self._signature.name, launch.__defaults__)
        renamed.__kwdefaults__ = {names[name]: value for name, value in launch.__kwdefaults__.items()}
        renamed.__qualname__ = self._signature.name
        vars(renamed)["kernel"] = self._kernel  # `explain` finds the kernel by this.
        return renamed

    def _defined(self, name: str, head: str, body: Sequence[str], scope: Mapping[str, Any]) -> Any:
        return defined(name, [head, *indented(body)], dict(scope), f"entry of {self._signature.name}")
