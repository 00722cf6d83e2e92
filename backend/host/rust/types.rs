//! What callers pass, and what they get back. All of it is plain data.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;

/// Scratch memory starts at a multiple of this many bytes, as all that CUDA allocates does.
pub const SCRATCH_ALIGNMENT: u64 = 256;

/// The bits of an IEEE half-precision number.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct F16(pub u16);

/// The bits of a bfloat16 number.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Bf16(pub u16);

/// The bits of an 8-bit float with 4 bits of exponent, which has no infinity.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct F8e4m3(pub u8);

/// The bits of an 8-bit float with 5 bits of exponent.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct F8e5m2(pub u8);

/// A dtype of the kernel language.
pub trait Element: Bits {}

/// No other crate can name this, so none can add an [`Element`].
pub trait Bits: Copy {
    fn bits(self) -> u64;
}

macro_rules! elements {
    ($($($type:ty),+ => $bits:expr;)+) => {$($(
        impl Element for $type {}

        impl Bits for $type {
            fn bits(self) -> u64 {
                let convert: fn(Self) -> u64 = $bits;
                convert(self)
            }
        }
    )+)+};
}

elements! {
    bool, u8, u16, u32, u64 => u64::from;
    i8, i16, i32, i64 => |value| value as u64;
    F8e4m3, F8e5m2, F16, Bf16 => |value| value.0.into();
    f32 => |value| value.to_bits().into();
    f64 => f64::to_bits;
}

/// A device address, and the number of elements that a kernel may reach from there. It owns nothing.
#[derive(Clone, Copy, Debug)]
pub struct DeviceSlice<T> {
    address: u64,
    len: usize,
    element: PhantomData<T>,
}

impl<T> DeviceSlice<T> {
    /// For a pointer that the kernel will not use, such as a bias that is switched off.
    pub const NULL: Self = Self::new(0, 0);

    /// `address` is a `CUdeviceptr`, and `len` counts elements.
    pub const fn new(address: u64, len: usize) -> Self {
        Self { address, len, element: PhantomData }
    }

    /// Where it starts.
    pub const fn address(&self) -> u64 {
        self.address
    }

    /// Its number of elements.
    pub const fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub const fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// A CUDA stream to launch on, and where its launches get their scratch memory. It owns neither.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stream {
    handle: usize,
    pub(crate) scratch: Option<DeviceSlice<u8>>,
}

impl Stream {
    /// The current context's default stream.
    pub const DEFAULT: Self = Self { handle: 0, scratch: None };

    /// `handle` is a `CUstream` or a `cudaStream_t`, from any bindings.
    pub fn from_raw<S>(handle: *mut S) -> Self {
        Self { handle: handle as usize, scratch: None }
    }

    /// Its `CUstream`.
    pub fn as_raw(self) -> *mut c_void {
        self.handle as *mut c_void
    }

    /// Launches then use this memory. Else each takes what it needs from `cuMemAllocAsync`.
    #[must_use]
    pub fn with_scratch(self, scratch: DeviceSlice<u8>) -> Self {
        Self { scratch: Some(scratch), ..self }
    }
}

/// Why a call failed. After any but [`Error::Driver`], nothing has run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// For example, a descriptor reaches past its tensor.
    BadArgument(&'static str),
    /// A size of the grid is negative, or past CUDA's limit.
    BadGrid(&'static str),
    /// What [`Stream::with_scratch`] was given is too small, or misaligned.
    BadScratch {
        /// In bytes.
        needed: usize,
    },
    /// Nothing was compiled that this card and its driver can run.
    NoCode(&'static str),
    /// The kernel needs more shared memory than the card has.
    DoesNotFit {
        /// In bytes.
        needed: u32,
        /// In bytes.
        available: u32,
    },
    /// The NVIDIA driver is not installed, or is older than CUDA 12.0.
    NoDriver(&'static str),
    /// The calling thread has no current CUDA context.
    NoContext,
    /// The driver refused a call.
    Driver {
        /// The driver's function.
        call: &'static str,
        /// Its `CUresult`.
        status: i32,
        /// What the driver says of that.
        message: String,
    },
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BadArgument(text) | Self::BadGrid(text) | Self::NoCode(text) | Self::NoDriver(text) => {
                f.write_str(text)
            }
            Self::BadScratch { needed } => write!(
                f,
                "the scratch memory is too small, or not aligned to {SCRATCH_ALIGNMENT} bytes: \
                 the launch needs {needed} bytes"
            ),
            Self::DoesNotFit { needed, available } => write!(
                f,
                "the kernel needs {needed} bytes of shared memory, and the GPU has {available}: \
                 lower its block sizes"
            ),
            Self::NoContext => f.write_str("this thread has no current CUDA context"),
            Self::Driver { call, status, message } => write!(f, "{call} failed with {status}: {message}"),
        }
    }
}

impl std::error::Error for Error {}
