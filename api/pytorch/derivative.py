"""An `Op`'s backward: what is saved for it, and how it is called."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ..runtime.torch_private import is_profiled
from .gradient_layouts import Layout, is_traced_and_plain, packed, unpacked
from .operators import Operator, tensors_in
from .watchers import is_ordinary, needs_dispatcher, profiled

_NEEDS_GRAD = "needs_grad"
_LIST_TYPES = (list[torch.Tensor], typing.List[torch.Tensor])  # noqa: UP006 (callers may write either)
_TENSOR_TYPES = (torch.Tensor, torch.Tensor | None, *_LIST_TYPES)
Gradients = tuple[torch.Tensor | None, ...]


def has_lists(signature: inspect.Signature) -> bool:
    kinds = (signature.return_annotation, *(param.annotation for param in signature.parameters.values()))
    return any(kind in _LIST_TYPES for kind in kinds)


class Derivative:
    """Saves what `backward` names, and calls it."""

    def __init__(
        self,
        name: str,
        signature: inspect.Signature,
        backward: Callable[..., Any] | None,
        outputs: Sequence[str],
        intermediates: Sequence[str],
    ) -> None:
        _check_forward(name, signature, len(outputs), len(outputs) + len(intermediates))
        self._name = name
        self._grads = [f"grad_{output}" for output in outputs]
        inputs = [(param.name, param.annotation) for param in signature.parameters.values()]
        given = list[torch.Tensor] if signature.return_annotation in _LIST_TYPES else torch.Tensor
        values = inputs + [(result, given) for result in (*outputs, *intermediates)]
        types = dict(values) | dict.fromkeys(self._grads, given) | {_NEEDS_GRAD: list[bool]}
        if len(types) != len(values) + len(outputs) + 1:
            raise ValueError(
                f"`{name}`: parameters, outputs, their gradients and intermediates need distinct names"
            )
        self._wanted = list(inspect.signature(backward).parameters) if backward else []
        if unknown := [wanted for wanted in self._wanted if wanted not in types]:
            raise ValueError(
                f"the backward of `{name}` asks for `{unknown[0]}`; it can have {', '.join(types)}"
            )

        self._inputs = {index: each for index, (each, kind) in enumerate(inputs) if kind in _TENSOR_TYPES}
        # The types that hold several gradients. If the only tensor parameter is a list, a list is its one gradient.
        is_one_list = [inputs[index][1] in _LIST_TYPES for index in self._inputs] == [True]
        self._several = (tuple,) if is_one_list else (tuple, list)
        self._backward = backward and _by_position(backward, self._wanted)
        self._arity, self._outputs = len(inputs), len(outputs)
        self._has_one_result = len(values) == len(inputs) + 1
        kept = [(index, each, kind) for index, (each, kind) in enumerate(values) if each in self._wanted]
        tensors = {each: index for index, each, kind in kept if kind in _TENSOR_TYPES}
        settings = {each: index for index, each, kind in kept if kind not in _TENSOR_TYPES}
        self._pick_inputs, self._pick_tensors = _picker(self._inputs), _picker(tensors.values())
        self._pick_settings = _picker(settings.values()) if settings else None
        self._pick_wanted = _picker(map([_NEEDS_GRAD, *tensors, *settings, *self._grads].index, self._wanted))
        places = {index: place for place, index in enumerate(self._inputs, 1)}
        self._spread = _picker(places.get(index, 0) for index in range(self._arity))
        """Maps `(None, *gradients of the tensors)` to one entry for each parameter of `forward`."""
        self.lasting = (self._wanted, outputs, intermediates, backward is None)
        """The properties of this backward that a compiled graph depends on. They go into its cache key."""
        self.is_replaced = False
        """Whether another `Op` has taken the name. The operators then run that Op's functions."""
        if backward:
            self._operator = self._define_operator(types)

    def _define_operator(self, types: Mapping[str, Any]) -> Any:
        def run(*args: Any) -> list[torch.Tensor]:
            found = self._gradients(args[: len(self._wanted)], args[names.index(_NEEDS_GRAD)])
            grads = tensors_in(found)
            if layouts := args[len(names) :]:
                return [
                    layout.imposed_on(grad) for layout, grad in zip(unpacked(*layouts), grads, strict=True)
                ]
            return grads

        def on_fakes(*args: Any) -> list[torch.Tensor]:
            layouts = args[len(names) :]
            return [layout.empty() for layout in unpacked(*layouts)] if layouts else run(*args)

        names = list(dict.fromkeys([*self._wanted, _NEEDS_GRAD]))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(each, kind, annotation=types[each]) for each in names]
        parameters += [
            inspect.Parameter("_grad_layouts", kind, default=None, annotation=str | None),
            inspect.Parameter("_grad_sizes", kind, default=None, annotation=Sequence[int] | None),
        ]
        signature = inspect.Signature(parameters, return_annotation=list[torch.Tensor])
        return Operator(f"{self._name}_backward", signature, run, on_fakes).overload

    def save_in_operator(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        self.save(ctx, inputs, output)
        tensors = [inputs[index] for index in self._inputs]
        if all(tensor is None or is_traced_and_plain(tensor) for tensor in tensors):
            ctx.layouts = [
                Layout.of_gradient(each) if each is not None and each.requires_grad else None
                for each in tensors
            ]

    def through_operator(self, ctx: Any, *grads: torch.Tensor | None) -> Gradients:
        def gradients(values: Sequence[Any], needed: Sequence[bool]) -> list[torch.Tensor | None]:
            arguments = self._with_needs(values, needed)
            layouts = packed([*itertools.compress(ctx.layouts, needed)]) if hasattr(ctx, "layouts") else ()
            computed = iter(self._operator(*arguments, *layouts))
            return [next(computed) if is_needed else None for is_needed in needed]

        # The dispatcher leaves out trailing arguments that have their defaults.
        needs = ctx.needs_input_grad
        padded = (*needs, *[False] * (self._arity - len(needs)))
        found = self._differentiate(ctx, grads, padded, self._gradients if self.is_replaced else gradients)
        return found[: len(needs)]

    def _with_needs(self, values: Sequence[Any], needed: Sequence[bool]) -> Sequence[Any]:
        """The arguments of the backward's operator."""
        return values if _NEEDS_GRAD in self._wanted else (*values, needed)

    def _profiled(self, values: Sequence[Any], needed: Sequence[bool]) -> Any:
        return profiled(f"{self._name}_backward", values, functools.partial(self._gradients, values, needed))

    # The methods below run at every training step, so they avoid needless calls and comprehensions.

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        values = (*inputs, output) if self._has_one_result else (*inputs, *output)
        ctx.set_materialize_grads(False)  # Or each intermediate would get a gradient of zeros.
        ctx.save_for_backward(*self._pick_tensors(values))
        if self._pick_settings:
            ctx.settings = self._pick_settings(values)
        if self._outputs > 1:
            ctx.forms = [(result.shape, result.dtype, result.device) for result in output[: self._outputs]]

    def after_plain_forward(self, ctx: Any, grads: Gradients) -> Gradients:
        if is_ordinary(grads):
            return self._differentiate(ctx, grads, ctx.needs_input_grad, self._gradients)
        if torch.compiler.is_compiling() or needs_dispatcher(grads):
            return self.through_operator(ctx, *grads)
        gradients = self._profiled if is_profiled() else self._gradients
        return self._differentiate(ctx, grads, ctx.needs_input_grad, gradients)

    def _differentiate(
        self,
        ctx: Any,
        grads: Gradients,
        needs: Sequence[bool],
        gradients: Callable[[Sequence[Any], Sequence[bool]], Sequence[torch.Tensor | None]],
    ) -> Gradients:
        """Calls the backward. `needs` and the result have an entry for every parameter of `forward`."""
        if self._backward is None:
            raise RuntimeError(f"`{self._name}` has no backward, so it cannot be differentiated")
        if grads[0] is None and all(grad is None for grad in grads[: self._outputs]):
            return (None,) * self._arity
        needed = [*self._pick_inputs(needs)]
        filled = grads if self._outputs == 1 else self._with_zeros(grads, ctx)
        settings = ctx.settings if self._pick_settings else ()
        values = self._pick_wanted((needed, *ctx.saved_tensors, *settings, *filled))
        if torch.is_grad_enabled():
            run = functools.partial(gradients, values, needed)
            found = LastDerivative.apply(self._name, run, *grads, *values)  # type: ignore[no-untyped-call]
        else:
            found = gradients(values, needed)
        return self._spread((None, *found))

    def _with_zeros(self, grads: Gradients, ctx: Any) -> Gradients:
        """Fills in zeros for the gradients of unused outputs, if `backward` asks for those gradients."""
        return tuple(
            _zeros(*ctx.forms[place]) if grad is None and name in self._wanted else grad
            for place, (name, grad) in enumerate(zip(self._grads, grads))  # noqa: B905
        )

    def _gradients(self, values: Sequence[Any], needed: Sequence[bool]) -> list[torch.Tensor | None]:
        """Runs `backward`, and gives a gradient for each tensor parameter, with None exactly where none is needed."""
        assert self._backward
        returned = self._backward(*values)
        grads = [*returned] if isinstance(returned, self._several) else [returned]
        if len(grads) != len(needed):
            raise RuntimeError(
                f"the backward of `{self._name}` returned {len(grads)} gradients, "
                f"not one for each of {', '.join(self._inputs.values())}"
            )
        for position, is_needed in enumerate(needed):
            if not is_needed:
                grads[position] = None
            elif grads[position] is None:
                name = [*self._inputs.values()][position]
                raise RuntimeError(
                    f"the backward of `{self._name}` returned None for `{name}`, which needs a gradient"
                )
        return grads


def _picker(indices: Iterable[int]) -> Callable[[Any], tuple[Any, ...]]:
    """A function that takes those items of a tuple. Given just one index, `itemgetter` would return no tuple."""
    match [*indices]:
        case []:
            return operator.itemgetter(slice(0))
        case [index]:
            return operator.itemgetter(slice(index, index + 1))
        case several:
            return operator.itemgetter(*several)


def _by_position(function: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
    """Wraps `function` so that it takes the arguments with these names by position."""
    if (
        inspect.isfunction(function)
        and [*function.__code__.co_varnames[: function.__code__.co_argcount]] == names
    ):
        return function
    return lambda *values: function(**dict(zip(names, values, strict=True)))


def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


class LastDerivative(torch.autograd.Function):
    """Ties gradients to the tensors that they came from, so that differentiating them again raises an error."""

    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Sequence[Any]], *sources: Any) -> tuple[Any, ...]:
        ctx.op_name = name
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(f"`{ctx.op_name}` has no second derivative: its backward cannot be differentiated")


def _check_forward(name: str, signature: inspect.Signature, outputs: int, results: int) -> None:
    if any(param.kind is not param.POSITIONAL_OR_KEYWORD for param in signature.parameters.values()):
        raise ValueError(f"the forward of `{name}` may have only plain parameters, with no `*` or `/`")
    for param in signature.parameters.values():
        if param.annotation not in _TENSOR_TYPES and "Tensor" in str(param.annotation):
            raise ValueError(
                f"`{param.name}` of `{name}` holds tensors, and must be annotated `list[Tensor]`"
            )
    returned = signature.return_annotation
    if (returned is None and not results) or (returned in _LIST_TYPES and outputs == results == 1):
        return
    kinds = typing.get_args(returned) if typing.get_origin(returned) is tuple else (returned,)
    if not outputs or kinds != (torch.Tensor,) * results or (results == 1 and returned is not torch.Tensor):
        raise ValueError(
            f"the forward of `{name}` must be annotated to return a Tensor, or a tuple of several: "
            f"one for each name in `outputs` and `intermediates`, which makes {results}"
        )
