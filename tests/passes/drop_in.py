"""Runs the function that teenygrad would get on the CPU executor."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from teenyc.driver import foreign_host
from teenyc.executor.buffers import Buffer
from teenyc.executor.run import run
from teenyc.ir import expr
from teenyc.passes.shared import dealing_costs
from tests.buffers import element_strides


def dealing_small_launches():
    """While this lasts, every launch counts as large, and four programs are enough for some to be spare."""

    def deal_for(indices, *, eager, usual=dealing_costs.deal_for):
        return usual(indices, eager=True)

    return mock.patch.object(dealing_costs, "deal_for", deal_for)


def run_as_drop_in(function, grid, *arguments):
    """With the sanitizer, since programs run in lockstep, which could hide a race between two workers."""

    def passed(param, value):
        if not isinstance(value, np.ndarray):
            return value
        extent = 1 + sum((n - 1) * step for n, step in zip(value.shape, element_strides(value), strict=True))
        return Buffer(param.name, value.ctypes.data, param.dtype, 0, extent)

    run(function, (*grid, 1, 1)[:3], list(map(passed, function.params, arguments)), sanitize=True)


class Rungs:
    """Those that were last joined into one function."""

    def taken(self, grid, *arguments):
        """The plan whose guard the launch meets first, going by the host's own arithmetic."""
        leaves = {expr.grid(axis): size for axis, size in enumerate((*grid, 1, 1)[:3])} | {expr.SM_COUNT: 132}
        for param, value in zip(self.source.params, arguments, strict=True):
            is_array = isinstance(value, np.ndarray)
            leaves[(expr.address if is_array else expr.arg)(param.name)] = (
                value.ctypes.data if is_array else value
            )
        tried = [*self.reshaped, *self.own] if expr.holds(self.deal.is_large, leaves) else self.own
        return next(each.plan for each in tried if each.plan.admits(leaves))


@contextmanager
def watching_rungs():
    rungs = Rungs()

    def noted(source, reshaped, own, deal, sms, joined=foreign_host.joined):
        rungs.source, rungs.reshaped, rungs.own, rungs.deal = source, reshaped, own, deal
        return joined(source, reshaped, own, deal, sms)

    with mock.patch.object(foreign_host, "joined", noted):
        yield rungs
