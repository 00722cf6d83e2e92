#[kernel]
#[launch(grid = [cdiv(n, BLOK)])] //~ E0106
fn misspelt<T: Triton, const BLOCK: i32>(n: i32) {}

#[kernel]
#[launch(num_warps = 3)] //~ E0106
fn warps<T: Triton>() {}

#[kernel]
#[tune(BLOCK = [64, 128], key = [scale])] //~ E0106
fn key<T: Triton, const BLOCK: i32>(n: i32, scale: f32) {}

#[kernel]
#[tune(BLOCK = [64, true])] //~ E0301
fn candidate<T: Triton, const BLOCK: i32>() {}
