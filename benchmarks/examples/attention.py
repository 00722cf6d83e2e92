"""Causal attention with heads whose size is no power of two."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.examples.comparison import Case, Comparison, example
from benchmarks.llm.cases import causal, cudnn_attention
from benchmarks.llm.twins import LOG2_E, causal_tile


@triton.jit
def padded_attention(qs, ks, vs, outs, n, scale, PADDED: tl.constexpr, BLOCK: tl.constexpr):
    """The descriptors' blocks are wider than their rows, so TMA fills the padding with zeros."""
    base, first = tl.program_id(1) * n, (n // BLOCK - 1 - tl.program_id(0)) * BLOCK
    out, _ = causal_tile(qs, ks, vs, base, first, scale * LOG2_E, PADDED, BLOCK, BLOCK)
    outs.store([base + first, 0], out)


def attention(make, heads, n, head):
    q, k, v = (make.normal(heads, n, head) for _ in range(3))
    out, scale, padded = torch.empty_like(q), head**-0.5, triton.next_power_of_2(head)

    def ours(**options):
        return lambda: example("attention", **options).attention(q, k, v, out, heads, n, scale, HEAD=head)

    def twin():
        tiles = [TensorDescriptor.from_tensor(x.view(-1, head), [128, padded]) for x in (q, k, v, out)]
        padded_attention[n // 128, heads](*tiles, n, scale, padded, 128, num_warps=8, num_stages=3)

    runs = {
        "teenyc": ours(),
        "Triton": twin,
        "without `cut_tiles`": ours(disable=("cut_tiles",)),
        "cuDNN": lambda: [cudnn_attention(q, k, v)],
    }
    return Comparison(runs, (out,), lambda: [torch.stack([*map(causal, q, k, v)])], {"Triton": 1.0})


CASES = {
    f"attention_{head}": Case(attention, {"heads": (2, 64), "n": (200, 4096), "head": (head, head)})
    for head in (80, 96)
}
