"""teenygrad's 12 reference kernels, unchanged, against float64."""

import functools

import ml_dtypes
import numpy as np
import pytest

import teenyc
from teenyc.driver import Job
from teenyc.frontend.module import read_module
from teenyc.ir.options import Options
from teenyc.library import loads_with
from tests.agreement import assert_agrees
from tests.buffers import Guarded, cdiv, element_strides

OPTIONS = {"O0": Options(optimize=False), "default": Options(), "eager": Options(eager=True)}
TILES = {"BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 32, "GROUP_M": 8}
# M, N, K, and how many elements into its buffer each view starts.
MATMULS = [(64, 128, 64, 0), (70, 100, 52, 0), (33, 48, 30, 0), (40, 10, 64, 0), (64, 64, 32, 1)]


@functools.cache
def _loaded(path, options):
    return loads_with(path.read_text(encoding="utf-8"), options)


@pytest.fixture(params=OPTIONS)
def kernels(request, shared):
    return lambda stem: _loaded(shared / "kernels" / f"{stem}.rs", OPTIONS[request.param])


@pytest.fixture
def memory():
    guarded = Guarded()
    yield guarded
    guarded.check()


def wide(array):
    return array.astype(np.float64)


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize(("m", "n", "k", "skew"), MATMULS)
def test_linear_forward(launch, kernels, memory, use_bias, m, n, k, skew):
    x, w, b = memory.random(m, k, skew=skew), memory.random(n, k, skew=skew), memory.random(n, skew=skew)
    y = memory.output(m, n, skew=skew, padding=-n % 4)
    grid = cdiv(m, 32) * cdiv(n, 64)
    arguments = x, w, b if use_bias else None, y, m, n, k, *element_strides(x, w, y)
    launch(kernels("linear").linear_forward, grid, *arguments, USE_BIAS=use_bias, **TILES)
    assert_agrees(y, wide(x) @ wide(w).T + use_bias * wide(b), "tf32")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_linear_forward_in_other_dtypes(launch, kernels, memory, dtype):
    m, n, k = 70, 72, 520
    x, w, b = (memory.random(*shape, dtype=dtype) for shape in ((m, k), (n, k), (n,)))
    y = memory.output(m, n, dtype=dtype)
    launch(
        kernels("linear").linear_forward,
        6,
        x,
        w,
        b,
        y,
        m,
        n,
        k,
        *element_strides(x, w, y),
        USE_BIAS=True,
        **TILES,
    )
    assert_agrees(y, wide(x) @ wide(w).T + wide(b))


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize(("m", "n", "k", "skew"), MATMULS)
def test_linear_backward(launch, kernels, memory, use_bias, m, n, k, skew):
    x, w, dy = (memory.random(*shape, skew=skew) for shape in ((m, k), (n, k), (m, n)))
    dx, dw, db = (memory.output(*shape, skew=skew) for shape in ((m, k), (n, k), (n,)))
    grid = cdiv(m, 32) * cdiv(n, 64) * cdiv(k, 32)
    arguments = (
        x,
        w,
        dy,
        dx,
        dw,
        db if use_bias else None,
        m,
        n,
        k,
        *element_strides(x, w.T, dy, dx, dw.T, db),
    )
    launch(kernels("linear").linear_backward, grid, *arguments, USE_BIAS=use_bias, **TILES)
    assert_agrees(dx, wide(dy) @ wide(w), "tf32")
    assert_agrees(dw, wide(dy).T @ wide(x), "tf32")
    if use_bias:
        assert_agrees(db, wide(dy).sum(0))


@pytest.mark.parametrize("order", ["rows", "columns"])
@pytest.mark.parametrize(("rows", "columns", "skew"), [(64, 96, 0), (45, 30, 0), (36, 52, 1)])
def test_flatten(launch, kernels, memory, order, rows, columns, skew):
    def strided(make):
        return make(rows, columns, skew=skew) if order == "rows" else make(columns, rows, skew=skew).T

    x, y, dx = strided(memory.random), memory.output(rows, columns, skew=skew), strided(memory.output)
    grid, flatten = cdiv(rows, 32) * cdiv(columns, 32), kernels("flatten")
    launch(flatten.flatten_forward, grid, x, y, rows, columns, *element_strides(x), BLOCK_B=32, BLOCK_N=32)
    np.testing.assert_array_equal(y, x)
    launch(flatten.flatten_backward, grid, y, dx, rows, columns, *element_strides(dx), BLOCK_B=32, BLOCK_N=32)
    np.testing.assert_array_equal(dx, x)


@pytest.mark.parametrize(("n", "c", "skew"), [(256, 16, 0), (3001, 10, 0), (700, 100, 1)])
def test_channel_bias_add(launch, kernels, memory, n, c, skew):
    x, bias, dbias = memory.random(n, c, skew=skew), memory.random(c), memory.random(c)
    y, dx, before = memory.output(n, c, skew=skew), memory.output(n, c), wide(dbias)
    library = kernels("channel_bias_add")
    launch(library.channel_bias_add_forward, c, x, bias, y, n, c, BLOCK_N=128)
    assert_agrees(y, wide(x) + wide(bias))
    launch(library.channel_bias_add_backward, c, x, dx, dbias, n, c, BLOCK_N=128)
    np.testing.assert_array_equal(dx, x)
    assert_agrees(dbias, before + wide(x).sum(0))


@pytest.mark.parametrize(("b", "c", "hw", "skew"), [(2, 8, 256, 0), (3, 37, 49, 0), (2, 3, 9001, 1)])
def test_nchw_bias_add(launch, kernels, memory, b, c, hw, skew):
    x, bias, dbias = memory.random(b, c, hw, skew=skew), memory.random(c), memory.random(c)
    y, dx, before = memory.output(b, c, hw, skew=skew), memory.output(b, c, hw), wide(dbias)
    library = kernels("channel_bias_add")
    launch(library.nchw_bias_add_forward, (c, b), x, bias, y, c, hw, BLOCK_HW=128)
    assert_agrees(y, wide(x) + wide(bias)[:, None])
    launch(library.nchw_bias_add_backward, (c, b), x, dx, dbias, c, hw, BLOCK_HW=128)
    np.testing.assert_array_equal(dx, x)
    assert_agrees(dbias, before + wide(x).sum((0, 2)))


@pytest.mark.parametrize(("n", "skew"), [(4096, 0), (1001, 0), (1024, 1)])
def test_muon_norm_and_update(launch, kernels, memory, n, skew):
    w, g, total = memory.random(n, skew=skew), memory.random(n, skew=skew), memory.output(1)
    total[:], before = 0, wide(w)
    launch(kernels("muon").muon_frob_norm_sq, cdiv(n, 128), g, total, n, BLOCK_SIZE=128)
    assert_agrees(total, [(wide(g) ** 2).sum()])
    launch(kernels("muon").muon_update, cdiv(n, 128), w, g, n, 0.25, BLOCK_SIZE=128)
    assert_agrees(w, before - 0.25 * wide(g))


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("m", "n", "skew"), [(64, 96, 0), (10, 30, 0), (52, 44, 1)])
def test_muon_ns_xtx(launch, kernels, memory, transpose, m, n, skew):
    x, size = memory.random(m, n, skew=skew), n if transpose else m
    t = memory.output(size, size, skew=skew)
    consts = {"TRANSPOSE": transpose, "BLOCK_R": 32, "BLOCK_K": 32, "GROUP_R": 8}
    launch(kernels("muon").muon_ns_xtx, cdiv(size, 32) ** 2, x, t, m, n, n, **consts)
    assert_agrees(t, wide(x).T @ wide(x) if transpose else wide(x) @ wide(x).T)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("short", "long", "skew"), [(32, 96, 0), (10, 70, 0), (28, 52, 1)])
