/// Scales each row of `x` to a root mean square of 1, and then by `gain`. BLOCK is at least `columns`.
///
/// Each program holds one row, so `x` is read once. The arithmetic is in f32, whatever D is.
#[kernel]
#[launch(grid = [rows])]
pub fn rms_norm<T: Triton, D: Float, const BLOCK: i32>(
    x: T::Pointer<D>,
    gain: T::Pointer<D>,
    y: T::Pointer<D>,
    rows: i32,
    columns: i32,
    eps: f32,
) {
    let lane = T::arange(0, BLOCK);
    let (at, live) = (T::program_id(Axis::X) * columns + lane, Some(lane < columns));
    let values = T::load(x + at, live).cast::<f32>();
    let factor = T::rsqrt(T::sum(values * values) / columns as f32 + eps);
    T::store(y + at, (values * factor * T::load(gain + lane, live).cast::<f32>()).cast::<D>(), live);
}
