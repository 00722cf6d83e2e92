// -D BLOCK_M=16
// -D BLOCK_K=24
#[kernel]
fn k<T: Triton, const BLOCK_M: i32, const BLOCK_K: i32>(n: i32) {
    let a = T::zeros::<f32>(&[BLOCK_M, BLOCK_K / 32]); //~ E0402
    let b = T::arange(0, BLOCK_M) + T::arange(0, 8); //~ E0401
    let c = T::arange(0, n); //~ E0403
    let d = T::sum(T::arange(0, 8), Some(1)); //~ E0404
    T::static_assert(BLOCK_K % BLOCK_M == 0, "tiles must nest"); //~ E0405
    let e = T::zeros::<f32>(&[1024, 1024]); //~ E0406
    let tile = T::zeros::<f32>(&[BLOCK_M, 32]);
    let f = T::dot::<f32, f32>(tile, tile, None, InputPrecision::IEEE); //~ E0401
    let mut total = T::zeros::<i32>(&[1]);
    for i in 0..n {
        total = total + T::arange(0, 8); //~ E0401
    }
}
