/// A count, a mean, and the sum of squared distances from that mean.
type Moments = (f32, f32, f32);

fn merged<T: Triton>((n, mean, squares): Moments, (m, other_mean, other_squares): Moments) -> Moments {
    let (count, gap) = (n + m, other_mean - mean);
    let share = T::fdiv(m, count.max(1.0));
    (count, mean + gap * share, squares + other_squares + gap * gap * n * share)
}

/// Layer norm by Welford's method: one pass gives the mean and the variance, and a large mean costs no precision.
#[kernel]
#[launch(grid = [rows], num_warps = 4)]
pub fn layer_norm<T: Triton, D: Float, const BLOCK: i32 = 1024>(
    x: T::Pointer<D>,
    gain: T::Pointer<D>,
    bias: T::Pointer<D>,
    y: T::Pointer<D>,
    rows: i32,
    columns: i32,
    epsilon: f32,
) {
    let row = T::program_id(Axis::X) * columns;
    let zeros = T::zeros::<f32>(&[BLOCK]);
    let (mut count, mut mean, mut squares) = (zeros, zeros, zeros);
    for start in (0..columns).step_by(BLOCK) {
        let at = start + T::arange(0, BLOCK);
        let value = T::where_(at < columns, T::load(x + row + at, Some(at < columns)).cast::<f32>(), mean);
        let gap = value - mean;
        count += (at < columns).cast::<f32>();
        mean += gap / count.max(1.0);
        squares += gap * (value - mean);
    }
    let (count, mean, squares) = T::reduce((count, mean, squares), 0, merged::<T>);
    let scale = T::rsqrt(squares / count + epsilon);
    for start in (0..columns).step_by(BLOCK) {
        let at = start + T::arange(0, BLOCK);
        let live = Some(at < columns);
        let normal = (T::load(x + row + at, live).cast::<f32>() - mean) * scale;
        let result = normal * T::load(gain + at, live).cast::<f32>() + T::load(bias + at, live).cast::<f32>();
        T::store(y + row + at, result.cast::<D>(), live);
    }
}
