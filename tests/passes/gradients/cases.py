"""Kernels with their meaning in torch. The first table can be raised to formulas, and the second keeps its tiles."""

from functools import reduce

import numpy as np
import torch
import torch.nn.functional as F

from tests.passes.gradients.harness import Case

ROW = "let r = T::program_id(Axis::X);"
LANES = "let j = T::arange(0, 16); let live = Some(j < n);"
STRIP = "let i = T::program_id(Axis::X) * 16 + T::arange(0, 16); let live = Some(i < n);"
TILE = """let (i, j) = (T::program_id(Axis::X) * 16 + T::arange(0, 16), T::program_id(Axis::Y) * 16 + T::arange(0, 16));
let (i, j) = (i[(.., None)], j[(None, ..)]);"""
PICKS = np.array([3, 0, 3, 6, 3], np.int32)


def product(epilogue):
    return f"""{TILE}
    let mut acc = T::zeros::<D>(&[16, 16]);
    for start in (0..depth).step_by(16) {{
        let at = start + T::arange(0, 16);
        let left = T::load(a + i * depth + at[(None, ..)], Some((i < m) & (at[(None, ..)] < depth)));
        let right = T::load(w + j * depth + at[(.., None)], Some((j < n) & (at[(.., None)] < depth)));
        acc = T::dot::<D, D>(left, right, Some(acc), InputPrecision::IEEE);
    }}
    let z = acc + T::load(bias + j, Some(j < n));
    T::store(y + i * n + j, {epilogue}, Some((i < m) & (j < n)));"""


def windows(step, pad, width, update, start="0.0", fill="0.0"):
    return f"""let (c, o) = (T::program_id(Axis::X), T::arange(0, 16));
    let mut acc = T::full::<D>(&[16], {start});
    for tap in 0..{width} {{
        let at = o * {step} + tap - {pad};
        let v = T::load(x + c * n + at, Some((o < m) & (at >= 0) & (at < n)), Some({fill}));
        {update};
    }}
    T::store(y + c * m + o, acc, Some(o < m));"""


ONLINE = """let (mut top, mut total) = (T::full::<D>(&[], D::NEG_INFINITY), T::zeros::<D>(&[]));
    for start in (0..n).step_by(4) {
        let j = start + T::arange(0, 4);
        let v = T::load(x + r * n + j, Some(j < n), Some(D::NEG_INFINITY));
        let higher = T::maximum(top, T::max(v));
        total = total * T::exp(top - higher) + T::sum(T::exp(v - higher));
        top = higher;
    }"""
PRODUCT_INPUTS, PRODUCT_SIZES = {"a": (20, 19), "w": (21, 19), "bias": (21,)}, {"m": 20, "n": 21, "depth": 19}

