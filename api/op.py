"""`Op`: host functions that launch kernels, as one differentiable torch function."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

try:
    import torch
    from torch.autograd import forward_ad
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        "`teenyc.Op` needs PyTorch: pip install 'teenyc[torch]'", name="torch"
    ) from missing

from .ir.errors import LaunchError
from .runtime.arrays import is_traced_by_make_fx

_NEEDS_GRAD = "needs_grad"
_TENSOR_TYPES = (torch.Tensor, torch.Tensor | None)
_Gradients = tuple[torch.Tensor | None, ...]


class Op:
    """A torch function that works under autograd, `torch.compile` and CUDA graphs.

    `forward` has type annotations, and returns new tensors: the `outputs`, then the `intermediates`.
    `backward` names what it needs: `grad_NAME` for an output, any of forward's parameters and results, and
    `needs_grad`. It returns a gradient for each of forward's tensor parameters.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        backward: Callable[..., Any] | None = None,
        *,
        outputs: Sequence[str] = ("output",),
        intermediates: Sequence[str] = (),
    ) -> None:
        if name.count("::") != 1:
            raise ValueError(f"an Op's name has the form `namespace::name`, not {name!r}")
        self._name, self._forward, self._outputs = name, forward, len(outputs)
        self._signature = inspect.signature(forward, eval_str=True)
        self._arity = len(self._signature.parameters)
        self._returns_tuple = self._signature.return_annotation is not torch.Tensor
        derivative = _Derivative(name, self._signature, backward, outputs, intermediates)
        self._function = _function_of(name, forward, derivative)

        defined = torch.library.custom_op(name, forward, mutates_args=())
        defined.register_fake(forward)
        defined.register_autograd(derivative.through_operator, setup_context=derivative.save)
        self.operator = _operator_named(name)
        """What `torch.compile` records. It returns the intermediates too."""
        self.__doc__ = forward.__doc__

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if _is_traced():
            results = self.operator(*args, **keywords)
        else:
            if keywords or len(args) != self._arity:
                bound = self._signature.bind(*args, **keywords)
                bound.apply_defaults()
                args = bound.args
            is_recorded = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
            # A tangent would be dropped in silence, were autograd not to see it.
            is_recorded = is_recorded or forward_ad._current_level >= 0
            try:
                results = self._function.apply(*args) if is_recorded else self._forward(*args)
            except (RuntimeError, LaunchError) as failure:
                if any(map(_is_transformed, args)):
                    message = f"`{self._name}` does not work under the transforms of `torch.func`"
                    raise RuntimeError(message) from failure
                raise
        if not self._returns_tuple:
            return results
        return results[0] if self._outputs == 1 else tuple(results[: self._outputs])

    def __repr__(self) -> str:
        return f"<teenyc Op {self._name}>"


def _is_traced() -> bool:
    """A tracer sees operators, and would miss a plain launch."""
    return torch.compiler.is_compiling() or is_traced_by_make_fx()