def test_muon_ns_step(launch, kernels, memory, transpose, short, long, skew):
    """Its programs race once the short side is more than one tile."""
    m, n = (long, short) if transpose else (short, long)
    x, t = memory.random(m, n, skew=skew), memory.random(short, short, skew=skew)
    expected = 1.5 * wide(x) - 0.5 * (wide(x) @ wide(t) if transpose else wide(t) @ wide(x))
    consts = TILES | {"TRANSPOSE": transpose, "BLOCK_N": 32}
    launch(kernels("muon").muon_ns_step, cdiv(long, 32), t, x, m, n, short, n, 1.5, -0.5, **consts)
    assert_agrees(x, expected)


def _fixtures(shared, folder):
    return lambda name, *shape: np.fromfile(shared / "fixtures" / folder / f"{name}.bin", "<f4").reshape(
        shape
    )


def test_linear_fixtures(launch, shared):
    read, linear = _fixtures(shared, "linear"), teenyc.load(shared / "kernels/linear.rs")
    m, n, k, tiles = 64, 48, 64, TILES | {"BLOCK_N": 32}
    x, w, b, dy = read("input", m, k), read("weight", n, k), read("bias", n), read("dy", m, n)
    y, dx, dw, db = map(np.zeros_like, (dy, x, w, b))
    for use_bias, expected in ((True, "expected_with_bias"), (False, "expected_no_bias")):
        launch(linear.linear_forward, 4, x, w, b, y, m, n, k, k, 1, k, 1, n, 1, USE_BIAS=use_bias, **tiles)
        assert_agrees(y, read(expected, m, n), "tf32")
    strides = k, 1, 1, k, n, 1, k, 1, 1, k, 1
    launch(linear.linear_backward, 8, x, w, dy, dx, dw, db, m, n, k, *strides, USE_BIAS=True, **tiles)
    for actual, name in ((dx, "expected_dx"), (dw, "expected_dw"), (db, "expected_db")):
        assert_agrees(actual, read(name, *actual.shape), "tf32")


