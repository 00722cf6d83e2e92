"""Finds which buffers of a launch have gradients, and the derived kernel that computes those gradients."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..ir.errors import TeenycError
from ..ir.plans import Contract
from ..runtime.arguments import Config, spellings
from ..runtime.kernel import Kernel
from ..runtime.traced import const_alternatives, contracts_of


class Backward(NamedTuple):
    """A derived kernel, and what its launch needs. Each buffer is named by its Python keyword."""

    kernel: Kernel
    needed: Collection[str]
    """The forward kernel's buffers that the derived kernel reads."""
    helpful: Collection[str]
    """Outputs that the derived kernel reads if it gets them, and otherwise recomputes."""
    present: Mapping[str, torch.dtype]
    """Buffers that are not read, but need a stand-in, since None would select another instance or branch."""
    input_gradients: Mapping[str, str]
    output_gradients: Mapping[str, str]
    """Both map a buffer to its gradient's keyword. A package's kernel may have more gradients than are wanted."""
    overwrites: bool
    choices: Sequence[Mapping[str, Any]]
    """The sets of consts that tuning may choose for the derived kernel."""


class Roles(NamedTuple):
    read: Sequence[str]
    written: Sequence[str]
    inputs: Sequence[str]
    """The buffers that need a gradient. For one that is also written, this is the gradient of its old contents."""
    outputs: Sequence[str]
    backward: Backward | None = None
    refusals: Mapping[str, TeenycError] = {}
    """Why an output cannot be differentiated. The error is raised only if a gradient reaches that output."""


class Buffers:
    """A kernel's pointer parameters, and their roles in each kind of launch so far."""

    def __init__(self, kernel: Kernel) -> None:
        signature, spelled = kernel._signature, spellings(kernel._signature)
        self.names = [spelled[param.name] for param in signature.params if param.is_pointer]
        self.lists = [spelled[param.name] for param in signature.params if param.is_pointer and param.is_list]
        self._consts = [spelled[const.name] for const in signature.consts]
        self._roles: dict[Hashable, Roles] = {}

    def roles(self, kernel: Kernel, named: Mapping[str, Any]) -> Roles:
        buffers = {name: named[name] for name in self.names}
        for name in self.lists:
            buffers[name] = next(iter(named[name]), None)
        is_recorded = torch.is_grad_enabled()
        wanted = [
            name for name, each in buffers.items() if is_recorded and getattr(each, "requires_grad", False)
        ]
        consts = {name: _plain(named[name]) for name in self._consts if name in named}
        key = (*[getattr(each, "dtype", None) for each in buffers.values()], *wanted, *consts.items())
        if (found := self._roles.get(key)) is None:
            found = self._roles[key] = _roles(kernel, buffers, consts, wanted)
        return found


_KNOWN: weakref.WeakKeyDictionary[Kernel, Buffers] = weakref.WeakKeyDictionary()


def buffers_of(kernel: Kernel) -> Buffers:
    return _KNOWN.get(kernel) or _KNOWN.setdefault(kernel, Buffers(kernel))


def _plain(const: Any) -> Any:
    """Makes a symbolic const concrete, which specialises torch's graph to its value."""
    if isinstance(const, torch.SymInt):
        return int(const)
    return bool(const) if isinstance(const, torch.SymBool) else const


def _contracts(
    kernel: Kernel, buffers: Mapping[str, Any], consts: Mapping[str, Any]
) -> dict[Config, Contract]:
    return contracts_of(kernel, {name: each for name, each in buffers.items() if each is not None}, consts)


def _given(kernel: Kernel, buffers: Mapping[str, Any], groups: Iterable[Iterable[str] | None]) -> list[str]:
    """The keywords of the buffers that are in some group, and are not None. A group of None means every buffer."""
    spelled = spellings(kernel._signature)
    names = {name for group in groups for name in (spelled if group is None else group)}
    return [
        keyword for name, keyword in spelled.items() if name in names and buffers.get(keyword) is not None
    ]


def _derived(kernel: Kernel, inputs: Sequence[str], outputs: Sequence[str]) -> Kernel:
    names = {keyword: name for name, keyword in spellings(kernel._signature).items()}
    inputs, outputs, overwrite = [names[each] for each in inputs], [names[each] for each in outputs], True
    if sole := kernel._code.sole_derivation():
        to, of = [*dict(sole.inputs)], [*dict(sole.outputs)]
        if {*inputs} <= {*to} and {*outputs} <= {*of}:
            inputs, outputs, overwrite = to, of, sole.overwrite
    return kernel.vjp(inputs=inputs, outputs=outputs, overwrite=overwrite)


def _roles(
    kernel: Kernel, buffers: Mapping[str, Any], consts: Mapping[str, Any], wanted: Sequence[str]
) -> Roles:
    contracts = _contracts(kernel, buffers, consts).values()
    read = _given(kernel, buffers, (each.read for each in contracts))
    written = _given(kernel, buffers, (each.written + each.exposed for each in contracts))
    inputs = [name for name in wanted if name in read or name in written]
    outputs = [name for name in written if "float" in str(buffers[name].dtype)]
    if not (inputs and outputs):
        return Roles(read, written, inputs, outputs)

    def derived_for(chosen: Sequence[str]) -> Backward | TeenycError:
        try:
            return _backward(kernel, inputs, chosen, buffers, consts)
        except TeenycError as refusal:
            return refusal.with_traceback(None)  # The traceback would keep the tensors alive.

    if isinstance(whole := derived_for(outputs), Backward):
        return Roles(read, written, inputs, outputs, whole)
    # The output at fault may be a statistic, which never gets a gradient.
    updated = [name for name in outputs if name in inputs]
    alone = {name: derived_for([*updated, name]) for name in outputs if name not in updated}
    refusals = {name: each for name, each in alone.items() if isinstance(each, TeenycError)}
    rest = [name for name in outputs if name not in refusals]
    if refusals and rest and isinstance(part := derived_for(rest), Backward):
        return Roles(read, written, inputs, outputs, part, refusals)
    return Roles(read, written, inputs, outputs, None, dict.fromkeys(outputs, whole) | refusals)


def _backward(
    kernel: Kernel,
    inputs: Sequence[str],
    outputs: Sequence[str],
    buffers: Mapping[str, Any],
    consts: Mapping[str, Any],
) -> Backward:
    derived = _derived(kernel, inputs, outputs)
    signature, spelled = derived._signature, spellings(derived._signature)
    assert signature.derivation
    contracts = _contracts(derived, buffers, consts)
    needed = _given(derived, buffers, (each.read for each in contracts.values()))
    reread = _given(derived, buffers, [derived._code.rereads(next(iter(contracts)))])
    helpful = [name for name in reread if name not in needed]
    params = {spelled[param.name]: param for param in signature.params}
    open_dtypes = {each.name for each in signature.dtypes} - {
        params[name].dtype for name in (*inputs, *needed)
    }
    present = {
        name: each.dtype
        for name, each in buffers.items()
        if isinstance(each, torch.Tensor)
        and name not in needed
        and (params[name].is_optional or params[name].dtype in open_dtypes)
    }
    to, of = (
        {spelled[buffer]: spelled[gradient] for buffer, gradient in pairs}
        for pairs in (signature.derivation.inputs, signature.derivation.outputs)
    )
    choices = [dict(each) | dict(consts) for each in const_alternatives(derived)]
    choices = [each for each in choices if len(each) == len(signature.consts)]
    return Backward(derived, needed, helpful, present, to, of, signature.derivation.overwrite, choices)
