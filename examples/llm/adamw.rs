/// One step of AdamW on any number of tensors, in one launch. Steps count from 1.
///
/// Each program takes one block of one tensor. `firsts` has the number of each tensor's first block.
#[kernel]
#[launch(grid = [blocks])]
pub fn adamw<T: Triton, D: Float, const BLOCK: i32 = 1024>(
    weights: &[T::Pointer<D>],
    grads: &[T::Pointer<D>],
    means: &[T::Pointer<f32>],
    squares: &[T::Pointer<f32>],
    sizes: &[i32],
    firsts: &[i32],
    blocks: i32,
    step: f32,
    lr: f32,
    beta1: f32,
    beta2: f32,
    eps: f32,
    decay: f32,
) {
    let block = T::program_id(Axis::X);
    let (mut t, mut past) = (0, firsts.len() as i32);
    while past - t > 1 {
        let middle = (t + past) / 2;
        if firsts[middle] <= block { t = middle } else { past = middle }
    }
    let at = (block - firsts[t]) * BLOCK + T::arange(0, BLOCK);
    let live = Some(at < sizes[t]);

    let weight = T::load(weights[t] + at, live).cast::<f32>();
    let grad = T::load(grads[t] + at, live).cast::<f32>();
    let mean = beta1 * T::load(means[t] + at, live) + (1.0 - beta1) * grad;
    let square = beta2 * T::load(squares[t] + at, live) + (1.0 - beta2) * grad * grad;
    let (rate, boost) = (lr / (1.0 - beta1.powf(step)), 1.0 / (1.0 - beta2.powf(step)));
    let moved = weight * (1.0 - lr * decay) - rate * mean / (T::sqrt(square * boost) + eps);
    T::store(weights[t] + at, moved.cast::<D>(), live);
    T::store(means[t] + at, mean, live);
    T::store(squares[t] + at, square, live);
}
