#[kernel]
fn missing_semicolon<T: Triton>(n: i32) {
    let a = n + 1 //~ E0102
    let b = a;
}

#[kernel]
fn missing_operand<T: Triton>(n: i32) {
    let a = n * ; //~ E0102
}

#[kernel]
fn missing_type<T: Triton>(n: ) {} //~ E0102

#[kernel]
fn missing_colon<T: Triton>(n i32) {} //~ E0102

#[kernel]
fn chained<T: Triton>(n: i32) {
    let inside = 0 < n < 8; //~ E0102
}

#[kernel]
fn fine<T: Triton>(n: i32) {}