RAISED = {
    "a map": Case(
        f"{STRIP} let v = T::load(x + i, live); T::store(y + i, T::sigmoid(v) * T::load(w + i, live) / v, live);",
        {"x": (37,), "w": (37,)}, lambda x, w: x.sigmoid() * w / x, 3, {"n": 37},
    ),
    "a bias and a scale": Case(
        f"""{ROW}{LANES} let at = r * n + j;
        T::store(y + at, T::load(x + at, live) * T::load(s) + T::load(b + j, live), live);""",
        {"x": (5, 11), "b": (11,), "s": (1,)}, lambda x, b, s: x * s + b, 5, {"n": 11},
    ),
    "softmax": Case(
        f"""{ROW}{LANES} let v = T::load(x + r * n + j, live, Some(D::NEG_INFINITY));
        T::store(y + r * n + j, T::softmax(v), live);""",
        {"x": (5, 11)}, lambda x: x.softmax(1), 5, {"n": 11},
    ),
    "an online log-sum-exp": Case(
        f"{ROW}{ONLINE} T::store(y + r, top + T::log(total));", {"x": (5, 11)}, lambda x: x.logsumexp(1), 5, {"n": 11}
    ),
    "layer norm": Case(
        f"""{ROW}{LANES} let v = T::load(x + r * n + j, live);
        let centred = T::where_(j < n, v - T::sum(v) / n as D, 0.0);
        let scaled = centred * T::rsqrt(T::sum(centred * centred) / n as D + 1e-5);
        T::store(y + r * n + j, scaled * T::load(w + j, live) + T::load(b + j, live), live);""",
        {"x": (5, 11), "w": (11,), "b": (11,)}, lambda x, w, b: F.layer_norm(x, [11], w, b), 5, {"n": 11},
    ),
    "layer norm of many long rows": Case(
        """let (r, j) = (T::program_id(Axis::X), T::arange(0, 512)); let live = Some(j < n);
        let v = T::load(x + r * n + j, live);
        let scaled = v * T::rsqrt(T::sum(v * v) / n as D);
        T::store(y + r * n + j, scaled * T::load(w + j, live) + T::load(b + j, live), live);""",
        {"x": (2301, 264), "w": (264,), "b": (264,)}, lambda x, w, b: F.rms_norm(x, [264], w, 0.0) + b,
        2301, {"n": 264},
    ),
    "group norm": Case(
        """let (g, j) = (T::program_id(Axis::X), T::arange(0, 16));
        let (at, live) = (g * 3 * n + j, Some(j < 3 * n));
        let v = T::load(x + at, live);
        let scaled = v * T::rsqrt(T::sum(v * v));
        T::store(y + at, scaled * T::load(w + g * 3 + j / n, live), live);""",
        {"x": (2, 3, 5), "w": (2, 3, 1)}, lambda x, w: F.normalize(x, dim=(1, 2)) * w, 2, {"n": 5},
    ),
    "a maximum with ties": Case(
        f"""{ROW} let mut top = T::full::<D>(&[2], D::NEG_INFINITY);
        for start in (0..n).step_by(2) {{
            let j = start + T::arange(0, 2);
            top = T::maximum(top, T::load(x + r * n + j, Some(j < n), Some(D::NEG_INFINITY)));
        }}
        T::store(y + r, T::max(top));""",
        {"x": [[2.0, 2, 2, 1, 0], [0, 1, 3, 2, 3]]}, lambda x: x.amax(1), 2, {"n": 5},
    ),
    "a product": Case(product("z"), PRODUCT_INPUTS, F.linear, (2, 2), PRODUCT_SIZES),
    "a product with an activation": Case(
        product("T::tanh(z * 0.25)"), PRODUCT_INPUTS, lambda *each: (F.linear(*each) / 4).tanh(), (2, 2), PRODUCT_SIZES
    ),
    "a sum by atomics": Case(
        f"{STRIP} let v = T::load(x + i, live); T::atomic_add(y, T::sum(v * v));",
        {"x": (37,)}, lambda x: x.square().sum(0, True), 3, {"n": 37},
    ),
    "halves of a row": Case(
        f"""{ROW}{LANES} let (at, far) = (r * 2 * n + j, r * 2 * n + n + j);
        let (a, b) = (T::load(x + at, live), T::load(x + far, live));
        T::store(y + at, a * b, live); T::store(y + far, a - b, live);""",
        {"x": (3, 2, 7)}, lambda x: torch.stack([x[:, 0] * x[:, 1], x[:, 0] - x[:, 1]], 1), 3, {"n": 7},
    ),
    "a part of each row": Case(
        f"{ROW}{LANES} T::store(y + r * n + j, T::exp(T::load(x + r * 9 + 2 + j, live)), live);",
        {"x": (3, 9)}, lambda x: x[:, 2:7].exp(), 3, {"n": 5},
    ),
    "a stencil": Case(
        f"{STRIP} T::store(y + i, T::load(x + i, live) * T::load(x + i + 1, live), live);",
        {"x": (38,)}, lambda x: x[:-1] * x[1:], 3, {"n": 37},
    ),
    "a stencil on rows with a border": Case(
        f"""{ROW}{LANES} let tap = |step: i32| T::load(x + (r + 1) * (n + 2) + j + 1 + step, live);
        T::store(y + r * n + j, tap(-1) + tap(1) + tap(-n - 2) + tap(n + 2) - tap(0) * 4.0, live);""",
        {"x": (7, 13)},
        lambda x: x[1:-1, :-2] + x[1:-1, 2:] + x[:-2, 1:-1] + x[2:, 1:-1] - x[1:-1, 1:-1] * 4, 5, {"n": 11},
    ),
    "a convolution": Case(
        windows(1, 1, 3, "acc += v * T::load(w + tap)"), {"x": (3, 1, 13), "w": (1, 1, 3)},
        lambda x, w: F.conv1d(x, w, padding=1), 3, {"n": 13, "m": 13},
    ),
    "a strided convolution": Case(
        windows(2, 2, 5, "acc += v * T::load(w + tap)"), {"x": (3, 1, 14), "w": (1, 1, 5)},
        lambda x, w: F.conv1d(x, w, stride=2, padding=2), 3, {"n": 14, "m": 7},
    ),
    "overlapping pools": Case(
        windows(2, 1, 3, "acc = T::maximum(acc, v)", "D::NEG_INFINITY", "D::NEG_INFINITY"), {"x": (3, 1, 13)},
        lambda x: F.max_pool1d(x, 3, 2, 1), 3, {"n": 13, "m": 7},
    ),
    "pools with gaps": Case(
        windows(3, 0, 2, "acc += v * v"), {"x": (3, 1, 13)},
        lambda x: F.avg_pool1d(x * x, 2, 3) * 2, 3, {"n": 13, "m": 4},
    ),
    "a branch that would be NaN": Case(
        f"{STRIP} let v = T::load(x + i, live); T::store(y + i, T::where_(v > 0.0, T::log(T::sqrt(v)) * v, v), live);",
        {"x": (37,)}, lambda x: torch.where(x > 0, x.abs().sqrt().log() * x, x), 3, {"n": 37},
    ),
    "a fill": Case(
        f"{STRIP} T::store(y + i, T::load(x + i, Some(i < 5), Some(T::load(s))) * i as D, live);",
        {"x": (5,), "s": (1,)}, lambda x, s: torch.cat([x, s.expand(15)]) * torch.arange(20), 2, {"n": 20},
    ),
}  # fmt: skip

