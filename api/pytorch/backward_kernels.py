"""For one kind of launch: which of its buffers have gradients, and the derived kernel that works those out."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..ir.errors import TeenycError
from ..runtime.arguments import spellings
from ..runtime.kernel import Kernel
from ..runtime.traced import const_alternatives, contracts_of


class Backward(NamedTuple):
    """Buffers go by their keywords."""

    kernel: Kernel
    needed: Collection[str]
    """The forward kernel's buffers that it reads."""
    present: Mapping[str, torch.dtype]
    """Buffers that it does not read, but for which None would choose another instance or another branch."""
    input_gradients: Mapping[str, str]
    output_gradients: Mapping[str, str]
    """The keyword of each buffer's gradient. A package's kernel may have more than are wanted."""
    overwrites: bool
    choices: Sequence[Mapping[str, Any]]
    """The consts that tuning may give it."""


class Roles(NamedTuple):
    read: Sequence[str]
    written: Sequence[str]
    inputs: Sequence[str]
    """Those that need a gradient. Of one that is also written, that is the gradient of what it held before."""
    outputs: Sequence[str]
    backward: Backward | None = None
    refusals: Mapping[str, TeenycError] = {}
    """By output. Each is raised only if a gradient arrives there."""


class KnownKernel:
    """Remembers the roles for each kind of launch of one kernel."""

    def __init__(self, kernel: Kernel) -> None:
        signature, spelled = kernel._signature, spellings(kernel._signature)
        self.buffers = [spelled[param.name] for param in signature.params if param.is_pointer]
        self.lists = [spelled[param.name] for param in signature.params if param.is_pointer and param.is_list]
        self.consts = [spelled[const.name] for const in signature.consts]
        self._roles: dict[Hashable, Roles] = {}

    def roles(self, kernel: Kernel, named: Mapping[str, Any]) -> Roles:
        buffers = {name: named[name] for name in self.buffers}
        for name in self.lists:
            buffers[name] = next(iter(named[name]), None)
        is_recorded = torch.is_grad_enabled()
        wanted = [
            name for name, each in buffers.items() if is_recorded and getattr(each, "requires_grad", False)
        ]
        consts = {name: _plain(named[name]) for name in self.consts if name in named}
        key = (*[getattr(each, "dtype", None) for each in buffers.values()], *wanted, *consts.items())
        if (found := self._roles.get(key)) is None:
            found = self._roles[key] = _roles(kernel, buffers, consts, wanted)
        return found


_KNOWN: weakref.WeakKeyDictionary[Kernel, KnownKernel] = weakref.WeakKeyDictionary()


def known(kernel: Kernel) -> KnownKernel:
    return _KNOWN.get(kernel) or _KNOWN.setdefault(kernel, KnownKernel(kernel))


def _plain(const: Any) -> Any:
    """A graph is specialised to a const."""
    return (
        int(const)
        if isinstance(const, torch.SymInt)
        else bool(const)
        if isinstance(const, torch.SymBool)
        else const
    )


def _accesses(kernel: Kernel, buffers: Mapping[str, Any], consts: Mapping[str, Any]) -> list[list[str]]:
    """The buffers that any candidate reads, and those that any writes."""
    spelled = spellings(kernel._signature)
    contracts = contracts_of(
        kernel, {name: each for name, each in buffers.items() if each is not None}, consts
    )
    read = {name for each in contracts for name in (spelled if each.read is None else each.read)}
    written = {name for each in contracts for name in each.written}
    return [
        [keyword for name, keyword in spelled.items() if name in names and buffers.get(keyword) is not None]
        for names in (read, written)
    ]


def _roles(
    kernel: Kernel, buffers: Mapping[str, Any], consts: Mapping[str, Any], wanted: Sequence[str]
) -> Roles:
    read, written = _accesses(kernel, buffers, consts)
    inputs = [name for name in wanted if name in read or name in written]
    outputs = [name for name in written if "float" in str(buffers[name].dtype)]
    if not (inputs and outputs):
        return Roles(read, written, inputs, outputs)

    def derived_for(chosen: Sequence[str]) -> Backward | TeenycError:
        try:
            return _backward(kernel, inputs, chosen, buffers, consts)
        except TeenycError as refusal:
            return refusal.with_traceback(None)  # Its frames hold the tensors.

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
    names = {keyword: name for name, keyword in spellings(kernel._signature).items()}
    derived = kernel.vjp(
        inputs=[names[each] for each in inputs], outputs=[names[each] for each in outputs], overwrite=True
    )
    signature, spelled = derived._signature, spellings(derived._signature)
    assert signature.derivation
    needed, _ = _accesses(derived, buffers, consts)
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
    return Backward(derived, needed, present, to, of, signature.derivation.overwrite, choices)
