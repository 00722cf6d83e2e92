/// Scales each row by `weight`.
#[kernel]
#[launch(grid = [rows])]
#[cfg_attr(teenyc, differentiable(inputs = [x, weight], outputs = [y], overwrite = true))]
pub fn scale<T: Triton, D: Num>(
    x: T::Pointer<D>, weight: T::Pointer<D>, y: T::Pointer<D>, rows: i32, n: i32, pitch: i32,
) {
    let column = T::arange(0, 8);
    let (at, live) = (T::program_id(Axis::X) * pitch + column, Some(column < n));
    T::store(y + at, T::load(x + at, live) * T::load(weight + column, live), live);
}
