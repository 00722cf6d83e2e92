/// One step of `h = decay * h + input`, and then another.
fn then(first: (f32, f32), second: (f32, f32)) -> (f32, f32) {
    (first.0 * second.0, first.1.mul_add(second.0, second.1))
}

/// Mamba's selective scan. `x`, `delta` and `y` are `[batch, channels, length]`, `b` and `c` are
/// `[batch, STATE, length]`, and `a` is `[channels, STATE]`.
#[kernel]
#[launch(grid = [channels, batch])]
pub fn selective_scan<T: Triton, D: Float, const STATE: i32 = 16, const CHUNK: i32 = 128>(
    x: T::Pointer<D>,
    delta: T::Pointer<D>,
    a: T::Pointer<f32>,
    b: T::Pointer<D>,
    c: T::Pointer<D>,
    y: T::Pointer<D>,
    batch: i32,
    channels: i32,
    length: i32,
) {
    let (channel, sequence) = (T::program_id(Axis::X), T::program_id(Axis::Y));
    let state = T::arange(0, STATE)[(.., None)];
    let (own, shared) = ((sequence * channels + channel) * length, (sequence * STATE + state) * length);
    let rates = T::load(a + channel * STATE + state);
    let mut before = T::zeros::<f32>(&[STATE, 1]);
    for start in (0..length).step_by(CHUNK) {
        let time = start + T::arange(0, CHUNK);
        let live = Some(time < length);
        let step = T::load(delta + own + time, live).cast::<f32>();
        let input = step * T::load(x + own + time, live).cast::<f32>() * T::load(b + shared + time, live).cast::<f32>();
        let (decay, fresh) = T::associative_scan((T::exp(step * rates), input), 1, then);
        let h = decay.mul_add(before, fresh);
        let output = T::sum(h * T::load(c + shared + time, live).cast::<f32>(), Some(0));
        T::store(y + own + time, output.cast::<D>(), live);
        before = h[(.., CHUNK - 1..)];
    }
}
