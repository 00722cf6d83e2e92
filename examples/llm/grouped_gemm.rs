/// `c[g] = a[g] @ b[g]`, for row-major matrices of `m[g]` x `k[g]` and `k[g]` x `n[g]`, each a tensor of its own.
///
/// Each program computes one tile of one product. `tiles` is the most that any product has.
#[kernel]
#[launch(grid = [tiles, c.len()], num_warps = 8)]
pub fn grouped_gemm<T: Triton, D: Float, const BM: i32 = 128, const BN: i32 = 256, const BK: i32 = 64>(
    a: &[T::Pointer<D>],
    b: &[T::Pointer<D>],
    c: &[T::Pointer<D>],
    m: &[i32],
    n: &[i32],
    k: &[i32],
    tiles: i32,
) {
    let (tile, g) = (T::program_id(Axis::X), T::program_id(Axis::Y));
    let (m, n, k) = (m[g], n[g], k[g]);
    let down = m.div_ceil(BM);
    if tile >= down * n.div_ceil(BN) {
        return;
    }
    let (top, left) = (tile % down * BM, tile / down * BN);
    let lefts = T::make_tensor_descriptor(a[g], &[m, k], &[k, 1], &[BM, BK]);
    let rights = T::make_tensor_descriptor(b[g], &[k, n], &[n, 1], &[BK, BN]);
    let results = T::make_tensor_descriptor(c[g], &[m, n], &[n, 1], &[BM, BN]);
    let mut sum = T::zeros::<f32>(&[BM, BN]);
    for at in (0..k).step_by(BK) {
        let (x, y) = (T::load_tensor_descriptor(lefts, &[top, at]), T::load_tensor_descriptor(rights, &[at, left]));
        sum = T::dot(x, y, Some(sum), InputPrecision::TF32);
    }
    T::store_tensor_descriptor(results, &[top, left], sum.cast::<D>());
}
