//! Causal attention. Scores are kept in base 2, so `lse` is a base-2 logarithm.

use core::f32::consts::LOG2_E;

/// For each query: the largest score so far, the sum of the weights, and the weighted sum of the values.
type Softmax<T> = (T::Tensor<f32>, T::Tensor<f32>, T::Tensor<f32>);

fn down<T: Triton, E: Dtype>(x: T::Tensor<E>) -> T::Tensor<E> {
    T::expand_dims(x, 1)
}

fn mma<T: Triton, D: Float>(a: T::Tensor<D>, b: T::Tensor<D>, acc: Option<T::Tensor<f32>>) -> T::Tensor<f32> {
    T::dot(a, b, acc, InputPrecision::TF32)
}

fn no_keys<T: Triton, const ROWS: i32, const HEAD: i32>() -> Softmax<T> {
    (T::full(&[ROWS], f32::NEG_INFINITY), T::zeros(&[ROWS]), T::zeros(&[ROWS, HEAD]))
}

/// One step of the online softmax. `gain` is positive, and every row has seen a key by the end of the step.
fn absorb<T: Triton, D: Float>(state: Softmax<T>, scores: T::Tensor<f32>, values: T::Tensor<D>, gain: f32) -> Softmax<T> {
    let (top, total, acc) = state;
    let new_top = T::maximum(top, T::max(scores, Some(1)) * gain);
    let weights = T::exp2(scores.mul_add(gain, -down::<T, f32>(new_top)));
    let fade = T::exp2(top - new_top);
    let acc = mma::<T, D>(weights.cast::<D>(), values, Some(acc * down::<T, f32>(fade)));
    (new_top, total * fade + T::sum(weights, Some(1)), acc)
}

/// Queries `first..first + BM` of a sequence that starts at row `base` of the descriptors. Gives the output and `lse`.
fn causal_tile<T: Triton, D: Float, const HEAD: i32, const BM: i32, const BN: i32>(
    qs: T::Pointer<D>, ks: T::Pointer<D>, vs: T::Pointer<D>, base: i32, first: i32, gain: f32,
) -> (T::Tensor<D>, T::Tensor<f32>) {
    let queries = T::load_tensor_descriptor(qs, &[base + first, 0]);
    let mut state = no_keys::<T, BM, HEAD>();
    for at in (0..first).step_by(BN) {
        let scores = mma::<T, D>(queries, T::trans(T::load_tensor_descriptor(ks, &[base + at, 0])), None);
        state = absorb::<T, D>(state, scores, T::load_tensor_descriptor(vs, &[base + at, 0]), gain);
    }
    for at in (first..first + BM).step_by(BN) {
        let scores = mma::<T, D>(queries, T::trans(T::load_tensor_descriptor(ks, &[base + at, 0])), None);
        let seen = down::<T, i32>(first + T::arange(0, BM)) >= at + T::arange(0, BN);
        let scores = T::where_(seen, scores, f32::NEG_INFINITY);
        state = absorb::<T, D>(state, scores, T::load_tensor_descriptor(vs, &[base + at, 0]), gain);
    }
    let (top, total, acc) = state;
    ((acc / down::<T, f32>(total)).cast::<D>(), top + T::log2(total))
}

fn row_tiles<T: Triton, D: Float, const ROWS: i32, const HEAD: i32>(x: T::Pointer<D>, rows: i32, pitch: i32) -> T::Pointer<D> {
    T::make_tensor_descriptor(x, &[rows, HEAD], &[pitch, 1], &[ROWS, HEAD])
}

/// Tensors are `[heads, n, HEAD]`, with the batch folded into `heads`. BN divides BM, and BM divides `n`.
#[kernel]
pub fn flash_forward<T: Triton, D: Float, const HEAD: i32, const BM: i32, const BN: i32>(
    q: T::Pointer<D>, k: T::Pointer<D>, v: T::Pointer<D>, o: T::Pointer<D>, lse: T::Pointer<f32>,
    heads: i32, n: i32, scale: f32,
) {
    let base = T::program_id(Axis::Y) * n;
    let first = (n / BM - 1 - T::program_id(Axis::X)) * BM; // The longest tiles start first.
    let qs = row_tiles::<T, D, BM, HEAD>(q, heads * n, HEAD);
    let ks = row_tiles::<T, D, BN, HEAD>(k, heads * n, HEAD);
    let vs = row_tiles::<T, D, BN, HEAD>(v, heads * n, HEAD);
    let os = row_tiles::<T, D, BM, HEAD>(o, heads * n, HEAD);
    let (out, log_total) = causal_tile::<T, D, HEAD, BM, BN>(qs, ks, vs, base, first, scale * LOG2_E);
    T::store(lse + base + first + T::arange(0, BM), log_total);
    T::store_tensor_descriptor(os, &[base + first, 0], out);
}

