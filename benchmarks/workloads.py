"""The launches of the reference kernels that are timed, each with its float64 result and its torch peer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from triton import cdiv

from benchmarks.timing import relative_error

TF32_TOLERANCE, BF16_TOLERANCE = 3e-3, 2e-2


@dataclass
class Workload:
    file: str
    kernel: str
    shape: str
    arguments: tuple
    grid: Callable
    """Of the consts, by name."""
    upstream: dict
    """The constants that teenygrad launches it with."""
    candidates: list
    """What "tuned" is the best of."""
    results: list
    """Each output, what it holds beforehand, and what it should hold after one launch."""
    with_torch: Callable
    tolerance: float = 1e-5
    traffic: int = 0
    """The bytes that a memory-bound kernel has to move."""
    has_twin: bool = True
    tf32: bool = False

    def launcher(self, kernel, settings):
        settings = self.upstream | settings
        return partial(kernel[self.grid(**settings)], *self.arguments, **settings)

    def check(self, launch):
        for output, before, _ in self.results:
            output.copy_(before) if torch.is_tensor(before) else output.fill_(before)
        launch()
        for output, _, expected in self.results:
            error = relative_error(output, expected)
            if not error <= self.tolerance:
                raise AssertionError(
                    f"{self.kernel} {self.shape} with {launch.keywords or self.upstream} is off by {error:.1e}"
                )


_placement = {"device": "cuda", "offsets": iter(())}


def placed(make, device, offsets=()):
    """A workload whose first tensors start that many elements into their buffers."""
    usual = dict(_placement)
    _placement.update(device=device, offsets=iter(offsets))
    try:
        return make()
    finally:
        _placement.update(usual)


def _random(*shape, dtype=torch.float32):
    offset = next(_placement["offsets"], 0)
    return torch.randn(math.prod(shape) + offset, device=_placement["device"], dtype=dtype)[offset:].view(
        shape
    )


def _strides(*tensors):
    return [stride for tensor in tensors for stride in tensor.stride()]


def _blocks(name):
    return [{name: 1024}, {name: 4096, "num_warps": 8}, {name: 16384, "num_warps": 16}]


def _tiles(names, *rows):
    return [dict(zip((*names, "num_warps", "num_stages"), row, strict=True)) for row in rows]


_MNK = ("BLOCK_M", "BLOCK_N", "BLOCK_K")
_LINEAR = {"USE_BIAS": True, "BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 32, "GROUP_M": 8}
NAN = float("nan")


def muon_update(power, extra=0):
    n = 2**power + extra
    w, g = _random(n), _random(n)
    return Workload(
        "muon", "muon_update", f"2^{power}" + f"+{extra}" * bool(extra), (w, g, n, 0.01),
        lambda BLOCK_SIZE, **_: (cdiv(n, BLOCK_SIZE),),
        {"BLOCK_SIZE": 128}, _blocks("BLOCK_SIZE"), [(w, w.clone(), w.double() - 0.01 * g.double())],
        lambda: w.add_(g, alpha=-0.01), traffic=3 * w.nbytes,
    )  # fmt: skip


def muon_frob_norm_sq(power, extra=0):
    n = 2**power + extra
    x, total = _random(n), _random(1)
    # As written, half a million f32 additions to one total round more than a tree does.
    return Workload(
        "muon", "muon_frob_norm_sq", f"2^{power}" + f"+{extra}" * bool(extra), (x, total, n),
        lambda BLOCK_SIZE, **_: (cdiv(n, BLOCK_SIZE),),
        {"BLOCK_SIZE": 128}, _blocks("BLOCK_SIZE"), [(total, 0, x.double().square().sum())],
        lambda: torch.linalg.vector_norm(x), tolerance=1e-3, traffic=x.nbytes,
    )  # fmt: skip


def bias_add(direction, *shape, dtype=torch.float32):
    """Channels-last for a shape (N, C), and else (B, C, HW)."""
    x, y, bias = (_random(*each, dtype=dtype) for each in (shape, shape, shape[1:2]))
    channels, is_f32 = shape[1], dtype is torch.float32
    if len(shape) == 2:
        family, block, sizes, grid, others, column = "channel", "BLOCK_N", shape, (channels,), (0,), bias
    else:
        family, block, sizes, grid, others, column = (
            "nchw",
            "BLOCK_HW",
            shape[1:],
            shape[1::-1],
            (0, 2),
            bias[:, None],
        )
    if direction == "forward":
        tensors, results = (x, bias, y), [(y, NAN, x.double() + column)]
        with_torch = partial(torch.add, x, column, out=y)
    else:
        tensors, results = (x, y, bias), [(y, NAN, x.double()), (bias, 0, x.double().sum(others))]

        def with_torch():
            y.copy_(x)
            torch.sum(x, others, out=bias)

    return Workload(
        "channel_bias_add", f"{family}_bias_add_{direction}", "x".join(map(str, shape)) + " bf16" * (not is_f32),
        (*tensors, *sizes),
        lambda **_: grid, {block: 128}, _blocks(block) if shape[-1] != 49 else [{block: 64, "num_warps": 1}],
        results, with_torch, 1e-5 if is_f32 else BF16_TOLERANCE, traffic=2 * x.nbytes,
    )  # fmt: skip


def flatten(direction, order, size=8192, width=None):
    width = width or size
    dense, strided = _random(size, width), _random(size, width) if order == "row" else _random(width, size).T
    source, target = (strided, dense) if direction == "forward" else (dense, strided)
    return Workload(
        "flatten", f"flatten_{direction}", f"{size}{'²' if width == size else f'x{width}'}, {order}-major",
        (source, target, size, width, *strided.stride()),
        lambda BLOCK_B, BLOCK_N, **_: (cdiv(size, BLOCK_B) * cdiv(width, BLOCK_N),), {"BLOCK_B": 32, "BLOCK_N": 32},
        [{"BLOCK_N": 256}, {"BLOCK_B": 64, "BLOCK_N": 64}], [(target, NAN, source.double())],
        lambda: target.copy_(source), traffic=2 * dense.nbytes, has_twin=order == "row",
    )  # fmt: skip


def linear_forward(m, n, k, dtype=torch.float32):
    x, w, b, y = (_random(*shape, dtype=dtype) for shape in ((m, k), (n, k), (n,), (m, n)))
    deep = 128 // x.itemsize
    large = [(128, 256, deep, 8, 3), (128, 256, deep, 8, 4), (128, 128, deep, 8, 4), (128, 128, deep, 4, 3)]
    candidates = _tiles(
        _MNK, *(large if m > 512 else [(64, 32, 64, 4, 4), (64, 64, 64, 4, 4), (64, 16, 128, 4, 3)])
    )
    is_f32 = dtype is torch.float32
    return Workload(
        "linear", "linear_forward", f"{m}x{n}x{k} {'tf32' if is_f32 else 'bf16'}",
        (x, w, b, y, m, n, k, *_strides(x, w, y)),
        lambda BLOCK_M, BLOCK_N, **_: (cdiv(m, BLOCK_M) * cdiv(n, BLOCK_N),), _LINEAR, candidates,
        [(y, NAN, x.double() @ w.double().T + b.double())], lambda: torch.addmm(b, x, w.T, out=y),
        TF32_TOLERANCE if is_f32 else BF16_TOLERANCE, tf32=True,
    )  # fmt: skip


def linear_backward(m, n, k):
    x, w, dy, dx, dw, db = (_random(*shape) for shape in ((m, k), (n, k), (m, n), (m, k), (n, k), (n,)))
    expected = dy.double() @ w.double(), dy.double().T @ x.double(), dy.double().sum(0)

    def with_torch():
        torch.mm(dy, w, out=dx)
        torch.mm(dy.T, x, out=dw)
        torch.sum(dy, 0, out=db)

    return Workload(
        "linear", "linear_backward", f"{m}x{n}x{k} tf32",
        (x, w, dy, dx, dw, db, m, n, k, *_strides(x, w.T, dy, dx, dw.T, db)),
        lambda BLOCK_M, BLOCK_N, BLOCK_K, **_: (cdiv(m, BLOCK_M) * cdiv(n, BLOCK_N) * cdiv(k, BLOCK_K),), _LINEAR,
        _tiles(_MNK, (64, 64, 64, 4, 3), (64, 64, 128, 4, 2), (32, 32, 128, 4, 3), (32, 64, 128, 4, 3))
        + _tiles(_MNK, (128, 128, 256, 8, 3)),
        [(output, NAN, value) for output, value in zip((dx, dw, db), expected, strict=True)],
        with_torch, TF32_TOLERANCE, tf32=True,
    )  # fmt: skip


def muon_ns_xtx(transpose, rows=2048, columns=None):
    x = _random(rows, columns := columns or rows)
    left = x.T if transpose else x
    gram, shape = _random(size := len(left), size), f"{rows}²" if rows == columns else f"{rows}x{columns}"
    return Workload(
        "muon", "muon_ns_xtx", shape + ", transposed" * transpose, (x, gram, rows, columns, columns),
        lambda BLOCK_R, **_: (cdiv(size, BLOCK_R) ** 2,),
        {"TRANSPOSE": transpose, "BLOCK_R": 32, "BLOCK_K": 32, "GROUP_R": 8},
        _tiles(("BLOCK_R", "BLOCK_K"), (128, 16, 8, 3), (64, 16, 2, 3), (64, 16, 4, 3), (64, 32, 4, 3)),
        [(gram, NAN, left.double() @ left.double().T)], lambda: torch.mm(left, left.T, out=gram),
        has_twin=not transpose,
    )  # fmt: skip


def muon_ns_step(size=2048):
    """Its programs race at this size, so there is no result to check."""
    x, t, out = _random(size, size), _random(size, size) / size, _random(size, size)
    return Workload(
        "muon", "muon_ns_step", f"{size}², unchecked", (t, x, size, size, size, size, 1.0, 0.01),
        lambda BLOCK_M, BLOCK_N, **_: (cdiv(size, BLOCK_M) * cdiv(size, BLOCK_N),),
        {"TRANSPOSE": False, "BLOCK_M": 32, "BLOCK_N": 32, "BLOCK_K": 32, "GROUP_M": 8},
        _tiles(_MNK, (128, 128, 16, 8, 3), (64, 128, 32, 4, 3), (64, 64, 32, 4, 3)),
        [], lambda: torch.addmm(x, t, x, alpha=0.01, out=out),
    )  # fmt: skip


_DIRECTIONS = ("forward", "backward")
_BIAS_SHAPES = [(64, 256, 3136), (8, 64, 50176), (2, 32, 409600), (256, 2048, 49)]
_BIAS_SHAPES += [(200704, 256), (200704, 64), (200704, 100)]
WORKLOADS = [
    partial(muon_update, 26),
    partial(muon_update, 20),
    partial(muon_frob_norm_sq, 26),
    *(partial(bias_add, direction, *shape) for shape in _BIAS_SHAPES for direction in _DIRECTIONS),
    *(partial(flatten, direction, order) for order in ("row", "column") for direction in _DIRECTIONS),
    *(partial(linear_forward, *shape) for shape in ((4096,) * 3, (8192, 4096, 1024), (256,) * 3, (512,) * 3)),
    *(partial(linear_forward, *shape, torch.bfloat16) for shape in ((4096,) * 3, (8192, 4096, 1024))),
    *(partial(linear_backward, *shape) for shape in ((4096,) * 3, (8192, 4096, 1024))),
    *(partial(muon_ns_xtx, transpose) for transpose in (False, True)),
    muon_ns_step,
]


_ELEMENTS = 2**24
_ROWS = (1, 2, 3, 5, 9, 16, 17, 33, 49, 65, 100, 127, 130)
_NARROW_BIASES = [shape for n in _ROWS for shape in ((_ELEMENTS // n, n), (_ELEMENTS // (512 * n), 512, n))]
_NARROW_BIASES += [(112, 3, 50176), (111, 3, 50175), (16, 116509, 9), (2, 2796203, 3)]
_HALF_BIASES = [(2 * _ELEMENTS // n, n) for n in (3, 100, 130)] + [(1337, 512, 49), (8, 64, 50175)]
NARROW_ROWS = [
    *(partial(bias_add, direction, *shape) for direction in _DIRECTIONS for shape in _NARROW_BIASES),
    *(partial(bias_add, way, *shape, dtype=torch.bfloat16) for way in _DIRECTIONS for shape in _HALF_BIASES),
    *(
        partial(flatten, direction, order, _ELEMENTS // n, n)
        for direction in _DIRECTIONS
        for order in ("row", "column")
        for n in (1, 3, 17, 100, 130)
    ),
]
_AT_ODD_ADDRESSES = [
    *(partial(muon_update, 24, extra) for extra in (0, 3)),
    *(partial(bias_add, way, *shape) for way in _DIRECTIONS for shape in ((65537, 255), (33, 64, 8191))),
    *(partial(flatten, "forward", order, 4097) for order in ("row", "column")),
]
ODD_ADDRESSES = [
    *((make, offsets) for make in _AT_ODD_ADDRESSES for offsets in ((), (1, 1), (1, 0), (0, 3))),
    *((partial(muon_frob_norm_sq, 25, extra), offsets) for extra in (0, 3) for offsets in ((), (1,))),
]
"""Each with the elements by which its first tensors start past an aligned address."""
