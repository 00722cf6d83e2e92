"""Finds ops whose layout Triton would lower wrongly, and converts their operands to a layout that works.

A layout says which element each register, lane and warp holds. Each bit of a lane's number either steps along one
axis or is idle, in which case two lanes hold the same element. The same goes for a warp's number.
"""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from .ttgir import Module, Op, Tensor, tensors_in

Axes = Sequence[int | None]
"""For each bit from the lowest, the axis that it steps along, or None if it is idle."""


def mend_reductions(module: Module) -> bool:
    """Mends reductions in which the axis' lane or warp bits are not adjacent, which Triton's shuffles assume."""
    return _mend(module, "tt.reduce", _reduces_wrongly)


def mend_scans(module: Module) -> bool:
    """Mends scans in which Triton would miscount idle registers and lanes, or a thread's second run along the axis."""
    return _mend(module, "tt.scan", _scans_wrongly)


def mend_histograms(module: Module) -> bool:
    """Mends histograms whose layout repeats elements. Triton counts one for each register that holds it."""
    changed = False
    for op in module.having("tt.histogram"):
        source = tensors_in(op.rest)[0]
        layout = module.spelled_out(source.layout)
        if layout.startswith("#ttg.blocked") and _field(layout, "sizePerThread")[0] <= source.shape[0]:
            continue
        plain = _plain_layout(source.shape, module.num_warps)
        old = [source, source._replace(element="i1")][: len(op.values)]
        inputs = [f"%mended{op.first}_in{index}" for index in range(len(old))]
        lines = _conversions(inputs, op.values, old, [each._replace(layout=plain) for each in old])
        lines.append(
            f"{op.results[0]} = tt.histogram {', '.join(inputs)} : "
            f"{source._replace(layout=plain)} -> {tensors_in(op.rest)[1]}"
        )
        module.lines[op.first], changed = _located(module, op, lines), True
    return changed


