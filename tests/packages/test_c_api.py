"""The generated C, against a mock driver. What a crate must do alike is asked of it here too."""

import ctypes
import itertools
import struct
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_bool, c_double, c_float, c_int8, c_size_t
from pathlib import Path

import numpy as np
import pytest
import triton

from teenyc.executor.buffers import Buffer, HostDescriptor
from teenyc.executor.run import run
from teenyc.ir import expr, plans
from teenyc.ir.diagnostics import Source
from teenyc.ir.packages import Instance, Package, PackedKernel
from teenyc.ir.signature import Param, Signature
from teenyc.ir.text import parse_functions
from teenyc.runtime.package import Manifest
from tests.agreement import assert_agrees
from tests.buffers import Guarded
from tests.packages.mock_driver import STRICT, Map, Program, compiler, variants_of
from tests.packages.opening import import_package
from tests.packages.rust_programs import program_in
from tests.packages.test_packages import MATMULS
from tests.tools.command import run_program, storing, succeed, write

BAD_ARGUMENT, BAD_GRID, BAD_SCRATCH, NO_CODE, DOES_NOT_FIT = -1, -2, -3, -4, -5
TOOLKIT_HEADER = Path(triton.__file__).parent / "backends/nvidia/include/cuda.h"


def replay(launch, arrays):
    """Runs a recorded launch on the CPU executor."""

    def buffer(param, address):
        array = next(array for array in arrays if 0 <= address - array.ctypes.data < array.nbytes)
        return Buffer(param.name, address, param.dtype, 0, (array.ctypes.data + array.nbytes - address) // 4)

    def value(param, given):
        if isinstance(given, Map):
            strides = (*(pitch // 4 for pitch in reversed(given.pitches)), 1)
            return HostDescriptor(
                buffer(param, given.base), tuple(reversed(given.sizes)), strides, bool(given.fill)
            )
        return buffer(param, given) if param.type.is_pointer else ctypes.c_int64(given).value

    (function,) = parse_functions(launch.step.ir, Source("step", "step"))
    run(function, launch.grid, list(map(value, function.params, launch.arguments)), sanitize=False)


@pytest.fixture(scope="module")
def matmul_program(matmul, tmp_path_factory):
    return Program(
        matmul / "matmul.c", variants_of(Manifest(matmul).read_all()), tmp_path_factory.mktemp("c")
    )


@pytest.mark.parametrize("arch", [90, 120])
@pytest.mark.parametrize(("m", "n", "k", "skew"), MATMULS)
def test_what_c_launches_computes_the_product(matmul, matmul_program, arch, m, n, k, skew):
    program, memory, size = matmul_program.start(), Guarded(), c_size_t(1)
    program["arch"] = arch
    a, b, bias = (memory.random(*shape, skew=skew) for shape in ((m, k), (k, n), (n,)))
    c = memory.output(m, n, skew=skew)
    arguments = [*(each for array in (a, b, bias, c) for each in (array.ctypes.data, array.size)), m, n, k]
    assert program.call("matmul_matmul_bias_scratch_size", *arguments, byref(size)) == 0
    assert program["loads"] == program["launches"] == 0
    block = np.full(size.value + 256, 0xFF, np.uint8)
    scratch = block[-block.ctypes.data % 256 :][: size.value]
    assert program.call("matmul_matmul_bias", None, *arguments, scratch.ctypes.data, size) == 0
    for launch in program.launches:
        assert launch.binary.image.startswith(b"\x7fELF") == (arch == 90)
        replay(launch, [a, b, bias, c, scratch])
    assert_agrees(c, a.astype(np.float64) @ b + bias)
    memory.check()

    if arch == 90:
        kernel = import_package(matmul).matmul_bias
        kernel(a, b, bias, c, m, n, k)
        plan, binaries, _ = kernel._variants()[0]
        leaves = {expr.arg("M"): m, expr.arg("N"): n, expr.arg("K"): k, expr.SM_COUNT: 132}
        # A sum that is not split leaves the step that adds its pieces with an empty grid.
        runs = [expr.substitute(step.grid[0], leaves) != 0 for step in plan.steps]
        assert [launch.binary for launch in program.launches] == list(itertools.compress(binaries, runs))


def test_the_contract_is_checked(matmul_program):
    program = matmul_program.start()
    pointers = [2**20, 64 * 64 - 1, 2**21, 64 * 64, 2**22, 64, 2**23, 64 * 64]
    assert program.call("matmul_matmul_bias", None, *pointers, 64, 64, 64, None, 0) == BAD_ARGUMENT
    assert "reaches past `a`" in program.text("matmul_last_error")
    assert program.launches == []


def handmade_package():
    """Every feature of a plan, with sizes that are easy to follow by hand."""
    n, rows = expr.arg("n"), expr.cdiv(expr.arg("n"), 8)
    types = {
        "n": "i64",
        "tiny": "i8",
        "huge": "u64",
        "flag": "bool",
        "single": "f32",
        "double": "f64",
        "half": "f16",
    }
    signature = Signature(
        "k", (Param("x", "f32", True), *(Param(name, type_, False) for name, type_ in types.items()))
    )

    def binary(name, shared=0, scratch=0, maps=()):
        return plans.Binary(f'{name}\0"??/\\\xff'.encode("latin-1"), name, 64, shared, scratch, maps, 1, 0)

    stepped = plans.Plan(
        guard=(expr.divides(16, expr.address("x")), expr.at_most(0, expr.mul(n, n))),
        steps=(
            plans.Step("", ("sums", "minus_n"), (rows, expr.grid(1), 1), 2, 1),
            plans.Step("", (), (expr.apply("/", n, 1000), 1, 1), 2, 1),
            plans.Step("", ("over_x", "over_copy"), (expr.SM_COUNT, 1, 1), 2, 1),
        ),
        computed=(plans.Computed("minus_n", "i64", expr.sub(0, n)),),
        scratch=(plans.Scratch("sums", "f64", n), plans.Scratch("copy", "f16", 2**17)),
        descriptors=(
            plans.HostDescriptor("over_x", "x", (rows, 8), (12, 1), True),
            plans.HostDescriptor("over_copy", "copy", (4, 32, 1024), (2**15, 1024, 1), False),
        ),
    )
    maps = plans.TensorMap("over_x", 7, 4, (2, 8), 1), plans.TensorMap("over_copy", 6, 2, (1, 16, 64), 3)
    binaries = (
        binary("first", scratch=128),
        binary("skipped", scratch=128),
        binary("last", 100_000, maps=maps),
    )
    plain = plans.Plan((), (plans.Step("", ("x", *types), tuple(map(expr.grid, range(3))), 2, 1),))
    ladder = plans.Variant(stepped, binaries), plans.Variant(plain, (binary("plain", 1000),))
    contract = plans.Contract(
        ("x",), (plans.Requirement(expr.at_most(0, expr.arg("huge")), 'not "huge" ??/'),)
    )
    instance = Instance({}, None, None, contract, {"sm_80": ladder})
    return Package("p.rs", "teenyc", "teenyc compile '*/'", (PackedKernel(signature, (instance,)),))


@pytest.fixture(scope="module", params=["C", "Rust"])
def handmade_program(request, tmp_path_factory):
    return program_in(request.param, "p", handmade_package(), tmp_path_factory.mktemp("c"))


@pytest.fixture
def program(handmade_program):
    handmade_program.start()["arch"] = 86
    return handmade_program


SCRATCH = 2**30
# 40 f64 round up to 512 bytes, then come 2^17 f16, and 128 bytes for each of 5 x 3 programs round up to 2048.
SCRATCH_SIZE = 512 + 2**18 + 2048


def arguments(grid=(2, 3, 4), x=4096, n=40, huge=5):
    return (*grid, x, 100, n, c_int8(-3), huge, c_bool(True), c_float(1.5), c_double(-0.25), 0x3C00)


def launch(program, scratch=SCRATCH, size=SCRATCH_SIZE, **changes):
    return program.call("p_k", 77, *arguments(**changes), scratch, size)


def test_a_plan_of_several_steps(program):
    size = c_size_t()
    assert program.call("p_k_scratch_size", *arguments(), byref(size)) == 0
    assert size.value == SCRATCH_SIZE
    assert launch(program) == 0
    first, last = program.launches
    assert first[2:] == ((5, 3, 1), (64, 1, 1), 0, 77, [SCRATCH, 2**64 - 40, SCRATCH + 512 + 2**18, 0])
    assert last[2:6] == ((132, 1, 1), (64, 1, 1), 100_000, 77)
    assert last.arguments == [
        Map(4096, False, 7, 1, 1, [8, 5], [48], [8, 2]),
        Map(SCRATCH + 512, True, 6, 3, 0, [1024, 32, 4], [2048, 2**16], [64, 16, 1]),
        0,
        0,
    ]


def test_scalars_keep_their_bits(program):
    assert launch(program, None, 0, x=4100, n=-(2**40)) == 0
    (only,) = program.launches
    slots = struct.pack("<9Q", *only.arguments[:9])
    assert struct.unpack("<Qqb7xQ?7xf4xde6xQ", slots) == (4100, -(2**40), -3, 5, True, 1.5, -0.25, 1.0, 0)
    assert only.grid == (2, 3, 4)


def test_a_guard_that_overflows_or_a_variant_that_does_not_fit_gives_the_next_one(program):
    assert launch(program, n=2**32) == 0
    program["shared_limit"] = 99_999
    assert launch(program) == 0
    assert [each.binary.symbol for each in program.launches] == ["plain", "plain"]


@pytest.mark.parametrize(
    ("changes", "driver", "code", "message"),
    [
        ({"x": 4098}, {}, BAD_ARGUMENT, "`x` is NULL with a length, or is not aligned"),
        ({"x": 0}, {}, BAD_ARGUMENT, "`x` is NULL"),
        ({"huge": 2**63}, {}, BAD_ARGUMENT, 'not "huge" ??/'),
        ({"grid": (1, 65536, 1)}, {}, BAD_GRID, "65535"),
        ({"grid": (-1, 1, 1)}, {}, BAD_GRID, "from 0"),
        ({"size": SCRATCH_SIZE - 1}, {}, BAD_SCRATCH, "too small"),
        ({"scratch": None}, {}, BAD_SCRATCH, "too small"),
        ({"scratch": SCRATCH + 128}, {}, BAD_SCRATCH, "not aligned"),
        ({}, {"arch": 90}, NO_CODE, "only for sm_80"),
        ({}, {"shared_limit": 999}, DOES_NOT_FIT, "shared memory"),
        ({}, {"has_context": 0}, 201, "no current CUDA context"),
        ({}, {"load_status": 209}, 209, "the mock says no"),
        ({"grid": (2, 0, 1)}, {}, 0, "no error"),
    ],
)
def test_a_refusal_has_a_code_and_a_message_and_launches_nothing(program, changes, driver, code, message):
    for name, value in driver.items():
        program[name] = value
    assert launch(program, **changes) == code
    assert message in program.text("p_last_error")
    assert program["launches"] == 0


def test_after_load_a_launch_loads_nothing(program):
    assert program.call("p_load") == 0
    assert program["loads"] == 4
    assert launch(program) == launch(program, x=4100) == 0
    assert program["loads"] == 4


def test_each_device_is_told_of_the_shared_memory_and_the_code_is_loaded_once(program):
    for device in (2, 0):
        program["current_device"] = device
        assert launch(program) == 0
    assert (program["devices_told"], program["loads"]) == (0b101, 2)


def test_a_failed_load_is_tried_again(program):
    program["load_status"] = 2
    assert launch(program) == 2
    program["load_status"] = 0
    assert launch(program) == 0


@pytest.mark.parametrize("handmade_program", ["Rust"], indirect=True)
def test_a_crate_that_is_given_no_scratch_takes_some_and_always_gives_it_back(program):
    program["load_status"] = 209
    assert (launch(program, None, 2**64 - 1), program["blocks_held"]) == (209, 0)
    program["load_status"] = 0
    assert (launch(program, None, 2**64 - 1), program["blocks_held"]) == (0, 0)
    address, size = (ctypes.c_uint64 * 2).in_dll(program.library, "latest_block")
    first, last = program.launches
    assert (size, first.arguments[0], last.arguments[1].base) == (SCRATCH_SIZE, address, address + 512)


def test_threads_share_one_copy_of_the_code_and_keep_their_own_errors(program):
    assert launch(program, x=1) == BAD_ARGUMENT

    def launch_in_thread(n):
        return launch(program, x=4100, n=n), program.text("p_last_error")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(launch_in_thread, range(64))) == {(0, "no error")}
    assert sorted(each.arguments[1] for each in program.launches) == list(range(64))
    assert program["loads"] - program["unloads"] == 1


AWKWARD = (
    "/// Ends */ int x = ; /* with é, \u202e, a trigraph ??/\n/// / and a backslash *\\\n/// /\n#[kernel]\n"
    "fn load<T: Triton, D: Float, const N: i32>(int: T::Pointer<D>, int_length: i32, class: D, NULL: bool, "
    "stream: u8, grid_x: i16, größe: f64, size_t: i32, __LINE__: i32, call: i32, errno: u64) {}\n"
    + storing(1, "last_error")
    + "#[kernel]\nfn last_error_scratch_size<T: Triton>() {}\n"
)
USE = """
int use(void) {
  size_t size;
  return my_ops_load() + my_ops_load_D_f16_N_minus1(NULL, 1, 1, 1, NULL, 0, 0, 0, true, 0, 0, 0.5, 0, 0, 0, 0, NULL, 0)
    + my_ops_last_error__scratch_size(1, 1, 1, NULL, 0, &size) + my_ops_last_error()[0];
}
"""


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c")
    source = write(folder / "my-ops.rs", AWKWARD)
    succeed("compile", source, "-D", "D=f32,f16", "-D", "N=-1,2", "--c-api", "-O0", "-o", folder)
    return folder / "my_ops" / "my_ops.c"


@pytest.mark.sweep
@pytest.mark.parametrize("command", ["gcc -std=c99 -O2", "gcc -std=gnu17", "g++ -std=c++11 -x c++ -O2"])
@pytest.mark.parametrize("with_toolkit", [False, True])
def test_it_compiles_cleanly_whatever_the_names_and_comments(
    awkward, matmul, tmp_path, command, with_toolkit
):
    name, *flags = command.split()
    if with_toolkit:
        flags += ["-include", TOOLKIT_HEADER]
    includes = "".join(f"#include <{header}.h>\n" for header in ("errno", "math", "stdio", "stdlib"))
    user = write(tmp_path / "user.c", f'{includes}#include "{matmul}/matmul.h"\n#include "{awkward}"\n{USE}')
    sources = [user] if with_toolkit else [user, matmul / "matmul.c"]
    run_program(compiler(name), *flags, *STRICT, "-c", *sources, cwd=tmp_path)


def test_it_needs_nothing_but_the_driver_and_allocates_nothing(awkward, tmp_path):
    run_program(compiler(), "-O2", "-c", awkward, "-o", tmp_path / "k.o")
    needed = run_program("nm", "--undefined-only", tmp_path / "k.o").split()[1::2]
    assert "cuLaunchKernel" in needed
    assert not [name for name in needed if not name.startswith(("cu", "_", "mem")) or "alloc" in name.lower()]
