/// Adds `scales[i] * xs[i]` to `ys[i]`.
#[kernel]
#[launch(grid = [xs.len(), parts])]
pub fn axpy<T: Triton, D: Num, const BLOCK: i32 = 512>(
    xs: &[T::Pointer<D>],
    ys: &[T::Pointer<D>],
    sizes: &[i32],
    scales: &[D],
    parts: i32,
) {
    let i = T::program_id(Axis::X) as usize;
    let at = T::program_id(Axis::Y) * BLOCK + T::arange(0, BLOCK);
    let live = Some(at < sizes[i]);
    T::store(ys[i] + at, T::load(ys[i] + at, live) + scales[i] * T::load(xs[i] + at, live), live);
}

#[kernel]
#[launch(grid = [1])]
pub fn pick<T: Triton>(xs: &[T::Pointer<i32>], out: T::Pointer<i32>, index: i64, offset: i64) {
    T::store(out + T::arange(0, 4), T::load(xs[index] + offset + T::arange(0, 4)));
}
