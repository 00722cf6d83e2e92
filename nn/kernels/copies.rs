mod tiles;

/// Copies `batch` matrices between two layouts. `y` is consecutive along its rows.
#[kernel]
#[launch(grid = [batch * cdiv(rows, ROWS) * cdiv(columns, COLUMNS)], num_warps = 8)]
pub fn copy<T: Triton, D: Dtype, const TO_TF32: bool, const ROWS: i32, const COLUMNS: i32>(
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
    let (number, high, wide) = (T::program_id(Axis::X), T::cdiv(rows, ROWS), T::cdiv(columns, COLUMNS));
    let matrix = (number / wide / high) as i64;
    let corner = [number / wide % high * ROWS, number % wide * COLUMNS];
    let from = T::make_tensor_descriptor(x + matrix * x_next, &[rows, columns], &[x_down, x_across], &[ROWS, COLUMNS]);
    let to = T::make_tensor_descriptor(y + matrix * y_next, &[rows, columns], &[y_down, 1], &[ROWS, COLUMNS]);
    let tile = T::load_tensor_descriptor(from, &corner);
    T::store_tensor_descriptor(to, &corner, if TO_TF32 { tiles::rounded_to_tf32::<T, D>(tile) } else { tile });
}
