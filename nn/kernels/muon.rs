//! A Muon step, before and after Newton-Schulz. `x` is a `rows` x `columns` matrix, whose rows are `pitch` apart.

const TILE: i32 = 64;
const BLOCK: i32 = 1024;

/// Moves the momentum, and writes the direction into `x`.
#[kernel]
#[launch(grid = [cdiv(rows, TILE) * cdiv(columns, TILE)])]
pub fn take_gradient<T: Triton, G: Float, D: Float, X: Float, const NESTEROV: bool>(
    gradient: T::Pointer<G>,
    average: T::Pointer<D>,
    x: T::Pointer<X>,
    rows: i32,
    columns: i32,
    gradient_down: i32,
    gradient_across: i32,
    average_down: i32,
    average_across: i32,
    pitch: i32,
    momentum: f32,
    rest: f32,
) {
    let (corner, shape, tile) = (corner::<T>(columns), [rows, columns], [TILE, TILE]);
    let gradients = T::make_tensor_descriptor(gradient, &shape, &[gradient_down, gradient_across], &tile);
    let averages = T::make_tensor_descriptor(average, &shape, &[average_down, average_across], &tile);
    let directions = T::make_tensor_descriptor(x, &shape, &[pitch, 1], &tile);

    let fresh = T::load_tensor_descriptor(gradients, &corner).cast::<f32>();
    let old = T::load_tensor_descriptor(averages, &corner).cast::<f32>();
    let moved = old + rest * (fresh - old);
    let direction = if NESTEROV { rest * fresh + momentum * moved } else { moved };
    T::store_tensor_descriptor(averages, &corner, moved.cast::<D>());
    T::store_tensor_descriptor(directions, &corner, direction.cast::<X>());
}

/// One over each matrix's norm, or over `eps` if that is larger.
#[kernel]
#[launch(grid = [count])]
pub fn find_scales<T: Triton>(stack: T::Pointer<bf16>, scales: T::Pointer<f32>, count: i32, size: i32, eps: f32) {
    let matrix = T::program_id(Axis::X);
    let mut partial = T::zeros::<f32>(&[BLOCK]);
    for step in 0..T::cdiv(size, BLOCK) {
        let at = step * BLOCK + T::arange(0, BLOCK);
        let x = T::load(stack + matrix as i64 * size as i64 + at, Some(at < size)).cast::<f32>();
        partial += x * x;
    }
    let norm = T::maximum(T::sum(partial).sqrt(), eps);
    T::store(scales + matrix, T::where_(norm == 0.0, 0.0, 1.0 / norm));
}

/// `weight -= lr * (decay * weight + gain * scale * x)`. With `LR_IN_MEMORY`, `lr_at` holds the rate.
#[kernel]
#[launch(grid = [cdiv(rows, TILE) * cdiv(columns, TILE)])]
pub fn update<T: Triton, D: Float, const LR_IN_MEMORY: bool>(
    weight: T::Pointer<D>,
    x: T::Pointer<bf16>,
    scale: T::Pointer<f32>,
    lr_at: T::Pointer<f32>,
    rows: i32,
    columns: i32,
    down: i32,
    across: i32,
    pitch: i32,
    lr: f32,
    decay: f32,
    gain: f32,
) {
    let corner = corner::<T>(columns);
    let weights = T::make_tensor_descriptor(weight, &[rows, columns], &[down, across], &[TILE, TILE]);
    let directions = T::make_tensor_descriptor(x, &[rows, columns], &[pitch, 1], &[TILE, TILE]);

    let lr = if LR_IN_MEMORY { T::load(lr_at) } else { lr };
    let direction = T::load_tensor_descriptor(directions, &corner).cast::<f32>() * T::load(scale);
    let old = T::load_tensor_descriptor(weights, &corner).cast::<f32>();
    T::store_tensor_descriptor(weights, &corner, (old - lr * (decay * old + gain * direction)).cast::<D>());
}

/// Where this program's tile starts.
fn corner<T: Triton>(columns: i32) -> [i32; 2] {
    let (number, wide) = (T::program_id(Axis::X), T::cdiv(columns, TILE));
    [number / wide * TILE, number % wide * TILE]
}