/// The queries' gradient, and `delta`, the row sums of `o * d_o`, for `flash_backward_kv`. BN divides BM.
#[kernel]
pub fn flash_backward_q<T: Triton, D: Float, const HEAD: i32, const BM: i32, const BN: i32>(
    q: T::Pointer<D>, k: T::Pointer<D>, v: T::Pointer<D>, o: T::Pointer<D>, d_o: T::Pointer<D>, d_q: T::Pointer<D>,
    lse: T::Pointer<f32>, delta: T::Pointer<f32>, heads: i32, n: i32, scale: f32,
) {
    let base = T::program_id(Axis::Y) * n;
    let first = (n / BM - 1 - T::program_id(Axis::X)) * BM;
    let rows = first + T::arange(0, BM);
    let tile = down::<T, i32>(base + rows) * HEAD + T::arange(0, HEAD);
    let ks = row_tiles::<T, D, BN, HEAD>(k, heads * n, HEAD);
    let vs = row_tiles::<T, D, BN, HEAD>(v, heads * n, HEAD);
    let (queries, d_out) = (T::load(q + tile), T::load(d_o + tile));
    let row_delta = T::sum(T::load(o + tile).cast::<f32>() * d_out.cast::<f32>(), Some(1));
    let log_total = T::load(lse + base + rows);
    let mut acc = T::zeros::<f32>(&[BM, HEAD]);
    for (from, to, on_diagonal) in [(0, first, false), (first, first + BM, true)] {
        for at in (from..to).step_by(BN) {
            let keys = T::load_tensor_descriptor(ks, &[base + at, 0]);
            let values = T::load_tensor_descriptor(vs, &[base + at, 0]);
            let scores = mma::<T, D>(queries, T::trans(keys), None);
            let mut weights = T::exp2(scores.mul_add(scale * LOG2_E, -down::<T, f32>(log_total)));
            if on_diagonal {
                weights = T::where_(down::<T, i32>(rows) >= at + T::arange(0, BN), weights, 0.0);
            }
            let d_scores = weights * (mma::<T, D>(d_out, T::trans(values), None) - down::<T, f32>(row_delta));
            acc = mma::<T, D>(d_scores.cast::<D>(), keys, Some(acc));
        }
    }
    T::store(delta + base + rows, row_delta);
    T::store(d_q + tile, (acc * scale).cast::<D>());
}

/// The keys' and values' gradients. Scores are transposed here: `[BN, BM]`. BM divides BN.
#[kernel]
pub fn flash_backward_kv<T: Triton, D: Float, const HEAD: i32, const BM: i32, const BN: i32>(
    q: T::Pointer<D>, k: T::Pointer<D>, v: T::Pointer<D>, d_o: T::Pointer<D>, d_k: T::Pointer<D>, d_v: T::Pointer<D>,
    lse: T::Pointer<f32>, delta: T::Pointer<f32>, heads: i32, n: i32, scale: f32,
) {
    let base = T::program_id(Axis::Y) * n;
    let first = T::program_id(Axis::X) * BN;
    let key_rows = down::<T, i32>(first + T::arange(0, BN));
    let tile = (base + key_rows) * HEAD + T::arange(0, HEAD);
    let qs = row_tiles::<T, D, BM, HEAD>(q, heads * n, HEAD);
    let d_os = row_tiles::<T, D, BM, HEAD>(d_o, heads * n, HEAD);
    let (keys, values) = (T::load(k + tile), T::load(v + tile));
    let mut d_keys = T::zeros::<f32>(&[BN, HEAD]);
    let mut d_values = T::zeros::<f32>(&[BN, HEAD]);
    for (from, to, on_diagonal) in [(first, first + BN, true), (first + BN, n, false)] {
        for at in (from..to).step_by(BM) {
            let rows = at + T::arange(0, BM);
            let queries = T::load_tensor_descriptor(qs, &[base + at, 0]);
            let d_out = T::load_tensor_descriptor(d_os, &[base + at, 0]);
            let scores = mma::<T, D>(keys, T::trans(queries), None);
            let mut weights = T::exp2(scores.mul_add(scale * LOG2_E, -T::load(lse + base + rows)));
            if on_diagonal {
                weights = T::where_(rows >= key_rows, weights, 0.0);
            }
            d_values = mma::<T, D>(weights.cast::<D>(), d_out, Some(d_values));
            let d_scores = weights * (mma::<T, D>(values, T::trans(d_out), None) - T::load(delta + base + rows));
            d_keys = mma::<T, D>(d_scores.cast::<D>(), queries, Some(d_keys));
        }
    }
    T::store(d_k + tile, (d_keys * scale).cast::<D>());
    T::store(d_v + tile, d_values.cast::<D>());
}

