//! Carries plans out. Apart from the kernels' own promise, all of the crate's `unsafe` is here.
//!
//! The driver is opened by the first call that needs it, so a program links and starts without one.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{from_mut, null, null_mut};
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::plans::{Argument, Descriptor, Plan};
use crate::types::{Error, SCRATCH_ALIGNMENT, Stream};

type Handle = *mut c_void;

const RTLD_NOW: c_int = 2;
const ATTRIBUTE_SMS: c_int = 16;
const ATTRIBUTE_MAJOR: c_int = 75;
const ATTRIBUTE_MINOR: c_int = 76;
const ATTRIBUTE_SHARED_OPT_IN: c_int = 97;
const KERNEL_MAX_DYNAMIC_SHARED: c_int = 8;
const L2_PROMOTION_128_BYTES: c_int = 2;
const SHARED_BYTES_WITHOUT_ASKING: u32 = 48 * 1024;

extern "C" {
    fn dlopen(name: *const c_char, flags: c_int) -> Handle;
    fn dlsym(library: Handle, name: *const c_char) -> *mut c_void;
}

/// Makes `Driver`, with a method for each function that turns its `CUresult` into a `Result`.
macro_rules! driver {
    ($($method:ident = $symbol:literal($($name:ident: $type:ty),*);)+) => {
        struct Driver {
            $($method: unsafe extern "C" fn($($type),*) -> c_int,)+
        }

        #[allow(dead_code)] // `check` calls `error_string` itself.
        impl Driver {
            fn open() -> Result<Self, &'static str> {
                // SAFETY: the name ends in a NUL. The library is never closed, so its functions stay valid.
                let library = unsafe { dlopen(c"libcuda.so.1".as_ptr(), RTLD_NOW) };
                if library.is_null() {
                    return Err("cannot open libcuda.so.1: is the NVIDIA driver installed?");
                }
                Ok(Self {$(
                    // SAFETY: the name ends in a NUL, the type is cuda.h's, and a null address is `None`.
                    $method: unsafe {
                        std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($type),*) -> c_int>>(
                            dlsym(library, concat!($symbol, "\0").as_ptr().cast()),
                        )
                    }
                    .ok_or(concat!("the NVIDIA driver has no ", $symbol, ": it takes driver 525 or later"))?,
                )+})
            }

            $(unsafe fn $method(&self, $($name: $type),*) -> Result<(), Error> {
                // SAFETY: the caller meets the function's own conditions.
                self.check($symbol, unsafe { (self.$method)($($name),*) })
            })+
        }
    };
}

// A reference stands for a pointer to which the driver writes one value.
driver! {
    version = "cuDriverGetVersion"(version: &mut c_int);
    error_string = "cuGetErrorString"(status: c_int, text: &mut *const c_char);
    current_device = "cuCtxGetDevice"(device: &mut c_int);
    attribute = "cuDeviceGetAttribute"(value: &mut c_int, attribute: c_int, device: c_int);
    load = "cuLibraryLoadData"(
        library: &mut Handle, code: *const u8, jit_options: Handle, jit_values: Handle, jit_count: c_uint,
        options: Handle, values: Handle, count: c_uint
    );
    unload = "cuLibraryUnload"(library: Handle);
    kernel = "cuLibraryGetKernel"(kernel: &mut Handle, library: Handle, symbol: *const c_char);
    set_attribute = "cuKernelSetAttribute"(attribute: c_int, value: c_int, kernel: Handle, device: c_int);
    function = "cuKernelGetFunction"(function: &mut Handle, kernel: Handle);
    allocate = "cuMemAllocAsync"(address: &mut u64, size: usize, stream: Handle);
    free = "cuMemFreeAsync"(address: u64, stream: Handle);
    encode = "cuTensorMapEncodeTiled"(
        map: &mut TensorMap, data_type: c_int, rank: u32, base: u64, sizes: *const u64, pitches: *const u64,
        block: *const u32, steps: *const u32, interleave: c_int, swizzle: c_int, promotion: c_int, fill: c_int
    );
    launch = "cuLaunchKernel"(
        function: Handle, x: c_uint, y: c_uint, z: c_uint, threads_x: c_uint, threads_y: c_uint,
        threads_z: c_uint, shared_bytes: c_uint, stream: Handle, arguments: *mut *mut c_void, extra: Handle
    );
}

