/// `y = x * gain + bias`.
#[kernel]
#[launch(grid = [cdiv(n, BLOCK)])]
pub fn affine<T: Triton, D: Float, const BLOCK: i32 = 64>(
    x: T::Pointer<D>,
    gain: Option<T::Pointer<D>>,
    bias: Option<In<T::Pointer<D>>>,
    y: T::Pointer<D>,
    n: i32,
) {
    let at = T::program_id(Axis::X) * BLOCK + T::arange(0, BLOCK);
    let mut value = T::load(x + at, Some(at < n));
    if let Some(gain) = gain {
        value *= T::load(gain);
    }
    T::store(y + at, plus::<T, D>(value, bias, at, n), Some(at < n));
}

fn plus<T: Triton, D: Float>(value: T::Tensor<D>, bias: Option<T::Pointer<D>>, at: T::I32Tensor, n: i32) -> T::Tensor<D> {
    match bias {
        None => value,
        Some(bias) => value + T::load(bias + at, Some(at < n)),
    }
}
