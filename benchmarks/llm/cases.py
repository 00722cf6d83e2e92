"""The cases. Each has a small size and a full one, with the same consts, so both run the same instance of a kernel."""

import itertools
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

SMS = 132  # An H100's.


class Launch(NamedTuple):
    kernel: str
    grid: tuple
    arguments: tuple
    settings: dict
    """The consts, and perhaps `num_warps` and `num_stages`."""


class Work(NamedTuple):
    launches: list[Launch]
    outputs: tuple
    expected: Callable
    """Gives the outputs in float64."""
    by_torch: Callable | None = None
    """Gives the first output or outputs, on a GPU."""
    slack: float = 1
    """Multiplies the tolerance."""


class Case(NamedTuple):
    source: Path
    build: Callable
    small: dict
    full: dict

    def work(self, size, device):
        torch.manual_seed(0)
        return self.build(Maker(device), **getattr(self, size))


class Maker:
    def __init__(self, device):
        self.device, self.random = device, random.Random(0)

    def normal(self, *shape, scale=1.0, dtype=torch.bfloat16):
        return torch.empty(shape, device=self.device, dtype=dtype).normal_(std=scale)

    def empty(self, *shape, dtype=torch.bfloat16):
        return torch.empty(shape, device=self.device, dtype=dtype)

    def below(self, limit, *shape, dtype=torch.int32):
        return torch.randint(limit, shape, device=self.device, dtype=dtype)

    def integers(self, values):
        return torch.tensor(list(values), device=self.device, dtype=torch.int32)


def cdiv(a, b):
    return -(-a // b)


def launch(kernel, grid, *arguments, **settings):
    return Launch(kernel, grid, arguments, settings)


def attend(q, k, v, seen):
    """One head, or a stack of them."""
    scores = q.double() @ k.double().mT * q.shape[-1] ** -0.5
    return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v.double()


def causal(q, k, v):
    return attend(q, k, v, torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).tril())


def with_gradients(function, inputs, d_out):
    inputs = [each.detach().requires_grad_() for each in inputs]
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, d_out)


def cudnn_attention(q, k, v):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True).squeeze(0)


