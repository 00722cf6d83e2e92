// No const is given, so only what is wrong for any value of them is reported.
#[kernel]
fn k<T: Triton, const BLOCK: i32, const WIDE: bool>(scale: f32) {
    T::static_assert(BLOCK >= 1024, "needs a large block");
    let a = T::arange(0, BLOCK / 256) + T::arange(0, 4);
    let mut b = T::arange(0, BLOCK);
    if scale > 0.0 {
        b = T::arange(0, 64);
        let unrelated = 1;
    }
    let c = T::arange(3, 3); //~ E0402
    let d = T::arange(0, BLOCK) * scale; //~ E0301
    if WIDE {
        let e = wide; //~ E0201
    } else {
        let f = narrow; //~ E0201
    }
}
