#[kernel]
fn tensor<T: Triton>(x: T::Tensor<f32>) {} //~ E0107

#[kernel]
fn result<T: Triton>(n: i32) -> i32 { n } //~ E0107

#[kernel]
fn unbounded<T: Triton, D>(x: T::Pointer<D>) {} //~ E0107

#[kernel]
fn shadows<T: Triton, const bool: bool>() {} //~ E0203

#[kernel]
fn twice<T: Triton>(n: i32, n: i32) {} //~ E0203
