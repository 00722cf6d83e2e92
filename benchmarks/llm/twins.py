"""The kernels of the three Rust files in Python Triton: the same names, arguments, algorithms and tiles."""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = tl.constexpr(1.4426950408889634)
NEG_INFINITY = tl.constexpr(float("-inf"))

_BLOCKS = {
    "flash_forward": {"q": "BM HEAD", "k": "BN HEAD", "v": "BN HEAD", "o": "BM HEAD"},
    "flash_backward_q": {"k": "BN HEAD", "v": "BN HEAD"},
    "flash_backward_kv": {"q": "BM HEAD", "d_o": "BM HEAD"},
    "batched_gemm": {"a": "1 BM BK", "b": "1 BK BN", "c": "1 BM BN"},
}
"""Of the descriptors that are the same in every program."""


def with_descriptors(kernel, arguments, settings):
    """The arguments, with those descriptors built on the host. That is faster. Attention takes tensors too."""
    given = dict(zip(globals()[kernel].arg_names, arguments, strict=False))
    for name, sides in _BLOCKS.get(kernel, {}).items():
        block = [settings.get(side, 1) for side in sides.split()]
        given[name] = TensorDescriptor.from_tensor(given[name].flatten(0, -len(block)), block)
    return tuple(given.values())


# attention.rs


@triton.jit
def no_keys(ROWS: tl.constexpr, HEAD: tl.constexpr):
    top = tl.full([ROWS], NEG_INFINITY, tl.float32)
    return top, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, HEAD], tl.float32)


@triton.jit
def absorb(top, total, acc, scores, values, gain):
    new_top = tl.maximum(top, tl.max(scores, 1) * gain)
    weights = tl.exp2(scores * gain - new_top[:, None])
    fade = tl.exp2(top - new_top)
    acc = tl.dot(weights.to(values.dtype), values, acc * fade[:, None])
    return new_top, total * fade + tl.sum(weights, 1), acc


