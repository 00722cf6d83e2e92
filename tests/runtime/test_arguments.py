"""What a launch accepts, and what it refuses before anything runs."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import teenyc
from teenyc.runtime import arrays
from tests.buffers import Guarded
from tests.runtime.samples import kernels, run_python

AWKWARD = """
#[kernel]
#[launch(grid = [cdiv(r#type, from)])]
fn lambda<T: Triton, const from: i32 = 4, const num_warps: i32 = 0>(
    lambda: T::Pointer<i32>, stream: i32, r#type: i32, lambda_: i32, grid: i32, _key: i32, list: i32, None_: i32
) {
    let at = T::program_id(Axis::X) * from + T::arange(0, from);
    let digits = stream + 10 * lambda_ + 100 * grid + 1000 * _key + 10000 * list + 100000 * (None_ + num_warps);
    T::store(lambda.add_offsets(at), at * 0 + digits, Some(at.lt(r#type)));
}
"""


class Capsule:
    """Offers an array through DLPack alone."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture(scope="module")
def library():
    return kernels(cpu="native")


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": ones(8, dtype=np.float64)}, "`y` was given f32 and `x` f64, but both point to `D`"),
        ({"x": ones(8, dtype=np.int32)}, "`x` was given i32, but `D` is one of"),
        ({"x": ones(8, dtype=np.complex64)}, "`x` has dtype complex64"),
        ({"x": ones(8, dtype=">f4")}, "`x` has dtype >f4"),
        ({"x": np.zeros(40, np.uint8)[1:33].view(np.float32)}, "`x` is not aligned"),
        ({"x": [1.0] * 8}, "`x` is a pointer.*not list"),
        ({"x": 4096}, "`x` is a pointer.*not int"),
        ({"x": None}, "`x` is None or empty"),
        ({"BIAS": True}, "`bias` is None or empty"),
        ({"y": read_only(ones(8))}, "`y` is read-only"),
        ({"y": Capsule(read_only(ones(8)))}, "`y` (is read-only|cannot be shared)"),
        ({"n": 2**31}, "`n` is i32, and 2147483648 does not fit"),
        ({"n": 8.0}, "`n` is i32, but was given float"),
        ({"n": True}, "`n` is i32, but was given bool"),
        ({"n": ones(1)}, "`n` is i32, but was given ndarray"),
        ({"n": -200}, "grid axis X has size -3"),
        ({"alpha": 1e39}, "`alpha` is f32, and 1e.39 does not fit"),
        ({"alpha": 10**400}, "does not fit"),
        ({"alpha": None}, "`alpha` is f32, but was given NoneType"),
        ({"BIAS": 1}, "`BIAS` is bool, but was given int"),
        ({"BLOCK": "64"}, "`BLOCK` is i32, but was given str"),
        ({"BLOCK": 0}, "grid of `scale` is undefined.*divides by zero"),
        ({"BLOKC": 64}, "no parameter or const `BLOKC`; did you mean `BLOCK`"),
        ({"num_warps": 3}, "`num_warps` is one of"),
        ({"num_stages": 0}, "`num_stages` is from 1 to 16"),
        ({"stream": -1}, "`stream` takes a CUDA stream"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_runs(library, changes, message):
    arguments = {"x": ones(8), "bias": None, "y": (y := ones(8)), "n": 8, "alpha": 2.0} | changes
    with pytest.raises(teenyc.LaunchError, match=message):
        library.scale(**arguments)
    assert_array_equal(y, 1)


def test_a_wrong_number_of_arguments(launch, library):
    x = ones(8)
    for args, consts, message in (
        ((x, x, 8), {"BLOCK": 8}, "takes 4 arguments, and is missing step"),
        ((x, x, 8, 1, 8), {}, r"takes 4 arguments \(x, y, n, step\), not 5; consts are passed by keyword"),
        ((x, x, 8, 1), {}, "needs a value for BLOCK"),
    ):
        with pytest.raises(teenyc.LaunchError, match=message):
            launch(library.pick, 1, *args, **consts)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (None, "needs a grid"),
        ((), "one to three integers"),
        ((1, 1, 1, 1), "one to three integers"),
        (1.0, "one to three integers"),
        (lambda named: None, "one to three integers"),
        (2**31, "axis X has size 2147483648"),
        ((1, -1), "axis Y has size -1"),
    ],
)
def test_a_bad_grid(library, grid, message):
    with pytest.raises(teenyc.LaunchError, match=message):
        library.pick[grid](ones(8), ones(8), 8, 1, BLOCK=8)


def test_a_descriptor_that_reaches_past_its_tensor(launch, library):
    a, c = ones(16, 32, dtype=np.float16), ones(16, 16)
    with pytest.raises(teenyc.LaunchError, match=r"descriptor made at kernels.rs:\d+ reaches past `b`"):
        launch(library.product, None, a, a[1:], c, 16, 16, 32)
    assert_array_equal(c, 1)


def test_tensors_without_plain_memory(library):
    torch = pytest.importorskip("torch")
    for x, message in (
        (torch.ones(8, device="meta"), "`x` is on meta"),
        (torch.ones(8).to_sparse(), "`x` is not a dense tensor"),
        (torch._neg_view(torch.ones(8)), "`x` is a lazily negated view"),
    ):
        with pytest.raises(teenyc.LaunchError, match=message):
            library.scale(x, None, torch.ones(8), 8, 1.0)


@pytest.mark.parametrize(
    "grid", [None, 2, (2,), [2, 1, 1], np.int64(2), lambda named: -(-named["n"] // named["BLOCK"])]
)
def test_ways_to_give_a_grid(launch, library, grid):
    memory = Guarded()
    x, y = memory.random(100), memory.output(100)
    launch(library.scale, grid, x, None, y, np.int32(100), alpha=np.float32(2))
    assert_array_equal(y, 2 * x)
    memory.check()


def test_a_const_replaces_its_default_in_the_source_grid(launch, library):
    x, y = ones(100, dtype=ml_dtypes.bfloat16), ones(100, dtype=ml_dtypes.bfloat16)
    launch(library.scale, None, x, x, y, 100, 2, BIAS=True, BLOCK=8)
    assert y.tolist() == [3] * 100


def test_an_empty_grid_runs_nothing(launch, library):
    launch(library.pick, (3, 0), ones(8), y := ones(8) * 2, 8, 1, BLOCK=8)
    launch(library.scale, None, ones(0), None, ones(0), 0, 1.0)
    assert_array_equal(y, 2)


def test_names_that_python_cannot_spell_or_that_clash(launch):
    kernel, y = teenyc.loads(AWKWARD).lambda_, np.zeros(6, np.int32)
    assert repr(kernel).endswith(
        "(lambda__, stream_, type, lambda_, grid, _key, list, None_, from_, num_warps_)>"
    )
    for _ in range(2):
        launch(kernel, None, y, 1, 5, 2, 3, 4, 5, 6)
        assert y.tolist() == [654321] * 5 + [0]
    keywords = {"stream_": 6, "type": 6, "lambda_": 5, "grid": 4, "_key": 3, "list": 2, "None_": 0}
    launch_tuned = kernel.tune(from_=[2, 8], key=["type"])
    launch_tuned(lambda__=y, **keywords, num_warps_=1, num_warps=2)
    assert y.tolist() == [123456] * 6


def test_a_keyword_called_self_is_only_unknown(library):
    with pytest.raises(teenyc.LaunchError, match="no parameter or const `self`"):
        library.scale(ones(8), None, ones(8), 8, 1.0, self=1)


@pytest.mark.parametrize("wrap", [np.asarray, Capsule])
def test_negative_strides_reach_below_the_address_and_no_further(library, wrap):
    x, y = np.arange(20, dtype=np.int16), np.zeros(8, np.int16)
    library.pick[1](wrap(x[18:4:-2]), wrap(y), 7, -2, BLOCK=8)
    assert y.tolist() == [18, 16, 14, 12, 10, 8, 6, 0]
    with pytest.raises(teenyc.KernelFault, match="`x`"):
        library.pick[1](wrap(x[18:4:-2]), wrap(y), 8, -2, BLOCK=8)


def test_a_negative_stride_that_its_producer_divided_as_unsigned(library):
    x, y = Capsule(host := np.arange(8, dtype=np.float32)[::-1]), ones(8)
    capsule = host.__dlpack__()
    arrays._DLTensor.from_address(arrays._capsule_pointer(capsule, b"dltensor")).strides[0] = (2**64 - 4) // 4
    x.__dlpack__ = lambda **keywords: capsule
    library.pick[1](x, y, 8, -1, BLOCK=8)
    assert_array_equal(y, host)


def test_a_producer_older_than_dlpack_1(library):
    x, y = Capsule(host := np.arange(8.0)), np.zeros(8)
    x.__dlpack__ = lambda stream: host.__dlpack__(stream=stream)
    library.pick[1](x, y, 8, 1, BLOCK=8)
    assert_array_equal(y, host)


def test_threads_that_compile_and_launch_at_once():
    scale = kernels().scale

    def work(index):
        scale(ones(50), None, y := ones(50), 50, index, BLOCK=16 << index % 2)
        return y.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == [[index] * 50 for index in range(12)]


def test_an_unknown_kernel_and_one_whose_signature_is_wrong():
    library = teenyc.loads(AWKWARD + "#[kernel] fn broken<T: Triton>(x: Missing) {}")
    with pytest.raises(AttributeError, match="no kernel `lamda`; it has lambda_, broken"):
        _ = library.lamda
    with pytest.raises(teenyc.CompileError, match="Missing"):
        _ = library.broken
    assert library.lambda_.__name__ == "lambda"


def test_op_without_torch_names_the_extra():
    script = """
        import sys, teenyc
        sys.modules["torch"] = None
        try:
            teenyc.Op
        except ImportError as missing:
            print(missing)
    """
    assert "teenyc[torch]" in run_python(script)
