"""Runs the kernels of this folder, on the GPU or else the CPU, and checks them against torch.

python examples/llm/run.py
"""

import itertools
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import teenyc

FOLDER = Path(__file__).parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16_TOLERANCE = 2e-2


def random(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def adamw(sizes=(5000, 1, 777, 2048), block=1024):
    weights, grads = ([random(size).float() for size in sizes] for _ in range(2))
    means, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    copies = [weight.double() for weight in weights]
    for copy, grad in zip(copies, grads, strict=True):
        copy.grad = grad.double()
    optimiser, kernel = torch.optim.AdamW(copies, lr=0.1), teenyc.load(FOLDER / "adamw.rs").adamw
    *firsts, blocks = itertools.accumulate((-(-size // block) for size in sizes), initial=0)
    for step in (1, 2, 3):
        kernel(
            weights,
            grads,
            means,
            squares,
            sizes,
            firsts,
            blocks,
            step,
            0.1,
            0.9,
            0.999,
            1e-8,
            0.01,
            BLOCK=block,
        )
        optimiser.step()
    return torch.cat(weights), torch.cat(copies)


def attention(heads=3, n=300, head=80):
    q, k, v, out = (random(heads, n, head) for _ in range(4))
    teenyc.load(FOLDER / "attention.rs").attention(q, k, v, out, heads, n, head**-0.5, HEAD=head)
    return out, F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True)


def gemm(m=200, n=136, k=300):
    a, b, c = random(m, k), random(k, n), random(m, n)
    teenyc.load(FOLDER / "gemm.rs").gemm(a, b, c, m, n, k)
    return c, a.double() @ b.double()


def fp8_gemm(m=200, n=136, k=304):
    x, w, y = random(m, k).to(torch.float8_e4m3fn), random(n, k).to(torch.float8_e4m3fn), random(m, n)
    x_scales, w_scales = random(m).float(), random(n).float()
    teenyc.load(FOLDER / "fp8_gemm.rs").fp8_gemm(x, w, x_scales, w_scales, y, m, n, k)
    return y, x.double() @ w.double().T * x_scales[:, None] * w_scales


def grouped_gemm(m=(200, 7, 0), n=(136, 264, 64), k=(304, 64, 8)):
    a, b, c = ([*map(random, rows, columns)] for rows, columns in ((m, k), (k, n), (m, n)))
    tiles = max(-(-rows // 128) * -(-columns // 256) for rows, columns in zip(m, n, strict=True))
    teenyc.load(FOLDER / "grouped_gemm.rs").grouped_gemm(a, b, c, m, n, k, tiles)
    products = [x.double() @ y.double() for x, y in zip(a, b, strict=True)]
    return (torch.cat([each.flatten() for each in results]) for results in (c, products))


def rms_norm(rows=50, columns=1000):
    x, gain, y = random(rows, columns), random(columns), random(rows, columns)
    teenyc.load(FOLDER / "rms_norm.rs").rms_norm(x, gain, y, rows, columns, 1e-5, BLOCK=1024)
    return y, F.rms_norm(x.double(), [columns], gain.double(), 1e-5)


def rope(tokens=7, heads=20, head=96):
    x, y = random(tokens, heads, head), random(tokens, heads, head)
    positions = torch.randint(100, [tokens], device=DEVICE, dtype=torch.int32)
    turns = torch.outer(torch.arange(100), 10000 ** -(torch.arange(0, head, 2) / head)).to(DEVICE)
    angles = torch.cat([turns.cos(), turns.sin()], 1)
    teenyc.load(FOLDER / "rope.rs").rope(x, positions, angles, y, tokens, heads, HEAD=head)
    turned = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * turns[positions, None].double())
    return y, torch.cat([turned.real, turned.imag], -1)


def selective_scan(batch=2, channels=3, length=200, state=16):
    x, y, b, c = (random(batch, size, length) for size in (channels, channels, state, state))
    delta, a = F.softplus(random(*x.shape) - 2), -random(channels, state).float().exp()
    teenyc.load(FOLDER / "selective_scan.rs").selective_scan(x, delta, a, b, c, y, batch, channels, length)
    h, outputs = 0, []
    for step, value, into, out in zip(*(each.double().unbind(2) for each in (delta, x, b, c)), strict=True):
        h = torch.exp(step[..., None] * a) * h + (step * value)[..., None] * into[:, None]
        outputs.append((h * out[:, None]).sum(2))
    return y, torch.stack(outputs, 2)


def welford(rows=5, columns=1500):
    x, gain, bias, y = random(rows, columns) + 8, random(columns), random(columns), random(rows, columns)
    teenyc.load(FOLDER / "welford.rs").layer_norm(x, gain, bias, y, rows, columns, 1e-5)
    return y, F.layer_norm(x.double(), [columns], gain.double(), bias.double())


def main():
    torch.manual_seed(0)
    for example in (adamw, attention, gemm, fp8_gemm, grouped_gemm, rms_norm, rope, selective_scan, welford):
        actual, expected = example()
        error = ((actual - expected).abs().max() / expected.abs().max()).item()
        if not error <= BF16_TOLERANCE:
            sys.exit(f"{example.__name__} on {DEVICE} DIFFERS from torch (relative error {error:.1e})")
        print(f"{example.__name__} on {DEVICE} agrees with torch (relative error {error:.1e})")


if __name__ == "__main__":
    main()