def narrow_dot_operands(module: Module) -> bool:
    """Lowers the `kWidth` of a `dot` operand that was loaded in a narrower type.

    Triton picks more than the type or size allows.
    """
    changed = False
    for dot in module.having("tt.dot"):
        left = tensors_in(dot.rest)[0]
        bits = int(left.element.lstrip("bfi"))
        most = 1 if bits == 64 else max(32 // bits, left.shape[-1] // 8)
        if "kWidth" not in left.layout or dot.number("kWidth") <= most:
            continue
        # Before layouts are propagated, only the dot uses this layout, with its two conversions and any widening of
        # fp8.
        assert dot.parent is not None
        makers = {
            value: op
            for region in dot.parent.regions
            if dot in region
            for op in region
            for value in op.results
        }
        ops = [dot, *(makers[value] for value in dot.values[:2] if value in makers)]
        ops += [makers[op.values[0]] for op in ops if op.name == "tt.fp_to_fp"]
        for op in ops:
            mark = op.name if op.name in ("tt.dot", "tt.fp_to_fp") else "->"
            before, arrow, after = module.lines[op.first].rpartition(mark)
            module.lines[op.first] = before + arrow + re.sub(r"kWidth = \d+", f"kWidth = {most}", after)
        changed = True
    return changed


def _field(layout: str, name: str) -> list[Any]:
    return list(ast.literal_eval(re.findall(rf"\b{name} = (\[.*?\])(?=, [a-zA-Z]|\}})", layout)[0]))


def _reduces_wrongly(layout: str, shape: tuple[int, ...], axis: int) -> bool:
    if "#ttg.linear" not in layout:  # Every other layout keeps an axis' bits adjacent.
        return False
    sliced = [int(dim) for dim in re.findall(r"slice<\{dim = (\d+)", layout)]
    lanes, warps = ([_axis_of(basis, sliced) for basis in _field(layout, name)] for name in ("lane", "warp"))
    along = [bit for bit, each in enumerate(lanes) if each == axis]
    if along and along[-1] - along[0] >= len(along):
        return True
    return axis in warps and not (_stand_together(lanes) and _stand_together(warps))


def _axis_of(basis: list[int], sliced: Sequence[int]) -> int | None:
    for dim in reversed(sliced):
        basis = basis[:dim] + basis[dim + 1 :]
    return next((axis for axis, step in enumerate(basis) if step), None)


def _stand_together(bits: Axes) -> bool:
    runs = [axis for axis, _ in itertools.groupby(each for each in bits if each is not None)]
    return len(runs) == len(set(runs))


def _scans_wrongly(layout: str, shape: tuple[int, ...], axis: int) -> bool:
    if not layout.startswith("#ttg.blocked"):
        return True
    registers, lanes, warps, order = (
        _field(layout, name) for name in ("sizePerThread", "threadsPerWarp", "warpsPerCTA", "order")
    )
    if any(held > size for held, size in zip(registers, shape, strict=True)):
        return True
    busy = [registers[dim] << bit < shape[dim] for dim in order for bit in range(lanes[dim].bit_length() - 1)]
    alone = lanes[axis] * warps[axis] == 1
    return busy != sorted(busy, reverse=True) or (alone and 1 < registers[axis] < shape[axis])


def _plain_layout(shape: tuple[int, ...], num_warps: int) -> str:
    """A row-major blocked layout with one element for each thread, and the idle bits last."""
    left, spread = list(shape), []
    for count in (32, num_warps):
        sizes = [1] * len(shape)
        for dim in reversed(range(len(shape))):
            sizes[dim] = min(left[dim], count // math.prod(sizes))
            left[dim] //= sizes[dim]
        sizes[0] *= count // math.prod(sizes)
        spread.append(sizes)
    return (
        f"#ttg.blocked<{{sizePerThread = {[1] * len(shape)}, threadsPerWarp = {spread[0]}, "
        f"warpsPerCTA = {spread[1]}, order = {list(reversed(range(len(shape))))}}}>"
    )


def _mend(module: Module, name: str, is_wrong: Callable[[str, tuple[int, ...], int], bool]) -> bool:
    changed = False
    # From the last, so that renaming an op's results also reaches the conversions that were added for its users.
    for op in reversed(module.having(name)):
        source = tensors_in(module.lines[op.last])[0]
        if is_wrong(module.spelled_out(source.layout), source.shape, op.number("axis")):
            _convert_around(module, op, _plain_layout(source.shape, module.num_warps))
            changed = True
    return changed


def _conversions(targets: list[str], values: list[str], old: list[Tensor], new: list[Tensor]) -> list[str]:
    return [
        "{} = ttg.convert_layout {} : {} -> {}".format(*parts)
        for parts in zip(targets, values, old, new, strict=True)
    ]


def _located(module: Module, op: Op, lines: list[str]) -> str:
    return "\n".join(line + module.location(op) for line in lines)


def _convert_around(module: Module, op: Op, layout: str) -> None:
    count, types = len(op.values), tensors_in(module.lines[op.last])
    sources, results = types[:count], types[count:]  # A scalar result is no tensor, and needs no conversion.
    sliced = f"#ttg.slice<{{dim = {op.number('axis')}, parent = {layout}}}>"
    new_sources = [each._replace(layout=layout) for each in sources]
    new_results = [each._replace(layout=sliced if op.name == "tt.reduce" else layout) for each in results]
    inputs = [f"%mended{op.first}_in{index}" for index in range(count)]
    outputs = [f"%mended{op.first}_out{index}" for index in range(len(results))]

    before = _located(module, op, _conversions(inputs, op.values, sources, new_sources))
    head = re.sub(r"\(.*?\)", f"({', '.join(inputs)})", module.lines[op.first], count=1)
    returned = list(map(str, new_results)) or [each.element for each in sources]
    end = f"}}) : ({', '.join(map(str, new_sources))}) -> ({', '.join(returned)})"
    after = _located(
        module, op, [end, *_conversions(outputs, op.results[: len(results)], new_results, results)]
    )
    module.lines[op.first], module.lines[op.last] = f"{before}\n{head}", after
    module.rename_after(op, dict(zip(op.results, outputs, strict=False)))
