"""`explain`: what a launch would do, and what keeps it from being quicker."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from .ir import expr
from .ir.native import IN_ORDER
from .ir.plans import Plan, Variant
from .library import SourceKernel
from .runtime import cuda, missed_facts
from .runtime.arguments import SOURCE_GRID, check_request, name_arguments, show_settings
from .runtime.arrays import CPU
from .runtime.code import Standing
from .runtime.kernel import Kernel
from .runtime.launcher import has_no_work, resolve


def explain(kernel: Any, /, *args: Any, **keywords: Any) -> str:
    """Says what `kernel(*args, **keywords)` would run, and which facts it misses. Nothing is launched.

    `kernel` is `some_kernel[grid]`, or the kernel alone if its source gives a grid.
    """
    kernel, grid = _unbound(kernel)
    code, chooser = kernel._code, kernel._chooser
    request = check_request(
        code.signature, grid, name_arguments(code.signature, args, keywords), kernel._tuned
    )
    choice = chooser.choose(request, may_launch=False) if chooser else None
    call = request.call(choice.settings if choice else {})
    place = "the CPU" if call.device == CPU else cuda.device(call.device).name
    lines = [f"`{code.signature.name}` with {call.config}, on grid {call.grid}, on {place}"]
    if choice and not choice.recall:
        lines.append(
            f"not tuned yet: a launch would try the candidates, and this is for {show_settings(choice.settings)}"
        )
    elif choice and choice.settings:
        lines.append(f"tuning chose {show_settings(choice.settings)}")
    if has_no_work(code.signature, call):
        return f"{lines[0]}\nthe grid is empty, so nothing would run"
    launcher, variant = resolve(code, call)
    standing, leaves, arch = code.standing(variant), launcher.leaves(call), launcher.device.target.arch
    if isinstance(arch, str):
        lines[0] += f", as {arch} code"
    better = missed_facts.better_than(standing, leaves)
    better = {n: each for n, each in better.items() if not missed_facts.is_for_other_options(each, leaves)}
    if better and isinstance(code, SourceKernel):
        # A pass stops asking at the first fact that it is refused.
        better[max(better) + 1] = ("and", *code.best_guard(call.config, leaves, arch))
    missed = [*_missed(better, leaves, are_numbered=bool(standing.ladder))]
    lines += _section(_title(standing), [*map(expr.show, variant.plan.guard)], "nothing")
    lines += _section("steps:", [*_steps(variant, leaves)])
    if code.signature.disable:
        lines.append(f"disabled passes: {', '.join(code.signature.disable)}")
    lines += _section("the optimiser:", [*_optimiser(variant.plan), *standing.remarks], "changed nothing")
    lines += _section("facts that this launch missed:", missed, "none")
    if missed and standing.ladder and not standing.ladder[len(standing.rivals)][1]:
        lines.append(f"for a variant made for such launches, {missed_facts.CURE}")
    return "\n".join(lines)


def _unbound(given: Any) -> tuple[Kernel, Any]:
    if isinstance(given, Kernel):
        return given, None
    if not isinstance(kernel := getattr(given, "kernel", None), Kernel):
        raise TypeError(f"`explain` takes `kernel[grid]` or a kernel, not {type(given).__name__}")
    return kernel, None if given.__self__ is SOURCE_GRID else given.__self__


def _section(title: str, items: list[str], otherwise: str = "") -> list[str]:
    return (
        [title, *(f"  {item}".replace("\n", "\n    ") for item in items)]
        if items
        else [f"{title} {otherwise}"]
    )


def _title(standing: Standing) -> str:
    if not standing.ladder:
        return "the variant is compiled for launches like this one, and assumes:"
    _, is_recorded = standing.ladder[place := len(standing.rivals)]
    made_for = ", made for a recorded launch" * is_recorded
    return f"variant {place + 1} of the package's {len(standing.ladder)}{made_for}, which assumes:"


def _steps(variant: Variant, leaves: expr.Leaves) -> Iterator[str]:
    plan = variant.plan
    for number, (step, binary) in enumerate(zip_longest(plan.steps, variant.binaries), 1):
        grid = tuple(expr.evaluate(size, leaves) for size in step.grid)
        threads = f"{step.num_warps} warp{'s' * (step.num_warps != 1)}"
        if binary and binary.is_native:
            threads = "in order on one thread" if binary.threads == IN_ORDER else "on any number of threads"
        yield f"{number}. grid {grid}, {threads}" + (", which is empty and is skipped" if 0 in grid else "")
    for name, dtype, elements in plan.scratch:
        yield f"scratch `{name}` holds {expr.evaluate(elements, leaves)} {dtype}"


def _optimiser(plan: Plan) -> Iterator[str]:
    if plan.passes:
        yield f"passes that changed the kernel: {', '.join(plan.passes)}"


def _missed(better: dict[int, expr.Expr], leaves: expr.Leaves, are_numbered: bool) -> Iterator[str]:
    wanted_by: dict[expr.Expr, list[str]] = {}
    for number, rival in better.items():
        for fact in missed_facts.missed(rival, leaves):
            wanted_by.setdefault(fact, []).append(str(number))
    for fact, numbers in wanted_by.items():
        variants = f", for variant{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
        yield missed_facts.describe(fact, leaves) + (variants if are_numbered else "")
