#[kernel]
fn k<T: Triton>() {
    T::static_print("never ends); //~ E0101
}
