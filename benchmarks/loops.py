"""Times two loop nests under each setting of `flatten_loops`, beside Python Triton twins.

python -m benchmarks.loops
"""

from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl

import teenyc
from benchmarks.timing import interleaved, markdown_table, relative_error
from benchmarks.twins import allow_device_descriptors

MODES = ("never", "always", "auto")
OWN_TILES = ["schedule_formulas"]  # A schedule would replace the loops that are to be timed.


@triton.jit
def conv2d(images, filters, outputs, channels, features, size, taps, BLOCK: tl.constexpr):
    reach = size - taps + 1
    strips = tl.cdiv(reach, BLOCK)
    row, columns = tl.program_id(0) // strips, tl.program_id(0) % strips * BLOCK + tl.arange(0, BLOCK)
    feature, image = tl.program_id(1), tl.program_id(2)
    total = tl.zeros((BLOCK,), tl.float32)
    for channel in range(channels):
        for down in range(taps):
            for across in range(taps):
                pixels = ((image * channels + channel) * size + row + down) * size + across + columns
                tap = ((feature * channels + channel) * taps + down) * taps + across
                total += tl.load(images + pixels, mask=columns < reach, other=0.0) * tl.load(filters + tap)
    tl.store(
        outputs + ((image * features + feature) * reach + row) * reach + columns, total, mask=columns < reach
    )


@triton.jit
def persistent_matmul(
    a, b, c, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, FLATTEN: tl.constexpr
):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [ROWS, DEPTH])
    right = tl.make_tensor_descriptor(b, [n, k], [k, 1], [COLUMNS, DEPTH])
    product = tl.make_tensor_descriptor(c, [m, n], [n, 1], [ROWS, COLUMNS])
    across = tl.cdiv(n, COLUMNS)
    for tile in tl.range(tl.program_id(0), tl.cdiv(m, ROWS) * across, tl.num_programs(0), flatten=FLATTEN):
        top, side = tile // across * ROWS, tile % across * COLUMNS
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(k, DEPTH)):
            total = tl.dot(left.load([top, step * DEPTH]), right.load([side, step * DEPTH]).T, total)
        product.store([top, side], total.to(c.dtype.element_ty))


def measure(twin, twin_settings, grid, arguments, settings, expected, tolerance):
    source, output = Path(__file__).parent / "kernels/nests.rs", arguments[2]
    launches = {str(extra): partial(twin[grid], *arguments, **settings, **extra) for extra in twin_settings}
    for mode in MODES:
        kernel = getattr(teenyc.load(source, flatten_loops=mode, disable=OWN_TILES), twin.__name__)
        launches[mode] = partial(kernel[grid], *arguments, **settings)
    for name, launch in launches.items():
        output.fill_(float("nan"))
        launch()
        if not relative_error(output, expected) <= tolerance:
            raise AssertionError(f"{twin.__name__} is wrong with {name}")
    times = interleaved(launches)
    peer = min(times[str(extra)] for extra in twin_settings)
    ratios = min(times["never"], times["always"]) / times["auto"], peer / times["auto"]
    return [f"{peer:.1f}", *(f"{times[mode]:.1f}" for mode in MODES), *(f"{ratio:.2f}x" for ratio in ratios)]


def conv_row(batch, channels, features, size, taps):
    images = torch.randn(batch, channels, size, size, device="cuda")
    filters = torch.randn(features, channels, taps, taps, device="cuda")
    expected = torch.conv2d(images.double(), filters.double())
    arguments = (
        images,
        filters,
        torch.empty_like(expected, dtype=torch.float32),
        channels,
        features,
        size,
        taps,
    )
    grid = (expected.shape[2] * triton.cdiv(expected.shape[3], 128), features, batch)
    cells = measure(conv2d, [{}], grid, arguments, {"BLOCK": 128}, expected, 1e-5)
    return [f"conv2d {batch}x{channels}x{size}², {features} filters of {taps}²", *cells]


def matmul_row(m, n, k):
    a, b, c = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((m, k), (n, k), (m, n)))
    settings = {"ROWS": 128, "COLUMNS": 256, "DEPTH": 64, "num_warps": 8, "num_stages": 3}
    grid, twins = (
        (torch.cuda.get_device_properties().multi_processor_count,),
        [{"FLATTEN": False}, {"FLATTEN": True}],
    )
    cells = measure(
        persistent_matmul, twins, grid, (a, b, c, m, n, k), settings, a.double() @ b.double().T, 2e-2
    )
    return [f"persistent matmul {m}x{n}x{k}, bf16", *cells]


def main():
    allow_device_descriptors()
    rows = [
        conv_row(4, 32, 32, 130, 3),
        conv_row(4, 8, 32, 134, 7),
        matmul_row(4096, 4096, 4096),
        matmul_row(8192, 4096, 512),
    ]
    print(
        markdown_table(["Work", "Triton", *MODES, "auto, against the better", "auto, against Triton"], rows)
    )


if __name__ == "__main__":
    main()