def _is_transformed(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(value)


def _operator_named(name: str) -> Any:
    namespace, _, local_name = name.partition("::")
    return getattr(getattr(torch.ops, namespace), local_name).default


def _function_of(name: str, run: Callable[..., Any], derivative: _Derivative) -> Any:
    """Eager calls go around the dispatcher, which would cost several launches' worth of time."""

    def forward(ctx: Any, *args: Any) -> Any:
        results = run(*args)
        derivative.save(ctx, args, results)
        return results

    def backward(ctx: Any, *grads: torch.Tensor | None) -> _Gradients:
        return derivative.through_operator(ctx, *grads) if _is_traced() else derivative.directly(ctx, *grads)

    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> None:
        raise RuntimeError(f"`{name}` has no forward-mode derivative")

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    return type(name.partition("::")[2], (torch.autograd.Function,), methods)


class _Derivative:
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
        self._name, self._backward = name, backward
        self._grads = [f"grad_{output}" for output in outputs]
        inputs = [(param.name, param.annotation) for param in signature.parameters.values()]
        values = inputs + [(result, torch.Tensor) for result in (*outputs, *intermediates)]
        types = dict(values) | dict.fromkeys(self._grads, torch.Tensor) | {_NEEDS_GRAD: list[bool]}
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
        kept = [(index, each, kind) for index, (each, kind) in enumerate(values) if each in self._wanted]
        self._tensors = {each: index for index, each, kind in kept if kind in _TENSOR_TYPES}
        self._settings = {each: index for index, each, kind in kept if kind not in _TENSOR_TYPES}
        self._wanted_grads = [(grad, index) for index, grad in enumerate(self._grads) if grad in self._wanted]
        self._wants_needs = _NEEDS_GRAD in self._wanted
        if backward:
            self._operator = self._define_operator(types)

    def _define_operator(self, types: Mapping[str, Any]) -> Any:
        def run(*args: Any) -> list[torch.Tensor]:
            named = dict(zip(names, args, strict=True))
            grads = self._gradients({name: named[name] for name in self._wanted}, named[_NEEDS_GRAD])
            return _unaliased([grad for grad in grads if grad is not None], args)

        names = list(dict.fromkeys([*self._wanted, _NEEDS_GRAD]))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [inspect.Parameter(each, kind, annotation=types[each]) for each in names],
            return_annotation=list[torch.Tensor],
        )
        torch.library.custom_op(f"{self._name}_backward", run, mutates_args=()).register_fake(run)
        return _operator_named(f"{self._name}_backward")

    # What follows runs at every step of training, where each comprehension or `zip` keyword shows in the time.

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        results = (output,) if isinstance(output, torch.Tensor) else output
        values = (*inputs, *results)
        ctx.set_materialize_grads(False)  # An intermediate would get a gradient of zeros.
        ctx.save_for_backward(*map(values.__getitem__, self._tensors.values()))
        if self._settings:
            ctx.settings = {name: values[index] for name, index in self._settings.items()}
        if len(self._grads) > 1:
            ctx.forms = [(result.shape, result.dtype, result.device) for result in results]

    def directly(self, ctx: Any, *grads: torch.Tensor | None) -> _Gradients:
        return self._differentiate(ctx, grads, self._gradients)

    def through_operator(self, ctx: Any, *grads: torch.Tensor | None) -> _Gradients:
        def gradients(named: Mapping[str, Any], needed: Sequence[bool]) -> list[torch.Tensor | None]:
            computed = iter(self._operator(**{**named, _NEEDS_GRAD: needed}))
            return [next(computed) if is_needed else None for is_needed in needed]

        return self._differentiate(ctx, grads, gradients)

    def _differentiate(
        self,
        ctx: Any,
        grads: Sequence[torch.Tensor | None],
        gradients: Callable[[Mapping[str, Any], Sequence[bool]], Sequence[torch.Tensor | None]],
    ) -> _Gradients:
        if self._backward is None:
            raise RuntimeError(f"`{self._name}` has no backward, so it cannot be differentiated")
        needs = ctx.needs_input_grad
        results: list[torch.Tensor | None] = [None] * len(needs)
        if grads[0] is None and all(grad is None for grad in grads[: len(self._grads)]):
            return (*results,)
        # The dispatcher leaves out trailing arguments that have their defaults.
        needed = [index < len(needs) and needs[index] for index in self._inputs]
        named: dict[str, Any] = dict(ctx.settings) if self._settings else {}
        for name, tensor in zip(self._tensors, ctx.saved_tensors):  # noqa: B905
            named[name] = tensor
        for name, index in self._wanted_grads:
            named[name] = _zeros(*ctx.forms[index]) if grads[index] is None else grads[index]
        if self._wants_needs:
            named[_NEEDS_GRAD] = needed
        if torch.is_grad_enabled():
            run, sources = functools.partial(gradients, named, needed), [*grads, *named.values()]
            found = _LastDerivative.apply(self._name, run, *sources)  # type: ignore[no-untyped-call]
        else:
            found = gradients(named, needed)
        for index, grad in zip(self._inputs, found):  # noqa: B905
            if grad is not None:
                results[index] = grad
        return (*results,)

    def _gradients(self, named: Mapping[str, Any], needed: Sequence[bool]) -> list[torch.Tensor | None]:
        """One for each tensor parameter, and None exactly where none is needed."""
        assert self._backward
        returned = self._backward(**named)
        grads = [*returned] if isinstance(returned, (tuple, list)) else [returned]
        if len(grads) != len(needed):
            raise RuntimeError(
                f"the backward of `{self._name}` returned {len(grads)} gradients, "
                f"not one for each of {', '.join(self._inputs.values())}"
            )
        for position, name in enumerate(self._inputs.values()):
            if not needed[position]:
                grads[position] = None
            elif grads[position] is None:
                raise RuntimeError(
                    f"the backward of `{self._name}` returned None for `{name}`, which needs a gradient"
                )
        return grads


def _zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


class _LastDerivative(torch.autograd.Function):
    """Gradients that depend on the tensors they came from, so that differentiating them cannot pass silently."""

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
            raise ValueError(f"`{param.name}` of `{name}` is a list of tensors: pass each by itself")
    returned = signature.return_annotation
    kinds = typing.get_args(returned) if typing.get_origin(returned) is tuple else (returned,)
    if not outputs or kinds != (torch.Tensor,) * results or (results == 1 and returned is not torch.Tensor):
        raise ValueError(
            f"the forward of `{name}` must be annotated to return a Tensor, or a tuple of several: "
            f"one for each name in `outputs` and `intermediates`, which makes {results}"
        )


def _unaliased(results: Sequence[torch.Tensor], args: Sequence[Any]) -> list[torch.Tensor]:
    """An operator's results may share memory with neither its arguments nor each other."""
    seen = [arg for arg in args if isinstance(arg, torch.Tensor)]
    first = len(seen)
    for result in results:
        is_shared = any(torch._C._is_alias_of(result, other) for other in seen)  # type: ignore[attr-defined]
        seen.append(result.clone() if is_shared else result)
    return seen[first:]
