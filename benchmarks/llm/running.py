"""Runs a case in each of the ways that are compared, and checks what it gives."""

import argparse
import functools
from pathlib import Path

import torch

import teenyc
from benchmarks.command_line import only_matcher
from benchmarks.llm import twins
from benchmarks.llm.cases import CASES

COLUMNS = ("teenyc", "-O0", "Triton", "torch")
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 1e-3}


@functools.cache
def kernel_of(source, name, optimize=True):
    return getattr(teenyc.load(source, optimize=optimize), name)


def runner(source, work, column):
    """What runs all the launches. torch's gives its results, and the others write `work.outputs`."""
    if column == "torch":
        return work.by_torch
    calls = []
    for name, grid, arguments, settings in work.launches:
        if column == "Triton":
            kernel, arguments = getattr(twins, name), twins.with_descriptors(name, arguments, settings)
        else:
            kernel = kernel_of(source, name, column == "teenyc")
        calls.append(functools.partial(kernel[grid], *arguments, **settings))

    def run():
        for call in calls:
            call()

    return run


def row_error(actual, expected):
    """The worst row's, against its own length or the mean length, so that a few large rows cannot hide the rest."""
    width = expected.shape[-1] if expected.dim() > 1 else 1
    expected = expected.reshape(-1, width)
    lengths = expected.norm(dim=1)
    return (
        ((actual.reshape(-1, width) - expected).norm(dim=1) / lengths.clamp(min=lengths.mean())).max().item()
    )


def check(label, work, expected, run):
    """Runs it once, and raises unless it is right."""
    for output in work.outputs:
        output.fill_(torch.nan)
    for actual, right in zip(run() or work.outputs, expected, strict=False):
        if not (error := row_error(actual, right)) <= work.slack * _TOLERANCES[actual.dtype]:
            raise AssertionError(f"{label} is off by {error:.1e}")


def chosen_on_command_line(doc):
    """The source file of each case that is wanted, by the case's name."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--kernels", type=Path, help="a folder with other versions of the three Rust files")
    args = parser.parse_args()
    names = list(filter(only_matcher(parser, args.only), CASES))
    if not names:
        parser.error(f"no case matches `{args.only}`")
    sources = {name: (args.kernels or CASES[name].source.parent) / CASES[name].source.name for name in names}
    if missing := [source for source in sources.values() if not source.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    return sources
