//! Matrix products, with what follows them fused in.
//! `a` is `m` x `k` and `b` is `k` x `n`, with any strides. The other matrices are `m` x `n` and contiguous.

mod gelu;
mod tiles;

use tiles::{COLUMNS, ROWS};

/// `out = a @ b + bias`.
#[kernel]
#[launch(grid = [cdiv(m, ROWS) * cdiv(n, COLUMNS)])]
pub fn matmul<T: Triton, D: Float, const BIAS: bool, const IEEE: bool, const DEPTH: i32 = 32>(
    a: T::Pointer<D>,
    b: T::Pointer<D>,
    m: i32,
    n: i32,
    k: i32,
    a_down: i32,
    a_across: i32,
    b_down: i32,
    b_across: i32,
    bias: T::Pointer<D>,
    out: T::Pointer<D>,
) {
    let corner = tiles::corner::<T, ROWS, COLUMNS>(T::program_id(Axis::X), m, n);
    let mut sum = tiles::product::<T, D, ROWS, COLUMNS, DEPTH, IEEE>(
        corner, a, b, (m, n, k), [a_down, a_across], [b_down, b_across],
    );
    if BIAS {
        sum += tiles::row_of::<T, D, COLUMNS>(bias, corner[1], n);
    }
    tiles::store::<T, D, ROWS, COLUMNS>(out, (m, n), corner, sum);
}

/// `out = gelu(a @ b + bias)`, and with `SLOPES` the derivative of GELU at each element.
#[kernel]
#[launch(grid = [cdiv(m, ROWS) * cdiv(n, COLUMNS)])]
pub fn matmul_gelu<
    T: Triton,
    D: Float,
    const BIAS: bool,
    const FORM: i32,
    const ON_GPU: bool,
    const SLOPES: bool,
    const IEEE: bool,
    const DEPTH: i32 = 32,
>(
    a: T::Pointer<D>,
    b: T::Pointer<D>,
    m: i32,
    n: i32,
    k: i32,
    a_down: i32,
    a_across: i32,
    b_down: i32,
    b_across: i32,
    bias: T::Pointer<D>,
    out: T::Pointer<D>,
    slopes: T::Pointer<D>,
) {
    let corner = tiles::corner::<T, ROWS, COLUMNS>(T::program_id(Axis::X), m, n);
    let mut sum = tiles::product::<T, D, ROWS, COLUMNS, DEPTH, IEEE>(
        corner, a, b, (m, n, k), [a_down, a_across], [b_down, b_across],
    );
    if BIAS {
        sum += tiles::row_of::<T, D, COLUMNS>(bias, corner[1], n);
    }
    let (value, slope) = gelu::with_slope::<T, FORM, ON_GPU>(sum);
    tiles::store::<T, D, ROWS, COLUMNS>(out, (m, n), corner, value);
    if SLOPES {
        tiles::store::<T, D, ROWS, COLUMNS>(slopes, (m, n), corner, slope);
    }
}

/// `out = (a @ b) * slopes`.
#[kernel]
#[launch(grid = [cdiv(m, ROWS) * cdiv(n, COLUMNS)])]
pub fn matmul_gelu_backward<T: Triton, D: Float, const IEEE: bool>(
    a: T::Pointer<D>,
    b: T::Pointer<D>,
    m: i32,
    n: i32,
    k: i32,
    a_down: i32,
    a_across: i32,
    b_down: i32,
    b_across: i32,
    slopes: T::Pointer<D>,
    out: T::Pointer<D>,
) {
    let corner = tiles::corner::<T, ROWS, COLUMNS>(T::program_id(Axis::X), m, n);
    let sum = tiles::product::<T, D, ROWS, COLUMNS, 32, IEEE>(
        corner, a, b, (m, n, k), [a_down, a_across], [b_down, b_across],
    );
    let slope = tiles::load::<T, D, ROWS, COLUMNS>(slopes, (m, n), corner);
    tiles::store::<T, D, ROWS, COLUMNS>(out, (m, n), corner, sum * slope);
}
