"""Ten common kernels, each written in several styles: their sizes, their arguments and their right results.

A style takes its arguments by name: arrays, sizes, scalars, and strides such as `x_row`. Each writes `y`.
"""

import argparse
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import teenyc
from benchmarks import style_twins
from benchmarks.command_line import only_matcher
from benchmarks.timing import relative_error
from teenyc.ir import expr

FOLDER = Path(__file__).parent / "kernels/styles"
LARGE_SIZES = ("round", "odd")
SCALARS = {"alpha": 0.75, "scale": 0.125}
_TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_STRIDE_NAMES = ("column", "row", "plane")
_WARPS_AND_STAGES = ("num_warps", "num_stages")


class Case(NamedTuple):
    name: str
    arrays: dict
    """The axes of each, by the names of their sizes."""
    sizes: dict
    """`small`, and LARGE_SIZES. Each has a value for every axis, in the order in which the arrays first name them."""
    settings: dict
    reference: Callable
    """Takes the arrays in float64."""
    is_sum: bool = False
    """Then `y` is in f32, and far smaller than what is read."""

    @property
    def styles(self):
        return re.findall(r"^pub fn (\w+)", (FOLDER / f"{self.name}.rs").read_text(), re.MULTILINE)

    @property
    def twin(self):
        return getattr(style_twins, self.name)

    def kernel(self, style, optimize=True):
        return getattr(_library(self.name, optimize), style)

    def values(self, size, device, dtype=torch.bfloat16):
        """All that a style may ask for. The arrays are the same at each call."""
        axes = dict.fromkeys(" ".join(self.arrays.values()).split())
        values = dict(zip(axes, self.sizes[size], strict=True)) | SCALARS | self.settings
        values["ROW"] = 1 << (values["n"] - 1).bit_length()
        generator = None if device == "meta" else torch.Generator(device).manual_seed(0)
        for name, shape in self.arrays.items():
            array = torch.randn([values[axis] for axis in shape.split()], generator=generator, device=device)
            values[name] = array if self.is_sum and name == "y" else array.to(dtype)
            strides = zip(_STRIDE_NAMES, reversed(array.stride()), strict=False)
            values |= {f"{name}_{axis}": stride for axis, stride in strides}
        return values

    def keywords(self, style, values):
        """The keyword arguments for a launch of this style, or of the Triton twin if the style is None."""
        if style is None:
            names = self.twin.arg_names
        else:
            signature = self.kernel(style)._code.signature
            names = [each.name for each in (*signature.params, *signature.consts)]
        return {name: values[name] for name in (*names, *_WARPS_AND_STAGES) if name in values}

    def grid(self, style, values):
        """The twin has that of `indexed`."""
        leaves = {expr.arg(name): value for name, value in values.items() if isinstance(value, int)}
        sizes = self.kernel(style or "indexed")._code.signature.grid
        return tuple(expr.evaluate(size, leaves) for size in sizes)

    def described(self, style, size, optimize=True):
        """A launch, as `benchmarks.ahead` takes it."""
        values, kernel = self.values(size, "meta"), self.kernel(style, optimize)
        settings = self.keywords(style, values)
        arguments = [settings.pop(param.name) for param in kernel._code.signature.params]
        return kernel, self.grid(style, values), arguments, settings

    def checked_launch(self, style, values, optimize=True):
        """Runs a style, or with None the twin, and raises unless `y` is right. Gives what runs it again."""
        expected, y = self.reference(*(values[name].double() for name in self.arrays)), values["y"].clone()
        kernel = self.kernel(style, optimize) if style else self.twin
        launch = functools.partial(kernel[self.grid(style, values)], **self.keywords(style, values))
        launch()
        error = relative_error(values["y"], expected)
        values["y"].copy_(y)
        if not error <= _TOLERANCES[y.dtype]:
            raise AssertionError(f"{self.name}.{style or 'twin'} is off by {error:.1e}")
        return launch


@functools.cache
def _library(name, optimize):
    return teenyc.load(FOLDER / f"{name}.rs", optimize=optimize)


def _causal_attention(q, k, v, _):
    hidden = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).triu(1)
    weights = (
        (a @ b.T * SCALARS["scale"]).masked_fill(hidden, -torch.inf).softmax(1)
        for a, b in zip(q, k, strict=True)
    )
    return torch.stack([each @ values for each, values in zip(weights, v, strict=True)])


_MATRICES = {"small": (37, 1101), "round": (16384, 4096), "odd": (16381, 4001)}
_TALL = {"small": (1101, 77), "round": (65536, 1024), "odd": (65521, 1001)}

CASES = {
    case.name: case
    for case in [
        Case(
            "axpy",
            {"x": "n", "y": "n"},
            {"small": (2501,), "round": (2**26,), "odd": (2**26 + 3,)},
            {"BLOCK": 1024},
            lambda x, y: SCALARS["alpha"] * x + y,
        ),
        Case(
            "bias_add",
            {"x": "m n", "bias": "n", "y": "m n"},
            _MATRICES,
            {"BLOCK": 1024, "BM": 16, "BN": 256},
            lambda x, bias, _: x + bias,
        ),
        Case("transpose", {"x": "m n", "y": "n m"}, _MATRICES, {"TILE": 64}, lambda x, _: x.T),
        Case("row_sum", {"x": "m n", "y": "m"}, _MATRICES, {"BLOCK": 1024}, lambda x, _: x.sum(1), True),
        Case(
            "column_sum",
            {"x": "m n", "y": "n"},
            _TALL,
            {"BLOCK": 1024, "BM": 64, "BN": 64},
            lambda x, _: x.sum(0),
            True,
        ),
        Case("softmax", {"x": "m n", "y": "m n"}, _MATRICES, {"BLOCK": 1024}, lambda x, _: x.softmax(1)),
        Case(
            "rms_norm",
            {"x": "m n", "gain": "n", "y": "m n"},
            _MATRICES,
            {"BLOCK": 1024},
            lambda x, gain, _: x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * gain,
        ),
        Case(
            "matvec",
            {"a": "m n", "x": "n", "y": "m"},
            _MATRICES,
            {"BLOCK": 1024, "BM": 8, "BN": 512},
            lambda a, x, _: a @ x,
            True,
        ),
        Case(
            "gemm",
            {"a": "m k", "b": "k n", "y": "m n"},
            {"small": (131, 77, 263), "round": (4096, 4096, 4096), "odd": (4001, 4000, 4112)},
            {"BM": 128, "BN": 256, "BK": 64, "num_warps": 8, "num_stages": 3},
            lambda a, b, _: a @ b,
        ),
        Case(
            "attention",
            dict.fromkeys("qkvy", "heads n HEAD"),
            {"small": (3, 141, 32), "round": (64, 4096, 128), "odd": (61, 4001, 128)},
            {"BM": 128, "BN": 64, "num_warps": 8, "num_stages": 3},
            _causal_attention,
        ),
    ]
}


def chosen_on_command_line(doc):
    """Each case that is wanted, with its styles and its sizes."""
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument("--only", default="", help="a regular expression for `kernel.style`")
    parser.add_argument("--size", choices=LARGE_SIZES, help="by default, both")
    args = parser.parse_args()
    is_wanted = only_matcher(parser, args.only)
    chosen = [
        (case, styles, [args.size] if args.size else LARGE_SIZES)
        for case in CASES.values()
        if (styles := [style for style in case.styles if is_wanted(f"{case.name}.{style}")])
    ]
    if not chosen:
        parser.error(f"no style matches `{args.only}`")
    return chosen
