"""Small kernels, and what the passes made of them."""

import numpy as np

from teenyc.driver import Job
from teenyc.frontend.module import parse_module
from teenyc.ir import expr
from teenyc.ir.options import Options
from teenyc.library import loads_with
from teenyc.passes.shared.facts import judge_by_launch

OWN_TILES = frozenset({"schedule_formulas"})
"""Disabled, for the passes that serve kernels which cannot be raised."""


def source(parameters, body):
    """`x: *f32` is short for a pointer."""
    parameters = ", ".join(
        f"{name}: T::Pointer<{type_[1:]}>" if type_.startswith("*") else f"{name}: {type_}"
        for name, type_ in (parameter.split(": ") for parameter in parameters.split(", "))
    )
    return f"#[kernel]\nfn k<T: Triton>({parameters}) {{\n{body}\n}}\n"


def kernel(text, **options):
    """With `eager`, the default here, every legal rewrite fires even on a small launch."""
    return loads_with(text, Options(**{"eager": True} | options)).k


def fired(launched):
    """The passes that changed the latest variant."""
    return set(launched._variants()[-1].plan.passes)


def ir_of(launched):
    return "\n".join(step.ir for step in launched._variants()[-1].plan.steps)


def function_of(text, **bindings):
    module = parse_module(text)
    return module.instantiate(module.kernels[0], bindings)


def leaves_for(function, grid, **scalars):
    """A launch on an H100 with large, aligned and separate buffers."""
    leaves = {expr.grid(axis): size for axis, size in enumerate((*grid, 1, 1)[:3])} | {expr.SM_COUNT: 132}
    for index, param in enumerate(param for param in function.params if param.type.is_pointer):
        leaves |= {expr.address(param.name): (index + 1) << 36, expr.extent(param.name): 2**30}
        leaves[expr.before(param.name)] = 0
    return leaves | {expr.arg(name): value for name, value in scalars.items()}


def plan_for(text, grid, options=None, **scalars):
    """What the cost model picks for a launch too large to run here."""
    function = function_of(text)
    return Job(function, options or Options()).plan(judge_by_launch(leaves_for(function, grid, **scalars)))


def remarks(compiled):
    return "\n".join(remark.message for remark in compiled.remarks)


def count_ops(compiled, name):
    return sum(op.code == name for function in compiled.variant.functions for op in function.walk())


def integers(*shape, dtype=np.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)
