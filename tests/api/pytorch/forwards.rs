//! Forward kernels for the tests of `backward="auto"`. One program covers a matrix of up to 8 x 8, unless it says otherwise.

type Strides = (i32, i32);

fn cells<T: Triton>(rows: i32, columns: i32, (down, across): Strides) -> (T::Tensor<i32>, Option<T::Tensor<bool>>) {
    let (row, column) = (T::expand_dims(T::arange(0, 8), 1), T::expand_dims(T::arange(0, 8), 0));
    (row * down + column * across, Some((row < rows) & (column < columns)))
}

/// y = a * b, with any strides.
#[kernel]
#[launch(grid = [1])]
pub fn product<T: Triton, D: Float>(
    a: T::Pointer<D>, b: T::Pointer<D>, y: T::Pointer<D>, rows: i32, columns: i32,
    a0: i32, a1: i32, b0: i32, b1: i32, y0: i32, y1: i32,
) {
    let (at_a, live) = cells::<T>(rows, columns, (a0, a1));
    let (at_b, _) = cells::<T>(rows, columns, (b0, b1));
    let (at_y, _) = cells::<T>(rows, columns, (y0, y1));
    T::store(y + at_y, T::load(a + at_a, live) * T::load(b + at_b, live), live);
}

/// The sines and the cosines, with any strides that both share.
#[kernel]
#[launch(grid = [1])]
pub fn waves<T: Triton, D: Float>(
    x: T::Pointer<D>, sines: T::Pointer<D>, cosines: T::Pointer<D>, rows: i32, columns: i32, down: i32,
) {
    let (at, live) = cells::<T>(rows, columns, (columns, 1));
    let (to, _) = cells::<T>(rows, columns, (down, 1));
    T::store(sines + to, T::sin(T::load(x + at, live)), live);
    T::store(cosines + to, T::cos(T::load(x + at, live)), live);
}

/// Each program adds one row's squares to `sums`.
#[kernel]
#[launch(grid = [rows])]
pub fn add_squares<T: Triton, D: Float>(x: T::Pointer<D>, sums: T::Pointer<D>, rows: i32, columns: i32) {
    let column = T::arange(0, 8);
    let value = T::load(x + T::program_id(Axis::X) * columns + column, Some(column < columns));
    T::atomic_add(sums + column, value * value, Some(column < columns));
}

/// y = 3 * x, and then times `gain` if there is a `switch`, which it never reads.
#[kernel]
pub fn triple<T: Triton, D: Float, const BLOCK: i32>(
    x: T::Pointer<D>, switch: Option<T::Pointer<D>>, y: T::Pointer<D>, n: i32, gain: f32,
) {
    let at = T::program_id(Axis::X) * BLOCK + T::arange(0, BLOCK);
    let mut value = T::load(x + at, Some(at < n)) * 3.0;
    if switch.is_some() {
        value = value * gain as D;
    }
    T::store(y + at, value, Some(at < n));
}

/// y = x * x, and the largest of those, by an atomic that has no derivative.
#[kernel]
#[launch(grid = [1])]
pub fn square_and_peak<T: Triton, D: Float>(x: T::Pointer<D>, y: T::Pointer<D>, peak: T::Pointer<D>, n: i32) {
    let at = T::arange(0, 64);
    let value = T::load(x + at, Some(at < n));
    T::store(y + at, value * value, Some(at < n));
    T::atomic_max(peak + at * 0, value * value, Some(at < n));
}

/// y += x, and then y *= 2.
#[kernel]
#[launch(grid = [1])]
pub fn add_and_double<T: Triton, D: Float>(x: T::Pointer<D>, y: T::Pointer<D>, n: i32) {
    let (at, live) = (T::arange(0, 64), Some(T::arange(0, 64) < n));
    T::store(y + at, (T::load(y + at, live) + T::load(x + at, live)) * 2.0, live);
}

/// y = x[places] * weights[0], where `weights` is a list.
#[kernel]
#[launch(grid = [1])]
pub fn pick<T: Triton, D: Float>(
    x: T::Pointer<D>, places: T::Pointer<i64>, weights: &[T::Pointer<D>], y: T::Pointer<D>, n: i32,
) {
    let (at, live) = (T::arange(0, 8), Some(T::arange(0, 8) < n));
    let picked = T::load(x + T::load(places + at, live), live);
    T::store(y + at, picked * T::load(weights[0] + at, live), live);
}

/// One program for each row. Its backward pass is quicker if it has `y`.
#[kernel]
#[launch(grid = [rows])]
pub fn softmax<T: Triton, D: Float>(x: T::Pointer<D>, y: T::Pointer<D>, rows: i32, columns: i32) {
    let column = T::arange(0, 8);
    let (at, live) = (T::program_id(Axis::X) * columns + column, Some(column < columns));
    let values = T::load(x + at, live, Some(D::NEG_INFINITY));
    let weights = T::exp(values - T::max(values));
    T::store(y + at, weights / T::sum(weights), live);
}
