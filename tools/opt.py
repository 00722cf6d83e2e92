"""`teenyc opt`: runs chosen passes on IR text, and prints the result."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ..ir.codes import Code
from ..ir.diagnostics import Source, did_you_mean
from ..ir.errors import error
from ..ir.expr import Expr
from ..ir.options import Options
from ..ir.plans import Plan, Step
from ..ir.processors import PROCESSORS, Processor
from ..ir.targets import DEFAULT_ARCH
from ..ir.text import parse_functions, print_function
from ..passes.pipeline import PASSES, passes_for, run_passes
from ..passes.shared.context import DEFAULT_STAGES, DEFAULT_WARPS, Context, Draft, Pass
from ..passes.shared.facts import Fact, Facts, assume_nothing
from .console import Console
from .describe import plan_lines

_MAX_BYTES = 2**24


def run(args: argparse.Namespace, console: Console) -> None:
    passes = [_pass_named(name.strip()) for name in args.passes.split(",") if name.strip()]
    source = _read(args.file)
    # A pass that is asked for by name runs whether or not it pays.
    options = Options(flatten_loops="always", eager=True)
    processor = PROCESSORS.get(args.arch)
    card = DEFAULT_ARCH if processor else args.arch or DEFAULT_ARCH
    if processor:
        _require_native(passes, processor)
    parts = []
    for function in parse_functions(source.text, source):
        facts = Facts(_is_likely if args.assume else assume_nothing)
        context = Context(facts, options, card, processor=processor)
        drafts, _ = run_passes(Draft(function, context), passes)
        if args.remarks:
            console.report(*dict.fromkeys(context.remarks))
        steps = [Step(print_function(d.function), (), d.grid, DEFAULT_WARPS, DEFAULT_STAGES) for d in drafts]
        made = tuple(context.computed), tuple(context.scratch), tuple(context.descriptors)
        plan = Plan(facts.guard, tuple(steps), *made)
        # A name in IR text may hold a line break.
        comments = ["// " + line.replace("\n", "\\n") + "\n" for line in plan_lines(plan)][not plan.guard :]
        parts.append("".join(comments) + "\n".join(step.ir for step in steps))
    console.write("\n".join(parts))


def _require_native(passes: Sequence[Pass], processor: Processor) -> None:
    own = passes_for(Options(), processor)
    if foreign := [each.__name__ for each in passes if each not in own]:
        notes = [f"its passes are {', '.join(dict.fromkeys(each.__name__ for each in own))}"]
        raise error(
            Code.UNKNOWN_PASS, f"`{foreign[0]}` is for GPUs, and not for {processor.name}", notes=notes
        )


def _is_likely(kind: Fact, condition: Expr) -> bool:
    return kind not in (Fact.COLUMN_MAJOR, Fact.INCIDENTAL)


def _pass_named(name: str) -> Pass:
    if (found := PASSES.get(name.replace("-", "_"))) is None:
        notes = [f"the passes are {', '.join(PASSES)}"]
        raise error(
            Code.UNKNOWN_PASS,
            f"there is no pass named `{name}`",
            notes=notes,
            help=did_you_mean(name, PASSES),
        )
    return found


def _read(path: Path) -> Source:
    from_stdin = str(path) == "-"
    shown = "<stdin>" if from_stdin else str(path)
    try:
        with sys.stdin.buffer if from_stdin else path.open("rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise error(Code.LIMIT, f"`{shown}` is larger than the limit of {_MAX_BYTES >> 20} MiB")
        return Source(path.name, shown, data.decode("utf-8-sig").replace("\r\n", "\n"))
    except OSError as failure:
        raise error(Code.UNREADABLE, f"cannot read `{shown}`: {failure.strerror}") from None
    except UnicodeDecodeError:
        raise error(Code.UNREADABLE, f"`{shown}` is a binary file, or not UTF-8") from None
