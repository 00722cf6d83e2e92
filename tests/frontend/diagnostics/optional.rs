#[kernel]
fn scalar<T: Triton>(n: Option<i32>) {} //~ E0107

#[kernel]
fn list<T: Triton>(xs: &[Option<T::Pointer<f32>>]) {} //~ E0107

#[kernel]
fn uses<T: Triton>(out: T::Pointer<f32>, bias: Option<T::Pointer<f32>>) {
    T::store(out, T::load(bias)); //~ E0301
    let Some(p) = bias; //~ E0304
    match bias { //~ E0304
        Some(p) => {}
    }
    let size = if bias.is_some() { 8 } else { 4 };
    T::zeros::<f32>(&[size]); //~ E0403
    let other = if T::load(out) > 0.0 { bias } else { None }; //~ E0403
}
