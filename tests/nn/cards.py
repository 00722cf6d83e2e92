"""Compiles what the layers would launch on a card, with no GPU.

`python -m tests.nn.cards [ARCH ...]` tries every layer, precision and shape. The suite has a covering part of that.
"""

import contextlib
import functools
import itertools
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest import mock

import torch

from teenyc import nn
from teenyc.ir.expr import holds
from teenyc.ir.targets import CARDS
from teenyc.nn import _buffers, _operators, _products, functional
from teenyc.passes.pipeline import PASSES
from teenyc.passes.shared.facts import judge_by_launch
from teenyc.runtime.arguments import check_request, name_arguments
from teenyc.runtime.kernel import Kernel

PRECISIONS = {"f32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
SHAPES = {
    "large": (8192, 4096, 4096),
    "large, short sums": (16384, 1024, 2048),
    "large, odd inputs": (8192, 4099, 4096),
    "large, odd throughout": (8191, 4099, 4101),
    "medium": (2048, 1024, 1024),
    "medium, odd": (2047, 1027, 1025),
    "narrow": (65536, 64, 64),
    "narrow, odd": (65535, 61, 63),
    "a wave of tiles": (1000, 512, 2048),
    "small": (256, 128, 128),
    "small, odd": (69, 37, 71),
}
"""Tokens, inputs and the hidden layer's width."""
BIAS_SHAPES = [(70, 33), (4096, 256), (300, 3, 35), (64, 256, 3136), (256, 2048, 49), (8, 64, 50176)]
MUON_SHAPES = [(37, 50), (3072, 768), (4096, 4096)]


def leaves_of(dtype, *shapes):
    """No kernel runs, so their memory is never touched."""
    return [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def differentiate(output, leaves):
    torch.autograd.grad(output, leaves, torch.empty_like(output), allow_unused=True)


def run_mlp(dtype, shape, approximate="tanh", *, biases=True, transposed=False):
    tokens, dim, hidden = shape
    x, w1, w2 = leaves_of(dtype, (tokens, dim), (hidden, dim), (dim, hidden))
    if transposed:
        x, w1, w2 = (each.T for each in leaves_of(dtype, (dim, tokens), (dim, hidden), (hidden, dim)))
    b1, b2 = leaves_of(dtype, hidden, dim) if biases else (None, None)
    given = [x, w1, b1, w2, b2]
    differentiate(functional.mlp(*given, approximate), [each for each in given if each is not None])


def run_without_gradients(dtype, shape, approximate="tanh"):
    tokens, dim, hidden = shape
    with torch.no_grad():
        functional.mlp(
            *leaves_of(dtype, (tokens, dim), (hidden, dim), hidden, (dim, hidden), dim), approximate
        )


def run_linear(dtype, shape):
    tokens, dim, hidden = shape
    leaves = leaves_of(dtype, (tokens, dim), (hidden, dim), hidden)
    differentiate(functional.linear(*leaves), leaves)


def run_on_buffers(dtype, shape):
    tokens, dim, hidden = shape
    first, second = [(tokens, dim), (hidden, dim), hidden], [(dim, hidden), dim]
    nn.mlp_token_parallel(*leaves_of(dtype, *first, *second, (tokens, hidden), (tokens, dim)))
    nn.fc1_backward_kernel(*leaves_of(dtype, (tokens, hidden), *first[:2], *first))


def run_bias_and_flatten(dtype, shape):
    x, bias = leaves_of(dtype, shape, shape[1])
    differentiate(functional.channel_bias(x, bias), [bias])
    functional.flatten(x.mT)


def run_muon(dtype, shape, **settings):
    (weight,) = leaves_of(dtype, shape)
    weight.grad = torch.empty_like(weight)
    nn.Muon([weight], ns_steps=1, **settings).step()


def run_everything(dtype):
    for name, shape in SHAPES.items():
        run_mlp(dtype, shape)
        run_linear(dtype, shape)
        run_without_gradients(dtype, shape)
        if name.startswith("large"):
            run_mlp(dtype, shape, "none", biases=False, transposed=True)
    for name in "large", "small, odd":
        run_mlp(dtype, SHAPES[name], "fast")
        run_on_buffers(dtype, SHAPES[name])
    for shape in BIAS_SHAPES:
        run_bias_and_flatten(dtype, shape)
    for shape in MUON_SHAPES:
        run_muon(dtype, shape)


@contextlib.contextmanager
def launches_on(arch, precision):
    """Gives a list that gains each different launch, while the CPU passes for that card."""
    launches, gelu_consts = [], _operators.gelu_consts

    def note(kernel, grid, *args, **keywords):
        code, signature = kernel._code, kernel._signature
        call = check_request(signature, grid, name_arguments(signature, args, keywords), ()).call({})
        config, leaves = call.config, call.leaves(CARDS[arch].sms)
        if 0 not in call.grid and not any(
            each.code is code and each.config == config and each.serves(leaves) for each in launches
        ):
            launches.append(Launch(code, config, leaves, arch))

    stand_ins = [
        *(
            (module, "gelu_consts", lambda *given: gelu_consts(*given) | {"ON_GPU": True})
            for module in (_operators, _buffers)
        ),
        (
            _products,
            "_fits_two_bands",
            lambda device: CARDS[arch].shared_bytes >= 2 * _products._BAND_SHARED_BYTES,
        ),
        (_products, "_uses_tf32", lambda matrix: precision == "tf32"),
        (Kernel, "__getitem__", lambda kernel, grid: functools.partial(note, kernel, grid)),
    ]
    with contextlib.ExitStack() as patches:
        for stand_in in stand_ins:
            patches.enter_context(mock.patch.object(*stand_in))
        yield launches


class Launch:
    def __init__(self, code, config, leaves, arch):
        self.code, self.config, self.arch = code, config, arch
        self._job, self._judge = code._job(config, arch), judge_by_launch(leaves)

    @functools.cached_property
    def planned(self):
        return self._job.plan(self._judge)

    def serves(self, leaves):
        guard, refused = self.planned.variant.plan.guard, self.planned.refused
        return all(holds(fact, leaves) for fact in guard) and not any(holds(fact, leaves) for fact in refused)

    def faults(self, *, as_ptx):
        """Nothing, if it fits the card and is compiled just as it was planned."""
        compiled = replace(self._job, as_ptx=as_ptx).compile(self._judge)
        said = [
            each.message
            for each in (*compiled.warnings, *compiled.remarks)
            if each.message.partition(":")[0] not in PASSES
        ]
        if (needed := max(binary.shared_bytes for binary in compiled.variant.binaries)) > CARDS[
            self.arch
        ].shared_bytes:
            said.append(f"it takes {needed} bytes of shared memory")
        return [f"sm_{self.arch} {self.code.name} {dict(self.config.bindings)}: {each}" for each in said]


def report(arch, precision, as_ptx=False):
    with launches_on(arch, precision) as launches:
        run_everything(PRECISIONS[precision])
    distinct = {each.planned.variant.plan.steps: each for each in launches}.values()
    faults = [fault for each in distinct for fault in each.faults(as_ptx=as_ptx)]
    print(f"sm_{arch} {precision}: {len(distinct)} kernels", *faults, sep="\n  ", flush=True)
    return faults


if __name__ == "__main__":
    cases = list(itertools.product([int(arch) for arch in sys.argv[1:]] or CARDS, PRECISIONS))
    with ProcessPoolExecutor() as pool:
        sys.exit(any([*pool.map(report, *zip(*cases, strict=True))]))
