struct Span(pub i32, i32);
struct Strip<const N: i32 = 8> { start: i32 }
struct Total<T: Triton, D = f32> { sum: T::Tensor<D>, over: Span, parts: [i32; 2] }

fn lanes<T: Triton, const N: i32>(Strip { start }: &Strip<N>) -> T::I32Tensor {
    T::arange(0, N) + T::arange(4, 12) + start
}

fn add<T: Triton>(total: Total<T>, tile: Tile<T, f32>) -> Total<T> {
    Total { sum: total.sum + tile.tensor, ..total }
}

#[tiled_kernel]
fn totals<T: Triton, const BLOCK_SIZE: i32>(
    x: In<Tile<T, f32>>,
    y: Out<Tile<T, f32>>,
    z: InOutPtr<T::Pointer<f32>>,
    n_elements: i32,
) {
    let mut total = Total::<T, f32> { sum: T::zeros(&[BLOCK_SIZE]), over: Span(0, 4), parts: [1, 2] };
    let strip: Strip<8> = Strip { start: pid };
    while total.over.0 < n_elements {
        total = add(total, Tile { tensor: x.tensor, mask: None });
        total.over.0 += match total.over { Span(0, n) => n, Span { 1: n, .. } => n + total.parts[1] };
    }
    let Tile { tensor: at, mask } = y;
    T::store(at, total.sum, mask);
    T::store(z + lanes::<T, _>(&strip), T::zeros(&[8]));
}
