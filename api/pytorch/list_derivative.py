"""The backward of an `Op` that takes or gives lists of tensors. Its calls go through torch's dispatcher."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from .derivative import Derivative


def _regrouped(flat: Sequence[Any], lengths: Sequence[int | None]) -> list[Any]:
    """Cuts a flat sequence into lists of these lengths. A length of None takes one item, and puts it in no list."""
    items = iter(flat)
    return [next(items) if length is None else [*itertools.islice(items, length)] for length in lengths]


def _lengths(values: Sequence[Any]) -> list[int | None]:
    return [len(value) if isinstance(value, list | tuple) else None for value in values]


class ListDerivative(Derivative):
    """The backward of an Op with lists. If any member of a list needs a gradient, every member gets one."""

    def save_in_operator(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        results = (output,) if self._has_one_result else output
        kept = self._pick_tensors((*inputs, *results))
        ctx.save_for_backward(
            *(each for value in kept for each in (value if isinstance(value, list | tuple) else [value]))
        )
        ctx.settings = self._pick_settings and self._pick_settings((*inputs, *results))
        ctx.kept_lengths, ctx.input_lengths = _lengths(kept), _lengths(self._pick_inputs(inputs))

    def through_operator(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"`{self._name}` has no second derivative: its backward cannot be differentiated"
            )

        def gradients(values: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
            flat = self._operator(*self._with_needs(values, needed))
            lengths = [*itertools.compress(ctx.input_lengths, needed)]
            if len(flat) != (count := sum(1 if length is None else length for length in lengths)):
                raise RuntimeError(
                    f"the backward of `{self._name}` returned {len(flat)} gradients for {count} tensors"
                )
            found = iter(_regrouped(flat, lengths))
            return [
                next(found) if is_needed else None if length is None else [None] * length
                for is_needed, length in zip(needed, ctx.input_lengths, strict=True)
            ]

        # The dispatcher leaves out trailing arguments that have their defaults.
        needs = [any(each) if isinstance(each, list) else each for each in ctx.needs_input_grad]
        saved = SimpleNamespace(
            saved_tensors=_regrouped(ctx.saved_tensors, ctx.kept_lengths), settings=ctx.settings
        )
        padded = (*needs, *[False] * (self._arity - len(needs)))
        return self._differentiate(saved, grads, padded, gradients)[: len(needs)]