def test_flatten_fixtures(launch, shared):
    read, flatten = _fixtures(shared, "flatten"), teenyc.load(shared / "kernels/flatten.rs")
    y, dx = np.zeros((64, 96), np.float32), np.zeros((128, 96), np.float32)
    launch(flatten.flatten_forward, 6, read("padded", 128, 96), y, 64, 96, 192, 1, BLOCK_B=32, BLOCK_N=32)
    assert_agrees(y, read("expected_forward", 64, 96))
    launch(flatten.flatten_backward, 6, read("dy", 64, 96), dx, 64, 96, 192, 1, BLOCK_B=32, BLOCK_N=32)
    assert_agrees(dx, read("expected_backward", 128, 96))


def test_channel_bias_add_fixtures(launch, shared):
    read, library = _fixtures(shared, "channel_bias_add"), teenyc.load(shared / "kernels/channel_bias_add.rs")
    y, dx, dbias = np.zeros((64, 16), np.float32), np.zeros((64, 16), np.float32), np.zeros(16, np.float32)
    launch(library.channel_bias_add_forward, 16, read("x", 64, 16), read("bias", 16), y, 64, 16, BLOCK_N=128)
    launch(library.channel_bias_add_backward, 16, read("dy", 64, 16), dx, dbias, 64, 16, BLOCK_N=128)
    for actual, name in ((y, "expected_y"), (dx, "expected_dx"), (dbias, "expected_dbias")):
        assert_agrees(actual, read(name, *actual.shape))


def test_the_sanitizer_finds_the_race_in_muon_ns_step(shared):
    step = teenyc.load(shared / "kernels/muon.rs", sanitize=True).muon_ns_step
    t, x = np.ones((64, 64), np.float32), np.ones((64, 64), np.float32)
    with pytest.raises(teenyc.KernelFault, match=r"(?s)race.*x_ptr"):
        step[4](t, x, 64, 64, 64, 64, 1.5, -0.5, **TILES | {"TRANSPOSE": False, "BLOCK_N": 32})


@pytest.mark.parametrize("optimize", [True, False])
def test_aligned_linear_forward_uses_tma_and_wgmma(shared, optimize):
    function = read_module(shared / "kernels/linear.rs").instantiate(
        "linear_forward", TILES | {"USE_BIAS": True, "BLOCK_M": 64}
    )
    job = Job(function, Options(optimize=optimize), as_ptx=True)
    ptx = job.compile(job.ladder()[0]).variant.binaries[0].image
    assert b"cp.async.bulk.tensor" in ptx
    assert b"wgmma" in ptx
