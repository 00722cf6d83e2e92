"""Plans and binaries, for people to read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..ir.expr import Expr, grid, show
from ..ir.native import IN_ORDER
from ..ir.plans import Binary, Plan, Step


def _listed(sizes: Sequence[Expr]) -> str:
    return f"[{', '.join(map(show, sizes))}]"


def plan_lines(plan: Plan) -> Iterator[str]:
    """All that a reader needs beside the steps' code."""
    yield f"guard: {plan.describe_guard()}"
    yield from host_lines(plan)


def host_lines(plan: Plan) -> Iterator[str]:
    for name, dtype, value in plan.computed:
        yield f"computed: {name}: {dtype} = {show(value)}"
    for name, dtype, elements in plan.scratch:
        yield f"scratch: {name}: {dtype}[{show(elements)}]"
    for name, base, shape, strides, _ in plan.descriptors:
        yield f"descriptor: {name} over {base}, shape {_listed(shape)}, strides {_listed(strides)}"
    for number, step in enumerate(plan.steps, 1):
        if len(plan.steps) > 1 or tuple(step.grid) != (grid(0), grid(1), grid(2)):
            yield f"grid{f' of step {number}' * (len(plan.steps) > 1)}: {_listed(step.grid)}"


def resources(step: Step, binary: Binary) -> dict[str, int]:
    """A step's resource usage. Registers and spills are left out for PTX, where the driver decides them."""
    if binary.is_native:
        sizes = {"bytes of object file": len(binary.image), "bytes of workspace": binary.scratch_bytes}
        return sizes | ({"thread at most": 1} if binary.threads == IN_ORDER else {})
    assembled = (
        {"registers": binary.registers, "spilled bytes": binary.spilled_bytes} if binary.registers else {}
    )
    launch = {"warps": binary.threads // 32, "stages": step.num_stages}
    return assembled | {"bytes of shared memory": binary.shared_bytes} | launch