def flash(make, heads, n, d, backward=False):
    q, k, v, d_o = (make.normal(heads, n, d) for _ in range(4))
    o, d_q, d_k, d_v = (make.empty(heads, n, d) for _ in range(4))
    lse, delta = (make.empty(heads, n, dtype=torch.float32) for _ in range(2))
    grid, sizes = (n // 128, heads), (heads, n, d**-0.5)
    tiles = {"HEAD": d, "BM": 128, "BN": 128 if d == 128 else 64, "num_warps": 8, "num_stages": 3}
    launches = [launch("flash_forward", grid, q, k, v, o, lse, *sizes, **tiles)]
    if not backward:
        return Work(
            launches, (o,), lambda: [torch.stack([*map(causal, q, k, v)])], lambda: [cudnn_attention(q, k, v)]
        )

    shared = {"HEAD": d, "num_warps": 8, "num_stages": 3}
    launches += [
        launch("flash_backward_q", grid, q, k, v, o, d_o, d_q, lse, delta, *sizes, BM=128, BN=64, **shared),
        launch(
            "flash_backward_kv", grid, q, k, v, d_o, d_k, d_v, lse, delta, *sizes, BM=64, BN=128, **shared
        ),
    ]

    def expected():
        each = [
            with_gradients(causal, [x[i].double() for x in (q, k, v)], d_o[i].double()) for i in range(heads)
        ]
        return [torch.stack(parts) for parts in zip(*each, strict=True)]

    # `delta` comes from the rounded `o`, which puts the worst row of `d_q` 7% off at the full size, in cuDNN too.
    return Work(
        launches,
        (o, d_q, d_k, d_v),
        expected,
        lambda: with_gradients(cudnn_attention, (q, k, v), d_o),
        slack=5,
    )


def varlen(make, sequences, longest, heads, d=128):
    lengths = [longest, 1] + [make.random.randint(longest // 16, longest) for _ in range(sequences - 2)]
    bounds = [0, *itertools.accumulate(lengths)]
    starts = make.integers(bounds)
    q, k, v = (make.normal(bounds[-1], heads, d) for _ in range(3))
    o = torch.empty_like(q)
    tiles = {"HEAD": d, "BM": 128, "BN": 128, "num_warps": 8, "num_stages": 3}
    run = launch(
        "varlen_forward", (cdiv(longest, 128), heads, sequences), q, k, v, o, starts, heads, d**-0.5, **tiles
    )

    def one(a, b):
        return torch.stack([causal(q[a:b, h], k[a:b, h], v[a:b, h]) for h in range(heads)], 1)

    def by_torch():
        return torch.ops.aten._flash_attention_forward(
            q, k, v, starts, starts, longest, longest, 0.0, True, False
        )[:1]

    return Work(
        [run], (o,), lambda: [torch.cat([one(a, b) for a, b in itertools.pairwise(bounds)])], by_torch
    )


def paged(make, sequences, pages, kv_heads, group=4, d=128, page=16):
    counts = [pages * page] + [
        make.random.randint(pages * page // 2, pages * page) for _ in range(sequences - 1)
    ]
    table = make.integers(make.random.sample(range(sequences * pages), sequences * pages)).view(
        sequences, pages
    )
    k, v = (make.normal(sequences * pages, page, kv_heads, d) for _ in range(2))
    q, o = make.normal(sequences, kv_heads, group, d), make.empty(sequences, kv_heads, group, d)
    arguments = q, k, v, o, table, make.integers(counts), kv_heads, pages, d**-0.5
    tiles = {"HEAD": d, "GROUP": group, "PAGE": page, "BN": 64, "num_warps": 4, "num_stages": 3}

    def one(i):
        keys, values = (cache[table[i].long()].flatten(0, 1).transpose(0, 1) for cache in (k, v))
        return attend(q[i], keys, values, torch.arange(pages * page, device=q.device) < counts[i])

    run = launch("paged_decode", (kv_heads, sequences), *arguments, **tiles)
    return Work([run], (o,), lambda: [torch.stack([one(i) for i in range(sequences)])])


def gemm(make, m, n, k, step):
    a, b, c = make.normal(m, k), make.normal(k, n, scale=k**-0.5), make.empty(m, n)
    tiles = {"BM": 128, "BN": 256, "BK": 64, "STEP": step, "num_warps": 8, "num_stages": 3}
    run = launch(
        "pointer_gemm", (cdiv(m, 128) * cdiv(n, 256),), a, b, c, m, n, k, *a.stride(), *b.stride(), **tiles
    )
    return Work([run], (c,), lambda: [a.double() @ b.double()], lambda: [a @ b])


def batched(make, batch, m, n, k):
    a, b, c = make.normal(batch, m, k), make.normal(batch, k, n, scale=k**-0.5), make.empty(batch, m, n)
    tiles = {"BM": 128, "BN": 256, "BK": 64, "num_warps": 8, "num_stages": 3}
    run = launch("batched_gemm", (cdiv(n, 256), cdiv(m, 128), batch), a, b, c, batch, m, n, k, **tiles)
    return Work([run], (c,), lambda: [a.double() @ b.double()], lambda: [a @ b])


def grouped(make, experts, most, n, k, programs):
    counts = [most, 0] + [make.random.randint(1, most) for _ in range(experts - 2)]
    bounds = [0, *itertools.accumulate(counts)]
    starts, ends = make.integers(bounds), make.integers(bounds[1:])
    x, w, y = make.normal(bounds[-1], k), make.normal(experts, k, n, scale=k**-0.5), make.empty(bounds[-1], n)
    tiles = {"BM": 128, "BN": 256, "BK": 64, "num_warps": 8, "num_stages": 3}
    return Work(
        [launch("grouped_gemm", (programs,), x, w, y, starts, experts, n, k, programs, **tiles)],
        (y,),
        lambda: [
            torch.cat([rows.double() @ each.double() for rows, each in zip(x.split(counts), w, strict=True)])
        ],
        lambda: [torch._grouped_mm(x, w, ends)],
    )


def mxfp4(make, m, n, k, kernel):
    x, y = make.normal(m, k), make.empty(m, n)
    w, scales = (
        make.below(256, n, k // 2, dtype=torch.uint8),
        make.below(6, n, k // 32, dtype=torch.uint8) + 118,
    )
    codes = w.view(torch.int16) if kernel == "mxfp4_dot_scaled" else w
    tiles = {"BM": 64, "BN": 128, "BK": 128, "num_warps": 8, "num_stages": 3}

    def expected():
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=x.device)
        values = torch.cat([sizes, -sizes])[torch.stack([w & 15, w >> 4], -1).int()].view(n, k // 32, 32)
        return [x.double() @ (values * torch.exp2(scales.double() - 127)[..., None]).view(n, k).T]

    return Work(
        [launch(kernel, (n // 128, cdiv(m, 64)), x, codes, scales, y, m, n, k, **tiles)], (y,), expected
    )


def rms_norm(x, gain):
    return F.rms_norm(x, gain.shape, gain, 1e-5)


def rms_forward(make, tokens, columns):
    x, gain, y = make.normal(tokens, columns), make.normal(columns), make.empty(tokens, columns)
    inverse = make.empty(tokens, dtype=torch.float32)
    block = 1 << (columns - 1).bit_length()
    return Work(
        [launch("rms_forward", (tokens,), x, gain, y, inverse, columns, 1e-5, BLOCK=block)],
        (y, inverse),
        lambda: [rms_norm(x.double(), gain.double()), (x.double().square().mean(1) + 1e-5).rsqrt()],
        lambda: [rms_norm(x, gain)],
    )


def rms_backward(make, tokens, columns, share, saved=True):
    x, gain = make.normal(tokens, columns), make.normal(columns)
    # Else the term along `x` is too small for the check to miss it.
    d_y = make.normal(tokens, columns) + x / 2
    inverse = (x.float().square().mean(1, keepdim=True) + 1e-5).rsqrt()
    programs, block = cdiv(tokens, share), 1 << (columns - 1).bit_length()
    d_x, d_gain, partial = (
        torch.empty_like(x),
        make.empty(columns),
        make.empty(programs, columns, dtype=torch.float32),
    )
    arguments = x, gain, inverse, d_y, d_x, partial, tokens, columns, share, 1e-5
    return Work(
        [
            launch("rms_backward", (programs,), *arguments, BLOCK=block, SAVED=saved),
            launch(
                "column_sums", (cdiv(columns, 16),), partial, d_gain, programs, columns, ROWS=256, BLOCK=16
            ),
        ],
        (d_x, d_gain),
        lambda: with_gradients(rms_norm, (x.double(), gain.double()), d_y.double())[1:],
        lambda: torch.ops.aten._fused_rms_norm_backward(d_y, x, [columns], inverse, gain, [True, True]),
    )


def cross_entropy(make, tokens, vocabulary, gradient=False):
    logits, labels = (
        make.normal(tokens, vocabulary, scale=3),
        make.below(vocabulary, tokens, dtype=torch.int64),
    )
    labels[1::16] = -100
    loss, d_logits = make.empty(tokens, dtype=torch.float32), torch.empty_like(logits)
    settings = {"BLOCK": 8192, "GRADIENT": gradient, "num_warps": 8}

    def losses(x):
        return F.cross_entropy(x, labels, reduction="none")

    def reference(x):
        return with_gradients(losses, [x], x.new_ones(tokens)) if gradient else [losses(x)]

    run = launch("cross_entropy", (tokens,), logits, labels, loss, d_logits, vocabulary, **settings)
    outputs = (loss, d_logits) if gradient else (loss,)
    return Work([run], outputs, lambda: reference(logits.double()), lambda: reference(logits))


def rope(make, tokens, heads, half=64, context=8192):
    x, y = make.normal(tokens, heads, 2 * half), make.empty(tokens, heads, 2 * half)
    turns = torch.outer(torch.arange(context), 500000 ** (-torch.arange(half) / half)).to(make.device)
    angles, positions = torch.cat([turns.cos(), turns.sin()], 1), make.below(context, tokens)

    def rotate(x):
        (low, high), (cos, sin) = x.chunk(2, -1), angles[positions, None].to(x.dtype).chunk(2, -1)
        return [torch.cat([low * cos - high * sin, high * cos + low * sin], -1)]

    run = launch("rope", (tokens, cdiv(heads, 16)), x, positions, angles, y, heads, HEADS=16, HALF=half)
    return Work([run], (y,), lambda: rotate(x.double()), lambda: rotate(x))


def swiglu(make, tokens, width):
    x, y = make.normal(tokens, 2 * width), make.empty(tokens, width)

    def gated(x):
        return [F.silu(x[:, :width]) * x[:, width:]]

    run = launch("swiglu", (cdiv(tokens * width, 1024),), x, y, tokens, width, BLOCK=1024)
    return Work([run], (y,), lambda: gated(x.double()), lambda: gated(x))


def case(source, build, fixed=None, **sizes):
    """Each size is a pair: small, then full."""
    small, full = ({name: pair[i] for name, pair in sizes.items()} | (fixed or {}) for i in range(2))
    return Case(Path(__file__).resolve().parent / source, build, small, full)


FLASH = {"heads": (2, 128), "n": (384, 4096)}
PAGED = {"sequences": (3, 64), "kv_heads": (2, 8)}
GEMM = {"m": (200, 4096), "n": (304, 4096), "k": (144, 4096)}
GROUPED = {"experts": (4, 32), "most": (200, 1024), "n": (304, 2048), "k": (144, 4096)}
MXFP4 = {"m": (70, 64), "n": (256, 28672), "k": (256, 8192)}
LOSS = {"tokens": (3, 2048)}

CASES = {
    "flash_128": case("attention.rs", flash, {"d": 128}, **FLASH),
    "flash_64": case("attention.rs", flash, {"d": 64}, **FLASH),
    "flash_train": case("attention.rs", flash, {"d": 128, "backward": True}, **FLASH),
    "varlen": case("attention.rs", varlen, sequences=(4, 16), longest=(300, 4096), heads=(2, 16)),
    "paged_256": case("attention.rs", paged, pages=(16, 256), **PAGED),
    "paged_257": case("attention.rs", paged, pages=(9, 257), **PAGED),
    "gemm_indexed": case("gemm.rs", gemm, {"step": False}, **GEMM),
    "gemm_stepped": case("gemm.rs", gemm, {"step": True}, **GEMM),
    "batched": case("gemm.rs", batched, batch=(2, 128), m=(200, 1024), n=(304, 1024), k=(144, 1024)),
    "grouped_128": case("gemm.rs", grouped, programs=(8, 128), **GROUPED),
    "grouped_132": case("gemm.rs", grouped, programs=(3, SMS), **GROUPED),
    "mxfp4": case("gemm.rs", mxfp4, {"kernel": "mxfp4_gemm"}, **MXFP4),
    "mxfp4_scaled": case("gemm.rs", mxfp4, {"kernel": "mxfp4_dot_scaled"}, **MXFP4),
    "rms_4096": case("memory.rs", rms_forward, {"columns": 4096}, tokens=(5, 16384)),
    "rms_back_4096": case("memory.rs", rms_backward, {"columns": 4096}, tokens=(21, 16384), share=(8, 32)),
    "rms_back_576": case("memory.rs", rms_backward, {"columns": 576}, tokens=(21, 65536), share=(8, 64)),
    "rms_back_128": case("memory.rs", rms_backward, {"columns": 128}, tokens=(21, 262147), share=(8, 64)),
    "rms_redo_576": case(
        "memory.rs", rms_backward, {"columns": 576, "saved": False}, tokens=(21, 65536), share=(8, 64)
    ),
    "loss_50257": case("memory.rs", cross_entropy, {"vocabulary": 50257}, **LOSS),
    "loss_grad_50257": case("memory.rs", cross_entropy, {"vocabulary": 50257, "gradient": True}, **LOSS),
    "loss_grad_128256": case("memory.rs", cross_entropy, {"vocabulary": 128256, "gradient": True}, **LOSS),
    "rope": case("memory.rs", rope, tokens=(5, 16384), heads=(20, 40)),
    "swiglu": case("memory.rs", swiglu, tokens=(5, 4096), width=(688, 14336)),
}
