#[kernel]
pub fn dropout<T: Triton, const BLOCK: i32>(x: T::Pointer<f32>, y: T::Pointer<f32>, n: i32, seed: u32) {
    let at = T::program_id(Axis::X) * BLOCK + T::arange(0, BLOCK);
    let live = Some(at < n);
    T::store(y + at, T::where_(T::rand(seed, at, 10) < 0.5, 0.0, 2.0 * T::load(x + at, live)), live);
}
