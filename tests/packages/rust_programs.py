"""Gives a generated crate the functions of the C API, so that one test serves both."""

import ctypes
import shutil

from teenyc.backend.host.c_api import c_files
from teenyc.backend.host.rust.crate import rust_files
from teenyc.ir.dtypes import DTYPES
from tests.packages.mock_driver import Program, build_mock, compiler, variants_of
from tests.tools.command import run_program, write

_SHIM = """
#![allow(non_snake_case, non_upper_case_globals)]
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use generated::{DeviceSlice, Error, Stream};

/// The handle of a private copy of the mock, which the crate gets in place of libcuda.
#[no_mangle]
static mut mock: usize = 0;

#[no_mangle]
unsafe extern "C" fn __wrap_dlopen() -> usize { mock }

thread_local!(static LAST: RefCell<CString> = RefCell::new(c"no error".into()));

fn status(result: Result<(), Error>) -> i32 {
    let Err(error) = result else { return 0 };
    LAST.set(CString::new(error.to_string()).unwrap());
    match error {
        Error::BadArgument(_) => -1,
        Error::BadGrid(_) => -2,
        Error::BadScratch { .. } => -3,
        Error::NoCode(_) => -4,
        Error::DoesNotFit { .. } => -5,
        Error::NoContext => 201,
        Error::Driver { status, .. } => status,
        _ => panic!("{error}"),
    }
}

/// With the largest size, the crate is left to allocate.
fn on(stream: *mut u8, scratch: u64, size: usize) -> Stream {
    let stream = Stream::from_raw(stream);
    if size == usize::MAX { stream } else { stream.with_scratch(DeviceSlice::new(scratch, size)) }
}

#[no_mangle]
extern "C" fn STEM_last_error() -> *const c_char { LAST.with_borrow(|text| text.as_ptr()) }

#[no_mangle]
extern "C" fn STEM_load() -> i32 { status(generated::load()) }
"""
_ENTRY = """
#[no_mangle]
unsafe extern "C" fn {name}(stream: *mut u8, {params} scratch: u64, size: usize) -> i32 {{
    status(generated::{kernel}::<{generics}>(on(stream, scratch, size), {arguments}))
}}

#[no_mangle]
unsafe extern "C" fn {name}_scratch_size({params} size: &mut usize) -> i32 {{
    status(generated::{kernel}_scratch_size::<{generics}>({arguments}).map(|found| *size = found))
}}
"""


def _type(dtype):
    return f"generated::{dtype.capitalize()}" if DTYPES[dtype].is_half else dtype


def _entry(stem, kernel, instance):
    """Instances may differ only in their dtypes."""
    signature = kernel.signature
    own = {k: v for k, v in instance.bindings.items() if any(e.bindings[k] != v for e in kernel.instances)}
    params = [] if signature.grid else ["x: u32, y: u32, z: u32,"]
    arguments = [] if signature.grid else ["[x, y, z]"]
    for index, (_, dtype, is_pointer, is_list, is_optional) in enumerate(signature.params):
        type_ = _type(instance.bindings.get(dtype, dtype))
        if is_list:
            arrays = (
                f"p{index}: *const u64, n{index}: *const usize" if is_pointer else f"p{index}: *const {type_}"
            )
            item = (
                f"DeviceSlice::<{type_}>::new(*p{index}.add(i), *n{index}.add(i))"
                if is_pointer
                else f"*p{index}.add(i)"
            )
            params.append(f"{arrays}, k{index}: usize,")
            arguments.append(f"&(0..k{index}).map(|i| {item}).collect::<Vec<_>>()")
            continue
        params.append(f"p{index}: u64, n{index}: usize," if is_pointer else f"p{index}: {type_},")
        given = f"DeviceSlice::<{type_}>::new(p{index}, n{index})" if is_pointer else f"p{index}"
        arguments.append(f"(p{index} != 0).then(|| {given})" if is_optional else given)
    return _ENTRY.format(
        name="_".join([stem, signature.name, *(f"{name}_{value}" for name, value in own.items())]),
        kernel=signature.name,
        generics=", ".join(map(_type, own.values())),
        params=" ".join(params),
        arguments=", ".join(arguments),
    )


class RustProgram(Program):
    """`crate` is a package's folder. Clippy compiles it, where there is one."""

    def __init__(self, crate, package, folder):
        rustc, work = compiler("rustc"), folder / f"{crate.name}-rust"
        instances = [(kernel, each) for kernel in package.kernels for each in kernel.instances]
        entries = "".join(_entry(crate.name, *each) for each in instances)
        shim = write(work / "shim.rs", _SHIM.replace("STEM", crate.name) + entries)
        flags = "--edition=2021", "-Dwarnings", "--out-dir", work
        library = "--crate-type=rlib", "--crate-name=generated", crate / "lib.rs"
        run_program(shutil.which("clippy-driver") or rustc, *flags, *library)
        linking = "-Clink-arg=-Wl,--wrap=dlopen", "-Cstrip=debuginfo", "-L", work, "--extern=generated"
        run_program(rustc, *flags, *linking, "--crate-type=cdylib", shim)
        self._path, self._shim = build_mock(work), work / "libshim.so"
        self._listen(variants_of(package))

    def start(self):
        super().start()
        self.functions = ctypes.CDLL(shutil.copy(self._shim, f"{self._shim}.{self._copies}"))
        ctypes.c_void_p.in_dll(self.functions, "mock").value = self.library._handle
        return self


def program_in(language, stem, package, folder):
    if language == "C":
        for name, text in c_files(stem, package).items():
            write(folder / name, text)
        return Program(folder / f"{stem}.c", variants_of(package), folder)
    (folder / stem).mkdir()
    for name, contents in rust_files(stem, package).items():
        (folder / stem / name).write_bytes(contents)
    return RustProgram(folder / stem, package, folder)
