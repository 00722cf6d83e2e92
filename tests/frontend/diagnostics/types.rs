// -D D=i32
fn sized<const N: i32>() -> i32 { N }

#[kernel]
fn k<T: Triton, D: Num>(x_ptr: T::Pointer<D>, n: i32, scale: f32) {
    let lanes = T::arange(0, 8);
    let x = T::load(x_ptr.add_offsets(lanes));
    let a = x * scale; //~ E0301
    let b = scale * 2; //~ E0301
    let c: i64 = n; //~ E0301
    let d = T::exp(x); //~ E0302
    let e = T::load(x_ptr.add_offsets(lanes), lanes.lt(n)); //~ E0301
    let f = T::maximum(x); //~ E0303
    let g = n as bool; //~ E0302
    let h = sized(); //~ E0305
    let i: i16 = n.into(); //~ E0301
    if lanes.lt(n) {} //~ E0301
    let j = if n > 0 { n } else { scale }; //~ E0301
}
