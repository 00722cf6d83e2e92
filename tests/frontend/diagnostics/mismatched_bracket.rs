#[kernel]
fn k<T: Triton>(n: i32) {
    let half = (n / 2; //~ E0101
    let next = halve + 1; //~ E0201
}

#[kernel]
fn lost_brace<T: Triton>(n: i32) {
    if n > 0 { //~ E0101
        let a = n;
    let b = a; //~ E0201
}

#[kernel]
fn one_too_many<T: Triton>(n: i32) {
    let a = T::cdiv(n, 2)); //~ E0101
    let b: f32 = a; //~ E0301
}
