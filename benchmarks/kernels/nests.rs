//! Kernels written as the loop nests that they naturally are.

/// A direct convolution of NCHW images with no padding. Each program makes BLOCK outputs of one row.
#[kernel]
pub fn conv2d<T: Triton, const BLOCK: i32>(
    images: T::Pointer<f32>,
    filters: T::Pointer<f32>,
    outputs: T::Pointer<f32>,
    channels: i32,
    features: i32,
    size: i32,
    taps: i32,
) {
    let reach = size - taps + 1;
    let strips = T::cdiv(reach, BLOCK);
    let row = T::program_id(Axis::X) / strips;
    let columns = T::program_id(Axis::X) % strips * BLOCK + T::arange(0, BLOCK);
    let (feature, image) = (T::program_id(Axis::Y), T::program_id(Axis::Z));
    let live = columns.lt(reach);

    let mut total = T::zeros::<f32>(&[BLOCK]);
    for channel in 0..channels {
        for down in 0..taps {
            for across in 0..taps {
                let pixels = ((image * channels + channel) * size + row + down) * size + across + columns;
                let tap = ((feature * channels + channel) * taps + down) * taps + across;
                total += T::load(images.add_offsets(pixels), Some(live)) * T::load(filters.add_offsets(tap));
            }
        }
    }
    let written = ((image * features + feature) * reach + row) * reach + columns;
    T::store(outputs.add_offsets(written), total, Some(live));
}

/// `c = a @ b.T`, by programs that each take every `num_programs`-th tile.
#[kernel]
pub fn persistent_matmul<T: Triton, D: Float, const ROWS: i32, const COLUMNS: i32, const DEPTH: i32>(
    a: T::Pointer<D>,
    b: T::Pointer<D>,
    c: T::Pointer<D>,
    m: i32,
    n: i32,
    k: i32,
) {
    let left = T::make_tensor_descriptor(a, &[m, k], &[k, 1], &[ROWS, DEPTH]);
    let right = T::make_tensor_descriptor(b, &[n, k], &[k, 1], &[COLUMNS, DEPTH]);
    let product = T::make_tensor_descriptor(c, &[m, n], &[n, 1], &[ROWS, COLUMNS]);
    let across = T::cdiv(n, COLUMNS);
    let tiles = T::cdiv(m, ROWS) * across;

    for tile in (T::program_id(Axis::X)..tiles).step_by(T::num_programs(Axis::X) as usize) {
        let (top, side) = (tile / across * ROWS, tile % across * COLUMNS);
        let mut total = T::zeros::<D>(&[ROWS, COLUMNS]);
        for step in 0..T::cdiv(k, DEPTH) {
            let x = T::load_tensor_descriptor(left, &[top, step * DEPTH]);
            let y = T::load_tensor_descriptor(right, &[side, step * DEPTH]);
            total = T::dot::<D, D>(x, T::trans(y, &[1, 0]), Some(total), InputPrecision::TF32);
        }
        T::store_tensor_descriptor(product, &[top, side], total);
    }
}
