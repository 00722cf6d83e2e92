"""A generated crate, as cargo and a caller see it. test_c_api.py and tests/backend/host have what it launches."""

import os
import subprocess

import pytest

from teenyc.backend.host.rust.crate import crate_name
from teenyc.ir.dtypes import DTYPES
from tests.packages.mock_driver import build_mock, compiler
from tests.tools.command import contents, run_program, storing, succeed, teenyc, write

FILE = os.fsdecode(b'2 "odd"\n```\\ caf\xe9.rs')
AWKWARD = """\
/// Ends */ with é, \u202e, a\ttab, a [link] and a test:
/// ```
/// panic!("this is text");
/// ```
///- a list
///that goes on
#[kernel]
fn load<T: Triton, Stream: Float, const Error: i32, const on: bool>(
    stream: T::Pointer<Stream>, grid: i32, Grid: Stream, r#type: bool, N: u8, n: i16, größe: f64, foo: i32, _1: i32,
    plan: u64, a__b: u16, 名: i8,
) {}

#[kernel]
fn Load_scratch_size<T: Triton>() {}

#[kernel]
#[launch(grid = [cdiv(n, 4)])]
fn r#match<T: Triton>(y: T::Pointer<i32>, n: i32) {
    let tiles = T::make_tensor_descriptor(y, &[n], &[1], &[4], None);
    T::store_tensor_descriptor(tiles, &[0], T::arange(0, 4));
}
"""
POINTERS = ", ".join(f"{name}_at: T::Pointer<{name}>" for name in DTYPES)
AWKWARD += f"#[kernel]\nfn every_dtype<T: Triton>({POINTERS}) {{}}"
CALLER = """
use kernels::{Built, DeviceSlice, Element, Error, F16, Stream, instances};

fn generic<D: Element>(value: D) -> Result<(), Error> where instances::Load<D, -1, true>: Built {
    let none = DeviceSlice::NULL;
    unsafe { kernels::load_::<D, -1, true>(Stream::DEFAULT, [1; 3], none, 0, value, true, 0, 0, 0.5, 0, 0, 0, 0, 0) }
}

fn main() {
    let y = DeviceSlice::new(4096, 4);
    for result in [
        unsafe { kernels::match_(Stream::DEFAULT, y, 0) },
        unsafe { kernels::match_(Stream::DEFAULT, y, 5) },
        kernels::match_scratch_size_(DeviceSlice::new(u64::MAX - 3, usize::MAX), 4).map(drop),
        std::thread::spawn(move || unsafe { kernels::match_(Stream::DEFAULT, y, 4) }).join().unwrap(),
        unsafe { kernels::load_scratch_size(Stream::DEFAULT, [1; 3]) },
        generic(F16(0x3c00)).and(generic(1f32)),
        kernels::load(),
    ] {
        println!("{:?}", result.map_err(Box::<dyn std::error::Error + Send + Sync>::from).map_err(|e| e.to_string()));
    }
}
"""
MANIFEST = """\
[package]
name = "caller"
edition = "2024"
[dependencies]
kernels = {{ package = "{name}", path = "{path}" }}
"""
FLAGS = "-O0", "--descriptors", "strict", "--arch", "sm_90", "--rust-api"


def cargo(*words, cwd):
    environment = os.environ | {"CARGO_TARGET_DIR": str(cwd.parent / "target"), "RUSTDOCFLAGS": "-Dwarnings"}
    command = [compiler("cargo"), "--offline", "--quiet", *words]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def crate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rust")
    source = write(folder / FILE, AWKWARD)
    settings = "-DStream=f32,f16", "-DError=-1,2", "-Don=true,false"
    said = succeed("compile", source, *settings, *FLAGS, "-o", folder / "build").err
    assert "is named `x_2_odd_caf`" in said
    (built,) = (folder / "build").iterdir()
    return built


@pytest.fixture(scope="module")
def caller(crate):
    folder = crate.parent / "caller"
    write(folder / "Cargo.toml", MANIFEST.format(name="x_2_odd_caf", path=crate))
    write(folder / "src" / "main.rs", CALLER)
    built = cargo("build", cwd=folder)
    assert (built.returncode, built.stderr) == (0, "")
    return folder