SCATTERED = {
    "an embedding": Case(
        f"{ROW}{LANES} T::store(y + r * n + j, T::load(x + T::load(picks + r) * n + j, live), live);",
        {"x": (8, 11)}, lambda x: x[PICKS], 5, {"picks": PICKS, "n": 11},
    ),
    "a pixel shuffle": Case(
        """let i = T::program_id(Axis::X) * 64 + T::arange(0, 64);
        let (u, v, plane) = (i % 64, i / 64 % 4, i / 256);
        T::store(y + i, T::load(x + (((plane * 2 + v % 2) * 2 + u % 2) * 2 + v / 2) * 32 + u / 2));""",
        {"x": (12, 2, 32)}, lambda x: F.pixel_shuffle(x, 2), 12,
    ),
    "picks, some from other rows": Case(
        f"{ROW} T::store(y + r, T::exp(T::load(x + r * n + T::load(picks + r))));",
        {"x": (6, 4)}, lambda x: x.flatten()[np.arange(5) * 4 + PICKS].exp(), 5, {"picks": PICKS, "n": 4},
    ),
    "cross-entropy": Case(
        f"{ROW}{ONLINE} T::store(y + r, top + T::log(total) - T::load(x + r * n + T::load(picks + r)));",
        {"x": (5, 11)}, lambda x: F.cross_entropy(x, torch.tensor(PICKS).long(), reduction="none"), 5,
        {"picks": PICKS, "n": 11},
    ),
}  # fmt: skip

ATTENTION = """let rows = (T::program_id(Axis::X) * 16 + T::arange(0, 16))[(.., None)];
    let head = T::arange(0, 16);
    let queries = T::load(q + rows * 16 + head, Some(rows < n));
    let (mut top, mut total) = (T::full::<D>(&[16], D::NEG_INFINITY), T::zeros::<D>(&[16]));
    let mut acc = T::zeros::<D>(&[16, 16]);
    let first = T::program_id(Axis::X) * 16;
    for (from, to) in [(0, first), (first, first + 16)] {
        for start in (from..to).step_by(16) {
            let at = start + T::arange(0, 16);
            let (tile, live) = (at[(.., None)] * 16 + head, Some(at[(.., None)] < n));
            let scores = T::dot::<D, D>(queries, T::trans(T::load(k + tile, live)), None, InputPrecision::IEEE);
            let scores = T::where_((rows >= at) & (rows < n), scores, D::NEG_INFINITY);
            let higher = T::maximum(top, T::max(scores, Some(1)));
            let (weights, fade) = (T::exp(scores - higher[(.., None)]), T::exp(top - higher));
            acc = T::dot::<D, D>(weights, T::load(v + tile, live), Some(acc * fade[(.., None)]), InputPrecision::IEEE);
            (top, total) = (higher, total * fade + T::sum(weights, Some(1)));
        }
    }
    T::store(y + rows * 16 + head, acc / total[(.., None)], Some(rows < n));"""


def causal_attention(q, k, v):
    scores = (q @ k.T).masked_fill(torch.ones(len(q), len(k), dtype=torch.bool).triu(1), -torch.inf)
    return {"y": scores.softmax(1) @ v, "lse": scores.logsumexp(1)}


def recurrence(x, w, steps):
    state, states = torch.zeros(4, dtype=x.dtype), []
    for row in x[:steps]:
        states.append(state := (state * w + row).tanh())
    return torch.stack(states)


