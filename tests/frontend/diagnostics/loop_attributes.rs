#[kernel]
fn counts<T: Triton>(out: T::Pointer<i32>, n: i32) {
    #[unroll] //~ E0404
    for i in 0..2000 {}
    #[unroll(0)] //~ E0404
    for i in 0..n {}
    #[stages(17)] //~ E0404
    for i in 0..n {}
    #[unroll(n)] //~ E0403
    for i in 0..n {}
    #[stages] //~ E0106
    for i in 0..n {}
    #[stages(2.0)] //~ E0106
    for i in 0..n {}
    #[warp_specialize(true)] //~ E0106
    for i in 0..n {}
    #[stages(2)]
    #[stages(3)] //~ E0106
    for i in 0..n {}
    #[unroll] //~ E0106
    #[stages(3)]
    for i in 0..4 {}
    #[unroll] //~ E0404
    while true {}
}

#[kernel]
#[launch(max_registers = 8)] //~ E0106
fn registers<T: Triton>(out: T::Pointer<i32>) {}

#[kernel]
fn equals<T: Triton>(n: i32) {
    #[unroll = 4] //~ E0106
    for i in 0..n {}
}