def test_it_is_clean_under_clippy_whatever_the_names_and_comments(crate):
    compiler("cargo-clippy")
    linted = cargo(
        "clippy", "--", "-Dwarnings", "-Dmissing-docs", "-Dclippy::undocumented_unsafe_blocks", cwd=crate
    )
    assert linted.returncode == 0, linted.stderr


def test_a_kernel_s_comment_is_not_run_as_a_test(crate):
    tested = cargo("test", "--doc", cwd=crate)
    assert tested.returncode == 0 and "running 0 tests" in tested.stdout, tested.stdout + tested.stderr


def outcomes(caller, driver):
    environment = os.environ | {"LD_LIBRARY_PATH": str(driver)}
    empty, overreach, far, *launched = run_program(
        caller.parent / "target/debug/caller", env=environment
    ).splitlines()
    assert empty == "Ok(())" and "past the address space" in far
    assert r"2 \"odd\"\n```\\ caf\\udce9.rs:19 reaches past `y`" in overreach
    assert len(launched) == 4
    return set(launched)


def test_a_program_finds_the_driver_when_it_runs(caller, tmp_path):
    assert outcomes(caller, build_mock(tmp_path).parent) == {"Ok(())"}


def test_without_a_usable_driver_it_starts_and_says_so(caller, tmp_path):
    write(tmp_path / "libcuda.so.1", "not a library")
    assert outcomes(caller, tmp_path) == {'Err("cannot open libcuda.so.1: is the NVIDIA driver installed?")'}
    run_program(
        compiler(), "-shared", write(tmp_path / "old.c", "int cuInit;"), "-o", tmp_path / "libcuda.so.1"
    )
    (only,) = outcomes(caller, tmp_path)
    assert "driver 525 or later" in only


def test_a_wrong_dtype_or_an_instance_that_was_not_built_does_not_compile(caller):
    wrong = """fn main() {
        let _ = kernels::match_scratch_size_(kernels::DeviceSlice::<f32>::NULL, 1);
        let _ = kernels::load_::<f32, 3, true>;
    }"""
    write(caller / "examples" / "wrong.rs", wrong)
    said = cargo("build", "--example", "wrong", cwd=caller).stderr
    assert "expected `DeviceSlice<i32>`" in said
    assert "Load<f32, 3, true>` was not compiled into this crate" in said


@pytest.mark.parametrize(
    ("stem", "name"),
    [("conv2d_3x3", "conv2d_3x3"), ("MyOps", "my_ops"), ("fn", "fn_"), ("std", "std_"), ("核", "x")],
)
def test_a_crate_s_name_is_one_that_rust_can_use(stem, name):
    assert crate_name(stem) == name


def test_a_crate_is_for_gpus(tmp_path):
    words = "compile", write(tmp_path / "k.rs", storing(1)), "-O0", "--rust-api", "-o", tmp_path / "build"
    status, _, said = teenyc(*words, "--arch", "x86-64-v3")
    assert status == 1 and "E0504" in said and "for GPUs" in said and not (tmp_path / "build").exists()
    assert "leaves out the package's code for x86-64-v3" in succeed(*words, "--arch", "x86-64-v3,sm_90").err
    assert "only for sm_90, ptx:" in (tmp_path / "build/k/lib.rs").read_text(encoding="utf-8")


def test_a_rebuild_of_the_tree_passes_over_the_crate_and_leaves_cargo_s_files(tmp_path):
    write(tmp_path / "k.rs", "/// #[kernel]\n" + storing(1))
    words, folder = ("compile", tmp_path, *FLAGS[:-1], "-o", tmp_path / "build"), tmp_path / "build" / "k"
    succeed(*words, "--rust-api")
    write(folder / "Cargo.lock", "cargo's")
    first = contents(folder)
    assert "warning" not in succeed(*words, "--rust-api").err
    assert contents(folder) == first
    succeed(*words)
    gone = first.keys() - contents(folder).keys()
    assert sorted(name.partition("-")[0] for name in gone) == ["Cargo.toml", "code", "lib.rs"]