def linear_scan(a, x):
    states = [x[0]]
    for decay, item in zip(a[1:], x[1:], strict=True):
        states.append(decay * states[-1] + item)
    return torch.stack(states)


RECUR = "h = T::tanh(h * gain + T::load(x + t * 4 + j)); T::store(y + t * 4 + j, h);"
STATE = "let j = T::arange(0, 4); let (gain, mut h) = (T::load(w + j), T::zeros::<D>(&[4]));"
EIGHT = "let j = T::arange(0, 8); let v = T::load(x + j);"
TEN = "let j = T::arange(0, 10); let v = T::load(x + j);"

KEPT = {
    "columns and rows normalised in turn": Case(
        ROW + """let at = r * 30 + T::arange(0, 5)[(.., None)] * 6 + T::arange(0, 6)[(None, ..)];
        let mut v = T::exp(T::load(x + at));
        #[unroll] for axis in 0..4 { v /= T::sum(v, Some(axis % 2), true); }
        T::store(y + at, v);""",
        {"x": (3, 5, 6)},
        lambda x: reduce(lambda v, axis: v / v.sum(axis, keepdim=True), (1, 2, 1, 2), x.exp()), 3,
    ),
    "attention": Case(
        ATTENTION, dict.fromkeys("qkv", (37, 16)),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=1), 3, {"n": 37},
    ),
    "attention with its log-sum-exp": Case(
        ATTENTION.replace("+ head, acc / total[(.., None)], Some(rows < n));", "+ head, acc / total[(.., None)]);")
        + "T::store(lse + first + head, top + T::log(total));",
        dict.fromkeys("qkv", (32, 16)), causal_attention, 2, {"n": 32},
    ),
    "attention a key at a time": Case(
        f"""{ROW} let j = T::arange(0, 4); let (mut total, mut acc) = (T::zeros::<D>(&[]), T::zeros::<D>(&[4]));
        for key in 0..n {{
            let weight = T::exp(T::sum(T::load(q + r * 4 + j) * T::load(k + key * 4 + j)));
            (total, acc) = (total + weight, acc + weight * T::load(v + key * 4 + j));
        }}
        T::store(y + r * 4 + j, acc / total);""",
        dict.fromkeys("qkv", (9, 4)), lambda q, k, v: (q @ k.T).softmax(1) @ v, 9, {"n": 9},
    ),
    "a recurrence": Case(
        f"{STATE} for t in 0..n {{ {RECUR} }}", {"x": (7, 4), "w": (4,)}, lambda x, w: recurrence(x, w, 7), 1, {"n": 7}
    ),
    "a recurrence that is longer than its tape": Case(
        f"{STATE} let mut t = 0; while T::load(flags + t) != 0 {{ {RECUR} t += 1; }}", {"x": (72, 4), "w": (4,)},
        lambda x, w: recurrence(x, w, 70), 1, {"flags": (np.arange(72) < 70).astype(np.int32)},
    ),
    "nested recurrences with a break": Case(
        f"""{EIGHT} let mut h = v;
        for outer in 0..n {{ for inner in 0..9 {{ if inner > outer {{ break; }} h = T::sin(h) * v; }} h = h + v; }}
        T::store(y + j, h);""",
        {"x": (8,)}, lambda x: ((x.sin() * x + x).sin() * x).sin() * x + x, 1, {"n": 2},
    ),
    "stepped pointers": Case(
        """let j = T::arange(0, 4); let (mut from, mut to, mut h) = (x + j, y + j, T::full::<D>(&[4], 1.0));
        for _ in 0..n { h = h * T::load(from); T::store(to, h); from = from + 4; to = to + 4; }
        T::store(to, T::load(from));""",
        {"x": (4, 4)}, lambda x: torch.cat([x[:3].cumprod(0), x[3:]]), 1, {"n": 3},
    ),
    "a pointer that skips": Case(
        """let (mut from, mut h) = (x, T::full::<D>(&[], 1.0));
        for t in 0..n { h = h * T::load(from); from = from + t + 1; } T::store(y, h);""",
        {"x": (7,)}, lambda x: x[[0, 1, 3, 6]].prod(0, True), 1, {"n": 4},
    ),
    "a choice of buffer": Case(
        f"""{ROW} let from = if r % 2 == 0 {{ x }} else {{ w }}; let j = r * 4 + T::arange(0, 4);
        T::store(y + j, T::exp(T::load(from + j)));""",
        {"x": (3, 4), "w": (3, 4)}, lambda x, w: torch.stack([x[0], w[1], x[2]]).exp(), 3,
    ),
    "branches and an early return": Case(
        f"""{ROW} let v = T::load(x + r); if v < 0.0 {{ T::store(y + r, v * T::load(x)); return; }}
        T::store(y + r, if v > 1.0 {{ T::log(v - 1.0) * T::load(x + 1) }} else {{ T::sqrt(v) }});""",
        {"x": [-2.0, 0.25, 3]}, lambda x: torch.stack([x[0] * x[0], x[1].sqrt(), (x[2] - 1).log() * x[1]]), 3,
    ),
    "a store that is overwritten": Case(
        f"{EIGHT} T::store(y + j, v * v); T::store(y + j, v * 3.0, Some(j % 3 == 0));",
        {"x": (8,)}, lambda x: torch.where(torch.arange(8) % 3 == 0, x * 3, x * x),
    ),
    "the last trip's store": Case(
        "for t in 0..n { T::store(y, T::exp(T::load(x + t))); }", {"x": (5,)}, lambda x: x[4:].exp(), 1, {"n": 5}
    ),
    "a store that every program repeats": Case(
        f"{EIGHT} T::store(y + j, v * v);", {"x": (8,)}, lambda x: x * x, 3
    ),
    "an update in place": Case(
        f"{STRIP} T::store(x + i, T::load(x + i, live) * 3.0 + T::load(w + i, live), live);",
        {"x": (40,), "w": (37,)}, lambda x, w: {"x": torch.cat([x[:37] * 3 + w, x[37:]])}, 3, {"n": 37},
    ),
    "a buffer that is read back": Case(
        f"{EIGHT} T::store(spare + j, v * v); T::store(y + j, T::load(spare + (7 - j)) * 2.0);",
        {"x": (8,)}, lambda x: 2 * (x * x).flip(0), 1, {"spare": np.zeros(8)},
    ),
    "a scatter": Case(
        "let j = T::arange(0, 5); T::atomic_add(y + T::load(picks + j), T::sin(T::load(x + j)));",
        {"x": (5,)}, lambda x: torch.zeros(8, dtype=x.dtype).index_add(0, torch.tensor(PICKS), x.sin()), 1,
        {"picks": PICKS},
    ),
    "running sums and products": Case(
        f"{TEN} T::store(y + j, T::cumsum(v, 0, true) * T::cumprod(v, 0));",
        {"x": [1.0, 2, -1, 0.5, 3, 0, 2, 1, 1, 4]}, lambda x: x.flip(0).cumsum(0).flip(0) * x.cumprod(0),
    ),
    "a scan of two tensors": Case(
        f"""{TEN} let gain = T::load(s);
        let (_, h) = T::associative_scan((T::load(a + j), v), 0, |(p, q), (r, t)| (p * r * gain, q * r * gain + t));
        T::store(y + j, h);""",
        {"a": (10,), "x": (10,), "s": (1,)}, lambda a, x, s: linear_scan(a * s, x),
    ),
    "folds": Case(
        f"{TEN} T::store(y, T::reduce::<D, D>(v, 0, |a, b| a * b) + T::max_with_indices(v, 0).0);",
        {"x": (10,)}, lambda x: x.prod(0, True) + x.max(),
    ),
    "a gather within a tile": Case(
        f"{EIGHT} let i = T::arange(0, 5); T::store(y + i, T::gather(v * v, T::load(picks + i), 0));",
        {"x": (8,)}, lambda x: (x * x)[PICKS], 1, {"picks": PICKS},
    ),
    "shapes": Case(
        f"""{EIGHT} let (even, odd) = T::split(T::reshape(T::cumsum(v, 0), &[4, 2]));
        let square = T::trans(T::join(even * odd, T::concat(&[even[1..], odd[..1]], 0)));
        T::store(y + j, T::reshape(square, &[8]));""",
        {"x": (8,)}, lambda x: torch.cat([(s := x.cumsum(0))[::2] * s[1::2], s[2::2], s[1:2]]),
    ),
    "descriptors": Case(
        """let from = T::make_tensor_descriptor(x, &[n, 6], &[6, 1], &[4, 8]);
        let to = T::make_tensor_descriptor(y, &[n, 6], &[6, 1], &[4, 8]);
        let top = T::program_id(Axis::X) * 4;
        let v = T::load_tensor_descriptor(from, &[top, 0]);
        T::store_tensor_descriptor(to, &[top, 0], T::cumsum(v / T::sqrt(T::sum(v * v, Some(1), true)), 1));""",
        {"x": (7, 6)}, lambda x: F.normalize(x).cumsum(1), 2, {"n": 7},
    ),
}  # fmt: skip
