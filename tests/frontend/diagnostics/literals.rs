#[kernel]
fn ranges<T: Triton>(byte: u8) {
    let a = byte + 256; //~ E0104
    let b = 3_000_000_000; //~ E0104
    let c = 1e39_f32; //~ E0104
    let fine = (-128_i8, 3_000_000_000 as u32);
}

#[kernel]
fn suffix<T: Triton>() {
    let a = 1.5_i32; //~ E0104
}
