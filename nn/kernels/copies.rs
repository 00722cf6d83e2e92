const TILE: i32 = 64;

/// Copies `batch` matrices between two layouts. `y` is consecutive along its rows.
#[kernel]
#[launch(grid = [batch * cdiv(rows, TILE) * cdiv(columns, TILE)])]
pub fn copy<T: Triton, D: Dtype>(
    x: T::Pointer<D>,
    y: T::Pointer<D>,
    batch: i32,
    rows: i32,
    columns: i32,
    x_next: i64,
    x_down: i32,
    x_across: i32,
    y_next: i64,
    y_down: i32,
) {
    let (number, high, wide) = (T::program_id(Axis::X), T::cdiv(rows, TILE), T::cdiv(columns, TILE));
    let matrix = (number / wide / high) as i64;
    let corner = [number / wide % high * TILE, number % wide * TILE];
    let from = T::make_tensor_descriptor(x + matrix * x_next, &[rows, columns], &[x_down, x_across], &[TILE, TILE]);
    let to = T::make_tensor_descriptor(y + matrix * y_next, &[rows, columns], &[y_down, 1], &[TILE, TILE]);
    T::store_tensor_descriptor(to, &corner, T::load_tensor_descriptor(from, &corner));
}
