//! Uses the shape, matrix and memory ops, as a seed for mutants.
#[kernel]
pub fn tiles<T: Triton, D: Num, const B: i32 = 16>(a: T::Pointer<D>, q: T::Pointer<u8>, n: i32, seed: u32) {
    let mut view = T::make_tensor_descriptor(a, &[n, n], &[n, 1], &[B, B], Some(PaddingOption::Zero));
    let mut block = T::make_block_ptr(a, &[n, n], &[n, 1], &[0, 0], &[B, B], &[1, 0]);
    let mut acc = T::zeros::<D>(&[B, B]);
    for k in 0..T::cdiv(n, B) {
        let left = T::load_tensor_descriptor(view, &[0, k * B]);
        let right = T::load(block, None, None, &[0, 1], None, Some(CacheModifier::Cg));
        acc = T::dot::<D, D>(left, T::trans(right, &[1, 0]), Some(acc), InputPrecision::TF32, None);
        block = T::advance(block, &[B, 0]);
        if k == 2 {
            view = T::make_tensor_descriptor(a, &[n, k], &[1, n], &[B, B]);
        }
    }
    let lanes = T::multiple_of(T::arange(0, B), &[B]);
    let (best, at) = T::max_with_indices(acc, 1, true, false);
    let (even, odd) = T::split(T::reshape(T::cat(best, T::flip(best, Some(0))), &[B, 2]));
    let picked = T::gather(T::sort(T::interleave(even, odd), None, true), at, 0);
    let noise = T::cast::<f32, D>(T::softmax(T::randn(seed, T::histogram(at, B), 2)), None, false);
    let bytes = T::broadcast_to(T::expand_dims(T::load(q + lanes), 0), &[B, B]);
    let scales = T::full::<u8>(&[B, 1], 127);
    let scaled = T::dot_scaled::<u8, u8, f32>(bytes, scales, DotFormat::E4M3, bytes, scales, DotFormat::Int8);
    let twice = T::inline_asm_elementwise::<f32>("add.f32 $0, $1, $1;", "=r,r", true, 1, (scaled,));
    T::device_assert(at.ge(0), "in range", None);
    T::atomic_add(a + lanes, T::cumsum(picked + noise, 0), Some(lanes < n), Some(MemSem::Relaxed));
    T::atomic_cas(a, T::sum(picked), T::min(T::where_(lanes > 1, even, odd)));
    T::store_tensor_descriptor(view, &[0, 0], acc + twice.cast::<D>());
}
