#[kernel]
fn k<T: Triton>() {}
/* outer /* inner */ still open //~ E0101
