"""What a launch must do, read straight from the contract and the plans. It shares no code with the host program."""

import math
import struct
from typing import NamedTuple

from teenyc.ir import expr
from teenyc.ir.dtypes import DTYPES
from tests.packages.mock_driver import Launch, Map


class Refusal(Exception):
    """Its argument is a part of the message."""


class Buffer(NamedTuple):
    address: int
    extent: int


def _grid(sizes, leaves):
    try:
        grid = tuple(expr.evaluate(size, leaves) for size in sizes)
    except expr.Undefined:
        raise Refusal("grid") from None
    if min(grid) < 0 or grid[0] >= 2**31 or max(grid[1:]) >= 2**16:
        raise Refusal("grid")
    return grid


def expected_launches(signature, instance, grid, arguments, scratch, stream):
    """The steps that reach the driver, and the size of the scratch memory, which starts at `scratch`."""
    leaves, slots = {expr.SM_COUNT: 132}, {}
    leaves |= {expr.arg(name): value for name, value in instance.bindings.items()}
    for (name, dtype, *_), value in zip(signature.params, arguments, strict=True):
        if isinstance(value, Buffer):
            leaves |= {
                expr.address(name): value.address,
                expr.extent(name): value.extent,
                expr.before(name): 0,
            }
            slots[name] = value.address
        elif isinstance(value, float):
            code = DTYPES[instance.bindings.get(dtype, dtype)].struct_code
            slots[name] = int.from_bytes(struct.pack(code, value), "little")
        else:
            leaves[expr.arg(name)], slots[name] = value, value % 2**64
    grid = _grid((*(signature.grid or grid), 1, 1)[:3], leaves)
    if 0 in grid:
        return [], 0
    leaves |= {expr.grid(axis): size for axis, size in enumerate(grid)}
    for condition, message in instance.contract.requirements:
        if not expr.holds(condition, leaves):
            raise Refusal(message)
    variant = next(each for each in instance.targets["sm_90"] if each.plan.admits(leaves))
    grids = [_grid(step.grid, leaves) for step in variant.plan.steps]
    try:
        return _steps(variant, grids, leaves, slots, scratch, stream)
    except expr.Undefined:
        raise Refusal("a size overflows") from None


def _steps(variant, grids, leaves, slots, scratch, stream):
    plan, end, launches = variant.plan, scratch, []

    def reserve(size):
        nonlocal end
        start, end = end, end + 256 * math.ceil(max(size, 1) / 256)
        return start

    slots |= {name: expr.evaluate(value, leaves) % 2**64 for name, _, value in plan.computed}
    slots |= {
        name: reserve(expr.evaluate(count, leaves) * DTYPES[dtype].bytes)
        for name, dtype, count in plan.scratch
    }
    for step, binary, grid in zip(plan.steps, variant.binaries, grids, strict=True):
        if 0 in grid:
            continue
        for name, data_type, width, box, swizzle in binary.tensor_maps:
            _, base, shape, strides, pad_nan = next(each for each in plan.descriptors if each.name == name)
            sizes = [expr.evaluate(size, leaves) for size in reversed(shape)]
            pitches = [width * expr.evaluate(stride, leaves) for stride in reversed(strides)]
            is_large = width + sum((n - 1) * pitch for n, pitch in zip(sizes, pitches, strict=True)) >= 2**17
            sizes = [size % 2**64 for size in sizes]
            slots[name] = Map(
                slots[base], is_large, data_type, swizzle, pad_nan, sizes, pitches[1:], [*box[::-1]]
            )
        own = reserve(binary.scratch_bytes * math.prod(grid)) if binary.scratch_bytes else 0
        arguments = [*(slots[name] for name in step.arguments), own, 0]
        launches.append(
            Launch(step, binary, grid, (binary.threads, 1, 1), binary.shared_bytes, stream, arguments)
        )
    return launches, end - scratch
