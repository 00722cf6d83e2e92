fn apply(x: i32, f: impl Fn(i32) -> i32) -> i32 {
    f(x)
}

#[kernel]
fn calls<T: Triton>(n: i32, x: f32) {
    let double = |value| value + value;
    let a = double(n);
    let b = double(x); //~ E0301
    let c = double(n, n); //~ E0303
}

#[kernel]
fn changes_a_capture<T: Triton>(n: i32) {
    let mut total = 0;
    let add = |value: i32| total += value; //~ E0204
    add(n);
}

#[kernel]
fn chosen_at_run_time<T: Triton>(n: i32) {
    let f = if n > 0 { |x: i32| x + 1 } else { |x: i32| x - 1 }; //~ E0403
    apply(n, f);
}

#[kernel]
fn wrong_result<T: Triton>(n: i32) {
    let f = |x: i32| -> f32 { x }; //~ E0301
    f(n);
}
