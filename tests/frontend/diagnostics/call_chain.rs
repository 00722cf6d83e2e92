// -D BLOCK=0
fn lanes<T: Triton, const N: i32>() -> T::I32Tensor {
    T::arange(0, N) //~ E0402
}

fn offsets<T: Triton, const N: i32>() -> T::I32Tensor {
    lanes::<T, { 2 * N }>() + T::program_id(Axis::X) * N
}

#[kernel]
fn k<T: Triton, const BLOCK: i32>() {
    let at = offsets::<T, BLOCK>();
}