/// Packed sequences, `[tokens, heads, HEAD]`. Sequence `s` is tokens `starts[s]..starts[s + 1]`.
#[kernel]
pub fn varlen_forward<T: Triton, D: Float, const HEAD: i32, const BM: i32, const BN: i32>(
    q: T::Pointer<D>, k: T::Pointer<D>, v: T::Pointer<D>, o: T::Pointer<D>, starts: T::Pointer<i32>,
    heads: i32, scale: f32,
) {
    let start = T::load(starts + T::program_id(Axis::Z));
    let length = T::load(starts + T::program_id(Axis::Z) + 1) - start;
    let first = (T::num_programs(Axis::X) - 1 - T::program_id(Axis::X)) * BM;
    if first >= length {
        return;
    }
    let corner = (start * heads + T::program_id(Axis::Y)) * HEAD;
    let qs = row_tiles::<T, D, BM, HEAD>(q + corner, length, heads * HEAD);
    let ks = row_tiles::<T, D, BN, HEAD>(k + corner, length, heads * HEAD);
    let vs = row_tiles::<T, D, BN, HEAD>(v + corner, length, heads * HEAD);
    let os = row_tiles::<T, D, BM, HEAD>(o + corner, length, heads * HEAD);
    let (out, _) = causal_tile::<T, D, HEAD, BM, BN>(qs, ks, vs, 0, first, scale * LOG2_E);
    T::store_tensor_descriptor(os, &[first, 0], out);
}

/// One new token for each sequence. `q` and `o` are `[sequences, kv_heads * GROUP, HEAD]`, the caches
/// `[pages, PAGE, kv_heads, HEAD]`, and `table` `[sequences, table_width]`. GROUP is at most 16, and no length is 0.
#[kernel]
pub fn paged_decode<T: Triton, D: Float, const HEAD: i32, const GROUP: i32, const PAGE: i32, const BN: i32>(
    q: T::Pointer<D>, k_cache: T::Pointer<D>, v_cache: T::Pointer<D>, o: T::Pointer<D>,
    table: T::Pointer<i32>, lengths: T::Pointer<i32>, kv_heads: i32, table_width: i32, scale: f32,
) {
    let (head, sequence) = (T::program_id(Axis::X), T::program_id(Axis::Y));
    let length = T::load(lengths + sequence);
    let member = down::<T, i32>(T::arange(0, 16));
    let tile = ((sequence * kv_heads + head) * GROUP + member) * HEAD + T::arange(0, HEAD);
    let queries = T::load(q + tile, Some(member < GROUP));
    let mut state = no_keys::<T, 16, HEAD>();
    for at in (0..length).step_by(BN) {
        let token = at + T::arange(0, BN);
        let live = token < length;
        let page = T::load(table + sequence * table_width + token / PAGE, Some(live));
        let slot = (page as i64 * PAGE as i64 + (token % PAGE) as i64) * kv_heads as i64 + head as i64;
        let cached = down::<T, i64>(slot) * HEAD as i64 + T::arange(0, HEAD) as i64;
        let keys = T::load(k_cache + cached, Some(down::<T, bool>(live)));
        let values = T::load(v_cache + cached, Some(down::<T, bool>(live)));
        let scores = T::where_(live, mma::<T, D>(queries, T::trans(keys), None), f32::NEG_INFINITY);
        state = absorb::<T, D>(state, scores, values, scale * LOG2_E);
    }
    let (_, total, acc) = state;
    T::store(o + tile, (acc / down::<T, f32>(total)).cast::<D>(), Some(member < GROUP));
}
