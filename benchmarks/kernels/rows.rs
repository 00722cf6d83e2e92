//! Forward kernels over the rows of a matrix, as people write them. `benchmarks/gradients.py` derives their backward passes.

/// BLOCK is at least `n`, here and in the norms.
#[kernel]
pub fn softmax<T: Triton, D: Float, const BLOCK: i32>(x: T::Pointer<D>, y: T::Pointer<D>, n: i32) {
    let column = T::arange(0, BLOCK);
    let (at, live) = (T::program_id(Axis::X) * n + column, Some(column < n));
    let values = T::load(x + at, live, Some(D::NEG_INFINITY)).cast::<f32>();
    let weights = T::exp(values - T::max(values));
    T::store(y + at, (weights / T::sum(weights)).cast::<D>(), live);
}

#[kernel]
pub fn layer_norm<T: Triton, D: Float, const BLOCK: i32>(
    x: T::Pointer<D>, weight: T::Pointer<D>, bias: T::Pointer<D>, y: T::Pointer<D>, n: i32, eps: f32,
) {
    let column = T::arange(0, BLOCK);
    let (at, live) = (T::program_id(Axis::X) * n + column, Some(column < n));
    let values = T::load(x + at, live).cast::<f32>();
    let centred = T::where_(column < n, values - T::sum(values) / n as f32, 0.0);
    let normal = centred * T::rsqrt(T::sum(centred * centred) / n as f32 + eps);
    let result = normal * T::load(weight + column, live).cast::<f32>() + T::load(bias + column, live).cast::<f32>();
    T::store(y + at, result.cast::<D>(), live);
}

#[kernel]
pub fn rms_norm<T: Triton, D: Float, const BLOCK: i32>(
    x: T::Pointer<D>, weight: T::Pointer<D>, y: T::Pointer<D>, n: i32, eps: f32,
) {
    let column = T::arange(0, BLOCK);
    let (at, live) = (T::program_id(Axis::X) * n + column, Some(column < n));
    let values = T::load(x + at, live).cast::<f32>();
    let normal = values * T::rsqrt(T::sum(values * values) / n as f32 + eps);
    T::store(y + at, (normal * T::load(weight + column, live).cast::<f32>()).cast::<D>(), live);
}

/// Each row's loss, by an online softmax.
#[kernel]
pub fn cross_entropy<T: Triton, D: Float, const BLOCK: i32>(
    x: T::Pointer<D>, labels: T::Pointer<i64>, y: T::Pointer<D>, n: i32,
) {
    let row = T::program_id(Axis::X);
    let (mut top, mut total) = (f32::NEG_INFINITY, 0.0f32);
    for start in (0..n).step_by(BLOCK) {
        let column = start + T::arange(0, BLOCK);
        let values = T::load(x + row * n + column, Some(column < n), Some(D::NEG_INFINITY)).cast::<f32>();
        let new_top = T::maximum(top, T::max(values));
        total = total * T::exp(top - new_top) + T::sum(T::exp(values - new_top));
        top = new_top;
    }
    let chosen = T::load(x + row * n + T::load(labels + row) as i32).cast::<f32>();
    T::store(y + row, (top + T::log(total) - chosen).cast::<D>());
}
