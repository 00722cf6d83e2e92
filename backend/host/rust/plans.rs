//! What host programs are written in. A program only decides: it takes a [`Call`], and returns a [`Plan`].

#![forbid(unsafe_code)]
#![allow(dead_code, unused_imports, unused_macros)] // No crate's programs use all of it.

use crate::driver::{Device, Image};
use crate::types::{DeviceSlice, Element, Error};

/// No address, and no number of elements, is larger. The programs' arithmetic counts on that.
const ADDRESS_SPACE: u64 = 1 << 57;
const MOST_ITEMS: usize = 1 << 16;
/// What one launch of the kernel that writes tables carries.
const UPLOAD_WORDS: usize = 508;

/// One of a kernel's arguments. The driver reads the low bytes of `bits`. A list's `bits` are those of all its
/// items, and its `len` is that of its largest member.
#[derive(Clone, Default)]
pub struct Slot {
    bits: u64,
    len: u64,
    width: u64,
    flaw: Option<&'static str>,
    list: Option<List>,
    /// Only an optional pointer has this.
    is_some: Option<bool>,
}

#[derive(Clone)]
struct List {
    count: usize,
    table: Vec<u64>,
    members: Option<Vec<Slot>>,
}

pub fn pointer<T>(slice: DeviceSlice<T>) -> Slot {
    let (bits, len) = (slice.address(), slice.len() as u64);
    let flaw =
        (bits.max(len) > ADDRESS_SPACE).then_some("a slice's address or length is past the address space");
    Slot { bits, len, width: std::mem::size_of::<T>() as u64, flaw, ..Slot::default() }
}

pub fn optional<T>(slice: Option<DeviceSlice<T>>) -> Slot {
    Slot { is_some: Some(slice.is_some()), ..slice.map(pointer).unwrap_or_default() }
}

pub fn scalar(value: impl Element) -> Slot {
    Slot { bits: value.bits(), ..Slot::default() }
}

pub fn pointers<T: Copy>(slices: &[DeviceSlice<T>]) -> Slot {
    let members: Vec<Slot> = slices.iter().copied().map(pointer).collect();
    let table: Vec<u64> = members.iter().map(|member| member.bits).collect();
    let is_null = members.iter().any(|member| member.bits == 0 && member.len != 0);
    let flaw = members.iter().find_map(|member| member.flaw);
    Slot {
        bits: table.iter().fold(0, |bits, address| bits | address),
        len: members.iter().map(|member| member.len).max().unwrap_or(0),
        width: 0,
        flaw: flaw.or(is_null.then_some("a member of a list is NULL with a length")),
        list: Some(List { count: slices.len(), table, members: Some(members) }),
        is_some: None,
    }
}

pub fn scalars<T: Element>(values: &[T]) -> Slot {
    let width = 8 * std::mem::size_of::<T>();
    let pack = |word: u64, value: &T| word.rotate_left(width as u32) | value.bits() & u64::MAX >> (64 - width);
    let table = values.chunks(64 / width).map(|word| word.iter().rev().fold(0, pack)).collect();
    let bits = values.iter().fold(0, |bits, value| bits | value.bits());
    Slot { bits, list: Some(List { count: values.len(), table, members: None }), ..Slot::default() }
}

/// The slots, then each list's length, then for each of pointers whether a member overlaps any buffer, and then
/// whether each optional pointer is given.
fn with_summaries(slots: &[Slot]) -> Vec<Slot> {
    let members = |slot: usize| slots[slot].list.as_ref().and_then(|list| list.members.as_deref());
    let mut spans = Vec::new();
    for slot in 0..slots.len() {
        let buffers = members(slot).unwrap_or(&slots[slot..=slot]).iter().filter(|each| each.len != 0);
        spans.extend(buffers.map(|each| (each.bits, each.bits + each.len * each.width, slot)));
    }
    spans.sort_unstable();
    let (mut is_shared, mut furthest) = (vec![false; slots.len()], (0, 0));
    for (start, end, slot) in spans {
        if start < furthest.0 {
            (is_shared[slot], is_shared[furthest.1]) = (true, true);
        }
        furthest = furthest.max((end, slot));
    }
    let lengths = slots.iter().flat_map(|slot| &slot.list).map(|list| scalar(list.count as u64));
    let sharing = (0..slots.len()).filter(|&slot| members(slot).is_some()).map(|slot| scalar(is_shared[slot]));
    let given = slots.iter().flat_map(|slot| slot.is_some).map(scalar);
    slots.iter().cloned().chain(lengths).chain(sharing).chain(given).collect()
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

    /// The steps, after those that write the tables of some slots to the scratch memory, from `offset` on.
    pub fn after_uploads(
        &self,
        image: &'static Image,
        offset: i128,
        slots: &[usize],
        steps: Vec<Step>,
    ) -> Vec<Step> {
        let lists = slots.iter().flat_map(|&slot| &self.slots[slot].list);
        let words: Vec<u64> = lists.flat_map(|list| &list.table).copied().collect();
        let uploads = words.chunks(UPLOAD_WORDS).zip((offset..).step_by(8 * UPLOAD_WORDS)).map(|(part, at)| {
            let (count, mut whole) = (Argument::Bits(part.len() as i128), part.to_vec());
            whole.resize(UPLOAD_WORDS, 0);
            let arguments = vec![Argument::InScratch(at), count, Argument::Words(whole)];
            Step { runs: true, image, grid: [1; 3], arguments }
        });
        uploads.chain(steps).collect()
    }
}

/// A step's argument.
pub enum Argument {
    /// Its low 64 bits.
    Bits(i128),
    /// An offset in the scratch memory.
    InScratch(i128),
    Descriptor(Box<Descriptor>),
    /// An array that is passed by value.
    Words(Vec<u64>),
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
        if let Some(flaw) = slots.iter().find_map(|slot| slot.flaw) {
            return Err(Error::BadArgument(flaw));
        }
        let grid = grid.map(i128::from);
        match slots.iter().flat_map(|slot| &slot.list).map(|list| list.count).max() {
            None if slots.iter().all(|slot| slot.is_some.is_none()) => (self.decide)(Call { grid, slots }),
            None | Some(0..=MOST_ITEMS) => (self.decide)(Call { grid, slots: &with_summaries(slots) }),
            Some(_) => Err(Error::BadArgument("a list has more than 65536 items")),
        }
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
