#[kernel]
fn k<T: Triton>(n: i32) {
    let half = (n / 2;
} //~ E0101
