//! What host programs are written in. A program only decides: it takes a [`Call`], and returns a [`Plan`].

#![forbid(unsafe_code)]
#![allow(dead_code, unused_imports, unused_macros)] // No crate's programs use all of it.

use crate::driver::{Device, Image};
use crate::types::{DeviceSlice, Element, Error};

/// No address, and no number of elements, is larger. The programs' arithmetic counts on that.
const ADDRESS_SPACE: u64 = 1 << 57;

/// One of a kernel's arguments. The driver reads the low bytes of `bits`.
pub struct Slot {
    bits: u64,
    len: u64,
    is_in_range: bool,
}

pub fn pointer<T>(slice: DeviceSlice<T>) -> Slot {
    let (bits, len) = (slice.address(), slice.len() as u64);
    Slot { bits, len, is_in_range: bits.max(len) <= ADDRESS_SPACE }
}

pub fn scalar(value: impl Element) -> Slot {
    Slot { bits: value.bits(), len: 0, is_in_range: true }
}

pub struct Call<'a> {
    pub grid: [i128; 3],
    pub slots: &'a [Slot],
}

impl Call<'_> {
    pub fn signed(&self, slot: usize) -> i128 {
        (self.slots[slot].bits as i64).into()
    }

    pub fn unsigned(&self, slot: usize) -> i128 {
        self.slots[slot].bits.into()
    }

    pub fn extent(&self, slot: usize) -> i128 {
        self.slots[slot].len.into()
    }
}

/// A step's argument.
pub enum Argument {
    /// Its low 64 bits.
    Bits(i128),
    /// An offset in the scratch memory.
    InScratch(i128),
    Descriptor(Box<Descriptor>),
}

/// For TMA. Axes go innermost first, as the driver lists them.
pub struct Descriptor {
    pub base: Argument,
    pub axes: Vec<Axis>,
    /// The bytes from its first element to the end of its last.
    pub span: i128,
    pub data_type: i32,
    pub swizzle: i32,
    pub pads_with_nan: bool,
}

pub struct Axis {
    pub size: i128,
    /// In bytes.
    pub pitch: i128,
    pub block: u32,
}

pub struct Step {
    pub runs: bool,
    pub image: &'static Image,
    pub grid: [i128; 3],
    pub arguments: Vec<Argument>,
}

pub struct Plan {
    /// None if the grid is empty, which takes no CUDA context.
    pub device: Option<Device>,
    pub scratch_bytes: i128,
    pub steps: Vec<Step>,
}

/// The generated functions of one instance of a kernel.
pub struct Program {
    pub(crate) decide: fn(Call) -> Result<Plan, Error>,
    /// All the code that `decide` can choose on a device.
    pub(crate) images: fn(&Device) -> Result<Vec<&'static Image>, Error>,
}

impl Program {
    pub(crate) fn plan(&self, grid: [u32; 3], slots: &[Slot]) -> Result<Plan, Error> {
        if !slots.iter().all(|slot| slot.is_in_range) {
            return Err(Error::BadArgument("a slice's address or length is past the address space"));
        }
        (self.decide)(Call { grid: grid.map(i128::from), slots })
    }

    pub(crate) fn scratch_size(&self, grid: [u32; 3], slots: &[Slot]) -> Result<usize, Error> {
        Ok(self.plan(grid, slots)?.scratch_bytes as usize)
    }

    pub(crate) fn load(&self, device: &Device) -> Result<(), Error> {
        let images = (self.images)(device)?;
        let mut fitting = images.into_iter().filter(|image| image.shared_bytes <= device.shared_bytes);
        fitting.try_for_each(|image| device.function(image).map(drop))
    }
}

// A program's operators. None overflows, and no divisor is zero. They are not written as Rust's own, since
// lints object to a comparison whose answer they can guess.

macro_rules! all { ($($condition:expr),+) => { $($condition)&&+ }; }
macro_rules! any { ($($condition:expr),+) => { $($condition)||+ }; }
pub(crate) use {all, any};

macro_rules! operators {
    ($($name:ident($a:ident, $b:ident) -> $type:ty = $value:expr;)+) => {$(
        pub fn $name($a: i128, $b: i128) -> $type {
            $value
        }
    )+};
}

operators! {
    plus(a, b) -> i128 = a + b;
    minus(a, b) -> i128 = a - b;
    times(a, b) -> i128 = a * b;
    floor_div(a, b) -> i128 = if b > 0 { a.div_euclid(b) } else { (-a).div_euclid(-b) };
    floor_mod(a, b) -> i128 = a - floor_div(a, b) * b;
    is_equal(a, b) -> bool = a == b;
    differs(a, b) -> bool = a != b;
    is_below(a, b) -> bool = a < b;
    is_at_most(a, b) -> bool = a <= b;
}

pub fn not(condition: bool) -> bool {
    !condition
}

pub fn select(condition: bool, a: i128, b: i128) -> i128 {
    if condition { a } else { b }
}

/// Whether each pair of spans is disjoint or, if they `may_share`, has one start.
pub fn are_apart(pairs: &[(usize, usize)], may_share: bool, starts: &[i128], ends: &[i128]) -> bool {
    pairs
        .iter()
        .all(|&(a, b)| ends[a] <= starts[b] || ends[b] <= starts[a] || (may_share && starts[a] == starts[b]))
}
