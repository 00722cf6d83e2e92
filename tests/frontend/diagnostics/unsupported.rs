struct Point { x: i32 }

fn factorial(n: i32) -> i32 {
    if n == 0 { 1 } else { n * factorial(n - 1) } //~ E0207
}

#[kernel]
fn closure<T: Triton>(n: i32) {
    let double = |x| x * 2; //~ E0103
}

#[kernel]
fn macro_call<T: Triton>(n: i32) {
    assert!(n > 0); //~ E0103
}

#[kernel]
fn structure<T: Triton>(n: i32) {
    let p = Point { x: n }; //~ E0103
}

#[kernel]
fn field<T: Triton>(n: i32) {
    let a = n.abs; //~ E0103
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
