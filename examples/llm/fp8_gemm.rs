/// `y[m, n] = x[m, k] w[n, k]ᵀ` in fp8, with one scale for each row of `x` and of `w`.
///
/// With `FAST`, the tensor cores keep the total themselves, in fewer bits than an f32 has.
#[kernel]
#[launch(grid = [cdiv(m, BLOCK), cdiv(n, BLOCK)])]
pub fn fp8_gemm<T: Triton, D: Float, const FAST: bool = true, const BLOCK: i32 = 128>(
    x: T::Pointer<f8e4m3>,
    w: T::Pointer<f8e4m3>,
    x_scales: T::Pointer<f32>,
    w_scales: T::Pointer<f32>,
    y: T::Pointer<D>,
    m: i32,
    n: i32,
    k: i32,
) {
    let (top, left) = (T::program_id(Axis::X) * BLOCK, T::program_id(Axis::Y) * BLOCK);
    let xs = T::make_tensor_descriptor(x, &[m, k], &[k, 1], &[BLOCK, BLOCK]);
    let ws = T::make_tensor_descriptor(w, &[n, k], &[k, 1], &[BLOCK, BLOCK]);
    let ys = T::make_tensor_descriptor(y, &[m, n], &[n, 1], &[BLOCK, BLOCK]);
    let precision = if FAST { InputPrecision::TF32 } else { InputPrecision::IEEE };
    let mut total = T::zeros::<f32>(&[BLOCK, BLOCK]);
    for at in (0..k).step_by(BLOCK) {
        let (a, b) = (T::load_tensor_descriptor(xs, &[top, at]), T::load_tensor_descriptor(ws, &[left, at]));
        total = T::dot(a, T::trans(b), Some(total), precision);
    }
    let (rows, columns) = (top + T::arange(0, BLOCK), left + T::arange(0, BLOCK));
    let by_row = T::load(x_scales + rows, Some(rows < m))[(.., None)];
    let by_column = T::load(w_scales + columns, Some(columns < n));
    T::store_tensor_descriptor(ys, &[top, left], (total * by_row * by_column).cast::<D>());
}
