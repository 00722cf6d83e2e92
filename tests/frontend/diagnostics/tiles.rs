fn helper<T: Triton>(x: InPtr<T::Pointer<f32>>) {} //~ E0201

#[tiled_kernel]
fn no_size<T: Triton>(x: In<Tile<T, f32>>, n_elements: i32) {} //~ E0107

#[tiled_kernel]
fn no_count<T: Triton, const BLOCK_SIZE: i32>(x: Out<Tile<T, f32>>, n_elements: i64) {} //~ E0107

#[kernel]
fn not_tiled<T: Triton, const BLOCK_SIZE: i32>(x: In<Tile<T, f32>>, n_elements: i32) {} //~ E0107

#[tiled_kernel]
fn unmarked<T: Triton, const BLOCK_SIZE: i32>(x: Tile<T, f32>, n_elements: i32) {} //~ E0107

#[kernel]
fn marked_scalar<T: Triton>(n: In<i32>) {} //~ E0201

#[kernel]
fn marked_helper<T: Triton>(x: InPtr<T::Pointer<f32>>) {
    helper::<T>(x);
}

#[tiled_kernel]
fn misuse<T: Triton, const BLOCK_SIZE: i32>(x: In<Tile<T, f32>>, y: Out<Tile<T, f32>>, n_elements: i32) {
    T::store(y, x.tensor, x.mask); //~ E0301
    let a = x + x; //~ E0302
    let b = x.tensr; //~ E0306
    let c = Tile { tensor: x.tensor }; //~ E0306
    let d: Tile<T, f32> = y; //~ E0301
}

#[tiled_kernel]
fn no_locals<T: Triton, const BLOCK_SIZE: i32>(x: InOut<Tile<T, f32>>, n_elements: i32) {
    T::store(x.add_offsets(offsets), 1.0); //~ E0201
}