@triton.jit
def causal_tile(qs, ks, vs, base, first, gain, HEAD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    queries = qs.load([base + first, 0])
    top, total, acc = no_keys(BM, HEAD)
    for at in range(0, first, BN):
        scores = tl.dot(queries, ks.load([base + at, 0]).T)
        top, total, acc = absorb(top, total, acc, scores, vs.load([base + at, 0]), gain)
    for at in range(first, first + BM, BN):
        scores = tl.dot(queries, ks.load([base + at, 0]).T)
        seen = (first + tl.arange(0, BM))[:, None] >= at + tl.arange(0, BN)
        scores = tl.where(seen, scores, NEG_INFINITY)
        top, total, acc = absorb(top, total, acc, scores, vs.load([base + at, 0]), gain)
    return (acc / total[:, None]).to(queries.dtype), top + tl.log2(total)


@triton.jit
def row_tiles(x, rows, pitch, ROWS: tl.constexpr, HEAD: tl.constexpr):
    if isinstance(x, tl.tensor_descriptor):
        return x
    else:
        return tl.make_tensor_descriptor(x, [rows, HEAD], [pitch, 1], [ROWS, HEAD])


@triton.jit
def flash_forward(q, k, v, o, lse, heads, n, scale, HEAD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    base = tl.program_id(1) * n
    first = (n // BM - 1 - tl.program_id(0)) * BM
    qs = row_tiles(q, heads * n, HEAD, BM, HEAD)
    ks = row_tiles(k, heads * n, HEAD, BN, HEAD)
    vs = row_tiles(v, heads * n, HEAD, BN, HEAD)
    os = row_tiles(o, heads * n, HEAD, BM, HEAD)
    out, log_total = causal_tile(qs, ks, vs, base, first, scale * LOG2_E, HEAD, BM, BN)
    tl.store(lse + base + first + tl.arange(0, BM), log_total)
    os.store([base + first, 0], out)


@triton.jit
def flash_backward_q(
    q, k, v, o, d_o, d_q, lse, delta, heads, n, scale, HEAD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    base = tl.program_id(1) * n
    first = (n // BM - 1 - tl.program_id(0)) * BM
    rows = first + tl.arange(0, BM)
    tile = (base + rows)[:, None] * HEAD + tl.arange(0, HEAD)
    ks = row_tiles(k, heads * n, HEAD, BN, HEAD)
    vs = row_tiles(v, heads * n, HEAD, BN, HEAD)
    queries, d_out = tl.load(q + tile), tl.load(d_o + tile)
    row_delta = tl.sum(tl.load(o + tile).to(tl.float32) * d_out.to(tl.float32), 1)
    log_total = tl.load(lse + base + rows)
    acc = tl.zeros([BM, HEAD], tl.float32)
    for on_diagonal in tl.static_range(2):
        for at in range(first if on_diagonal else 0, first + BM if on_diagonal else first, BN):
            keys, values = ks.load([base + at, 0]), vs.load([base + at, 0])
            weights = tl.exp2(tl.dot(queries, keys.T) * (scale * LOG2_E) - log_total[:, None])
            if on_diagonal:
                weights = tl.where(rows[:, None] >= at + tl.arange(0, BN), weights, 0.0)
            d_scores = weights * (tl.dot(d_out, values.T) - row_delta[:, None])
            acc = tl.dot(d_scores.to(keys.dtype), keys, acc)
    tl.store(delta + base + rows, row_delta)
    tl.store(d_q + tile, acc * scale)


@triton.jit
def flash_backward_kv(
    q,
    k,
    v,
    d_o,
    d_k,
    d_v,
    lse,
    delta,
    heads,
    n,
    scale,
    HEAD: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    base = tl.program_id(1) * n
    first = tl.program_id(0) * BN
    key_rows = (first + tl.arange(0, BN))[:, None]
    tile = (base + key_rows) * HEAD + tl.arange(0, HEAD)
    qs = row_tiles(q, heads * n, HEAD, BM, HEAD)
    d_os = row_tiles(d_o, heads * n, HEAD, BM, HEAD)
    keys, values = tl.load(k + tile), tl.load(v + tile)
    d_keys, d_values = tl.zeros([BN, HEAD], tl.float32), tl.zeros([BN, HEAD], tl.float32)
    for below in tl.static_range(2):
        for at in range(first + BN if below else first, n if below else first + BN, BM):
            rows = at + tl.arange(0, BM)
            queries, d_out = qs.load([base + at, 0]), d_os.load([base + at, 0])
            weights = tl.exp2(tl.dot(keys, queries.T) * (scale * LOG2_E) - tl.load(lse + base + rows))
            if not below:
                weights = tl.where(rows >= key_rows, weights, 0.0)
            d_values = tl.dot(weights.to(keys.dtype), d_out, d_values)
            d_scores = weights * (tl.dot(values, d_out.T) - tl.load(delta + base + rows))
            d_keys = tl.dot(d_scores.to(keys.dtype), queries, d_keys)
    tl.store(d_k + tile, d_keys * scale)
    tl.store(d_v + tile, d_values)


@triton.jit
def varlen_forward(q, k, v, o, starts, heads, scale, HEAD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    start = tl.load(starts + tl.program_id(2))
    length = tl.load(starts + tl.program_id(2) + 1) - start
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM
    if first >= length:
        return
    corner = (start * heads + tl.program_id(1)) * HEAD
    qs = row_tiles(q + corner, length, heads * HEAD, BM, HEAD)
    ks = row_tiles(k + corner, length, heads * HEAD, BN, HEAD)
    vs = row_tiles(v + corner, length, heads * HEAD, BN, HEAD)
    os = row_tiles(o + corner, length, heads * HEAD, BM, HEAD)
    out, _ = causal_tile(qs, ks, vs, 0, first, scale * LOG2_E, HEAD, BM, BN)
    os.store([first, 0], out)


@triton.jit
def paged_decode(
    q, k_cache, v_cache, o, table, lengths, kv_heads, table_width, scale,
    HEAD: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    head, sequence = tl.program_id(0), tl.program_id(1)
    length = tl.load(lengths + sequence)
    member = tl.arange(0, 16)[:, None]
    tile = ((sequence * kv_heads + head) * GROUP + member) * HEAD + tl.arange(0, HEAD)
    queries = tl.load(q + tile, member < GROUP, 0.0)
    top, total, acc = no_keys(16, HEAD)
    for at in range(0, length, BN):
        token = at + tl.arange(0, BN)
        live = token < length
        page = tl.load(table + sequence * table_width + token // PAGE, live, 0)
        slot = (page.to(tl.int64) * PAGE + token % PAGE) * kv_heads + head
        cached = slot[:, None] * HEAD + tl.arange(0, HEAD)
        keys = tl.load(k_cache + cached, live[:, None], 0.0)
        values = tl.load(v_cache + cached, live[:, None], 0.0)
        scores = tl.where(live, tl.dot(queries, keys.T), NEG_INFINITY)
        top, total, acc = absorb(top, total, acc, scores, values, scale * LOG2_E)
    tl.store(o + tile, acc / total[:, None], member < GROUP)


# gemm.rs


@triton.jit
def pointer_gemm(
    a, b, c, m, n, k, a_row, a_column, b_row, b_column,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tile, across = tl.program_id(0), tl.cdiv(n, BN)
    i, j = tl.swizzle2d(tile // across, tile % across, tl.cdiv(m, BM), across, 8)
    rows = (i * BM + tl.arange(0, BM))[:, None]
    columns = j * BN + tl.arange(0, BN)
    lefts = a + (rows * a_row + tl.arange(0, BK) * a_column)
    rights = b + (tl.arange(0, BK)[:, None] * b_row + columns * b_column)
    acc = tl.zeros([BM, BN], tl.float32)
    for at in range(0, k, BK):
        inner = at + tl.arange(0, BK)
        left = lefts if STEP else a + (rows * a_row + inner * a_column)
        right = rights if STEP else b + (inner[:, None] * b_row + columns * b_column)
        left_live, right_live = (rows < m) & (inner < k), (inner[:, None] < k) & (columns < n)
        acc = tl.dot(tl.load(left, left_live, 0.0), tl.load(right, right_live, 0.0), acc)
        if STEP:
            lefts, rights = lefts + BK * a_column, rights + BK * b_row
    tl.store(c + (rows * n + columns), acc, (rows < m) & (columns < n))


@triton.jit
def batched_gemm(a, b, c, batch, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    column, row, item = tl.program_id(0) * BN, tl.program_id(1) * BM, tl.program_id(2)
    acc = tl.zeros([BM, BN], tl.float32)
    for at in range(0, k, BK):
        left = a.load([item, row, at]).reshape(BM, BK)
        right = b.load([item, at, column]).reshape(BK, BN)
        acc = tl.dot(left, right, acc)
    c.store([item, row, column], acc.to(c.dtype).reshape(1, BM, BN))


@triton.jit
def grouped_gemm(
    x, w, y, starts, experts, n, k, programs, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    tile = tl.program_id(0)
    for expert in range(experts):
        start, end = tl.load(starts + expert), tl.load(starts + expert + 1)
        high = tl.cdiv(end - start, BM)
        tiles = high * tl.cdiv(n, BN)
        weights = w + tl.cast(expert, tl.int64) * k * n
        while tile < tiles:
            rows = (start + tile % high * BM + tl.arange(0, BM))[:, None]
            columns = tile // high * BN + tl.arange(0, BN)
            lefts = x + (rows * k + tl.arange(0, BK))
            rights = weights + (tl.arange(0, BK)[:, None] * n + columns)
            acc = tl.zeros([BM, BN], tl.float32)
            for at in range(0, k, BK):
                live = at + tl.arange(0, BK) < k
                left = tl.load(lefts, (rows < end) & live, 0.0)
                right = tl.load(rights, live[:, None] & (columns < n), 0.0)
                acc = tl.dot(left, right, acc)
                lefts, rights = lefts + BK, rights + BK * n
            tl.store(y + (rows * n + columns), acc, (rows < end) & (columns < n))
            tile += programs
        tile -= tiles


@triton.jit
def e2m1(code):
    return (((code & 7) << 9) | ((code & 8) << 12)).to(tl.float16, bitcast=True)


@triton.jit
def mxfp4_gemm(x, w, scales, y, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    features = (tl.program_id(0) * BN + tl.arange(0, BN))[:, None]
    tokens = tl.program_id(1) * BM + tl.arange(0, BM)
    # Triton knows only that 16 divides k, too little for rows of k / 2 bytes.
    k = tl.multiple_of(k // BK * BK, BK)
    acc = tl.zeros([BN, BM], tl.float32)
    for step in range(k // BK):
        packed = tl.load(w + (features * (k // 2) + step * (BK // 2) + tl.arange(0, BK // 2))).to(tl.uint16)
        exponents = tl.load(scales + (features * (k // 32) + step * (BK // 32) + tl.arange(0, BK // 32)))
        factors = ((exponents.to(tl.int32) + 14) << 23).to(tl.float32, bitcast=True)
        codes = tl.interleave(e2m1(packed), e2m1(packed >> 4))
        weights = codes.reshape(BN, BK // 32, 32).to(tl.float32) * factors[:, :, None]
        inputs = tl.load(x + (tokens * k + (step * BK + tl.arange(0, BK))[:, None]), tokens[None, :] < m, 0.0)
        acc = tl.dot(weights.to(inputs.dtype).reshape(BN, BK), inputs, acc)
    tl.store(y + (tokens * n + features), acc, tokens[None, :] < m)


@triton.jit
def mxfp4_dot_scaled(x, w, scales, y, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    w = w.to(tl.pointer_type(tl.uint8))
    features = (tl.program_id(0) * BN + tl.arange(0, BN))[:, None]
    tokens = tl.program_id(1) * BM + tl.arange(0, BM)
    k = tl.multiple_of(k // BK * BK, BK)
    acc = tl.zeros([BN, BM], tl.float32)
    for step in range(k // BK):
        codes = tl.load(w + (features * (k // 2) + step * (BK // 2) + tl.arange(0, BK // 2)))
        exponents = tl.load(scales + (features * (k // 32) + step * (BK // 32) + tl.arange(0, BK // 32)))
        inputs = tl.load(x + (tokens * k + (step * BK + tl.arange(0, BK))[:, None]), tokens[None, :] < m, 0.0)
        acc = tl.dot_scaled(codes, exponents, "e2m1", inputs, None, "bf16", acc, fast_math=True)
    tl.store(y + (tokens * n + features), acc, tokens[None, :] < m)


# memory.rs


@triton.jit
def rms_forward(x, gain, y, inverse, columns, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    live = lane < columns
    values = tl.load(x + row * columns + lane, live, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values) / columns + eps)
    tl.store(inverse + row, factor)
    tl.store(y + row * columns + lane, values * factor * tl.load(gain + lane, live, 0.0).to(tl.float32), live)


@triton.jit
def rms_backward(
    x, gain, inverse, d_y, d_x, partial, rows, columns, share, eps, BLOCK: tl.constexpr, SAVED: tl.constexpr
):
    program = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    live = lane < columns
    gains = tl.load(gain + lane, live, 0.0).to(tl.float32)
    d_gain = tl.zeros([BLOCK], tl.float32)
    for row in range(program * share, tl.minimum(rows, (program + 1) * share)):
        at = row * columns + lane
        values = tl.load(x + at, live, 0.0).to(tl.float32)
        factor = tl.load(inverse + row) if SAVED else tl.rsqrt(tl.sum(values * values) / columns + eps)
        unit = values * factor
        d_out = tl.load(d_y + at, live, 0.0).to(tl.float32)
        along = tl.sum(d_out * gains * unit) / columns
        tl.store(d_x + at, (d_out * gains - unit * along) * factor, live)
        d_gain += d_out * unit
    tl.store(partial + program * columns + lane, d_gain, live)


@triton.jit
def column_sums(partial, sums, rows, columns, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros([ROWS, BLOCK], tl.float32)
    for at in range(0, rows, ROWS):
        row = (at + tl.arange(0, ROWS))[:, None]
        acc += tl.load(partial + (row * columns + lane), (row < rows) & (lane < columns), 0.0)
    tl.store(sums + lane, tl.sum(acc, 0), lane < columns)


@triton.jit
def cross_entropy(logits, labels, loss, d_logits, vocabulary, BLOCK: tl.constexpr, GRADIENT: tl.constexpr):
    row = tl.program_id(0)
    corner = row.to(tl.int64) * vocabulary
    label = tl.load(labels + row).to(tl.int32)
    top, total = tl.full([], NEG_INFINITY, tl.float32), tl.zeros([], tl.float32)
    for at in range(0, vocabulary, BLOCK):
        word = at + tl.arange(0, BLOCK)
        values = tl.load(logits + corner + word, word < vocabulary, NEG_INFINITY).to(tl.float32)
        new_top = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
        top = new_top
    log_total = top + tl.log(total)
    chosen = tl.load(logits + corner + label, label >= 0, 0.0).to(tl.float32)
    tl.store(loss + row, tl.where(label >= 0, log_total - chosen, 0.0))
    if GRADIENT:
        for at in range(0, vocabulary, BLOCK):
            word = at + tl.arange(0, BLOCK)
            live = word < vocabulary
            chance = tl.exp(tl.load(logits + corner + word, live, 0.0).to(tl.float32) - log_total)
            slope = tl.where(label >= 0, tl.where(word == label, chance - 1.0, chance), 0.0)
            tl.store(d_logits + corner + word, slope, live)


@triton.jit
def rope(x, positions, angles, y, heads, HEADS: tl.constexpr, HALF: tl.constexpr):
    token = tl.program_id(0)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    lane = tl.arange(0, HALF)
    turn = angles + tl.load(positions + token) * (2 * HALF) + lane
    cos, sin = tl.load(turn), tl.load(turn + HALF)
    at = (token * heads + head) * (2 * HALF) + lane
    live = head < heads
    low, high = tl.load(x + at, live, 0.0).to(tl.float32), tl.load(x + at + HALF, live, 0.0).to(tl.float32)
    tl.store(y + at, low * cos - high * sin, live)
    tl.store(y + at + HALF, high * cos + low * sin, live)


@triton.jit
def swiglu(x, y, tokens, width, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < tokens * width
    source = x + (at + at // width * width)
    gate, up = tl.load(source, live, 0.0).to(tl.float32), tl.load(source + width, live, 0.0).to(tl.float32)
    tl.store(y + at, gate * tl.sigmoid(gate) * up, live)
