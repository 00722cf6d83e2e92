//! Kernels for the tests of native launches and their threads.

/// Each program steps a generator `rounds[program]` times, and stores where it got to.
#[kernel]
pub fn churn<T: Triton>(rounds: T::Pointer<i64>, out: T::Pointer<i64>) {
    let me = T::program_id(Axis::X) + T::num_programs(Axis::X) * T::program_id(Axis::Y);
    let mut left = T::load(rounds + me);
    let mut state = me as i64;
    while left > 0 {
        state = state * 6364136223846793005 + 1;
        left -= 1;
    }
    T::store(out + me, T::load(out + me) + state);
}

/// Each program counts `rounds[program]` times in its own element, then divides by `divisors[program]`.
#[kernel]
pub fn count<T: Triton>(rounds: T::Pointer<i64>, divisors: T::Pointer<i64>, counts: T::Pointer<i64>) {
    let me = T::program_id(Axis::X);
    let mut left = T::load(rounds + me);
    while left > 0 {
        T::atomic_add(counts + me, 1);
        left -= 1;
    }
    T::store(rounds + me, me as i64 / T::load(divisors + me));
}

#[kernel]
pub fn halve<T: Triton>(x: T::Pointer<f32>) {
    let at = x + T::program_id(Axis::X) * 256 + T::arange(0, 256);
    T::store(at, T::load(at) * 0.5);
}

#[kernel]
pub fn chatter<T: Triton>(lines: i64) {
    let mut line: i64 = 0;
    while line < lines {
        T::device_print("line", line);
        line += 1;
    }
}
