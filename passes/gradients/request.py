"""Which gradients one launch of a derived kernel has to compute."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

from ...ir import expr
from ...ir.analysis.dependence import disjoint
from ...ir.expr import Expr
from ...ir.nodes import Function, Value
from ..shared.context import Context
from ..shared.facts import Fact
from .totals import Place


@dataclass
class Request:
    context: Context
    inputs: dict[Value, Place]
    """Each input buffer with its gradient, without those that the caller is known to pass as None."""
    outputs: dict[Value, Place]
    overwrite: bool

    @staticmethod
    def of(function: Function, context: Context) -> Request:
        derivation, params = function.derivation, {param.name: param for param in function.params}
        assert derivation
        inputs, outputs = (
            {
                params[buffer]: Place.of(context, params[gradient])
                for buffer, gradient in pairs
                if not context.assume(Fact.OPTION, expr.equal(expr.extent(gradient), 0))
            }
            for pairs in (derivation.inputs, derivation.outputs)
        )
        return Request(context, inputs, outputs, derivation.overwrite)

    @cached_property
    def _apart(self) -> Expr:
        pairs = itertools.combinations(self.inputs.values(), 2)
        return expr.all_of(*(disjoint(a.buffer, b.buffer) for a, b in pairs))

    def has_own_gradients(self) -> bool:
        """Whether no two inputs' gradients overlap, as they do where one tensor is passed twice."""
        return self.context.assume(Fact.APART, self._apart)

    def can_read(self, written: Value) -> bool:
        """Whether the caller has passed that output of the forward kernel, which it need not do."""
        is_intact = (disjoint(written, gradient.buffer) for gradient in self.inputs.values())
        is_given = self.context.assume(Fact.OPTION, expr.at_most(1, expr.extent(written.name)))
        return is_given and self.context.assume(Fact.APART, *is_intact)

    def is_filled(self, gradient: Place, distinct_elements: Expr) -> bool:
        """Whether writing that many elements leaves none of the gradient to be zeroed."""
        return self.context.assume(Fact.RANGE, expr.equal(distinct_elements, gradient.span.size))