impl Driver {
    fn get() -> Result<&'static Self, Error> {
        static DRIVER: OnceLock<Result<Driver, &str>> = OnceLock::new();
        DRIVER.get_or_init(Self::open).as_ref().map_err(|text| Error::NoDriver(text))
    }

    fn check(&self, call: &'static str, status: c_int) -> Result<(), Error> {
        if status == 0 {
            return Ok(());
        }
        let mut text = null();
        // SAFETY: the driver gives null, or a string that it never frees.
        let text = unsafe {
            (self.error_string)(status, &mut text);
            if text.is_null() { c"unknown CUDA error" } else { CStr::from_ptr(text) }
        };
        Err(Error::Driver { call, status, message: text.to_string_lossy().into_owned() })
    }
}

#[repr(C, align(16))]
pub struct Aligned<Bytes: ?Sized>(pub Bytes);

/// One compiled step. At `start` in `code` is a cubin or PTX, and then a NUL.
pub struct Image {
    pub code: &'static Aligned<[u8]>,
    pub start: usize,
    pub symbol: &'static CStr,
    pub threads: u32,
    pub shared_bytes: u32,
    pub loaded: Mutex<Loaded>,
}

pub struct Loaded {
    /// A `CUkernel`, which serves every context, or 0.
    kernel: usize,
    /// Those that have been told the kernel's shared memory.
    ready_devices: Vec<c_int>,
}

impl Loaded {
    pub const fn not_yet() -> Mutex<Self> {
        Mutex::new(Self { kernel: 0, ready_devices: Vec::new() })
    }
}

#[repr(C, align(128))]
struct TensorMap([u64; 16]);

/// The GPU of the calling thread's current context.
pub struct Device {
    api: &'static Driver,
    ordinal: c_int,
    pub arch: u32,
    pub driver: u32,
    #[allow(dead_code)] // Only some programs ask.
    pub sms: u32,
    pub shared_bytes: u32,
}

impl Device {
    pub fn current() -> Result<Self, Error> {
        const NOT_INITIALISED: c_int = 3;
        const INVALID_CONTEXT: c_int = 201;
        let (api, mut ordinal, mut version) = (Driver::get()?, 0, 0);
        // SAFETY: these take only numbers and references.
        let found = unsafe { api.version(&mut version).and_then(|()| api.current_device(&mut ordinal)) };
        if let Err(Error::Driver { status: NOT_INITIALISED | INVALID_CONTEXT, .. }) = found {
            return Err(Error::NoContext);
        }
        found?;
        let ask = |attribute| {
            let mut value = 0;
            // SAFETY: so does this.
            unsafe { api.attribute(&mut value, attribute, ordinal) }.map(|()| value as u32)
        };
        Ok(Self {
            api,
            ordinal,
            arch: 10 * ask(ATTRIBUTE_MAJOR)? + ask(ATTRIBUTE_MINOR)?,
            driver: version as u32,
            sms: ask(ATTRIBUTE_SMS)?,
            shared_bytes: ask(ATTRIBUTE_SHARED_OPT_IN)?,
        })
    }

    /// The image's `CUfunction` in the current context. The first call loads it, and other threads wait.
    pub fn function(&self, image: &Image) -> Result<Handle, Error> {
        if image.shared_bytes > self.shared_bytes {
            return Err(Error::DoesNotFit { needed: image.shared_bytes, available: self.shared_bytes });
        }
        let mut loaded = image.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if loaded.kernel == 0 {
            loaded.kernel = self.load(image)? as usize;
        }
        let (kernel, mut function) = (loaded.kernel as Handle, null_mut());
        if image.shared_bytes > SHARED_BYTES_WITHOUT_ASKING && !loaded.ready_devices.contains(&self.ordinal) {
            let bytes = image.shared_bytes as c_int;
            // SAFETY: a kernel's library is never unloaded.
            unsafe { self.api.set_attribute(KERNEL_MAX_DYNAMIC_SHARED, bytes, kernel, self.ordinal) }?;
            loaded.ready_devices.push(self.ordinal);
        }
        drop(loaded);
        // SAFETY: as above.
        unsafe { self.api.function(&mut function, kernel) }.map(|()| function)
    }

    fn load(&self, image: &Image) -> Result<Handle, Error> {
        let (mut library, mut kernel, none) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the code is a whole image, and there are no options. Only an unused library is unloaded.
        unsafe {
            self.api.load(
                &mut library,
                image.code.0[image.start..].as_ptr(),
                none,
                none,
                0,
                none,
                none,
                0,
            )?;
            let found = self.api.kernel(&mut kernel, library, image.symbol.as_ptr());
            found.map(|()| kernel).inspect_err(|_| drop(self.api.unload(library)))
        }
    }

