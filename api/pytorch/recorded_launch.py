"""Records one launch as a node of autograd's graph, which updates in place the tensors that the kernel writes.

If the kernel writes a view, the node updates the view's base, and autograd then updates that base's other views.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir.lists import member_name
from ..runtime.arguments import LAUNCH_KEYWORDS
from ..runtime.torch_private import base_of, direct_apply, is_traced_by_make_fx, version_of
from .backward_kernels import Backward, Buffers, Roles
from .derivative import Gradients, LastDerivative
from .gradient_layouts import is_traced_and_plain
from .placements import Placement, Window, in_own_storage


def record(
    op: str, run: Callable[[], None], roles: Roles, grid: Any, named: Mapping[str, Any], buffers: Buffers
) -> dict[str, Tensor]:
    """Calls `run`, which makes the launch. Returns the tensors that are kept for the backward pass, by keyword."""
    bases = {id(base): base for base in [base_of(named[name]) for name in roles.outputs]}
    memory = _Memory(op, roles, named, [*bases.values()])
    kept = memory.keep(grid, named, buffers, bases) if roles.backward else {}
    _apply((run, memory, kept), *[named[name] for name in memory.inputs], *bases.values())
    for _, _, snapshot in memory.snapshots:
        snapshot.start_watching()
    return kept


class _Memory:
    """What the backward pass remembers of a launch. Autograd holds the tensors, so that its hooks apply."""

    def __init__(self, op: str, roles: Roles, named: Mapping[str, Any], bases: Sequence[Tensor]) -> None:
        self.op, self._roles = op, roles
        self.inputs = {name: Placement.of(named[name]) for name in roles.inputs if name not in roles.outputs}
        self._bases = [*map(Placement.of, bases)]
        self._outputs = {
            name: (place, Window.of(named[name], base))
            for place, base in enumerate(bases)
            for name in roles.outputs
            if base_of(named[name]) is base
        }
        self.snapshots = [
            (name, place, _Snapshot(bases[place]))
            for name, (place, window) in self._outputs.items()
            if roles.backward and name in roles.backward.helpful and not window
        ]

    def keep(
        self, grid: Any, named: Mapping[str, Any], buffers: Buffers, bases: Mapping[int, Tensor]
    ) -> dict[str, Tensor]:
        backward = self._roles.backward
        assert backward
        self._grid = _settled(grid, named, backward) if callable(grid) else grid
        self._lengths = {name: len(named[name]) for name in buffers.lists}
        self._constants = {**named, "stream": None}
        self._kept: dict[str, tuple[Placement, Window | None]] = {}
        kept: dict[str, Tensor] = {}
        for name in buffers.names:
            if name in buffers.lists:
                kept |= {member_name(name, index): member for index, member in enumerate(named[name])}
            elif not isinstance(named[name], Tensor):
                continue
            elif name in backward.needed:
                kept[name] = named[name]
            self._constants[name] = None
        for name, tensor in kept.items():
            # Saving a view of one of the node's own results would make a reference cycle, so save its base.
            kept[name] = base = bases.get(id(base_of(tensor)), tensor)
            self._kept[name] = Placement.of(base), Window.of(tensor, base)
        return kept

    def gradients(self, saved: Sequence[Tensor], arrived: Gradients) -> list[Tensor | None]:
        """Runs the derived kernel, given the gradients that arrived for the written bases.

        Returns the gradient of each input, and then that of each base's contents before the launch.
        """
        roles, backward = self._roles, self._roles.backward
        for name, refusal in roles.refusals.items():
            if arrived[self._outputs[name][0]] is not None:
                raise copy.copy(refusal)
        assert backward
        named = self._arguments(backward, saved)
        seeds = [None if seed is None else self._laid_out(place, seed) for place, seed in enumerate(arrived)]
        placements = dict(self.inputs)
        for name, (place, window) in self._outputs.items():
            if (seed := seeds[place]) is not None:
                named[backward.output_gradients[name]] = window.within(seed) if window else seed
            if name in roles.inputs:
                placements[name] = window.placement if window else self._bases[place]
        for name, placement in placements.items():
            named[backward.input_gradients[name]] = placement.new_gradient(not backward.overwrites)
        if self._bases[0].device.type != "meta":
            backward.kernel[self._grid](**named)
        found = {
            name: each.elements_of(named[backward.input_gradients[name]]) for name, each in placements.items()
        }
        inputs = [placement.shared_out(found[name]) for name, placement in self.inputs.items()]
        return [*inputs, *self._before(found, seeds)]

    def _laid_out(self, place: int, seed: Tensor) -> Tensor:
        base = self._bases[place]
        # A window's offset counts from the start of the storage, and a graph does not check where a gradient starts.
        if is_traced_and_plain(seed) and any(at == place and window for at, window in self._outputs.values()):
            seed = in_own_storage(seed, base.strides)
        return base.holding(seed)

    def _arguments(self, backward: Backward, saved: Sequence[Tensor]) -> dict[str, Any]:
        """Rebuilds the launch's arguments from the saved tensors, with None for every gradient."""
        named = dict.fromkeys((*backward.input_gradients.values(), *backward.output_gradients.values()))
        named |= self._constants
        for name, dtype in backward.present.items():
            named[name] = torch.empty(0, dtype=dtype, device=self._bases[0].device)
        for (name, (placement, window)), tensor in zip(self._kept.items(), saved, strict=False):
            tensor = placement.holding(tensor)
            named[name] = window.within(tensor) if window else tensor
        for (name, place, snapshot), tensor in zip(self.snapshots, saved[len(self._kept) :], strict=True):
            if snapshot.is_intact():
                named[name] = self._bases[place].holding(tensor)
        for name, length in self._lengths.items():
            named[name] = [named.pop(member_name(name, index)) for index in range(length)]
        return named

    def _before(self, found: Mapping[str, Tensor], seeds: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Outside the views that the launch was given, a base's gradient passes through unchanged."""
        before: list[Tensor | None] = [None] * len(seeds)
        for name, (place, window) in self._outputs.items():
            if name in found and window:
                if (whole := before[place]) is None:
                    seed, empty = seeds[place], self._bases[place].empty()
                    whole = before[place] = empty.zero_() if seed is None else empty.copy_(seed)
                window.placement.filled(window.within(whole), found[name])
            elif name in found:
                before[place] = found[name]
        return before


class _Snapshot:
    """Saves an output for the backward pass. If the output is overwritten later, that is detected but is no error."""

    def __init__(self, tensor: Tensor) -> None:
        self._watcher: Tensor | None = None
        if not (is_traced_and_plain(tensor) or is_traced_by_make_fx()):
            # The watcher shares the tensor's version counter, and keeps none of its memory alive.
            self._watcher = tensor.detach()
            self._watcher.data = tensor.new_empty(0)

    def to_save(self, tensor: Tensor) -> Tensor:
        """What to hand autograd, which then will not object to a later write.

        `data` has a version counter of its own. `torch.compile` drops the clone, unless the tensor is written again.
        """
        return tensor.clone() if self._watcher is None else tensor.data

    def _version(self) -> int:
        return 0 if self._watcher is None else version_of(self._watcher)

    def start_watching(self) -> None:
        self._first_version = self._version()

    def is_intact(self) -> bool:
        return self._version() == self._first_version


def _settled(grid: Callable[..., Any], named: Mapping[str, Any], backward: Backward) -> Any:
    """Calls a grid function now, since it may look at tensors that the backward pass no longer has."""
    given = {name: value for name, value in named.items() if name not in LAUNCH_KEYWORDS}
    grids = [(consts.items(), grid(given | dict(consts))) for consts in backward.choices]
    if len(grids) == 1:
        return grids[0][1]
    return lambda chosen: next(sizes for consts, sizes in grids if consts <= chosen.items())


class Launch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        run, ctx.memory, kept = launch
        run()
        bases = tensors[len(ctx.memory.inputs) :]
        ctx.mark_dirty(*bases)
        ctx.set_materialize_grads(False)
        outputs = [snapshot.to_save(bases[place]) for _, place, snapshot in ctx.memory.snapshots]
        ctx.save_for_backward(*kept.values(), *outputs)
        return bases

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor | None) -> Gradients:
        memory = ctx.memory
        if all(each is None for each in arrived):
            return (None,) * (1 + len(memory.inputs) + len(arrived))
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return (None, *memory.gradients(saved, arrived))
        run = functools.partial(memory.gradients, saved, arrived)
        return (None, *LastDerivative.apply(memory.op, run, *saved, *arrived))  # type: ignore[no-untyped-call]


_apply = direct_apply(Launch)
