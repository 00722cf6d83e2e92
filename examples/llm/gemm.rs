/// `c = a @ b`, for row-major `a` (m x k), `b` (k x n) and `c` (m x n), through masked pointers.
///
/// Each program computes one tile of `c`, and moves its pointers along the inner axis. A masked load gives zero.
#[kernel]
#[launch(grid = [cdiv(m, BM), cdiv(n, BN)])]
pub fn gemm<T: Triton, D: Float, const BM: i32 = 64, const BN: i32 = 64, const BK: i32 = 32>(
    a: T::Pointer<D>,
    b: T::Pointer<D>,
    c: T::Pointer<D>,
    m: i32,
    n: i32,
    k: i32,
) {
    let rows = T::expand_dims(T::program_id(Axis::X) * BM + T::arange(0, BM), 1);
    let columns = T::program_id(Axis::Y) * BN + T::arange(0, BN);
    let (across, down) = (T::arange(0, BK), T::expand_dims(T::arange(0, BK), 1));
    let (mut lefts, mut rights) = (a + (rows * k + across), b + (down * n + columns));

    let mut sum = T::zeros::<f32>(&[BM, BN]);
    for at in (0..k).step_by(BK) {
        let left = T::load(lefts, Some((rows < m) & (at + across < k)));
        let right = T::load(rights, Some((at + down < k) & (columns < n)));
        sum = T::dot(left, right, Some(sum), InputPrecision::TF32);
        (lefts, rights) = (lefts + BK, rights + BK * n);
    }
    T::store(c + (rows * n + columns), sum.cast::<D>(), Some((rows < m) & (columns < n)));
}
