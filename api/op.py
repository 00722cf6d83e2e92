"""`Op`: host functions that launch kernels, as one differentiable torch function."""

from __future__ import annotations

import functools
import importlib
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

try:
    import torch
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        "`teenyc.Op` needs PyTorch: pip install 'teenyc[torch]'", name="torch"
    ) from missing

from .ir.errors import LaunchError, TeenycError
from .pytorch.derivative import Derivative, has_lists
from .pytorch.list_derivative import ListDerivative
from .pytorch.operators import Operator, composite_operator, tensors_in
from .pytorch.watchers import (
    has_tangents,
    is_captured,
    is_ordinary,
    is_transformed,
    needs_dispatcher,
    profiled,
)
from .runtime.torch_private import any_requires_grad, direct_apply, dual_level, is_profiled

if TYPE_CHECKING:
    from .pytorch.recording import RecordedForward

_BY_NAME: dict[str, Op] = {}
_ONE_OUTPUT = ("output",)


class Op:
    """A torch function that works under autograd, `torch.compile` and CUDA graphs.

    `forward` has type annotations, and returns new tensors: the `outputs`, then the `intermediates`.
    `backward` names what it needs: `grad_NAME` for an output, any of forward's parameters and results, and
    `needs_grad`. It returns a gradient for each of forward's tensor parameters. With `backward="auto"`, teenyc
    derives the backward pass of each kernel that `forward` launches, and torch differentiates the rest.

    A parameter may be a `list[Tensor]`, whose gradient is a list, and so may the one result. An Op that writes to
    the parameters that `mutates` names has no backward, and may return None.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., Any],
        backward: Callable[..., Any] | Literal["auto"] | None = None,
        *,
        outputs: Sequence[str] = _ONE_OUTPUT,
        intermediates: Sequence[str] = (),
        mutates: Sequence[str] = (),
    ) -> None:
        if name.count("::") != 1:
            raise ValueError(f"an Op's name has the form `namespace::name`, not {name!r}")
        if isinstance(backward, str) and backward != "auto":
            raise ValueError(f'the backward of `{name}` is a function or "auto", not {backward!r}')
        self._signature = signature = inspect.signature(forward, eval_str=True)
        if unknown := [each for each in mutates if each not in signature.parameters]:
            raise ValueError(f"`{name}` mutates `{unknown[0]}`, which is no parameter of its forward")
        if mutates and backward:
            raise ValueError(f"`{name}` mutates its arguments, so it cannot have a backward")
        outputs = () if mutates and signature.return_annotation is None else outputs
        self._returns_tuple = typing.get_origin(signature.return_annotation) is tuple
        self._recorded = _recorded(name, forward) if backward == "auto" else None
        # A derived backward never names the outputs, so the user need not either.
        if self._recorded and self._returns_tuple and outputs is _ONE_OUTPUT:
            count = len(typing.get_args(signature.return_annotation)) - len(intermediates)
            outputs = [f"output {place}" for place in range(count)]
        self._name, self._forward, self._outputs = name, forward, len(outputs)
        self._mutates = bool(mutates)
        self._needs_operator = bool(mutates) or has_lists(signature)
        self._arity = -1 if self._needs_operator or self._recorded else len(signature.parameters)
        """The number of positional arguments that a call needs for the fast path, or -1 if there is none."""
        kind = ListDerivative if has_lists(signature) else Derivative
        by_hand = None if isinstance(backward, str) else backward
        self._derivative = derivative = kind(name, signature, by_hand, outputs, intermediates)
        self._function = _function_of(name, forward, derivative)
        self._apply = direct_apply(self._function)

        self.operator = self._define_operator(mutates)
        """What torch's modes and tracers see. It returns the intermediates too."""
        self.__doc__ = forward.__doc__
        if name in _BY_NAME:
            _BY_NAME[name]._derivative.is_replaced = True
        _BY_NAME[name] = self

    def _define_operator(self, mutates: Sequence[str]) -> Any:
        name, forward, derivative = self._name, self._forward, self._derivative
        if self._recorded:
            return composite_operator(name, self._signature, self._recorded)
        operator = Operator(name, self._signature, forward, forward, derivative.lasting, mutates)
        if not mutates:
            operator.definition.register_autograd(
                derivative.through_operator, setup_context=derivative.save_in_operator
            )
        return operator.overload

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if keywords or len(args) != self._arity or not is_ordinary(args):
            results = self._in_general(args, keywords)
        elif torch.is_grad_enabled() and any_requires_grad(*args):
            results = self._apply(*args)
        else:
            results = self._forward(*args)
        if not self._returns_tuple:
            return results
        return results[0] if self._outputs == 1 else tuple(results[: self._outputs])

    def _in_general(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        if self._recorded:
            return self._with_recording(self._recorded, args, keywords)
        if self._needs_operator:
            return self._with_lists_or_writes(args, keywords)
        if torch.compiler.is_compiling():
            return self._traced(*args, **keywords)
        if keywords or len(args) != self._arity:
            bound = self._signature.bind(*args, **keywords)
            bound.apply_defaults()
            args = bound.args
        is_recorded = torch.is_grad_enabled() and any_requires_grad(*args)
        # Go through autograd if there may be tangents, which would otherwise be dropped in silence.
        run = self._function.apply if is_recorded or dual_level() >= 0 else self._forward
        try:
            if needs_dispatcher(args):
                return self._dispatched(run, args)
            if is_profiled():
                return profiled(self._name, args, functools.partial(run, *args))
            return run(*args)
        except (RuntimeError, LaunchError) as failure:
            if any(map(is_transformed, args)):
                message = f"`{self._name}` does not work under the transforms of `torch.func`"
                raise RuntimeError(message) from failure
            raise

    def _with_recording(
        self, recorded: RecordedForward, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        if is_captured():
            return self._traced(*args, **keywords)
        if torch.compiler.is_dynamo_compiling():
            return recorded.in_graph(args, keywords)
        if not torch.is_grad_enabled() and not keywords and not self._needs_operator and is_ordinary(args):
            return self._forward(*args)
        if is_profiled():
            return profiled(self._name, args, functools.partial(recorded, *args, **keywords))
        return recorded(*args, **keywords)

    def _with_lists_or_writes(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        given = [*args, *keywords.values()]
        is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(given))
        if is_recorded and self._mutates:
            raise RuntimeError(
                f"`{self._name}` mutates its arguments, and has no backward: call it under `no_grad`"
            )
        if not torch.compiler.is_compiling():
            if not is_recorded and is_ordinary(tensors_in(given)):
                return self._forward(*args, **keywords)
            if has_tangents(given):
                raise RuntimeError(f"`{self._name}` has no forward-mode derivative")
        return self._traced(*args, **keywords)

    def _traced(self, /, *args: Any, **keywords: Any) -> Any:
        if self._derivative.is_replaced:
            raise RuntimeError(f"a later Op took the name `{self._name}`, so this one cannot be traced")
        return self.operator(*args, **keywords)

    def _dispatched(self, plainly: Callable[..., Any], args: Sequence[Any]) -> Any:
        # The operator would drop a tangent, and `plainly` refuses it.
        if has_tangents(args) or (self._derivative.is_replaced and not is_captured()):
            return plainly(*args)
        return self._traced(*args)

    def __repr__(self) -> str:
        return f"<teenyc Op {self._name}>"

    def __copy__(self) -> Op:
        return self

    def __deepcopy__(self, memo: object) -> Op:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the Op by its name, as a function is pickled."""
        return _named, (self._name, getattr(self._forward, "__module__", None) or __name__)


def _recorded(name: str, forward: Callable[..., Any]) -> RecordedForward:
    from .pytorch.recording import RecordedForward  # It imports Dynamo, which takes a second.

    return RecordedForward(name, forward)


def _named(name: str, module: str) -> Op:
    if name not in _BY_NAME:
        importlib.import_module(module)
    if name not in _BY_NAME:
        raise TeenycError(f"this pickle holds the Op `{name}`: define it before loading")
    return _BY_NAME[name]


def _function_of(name: str, run: Callable[..., Any], derivative: Derivative) -> Any:
    """An autograd function for calls that skip torch's dispatcher, which costs as much as several launches."""

    def forward(ctx: Any, *args: Any) -> Any:
        results = run(*args)
        derivative.save(ctx, args, results)
        return results

    def jvp(ctx: Any, *tangents: torch.Tensor | None) -> None:
        raise RuntimeError(f"`{name}` has no forward-mode derivative")

    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        return derivative.after_plain_forward(ctx, grads)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward), "jvp": staticmethod(jvp)}
    return type(name.partition("::")[2], (torch.autograd.Function,), methods)
