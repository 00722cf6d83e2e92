//! Gradients that keep their own tiles, since each does in one launch what the optimiser would do in several.
//! Every matrix is contiguous.

mod tiles;

const SUM_ROWS: i32 = 256;
const SUM_COLUMNS: i32 = 16;
const BAND: i32 = 128;

/// `dw = grad.T @ x`, with `DX` also `dx = grad @ w`, and with `DB` the column sums of `grad` in `db`.
/// They run side by side, since none of them would fill the card.
#[kernel]
#[launch(
    grid = [
        (cdiv(outputs, ROWS) + if DX { cdiv(tokens, ROWS) } else { 0 }) * cdiv(inputs, COLUMNS)
            + if DB { cdiv(outputs, SUM_COLUMNS) } else { 0 }
    ],
    num_warps = 4,
    disable = ["schedule_formulas", "split_jobs", "lay_out_operands"]
)]
pub fn linear_gradients<
    T: Triton,
    D: Float,
    const DX: bool,
    const DB: bool,
    const IEEE: bool,
    const ROWS: i32,
    const COLUMNS: i32,
    const DEPTH: i32,
>(
    grad: T::Pointer<D>,
    x: T::Pointer<D>,
    w: T::Pointer<D>,
    dx: T::Pointer<D>,
    dw: T::Pointer<D>,
    db: T::Pointer<D>,
    tokens: i32,
    outputs: i32,
    inputs: i32,
) {
    let (number, across) = (T::program_id(Axis::X), T::cdiv(inputs, COLUMNS));
    // The tiles of `dx` usually have the longest sums, so they start first.
    let dx_end = if DX { T::cdiv(tokens, ROWS) * across } else { 0 };
    let dw_end = dx_end + T::cdiv(outputs, ROWS) * across;
    if DX && number < dx_end {
        let corner = tiles::corner::<T, ROWS, COLUMNS>(number, tokens, inputs);
        let sum = tiles::product::<T, D, ROWS, COLUMNS, DEPTH, IEEE>(
            corner, grad, w, (tokens, inputs, outputs), [outputs, 1], [inputs, 1],
        );
        tiles::store::<T, D, ROWS, COLUMNS>(dx, (tokens, inputs), corner, sum);
    } else if number < dw_end {
        let corner = tiles::corner::<T, ROWS, COLUMNS>(number - dx_end, outputs, inputs);
        let sum = tiles::product::<T, D, ROWS, COLUMNS, DEPTH, IEEE>(
            corner, grad, x, (outputs, inputs, tokens), [1, outputs], [inputs, 1],
        );
        tiles::store::<T, D, ROWS, COLUMNS>(dw, (outputs, inputs), corner, sum);
    } else if DB {
        sum_columns::<T, D>(grad, db, (tokens, outputs), (number - dw_end) * SUM_COLUMNS);
    }
}

/// Those from `left` on, in f32 and in a fixed order.
fn sum_columns<T: Triton, D: Float>(x: T::Pointer<D>, sums: T::Pointer<D>, (m, n): (i32, i32), left: i32) {
    let columns = T::arange(0, SUM_COLUMNS) + left;
    let mut partial = T::zeros::<f32>(&[SUM_ROWS, SUM_COLUMNS]);
    for step in 0..T::cdiv(m, SUM_ROWS) {
        let (row, column) = (T::expand_dims(T::arange(0, SUM_ROWS) + step * SUM_ROWS, 1), T::expand_dims(columns, 0));
        partial += T::load(x + row as i64 * n as i64 + column, Some((row < m) & (column < n))).cast::<f32>();
    }
    T::store(sums + columns, T::sum(partial, Some(0)).cast::<D>(), Some(columns < n));
}

/// `out = (grad @ w) * slopes` in 16 bits, and the column sums of each `BAND` rows of that as a row of `sums`.
/// Two programs share an SM, so that one multiplies while the other finishes its tile.
#[kernel]
#[launch(grid = [cdiv(m, BAND) * cdiv(n, BAND)], num_warps = 4, num_stages = 3, disable = ["persist"])]
pub fn gelu_gradients<T: Triton, D: Float>(
    grad: T::Pointer<D>,
    w: T::Pointer<D>,
    slopes: T::Pointer<D>,
    out: T::Pointer<D>,
    sums: T::Pointer<f32>,
    m: i32,
    n: i32,
    k: i32,
) {
    let corner = tiles::corner::<T, BAND, BAND>(T::program_id(Axis::X), m, n);
    let sum = tiles::product::<T, D, BAND, BAND, 64, false>(corner, grad, w, (m, n, k), [k, 1], [n, 1]);
    let gradient = sum * tiles::load::<T, D, BAND, BAND>(slopes, (m, n), corner);
    tiles::store::<T, D, BAND, BAND>(out, (m, n), corner, gradient);
    // Rows past the edge are zero, unless `w` holds an infinity.
    let live = T::expand_dims(T::arange(0, BAND) + corner[0] < m, 1);
    let at = T::arange(0, BAND) + corner[1];
    T::store(sums + (corner[0] / BAND * n + at), T::sum(T::where_(live, gradient, 0.0), Some(0)), Some(at < n));
}
