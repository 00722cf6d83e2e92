"""Records a launch while torch traces, as a call of the operator `teenyc::launch` that declares what it writes."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..ir.errors import LaunchError, TeenycError
from ..ir.lists import member_name, parameter_of
from ..ir.plans import Contract
from .arguments import Config, config_of, fixed_settings, name_arguments, spellings
from .arrays import dtype_named
from .code import INTERCEPTOR, KERNELS, Traceable
from .lists import among, checked_list
from .torch_private import FunctionalTensor, base_of, share_storage

_in_graphs: dict[str, Traceable] = {}
"""Keeps a kernel alive for the graphs that name it."""


def launch_traced(token: str, grid: Any, /, *args: Any, **keywords: Any) -> None:
    """Records a launch. Dynamo traces this function itself, so a grid function may be any that Dynamo can trace."""
    grids = [] if grid is None else [grid]
    if callable(grid):
        given = {**dict(zip(_parameter_names(token), args)), **keywords}  # noqa: B905
        grids = []
        for consts in _const_alternatives(token):
            named = {**dict(consts), **given}
            grids.append(grid(named) if all(name in named for name in _const_names(token)) else 0)
    _record(token, grids, args, keywords)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _parameter_names(token: str) -> tuple[str, ...]:
    signature = KERNELS[token]._signature
    return tuple(spellings(signature)[param.name] for param in signature.params)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _const_names(token: str) -> tuple[str, ...]:
    signature = KERNELS[token]._signature
    return tuple(spellings(signature)[const.name] for const in signature.consts)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _const_alternatives(token: str) -> tuple[tuple[tuple[str, Any], ...], ...]:
    return const_alternatives(KERNELS[token])


def const_alternatives(kernel: Traceable) -> tuple[tuple[tuple[str, Any], ...], ...]:
    """The consts that tuning may choose, with the defaults. Each gets a grid, since the choice comes later."""
    defaults = {spellings(kernel._signature)[const.name]: const.default for const in kernel._signature.consts}
    alternatives = (
        tuple(
            (name, value)
            for name, default in defaults.items()
            if (value := each.get(name, default)) is not None
        )
        for each in kernel._candidates
    )
    return tuple(dict.fromkeys(alternatives))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _record(token: str, grids: Sequence[Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> None:
    """Runs as plain Python, on fake tensors and symbolic sizes."""
    kernel = _in_graphs[token] = KERNELS[token]
    named = name_arguments(kernel._signature, args, keywords)
    if named.get("stream") is not None:
        raise LaunchError("a traced launch runs on torch's current stream, and takes no `stream`")
    params = dict(zip(_parameter_names(token), kernel._signature.params, strict=True))
    # Each item of a list goes as an argument of its own.
    lengths = {name: len(checked_list(name, named[name])) for name in params if params[name].is_list}
    for name in lengths:
        named |= {member_name(name, index): item for index, item in enumerate(named.pop(name))}
    tensors = {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}
    sizes = {
        name: value
        for name, value in named.items()
        if isinstance(value, torch.SymInt) and parameter_of(name) in params
    }
    constants = {
        name: _concrete(name, value)
        for name, value in named.items()
        if name not in tensors and name not in sizes
    }
    scalars = [name for name, param in params.items() if not param.is_pointer]
    if lacking := among(tensors, scalars):
        raise LaunchError(f"`{lacking[0]}` takes a number, but was given a tensor")

    # Functionalisation keeps two views of one tensor aliased only if it takes both to be written.
    contracts, spelled = contracts_of(kernel, tensors, constants), spellings(kernel._signature)
    stored_to = {spelled[name] for contract in contracts.values() for name in contract.written}
    bases = [base_of(tensors[name]) for name in among(tensors, stored_to)]
    identities = set(map(id, bases))
    written = {name: t for name, t in tensors.items() if id(base_of(t)) in identities}
    read = {name: tensor for name, tensor in tensors.items() if name not in written}
    _check_aliases(written, tensors)
    axes = [list(grid) if isinstance(grid, tuple | list) else [grid] for grid in grids]
    stops_gradient = (
        torch.is_grad_enabled()
        and any(tensor.requires_grad for tensor in tensors.values())
        and any(base.is_floating_point() for base in bases)
    )
    if stops_gradient:
        _refuse_if_recorded(kernel)
    ranks = [len(grid) for grid in axes]
    recipe = [token, constants, [*read, *written, *sizes], ranks, lengths, stops_gradient]
    torch.ops.teenyc.launch(
        json.dumps(recipe),
        list(read.values()),
        list(map(_with_computed_offset, written.values())),
        [*sizes.values(), *(size for grid in axes for size in grid)],
    )


def _refuse_if_recorded(kernel: Traceable) -> None:
    """A traced launch has no backward pass. It is checked when it runs too, since a graph can be traced beforehand."""
    if INTERCEPTOR.get(None):
        raise RuntimeError(
            f'`backward="auto"` cannot differentiate the launch of `{kernel._signature.name}`: it is in a function '
            "that is compiled inside the Op. Compile the code that calls the Op instead"
        )


def _with_computed_offset(tensor: torch.Tensor) -> torch.Tensor:
    """Inductor can take a written view's symbolic offset to be 0. It gets the result of any arithmetic right."""
    if base_of(tensor) is tensor or not isinstance(offset := tensor.storage_offset(), torch.SymInt):
        return tensor
    return tensor.as_strided(tensor.shape, tensor.stride(), offset + 0)