    fn encode(&self, descriptor: &Descriptor, base: u64) -> Result<TensorMap, Error> {
        const MOST_AXES: usize = 5;
        let (mut sizes, mut pitches, mut block) = ([0; MOST_AXES], [0; MOST_AXES], [0; MOST_AXES]);
        for (at, axis) in descriptor.axes.iter().enumerate() {
            (sizes[at], pitches[at], block[at]) = (axis.size as u64, axis.pitch as u64, axis.block);
        }
        let mut map = TensorMap([0; 16]);
        // SAFETY: each array has a value for every axis. The driver takes no pitch for the innermost one.
        unsafe {
            self.api.encode(
                &mut map,
                descriptor.data_type,
                descriptor.axes.len() as u32,
                base,
                sizes.as_ptr(),
                pitches[1..].as_ptr(),
                block.as_ptr(),
                [1; MOST_AXES].as_ptr(),
                0,
                descriptor.swizzle,
                L2_PROMOTION_128_BYTES,
                descriptor.pads_with_nan.into(),
            )
        }?;
        // Drivers up to 13.1 set a bit that lets the hardware read past a small tensor.
        if descriptor.span < 128 * 1024 && self.driver <= 13010 {
            map.0[1] &= !(1 << 21);
        }
        Ok(map)
    }

    /// An argument as the driver reads it. A plain one is in the first word.
    fn value(&self, argument: &Argument, scratch: u64) -> Result<TensorMap, Error> {
        let mut words = [0; 16];
        words[0] = match argument {
            Argument::Bits(bits) => *bits as u64,
            Argument::InScratch(offset) => scratch.wrapping_add(*offset as u64),
            Argument::Words(_) => 0, // The driver reads them where they are.
            Argument::Descriptor(descriptor) => {
                return self.encode(descriptor, self.value(&descriptor.base, scratch)?.0[0]);
            }
        };
        Ok(TensorMap(words))
    }

    /// # Safety
    ///
    /// As for [`launch`], and `scratch` has the size that the plan asks for.
    unsafe fn run(&self, plan: &Plan, stream: Stream, scratch: u64) -> Result<(), Error> {
        // Whatever can fail comes before the first launch.
        let mut ready = Vec::with_capacity(plan.steps.len());
        for step in plan.steps.iter().filter(|step| step.runs) {
            let mut values = Vec::with_capacity(step.arguments.len());
            for argument in &step.arguments {
                values.push(self.value(argument, scratch)?);
            }
            ready.push((step, self.function(step.image)?, values));
        }
        for (step, function, mut values) in ready {
            let places = values.iter_mut().zip(&step.arguments).map(|(value, argument)| match argument {
                Argument::Words(words) => words.as_ptr().cast_mut().cast(),
                _ => from_mut(value).cast(),
            });
            let mut table: Vec<*mut c_void> = places.collect();
            let ([x, y, z], image) = (step.grid.map(|size| size as c_uint), step.image);
            let (threads, shared, stream) = (image.threads, image.shared_bytes, stream.as_raw());
            // SAFETY: the table has each of the function's parameters. The caller answers for the rest.
            unsafe {
                self.api.launch(
                    function,
                    x,
                    y,
                    z,
                    threads,
                    1,
                    1,
                    shared,
                    stream,
                    table.as_mut_ptr(),
                    null_mut(),
                )
            }?;
        }
        Ok(())
    }
}

/// # Safety
///
/// The conditions in [the crate's documentation](crate#safety) hold.
pub unsafe fn launch(plan: &Plan, stream: Stream) -> Result<(), Error> {
    let Some(device) = &plan.device else {
        return Ok(());
    };
    let (needed, mut scratch) = (plan.scratch_bytes as usize, 0);
    let is_allocated = needed != 0 && stream.scratch.is_none();
    if is_allocated {
        // SAFETY: the stream is valid.
        unsafe { device.api.allocate(&mut scratch, needed, stream.as_raw()) }?;
    } else if let Some(given) = stream.scratch.filter(|_| needed != 0) {
        scratch = given.address();
        if given.len() < needed || scratch == 0 || scratch % SCRATCH_ALIGNMENT != 0 {
            return Err(Error::BadScratch { needed });
        }
    }
    // SAFETY: the scratch memory is large enough. The stream frees it only after the steps.
    unsafe {
        let ran = device.run(plan, stream, scratch);
        if is_allocated { ran.and(device.api.free(scratch, stream.as_raw())) } else { ran }
    }
}
