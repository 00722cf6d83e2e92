enum Mode { Fast }

fn factorial(n: i32) -> i32 {
    if n == 0 { 1 } else { n * factorial(n - 1) } //~ E0207
}

#[kernel]
fn macro_call<T: Triton>(n: i32) {
    assert!(n > 0); //~ E0103
}

#[kernel]
fn enumeration<T: Triton>(n: i32) {
    let mode = Mode::Fast; //~ E0103
}

#[kernel]
fn shared_memory<T: Triton>(n: i32) {
    let buffer: T::SharedMem<f32>; //~ E0103
    let rows = T::shared_alloc::<f32>(&[8, 8]); //~ E0103
    T::shared_store_index(rows, 0, T::zeros::<f32>(&[8])); //~ E0103
    let columns = T::shared_trans(rows); //~ E0103
    T::shared_barrier(); //~ E0103
    let column = T::shared_load_index(columns, 0); //~ E0103
}

#[kernel]
fn borrow<T: Triton>(mut n: i32) {
    let r = &mut n; //~ E0103
}

#[kernel]
fn raw_pointer<T: Triton>(x: *mut f32) {} //~ E0103

#[kernel]
fn endless_range<T: Triton>() {
    for i in 0.. { //~ E0103
        break;
    }
}

#[kernel]
fn recursion<T: Triton>(n: i32) {
    let f = factorial(n);
}
