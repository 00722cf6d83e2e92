"""Finds the launches that an Op's `forward` makes where its recording cannot follow.

Autograd would take their results for constants, so `backward="auto"` refuses them.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType

import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..runtime.torch_private import base_of

_HAVE_OWN_BACKWARD = ("teenyc.op", "teenyc.pytorch", "teenyc.nn", "torch.autograd.function")


def is_checkpointed(frame: FrameType | None) -> bool:
    """Whether the code in `frame` was called by a checkpoint, with no Op, layer or autograd function between them.

    A checkpoint runs that code again in the backward pass, after the recording has ended.
    """
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module == torch.utils.checkpoint.__name__:
            return True
        if module.startswith(_HAVE_OWN_BACKWARD):
            return False
        frame = frame.f_back
    return False


def any_derives_from(tensors: Sequence[Tensor], sources: Sequence[Tensor]) -> bool:
    """Whether one of `tensors` is a view of one of `sources`, or autograd knows that it was computed from one."""
    if {id(base_of(each)) for each in tensors} & {id(base_of(each)) for each in sources}:
        return True
    targets = {get_gradient_edge(each).node for each in sources if each.requires_grad}
    pending = [each.grad_fn for each in tensors if each.grad_fn]
    seen = set(pending)
    while pending:
        if (node := pending.pop()) in targets:
            return True
        earlier = {each for each, _ in node.next_functions if each} - seen
        seen |= earlier
        pending += earlier
    return False
