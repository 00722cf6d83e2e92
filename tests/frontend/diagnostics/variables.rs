#[kernel]
fn k<T: Triton>(n: i32) {
    let total = 0;
    total += n; //~ E0204
    let late;
    if n > 0 {
        late = 1;
    }
    let used = late; //~ E0205
    break; //~ E0206
    for i in 0..n {
        continue 'outer; //~ E0201
    }
    let sign = match n { //~ E0304
        0 => 0,
        1.. => 1,
    };
}
