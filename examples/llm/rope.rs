/// Rotary position embedding of `x[tokens, heads, HEAD]`. A row of `angles` has a position's cosines, then its sines.
///
/// The compiler cuts the loads and the store at the slices' border, so no element moves between threads.
#[kernel]
#[launch(grid = [tokens, cdiv(heads, HEADS)])]
pub fn rope<T: Triton, D: Float, const HEAD: i32, const HEADS: i32 = 16>(
    x: T::Pointer<D>,
    positions: T::Pointer<i32>,
    angles: T::Pointer<f32>,
    y: T::Pointer<D>,
    tokens: i32,
    heads: i32,
) {
    let (token, lane, half) = (T::program_id(Axis::X), T::arange(0, HEAD), HEAD / 2);
    let head = (T::program_id(Axis::Y) * HEADS + T::arange(0, HEADS))[(.., None)];
    let (at, live) = ((token * heads + head) * HEAD + lane, Some(head < heads));

    let turn = T::load(angles + T::load(positions + token) * HEAD + lane);
    let values = T::load(x + at, live).cast::<f32>();
    let (cos, sin) = (turn[..half], turn[half..]);
    let (low, high) = (values[(.., ..half)], values[(.., half..)]);
    let turned = T::concat(&[low * cos - high * sin, high * cos + low * sin], 1);
    T::store(y + at, turned.cast::<D>(), live);
}
