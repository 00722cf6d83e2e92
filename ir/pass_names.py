"""Which passes users may disable. The names are here since a launch and the frontend cannot import the passes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from .errors import error

if TYPE_CHECKING:
    from .diagnostics import Span
    from .options import Options
    from .signature import Signature

OPTIONAL_PASSES = (
    "select_branches",
    "lift_breaks",
    "count_loops",
    "shorten_indices",
    "fold_options",
    "unit_strides",
    "relax_atomics",
    "solve_loops",
    "forward_stores",
    "drop_dead_stores",
    "schedule_formulas",
    "carry_scalars",
    "gather_atomics",
    "cut_tiles",
    "split_jobs",
    "drop_idle_programs",
    "lay_out_operands",
    "flip_descriptors",
    "narrow_dots",
    "defer_sums",
    "resize_strips",
    "split_loops",
    "describe_loads",
    "choose_tma",
    "merge_programs",
    "skip_zero_atomics",
    "combine_atomics",
    "orient_accesses",
    "pick_resources",
    "persist",
    "split_stores",
    "join_loops",
    "place_descriptors",
    "fuse_sums",
    "peel_edges",
    "skip_masks",
    "align_accesses",
    "unsigned_division",
    "flatten_loops",
    "unroll_loops",
    "order_programs",
    "stagger_warps",
    "prove_accesses",
    "carry_offsets",
)
_WORKAROUND = "it works round a fault of Triton's"
NEEDED_PASSES = {
    "differentiate": "it makes the backward pass of a derived kernel",
    "check_descriptors": "it keeps descriptors within their tensors",
    "pad_tiles": "the backends take only sizes that are powers of two",
    "mark_polls": "it lets a program see what another writes",
    "loop_atomics": "the GPU has those atomics no other way",
    "order_memory": "it keeps a program's accesses in order",
    "lower_descriptors": "a descriptor without TMA has no other way to run",
    "specialize_warps": "it keeps `#[warp_specialize]` from the kernels that might hang with it",
    "settle_polls": "it has a program's threads agree on a volatile load",
    "lower_fp8": "no target has every cast of fp8",
    "pad_dots": "the tensor cores get a short `dot` wrong",
    "check_bounds": "it is how `sanitize` checks accesses",
    "add_in_dots": _WORKAROUND,
    "round_operands": "the tensor cores do not round for `TF32Rounded`",
    "break_runs": _WORKAROUND,
    "guard_divisors": _WORKAROUND,
    "hide_constants": _WORKAROUND,
    "double_columns": _WORKAROUND,
    "hide_reshapes": _WORKAROUND,
    "hide_selects": _WORKAROUND,
    "keep_carried": _WORKAROUND,
    "unpipeline": _WORKAROUND,
    "widen_dots": _WORKAROUND,
}
"""The passes that cannot be disabled, each with the reason."""
_NEEDED_BY_OPTIONS = {
    # The launch requirements of `strict` are derived from the loops and indices as the first four passes leave them.
    ("descriptors", "strict"): (
        "select_branches",
        "lift_breaks",
        "count_loops",
        "shorten_indices",
        "choose_tma",
    ),
    ("flatten_loops", "always"): ("flatten_loops",),
}


class CannotDisable(ValueError):
    def __init__(self, message: str, help: str = "", is_unknown: bool = False) -> None:
        super().__init__(f"{message}; {help}" if help else message)
        self.message, self.help, self.is_unknown = message, help, is_unknown


def optional_pass(written: str) -> str:
    """The name of an optional pass, with any hyphens turned into underscores.

    Raises CannotDisable for any other name.
    """
    name = written.replace("-", "_")
    if name in OPTIONAL_PASSES:
        return name
    if name in NEEDED_PASSES:
        raise CannotDisable(f"`{name}` cannot be disabled, since correctness needs it: {NEEDED_PASSES[name]}")
    from .diagnostics import did_you_mean

    help = (
        did_you_mean(name, OPTIONAL_PASSES)
        or f"the passes that can be disabled are {', '.join(OPTIONAL_PASSES)}"
    )
    raise CannotDisable(f"there is no pass named `{written}`", help, is_unknown=True)


def disabling(options: Options, names: str | Iterable[str]) -> Options:
    """The options with the named passes disabled too. Raises TypeError or CannotDisable."""
    if isinstance(names, bytes | Mapping) or not isinstance(names, Iterable):
        raise TypeError(f"`disable` takes a list of the names of passes, not {type(names).__name__}")
    chosen = set()
    for name in [names] if isinstance(names, str) else names:
        if not isinstance(name, str):
            raise TypeError(f"`disable` takes the name of a pass as a str, not {type(name).__name__}")
        chosen.add(optional_pass(name))
    for (option, value), needed in _NEEDED_BY_OPTIONS.items():
        if getattr(options, option) == value and (clash := chosen.intersection(needed)):
            raise CannotDisable(
                f"`{min(clash)}` cannot be disabled while `{option}` is `{value}`, which needs it"
            )
    return options._replace(disabled=options.disabled | chosen)


def keeping_tiles(options: Options, keeps: bool) -> Options:
    return disabling(options, "schedule_formulas") if keeps else options


def kernel_options(options: Options, signature: Signature, span: Span | None) -> Options:
    """The options for one kernel: `options`, plus the passes that its `#[launch(disable = ..)]` names."""
    from .codes import Code

    try:
        options = disabling(options, signature.disable)
    except CannotDisable as refusal:
        notes = [f"the `#[launch]` of `{signature.name}` disables it"]
        raise error(Code.NEEDED_PASS, refusal.message, span, notes=notes) from None
    if "flatten_loops" in options.disabled and options.flatten_loops == "auto":
        # Set the option too, so that no other pass and no retry relies on flattening.
        return options._replace(flatten_loops="never")
    return options
