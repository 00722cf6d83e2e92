use core::f32::consts::LOG2_E;

/// Causal flash attention. `q`, `k`, `v` and `out` are `[heads, n, HEAD]`, with any batch folded into `heads`.
///
/// Each program takes BM queries of one head, and meets its keys BN at a time. It keeps a running softmax, so the
/// scores are never written to memory. The compiler skips the mask away from the diagonal, starts the longest programs
/// first, and has half of the warps multiply while the others work out their softmax.
#[kernel]
#[launch(grid = [cdiv(n, BM), heads], num_warps = 8)]
pub fn attention<T: Triton, D: Float, const HEAD: i32, const BM: i32 = 128, const BN: i32 = 128>(
    q: T::Pointer<D>,
    k: T::Pointer<D>,
    v: T::Pointer<D>,
    out: T::Pointer<D>,
    heads: i32,
    n: i32,
    scale: f32,
) {
    let (first, head) = (T::program_id(Axis::X) * BM, T::program_id(Axis::Y));
    let (shape, strides) = ([heads, n, HEAD], [n * HEAD, HEAD, 1]);
    let qs = T::make_tensor_descriptor(q, &shape, &strides, &[1, BM, HEAD]);
    let ks = T::make_tensor_descriptor(k, &shape, &strides, &[1, BN, HEAD]);
    let vs = T::make_tensor_descriptor(v, &shape, &strides, &[1, BN, HEAD]);
    let outs = T::make_tensor_descriptor(out, &shape, &strides, &[1, BM, HEAD]);

    let queries = T::reshape(T::load_tensor_descriptor(qs, &[head, first, 0]), &[BM, HEAD]);
    let rows = T::expand_dims(first + T::arange(0, BM), 1);
    let gain = scale * LOG2_E; // The softmax works in base 2.

    // For each query: the largest score so far, the sum of the weights, and the weighted sum of the values.
    let mut top = T::full(&[BM], f32::NEG_INFINITY);
    let mut total = T::zeros::<f32>(&[BM]);
    let mut sum = T::zeros::<f32>(&[BM, HEAD]);
    for at in (0..first + BM).step_by(BN) {
        let keys = T::reshape(T::load_tensor_descriptor(ks, &[head, at, 0]), &[BN, HEAD]);
        let values = T::reshape(T::load_tensor_descriptor(vs, &[head, at, 0]), &[BN, HEAD]);
        let scores = T::dot::<D, f32>(queries, T::trans(keys), None, InputPrecision::TF32);
        let scores = T::where_(rows >= at + T::arange(0, BN), scores, f32::NEG_INFINITY);

        let new_top = T::maximum(top, T::max(scores, Some(1)) * gain);
        let weights = T::exp2(scores.mul_add(gain, -T::expand_dims(new_top, 1)));
        let fade = T::exp2(top - new_top);
        sum = T::dot(weights.cast::<D>(), values, Some(sum * T::expand_dims(fade, 1)), InputPrecision::TF32);
        total = total * fade + T::sum(weights, Some(1));
        top = new_top;
    }
    let mean = (sum / T::expand_dims(total, 1)).cast::<D>();
    T::store_tensor_descriptor(outs, &[head, first, 0], T::reshape(mean, &[1, BM, HEAD]));
}
