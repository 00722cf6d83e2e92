//! Biases and their gradients. Every sum is taken in f32 and in a fixed order.

/// `y = x + bias`, where memory runs through the channels again and again, `run` elements to each.
#[kernel]
#[launch(grid = [cdiv(size, BLOCK)])]
pub fn add_bias<T: Triton, D: Float, const BLOCK: i32>(
    x: T::Pointer<D>,
    bias: T::Pointer<D>,
    y: T::Pointer<D>,
    size: i64,
    channels: u32,
    run: u32,
) {
    let start = T::program_id(Axis::X) as i64 * BLOCK as i64;
    // With no mask, a whole block moves as vectors whatever `size` divides by.
    if size - start >= BLOCK as i64 {
        add_to_block::<T, D, BLOCK>(x, bias, y, start, channels, run, None);
    } else {
        let live = T::arange(0, BLOCK) < (size - start) as i32;
        add_to_block::<T, D, BLOCK>(x, bias, y, start, channels, run, Some(live));
    }
}

fn add_to_block<T: Triton, D: Float, const BLOCK: i32>(
    x: T::Pointer<D>,
    bias: T::Pointer<D>,
    y: T::Pointer<D>,
    start: i64,
    channels: u32,
    run: u32,
    live: Option<T::BoolTensor>,
) {
    let lanes = T::arange(0, BLOCK);
    // The divisions run while this load is under way. Only the block's start is divided in 64 bits.
    let values = T::load(x + start + lanes, live);
    let runs = start as u64 / run as u64;
    let into_run = (start as u64 - runs * run as u64) as u32;
    let channel = ((runs % channels as u64) as u32 + (into_run + lanes as u32) / run) % channels;
    let sum = values.cast::<f32>() + T::load(bias + channel).cast::<f32>();
    T::store(y + start + lanes, sum.cast::<D>(), live);
}

/// With `ONCE`, it is the first to leave the cache, and so does not push out what may be read again.
fn load_as_f32<T: Triton, D: Float, const ONCE: bool>(
    at: T::Tensor<T::Pointer<D>>,
    live: T::BoolTensor,
) -> T::Tensor<f32> {
    let evict = if ONCE { Some(EvictionPolicy::EvictFirst) } else { None };
    T::load(at, Some(live), None, &[], None, None, evict).cast::<f32>()
}

/// Row `i` of `sums` gets the column sums of the `i`th band of `x`, or with `ADD` has them added.
/// A band has `steps * ROWS` rows.
#[kernel]
#[launch(grid = [cdiv(columns, COLUMNS), bands], num_warps = 8)]
pub fn column_sums<
    T: Triton,
    D: Float,
    S: Float,
    const ADD: bool,
    const ONCE: bool,
    const ROWS: i32,
    const COLUMNS: i32,
>(
    x: T::Pointer<D>,
    sums: T::Pointer<S>,
    rows: i32,
    columns: i32,
    down: i64,
    across: i64,
    bands: i32,
    steps: i32,
) {
    let (left, band) = (T::program_id(Axis::X) * COLUMNS, T::program_id(Axis::Y));
    let (high, wide) = (T::expand_dims(T::arange(0, ROWS), 1), T::arange(0, COLUMNS));
    let tile = x + (left as i64 + T::expand_dims(wide, 0) as i64) * across + high as i64 * down;
    let live = wide < columns - left;
    let mut partial = T::zeros::<f32>(&[ROWS, COLUMNS]);
    for step in 0..steps {
        let top = (band * steps + step) * ROWS;
        partial += load_as_f32::<T, D, ONCE>(tile + top as i64 * down, (high < rows - top) & T::expand_dims(live, 0));
    }
    let target = sums + (band as i64 * columns as i64 + left as i64) + wide;
    let mut total = T::sum(partial, Some(0));
    if ADD {
        total += T::load(target, Some(live)).cast::<f32>();
    }
    T::store(target, total.cast::<S>(), Some(live));
}

/// Sums pieces of each channel of a contiguous `batch` x `channels` x `run` tensor, into a row of `sums`.
/// A piece is `COLUMNS` elements of `steps * ROWS` runs.
#[kernel]
#[launch(grid = [bands * channels * cdiv(run, COLUMNS)])]
pub fn run_sums<T: Triton, D: Float, S: Float, const ONCE: bool, const ROWS: i32, const COLUMNS: i32>(
    x: T::Pointer<D>,
    sums: T::Pointer<S>,
    batch: i32,
    channels: i32,
    run: i32,
    bands: i32,
    steps: i32,
) {
    // Programs follow the order of memory.
    let (number, parts) = (T::program_id(Axis::X), T::cdiv(run, COLUMNS));
    let (band, channel, part) = (number / parts / channels, number / parts % channels, number % parts);
    let (high, wide) = (T::expand_dims(T::arange(0, ROWS), 1), T::expand_dims(T::arange(0, COLUMNS), 0));
    let mut partial = T::zeros::<f32>(&[ROWS, COLUMNS]);
    for step in 0..steps {
        let (top, left) = ((band * steps + step) * ROWS, part * COLUMNS);
        let runs = x + ((top as i64 + high as i64) * channels as i64 + channel as i64) * run as i64;
        partial += load_as_f32::<T, D, ONCE>(runs + left + wide, (high < batch - top) & (wide < run - left));
    }
    T::store(sums + ((channel * bands + band) * parts + part), T::sum(partial) as S);
}
