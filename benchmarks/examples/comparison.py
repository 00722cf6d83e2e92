"""What a case is made of."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import teenyc
from benchmarks.llm.cases import Maker

EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "llm"
BANDWIDTH = "copy"
"""As a peer: the time in which a plain copy would move `Comparison.moved_bytes`."""


class Comparison(NamedTuple):
    runs: dict[str, Callable]
    """"teenyc" and its peers. Each writes `outputs`, or else returns its own. Only teenyc's runs on a CPU."""
    outputs: tuple
    expected: Callable
    """Gives the outputs in float64."""
    least_speeds: dict[str, float]
    """By peer."""
    moved_bytes: int = 0
    slack: float = 1
    """Multiplies the tolerance."""


class Case(NamedTuple):
    build: Callable
    sizes: dict
    """Each is a pair: small, then full."""

    def comparison(self, device):
        torch.manual_seed(0)
        return self.build(
            Maker(device), **{name: pair[device == "cuda"] for name, pair in self.sizes.items()}
        )


@functools.cache
def example(name, **options):
    return teenyc.load(EXAMPLES / f"{name}.rs", **options)
