//! Between them, these kernels hold every op of the IR but descriptors. They are compiled and never run.

#[kernel]
fn floats<T: Triton, D: Float>(x: T::Pointer<D>, scale: D) {
    let at = x.add_offsets(T::arange(0, 32));
    let (a, b) = (T::load(at), T::load(at.add_offsets(32)));
    let c = T::exp(a) + T::exp2(a) + T::log(a) + T::log2(a) + T::sqrt(a) + T::sqrt_rn(a) + T::rsqrt(a);
    let d = T::sin(a) - T::cos(a) * T::atan(a) / T::tanh(a) + T::erf(a) % T::floor(b) + T::ceil(-b);
    let e = T::fma(T::div_rn(a, b), T::abs(c), T::maximum(d, T::minimum(a, b))) * scale.powf(scale);
    let narrowed = T::cast::<f32, f16>(e.cast::<f32>(), Some(FpDowncastRounding::Rtz), false);
    T::store(at, T::where_(a.ne(b), e.cast::<i64>().cast::<D>(), narrowed.cast::<D>()));
}

#[kernel]
fn integers<T: Triton, D: Int>(x: T::Pointer<D>, flags: T::Pointer<bool>, on: bool) {
    let lanes = T::arange(0, 32);
    let (a, b) = (T::load(x.add_offsets(lanes)), T::load(x.add_offsets(lanes + 32)));
    let c = (a / b) & (a % b) | (a << b) ^ !(a >> b);
    let high = T::umulhi(a.cast::<u32>(), b.cast::<u32>());
    let order = a.lt(b) & a.le(c) | a.gt(c) & b.ge(c) | T::cdiv(lanes, 3).eq(1) & on;
    T::store(x.add_offsets(lanes), c + high.cast::<D>(), Some(T::load(flags.add_offsets(lanes))));
    T::store(flags.add_offsets(lanes), order);
}

fn larger<T: Triton, D: Num>(a: T::Tensor<D>, b: T::Tensor<D>) -> T::Tensor<D> {
    T::maximum(a, b)
}

#[kernel]
fn tensors<T: Triton, D: Num>(x: T::Pointer<D>, counts: T::Pointer<i32>) {
    let at = T::reshape(T::arange(0, 128), &[16, 8]);
    let a = T::load(x.add_offsets(at));
    let (b, c) = T::split(T::join(T::cumsum(a, 0, true), T::gather(a, at % 8, 1)));
    let product = T::dot::<D, D>(b, T::trans(c, &[1, 0]), None, InputPrecision::TF32x3);
    let rows = T::sum(product, Some(1), true) + T::reduce::<D, D>(a, 1, larger::<T, D>, true);
    T::store(x.add_offsets(at), T::broadcast_to(rows, &[16, 8]));
    T::store(counts.add_offsets(T::arange(0, 8)), T::histogram(T::argmax(a, 1, true), 8));
}

#[kernel]
fn effects<T: Triton>(x: T::Pointer<f32>, locks: T::Pointer<u32>, n: i32) {
    let start = T::multiple_of(T::program_id(Axis::Y) * n, &[4]);
    let at = x.add_offsets(T::max_contiguous(T::arange(0, 64) + start, &[64]));
    T::assume(n > 0);
    while T::atomic_cas(locks.add_offsets(0), 0, 1, Some(MemSem::Acquire)) != 0 {
        T::debug_barrier();
    }
    for _ in 0..T::num_programs(Axis::Z) {
        let v = T::load(at, None, None, &[], None, Some(CacheModifier::Cg), Some(EvictionPolicy::EvictLast));
        if n > 3 {
            T::device_assert(T::atomic_max(at, v).ge(0.0), "not negative");
            T::device_print("100% of", T::cast::<f32, u32>(v, None, true));
        }
        let doubled = T::inline_asm_elementwise::<f32>("add.f32 $0, $1, $1;", "=f,f", true, 1, (v,));
        T::atomic_xchg(at, doubled, None, None, Some(MemScope::Sys));
    }
}

#[kernel]
fn pieces<T: Triton>(xs: &[T::Pointer<f32>]) {
    let at = xs[T::program_id(Axis::X) as usize] + T::arange(0, 32);
    let v = T::load(at);
    T::store(at, T::concat(&[v[8..], v[..8]], 0));
}
