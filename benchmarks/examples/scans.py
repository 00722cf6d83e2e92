"""A scan and a reduction of several tensors at once: Mamba's selective scan, and Welford's layer norm."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from benchmarks.examples.comparison import Case, Comparison, example


@triton.jit
def then(decay, value, next_decay, next_value):
    return decay * next_decay, value * next_decay + next_value


@triton.jit
def selective_scan_twin(x, delta, a, b, c, y, channels, length, STATE: tl.constexpr, CHUNK: tl.constexpr):
    channel, sequence, state = tl.program_id(0), tl.program_id(1), tl.arange(0, STATE)[:, None]
    own, shared = (sequence * channels + channel) * length, (sequence * STATE + state) * length
    rates = tl.load(a + channel * STATE + state)
    before = tl.zeros([STATE, 1], tl.float32)
    for start in range(0, length, CHUNK):
        time = start + tl.arange(0, CHUNK)
        live = time < length
        step = tl.load(delta + own + time, live, 0.0).to(tl.float32)
        value = step * tl.load(x + own + time, live, 0.0).to(tl.float32)
        value = value * tl.load(b + shared + time, live, 0.0).to(tl.float32)
        decay, fresh = tl.associative_scan((tl.exp(step * rates), value), 1, then)
        h = decay * before + fresh
        tl.store(y + own + time, tl.sum(h * tl.load(c + shared + time, live, 0.0).to(tl.float32), 0), live)
        before = tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, h, 0.0), 1, keep_dims=True)


def selective_scan(make, batch, channels, length, state=16):
    x, y = make.normal(batch, channels, length), make.empty(batch, channels, length)
    delta, a = F.softplus(make.normal(*x.shape) - 2), -make.normal(channels, state, dtype=torch.float32).exp()
    b, c = (make.normal(batch, state, length) for _ in range(2))

    def expected():
        h, outputs = 0, []
        for step, value, into, out in zip(*(t.double().unbind(2) for t in (delta, x, b, c)), strict=True):
            h = torch.exp(step[..., None] * a) * h + (step * value)[..., None] * into[:, None]
            outputs.append((h * out[:, None]).sum(2))
        return [torch.stack(outputs, 2)]

    def twin():
        selective_scan_twin[channels, batch](x, delta, a, b, c, y, channels, length, state, 128)

    ours = example("selective_scan").selective_scan
    runs = {"teenyc": lambda: ours(x, delta, a, b, c, y, batch, channels, length), "Triton": twin}
    return Comparison(runs, (y,), expected, {"Triton": 0.97})


@triton.jit
def merged(n, mean, squares, m, other_mean, other_squares):
    gap, share = other_mean - mean, m / tl.maximum(n + m, 1.0)
    return n + m, mean + gap * share, squares + other_squares + gap * gap * n * share


@triton.jit
def layer_norm_twin(x, gain, bias, y, columns, epsilon, BLOCK: tl.constexpr):
    row, zeros = tl.program_id(0) * columns, tl.zeros([BLOCK], tl.float32)
    count, mean, squares = zeros, zeros, zeros
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        value = tl.where(at < columns, tl.load(x + row + at, at < columns).to(tl.float32), mean)
        gap = value - mean
        count += (at < columns).to(tl.float32)
        mean += gap / tl.maximum(count, 1.0)
        squares += gap * (value - mean)
    total, centre, spread = tl.reduce((count, mean, squares), 0, merged)
    scale = tl.rsqrt(spread / total + epsilon)
    for start in range(0, columns, BLOCK):
        at = start + tl.arange(0, BLOCK)
        live = at < columns
        normal = (tl.load(x + row + at, live).to(tl.float32) - centre) * scale
        result = normal * tl.load(gain + at, live).to(tl.float32) + tl.load(bias + at, live).to(tl.float32)
        tl.store(y + row + at, result, live)


def layer_norm(make, rows, columns):
    x, y = make.normal(rows, columns) + 8, make.empty(rows, columns)
    gain, bias = make.normal(columns), make.normal(columns)

    def twin():
        layer_norm_twin[rows,](x, gain, bias, y, columns, 1e-5, 1024)

    runs = {
        "teenyc": lambda: example("welford").layer_norm(x, gain, bias, y, rows, columns, 1e-5),
        "Triton": twin,
        "torch": lambda: [F.layer_norm(x, [columns], gain, bias)],
    }
    return Comparison(
        runs,
        (y,),
        lambda: [F.layer_norm(x.double(), [columns], gain.double(), bias.double())],
        {"Triton": 0.97},
    )


CASES = {
    "selective_scan": Case(selective_scan, {"batch": (2, 8), "channels": (3, 1536), "length": (300, 2048)}),
    "welford": Case(layer_norm, {"rows": (5, 16384), "columns": (1500, 8192)}),
}
