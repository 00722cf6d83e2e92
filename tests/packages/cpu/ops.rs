/// `y = x * factor`.
#[kernel]
fn scale<T: Triton>(x: T::Pointer<f32>, y: T::Pointer<f32>, n: i32, factor: f32) {
    let at = T::program_id(Axis::X) * 16 + T::arange(0, 16);
    T::store(y + at, T::load(x + at, Some(at < n)) * factor, Some(at < n));
}

/// Each program divides one number.
#[kernel]
#[launch(grid = [across, down])]
fn divide<T: Triton>(x: T::Pointer<i32>, by: T::Pointer<i32>, across: i32, down: i32, times: i32) {
    let at = T::program_id(Axis::Y) * across + T::program_id(Axis::X) + T::arange(0, 1);
    for _ in 0..times {
        T::store(x + at, T::load(x + at) / T::load(by + at));
    }
}

/// More scalars than a call has registers for.
#[kernel]
#[launch(grid = [1])]
fn scalars<T: Triton>(out: T::Pointer<f64>, a: bool, b: i8, c: u8, d: i16, e: u32, f: i64, g: u64, h: f16, i: f32, j: f64) {
    let values = [a as i32 as f64, b as f64, c as f64, d as f64, e as f64, f as f64, g as f64, h as f64, i as f64, j];
    let at = out + T::arange(0, 1);
    T::store(at + 0, values[0]);
    T::store(at + 1, values[1]);
    T::store(at + 2, values[2]);
    T::store(at + 3, values[3]);
    T::store(at + 4, values[4]);
    T::store(at + 5, values[5]);
    T::store(at + 6, values[6]);
    T::store(at + 7, values[7]);
    T::store(at + 8, values[8]);
    T::store(at + 9, values[9]);
}