def _check_aliases(written: Mapping[str, torch.Tensor], tensors: Mapping[str, torch.Tensor]) -> None:
    """Refuses overlapping tensors with different bases.

    Functionalisation may copy each base, and the kernel would no longer see the overlap.
    """

    def byte_range(tensor: torch.Tensor) -> tuple[Any, Any]:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        first = tensor.storage_offset()
        return first * tensor.itemsize, (first + last + 1) * tensor.itemsize

    for (name, tensor), (other_name, other) in itertools.product(written.items(), tensors.items()):
        if not isinstance(tensor, FunctionalTensor) or base_of(tensor) is base_of(other):
            continue
        if share_storage(tensor, other):
            (start, end), (other_start, other_end) = byte_range(tensor), byte_range(other)
            if start < other_end and other_start < end:
                raise LaunchError(
                    f"`{name}` is written and overlaps `{other_name}`, but `torch.compile` cannot follow an alias "
                    "made by `detach` or by a view as another dtype: pass plain views of one tensor"
                )


def _concrete(name: str, value: Any) -> Any:
    """The value as a plain Python number. For a symbolic one, that specialises the graph to it."""
    kinds: dict[Any, Any] = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
    for symbolic, plain in kinds.items():
        if isinstance(value, symbolic | plain):
            return plain(value)
    if value is not None:
        raise LaunchError(f"a traced launch takes tensors and Python numbers, and `{name}` is neither")
    return None


def contracts_of(
    kernel: Traceable, tensors: Mapping[str, torch.Tensor], constants: Mapping[str, Any]
) -> dict[Config, Contract]:
    """The contracts of the tuning candidates that can be compiled."""
    signature, spelled = kernel._signature, spellings(kernel._signature)
    samples = {parameter_of(name): tensor for name, tensor in tensors.items()}
    pointees = {
        name: dtype_named(name, str(samples[keyword].dtype))
        for name, keyword in spelled.items()
        if keyword in samples
    }
    fixed = fixed_settings(signature, pointees, constants, kernel._tuned)
    contracts, failures = {}, []
    for candidate in kernel._candidates:
        try:
            config = config_of(signature, {**candidate, **fixed})
            contracts[config] = kernel._code.contract(config)
        except TeenycError as failure:
            failures.append(failure)
    if not contracts:
        raise failures[0]
    return contracts


@functools.lru_cache(maxsize=4096)
def _launcher(recipe: str) -> Callable[[Sequence[Any]], None]:
    """The function that runs a traced launch. It takes the operator's tensors, then its integers."""
    token, constants, names, ranks, lengths, stops_gradient = json.loads(recipe)
    if token not in _in_graphs:
        raise LaunchError(f"this graph launches `{token}`, which was traced in another process")
    kernel, start, grids = _in_graphs[token], len(names), []
    for rank in ranks:
        grids.append(slice(start, start := start + rank))
    lists = {name: [member_name(name, index) for index in range(count)] for name, count in lengths.items()}
    alternatives = [
        {name: value for name, value in consts if name not in constants}
        for consts in _const_alternatives(token)
    ]

    def launch(values: Sequence[Any]) -> None:
        def grid_of_candidate(named: Mapping[str, Any]) -> Any:
            matches = (where for consts, where in by_detail if consts.items() <= named.items())
            return values[next(matches)]

        if stops_gradient:
            _refuse_if_recorded(kernel)
        grid = grid_of_candidate if len(grids) > 1 else values[grids[0]] if grids else None
        named = dict(zip(names, values, strict=False), **constants)
        for name, items in lists.items():
            named[name] = [*map(named.pop, items)]
        kernel[grid](**named)

    # Try the most specific first. An alternative that leaves a const open has no grid, and would match any value of
    # it.
    by_detail = sorted(zip(alternatives, grids, strict=False), key=lambda pair: -len(pair[0]))
    return launch


def _launch(recipe: str, read: list[torch.Tensor], written: list[torch.Tensor], sizes: list[int]) -> None:
    _launcher(recipe)((*read, *written, *sizes))


_library = torch.library.Library("teenyc", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "launch(str recipe, Tensor[] read, Tensor(a!)[] written, SymInt[] sizes) -> ()",
    # The kernel was handed the strides that it saw while tracing.
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
_library.impl("launch", _launch, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("teenyc::launch", lambda recipe, read, written, sizes: None, lib=_library)
