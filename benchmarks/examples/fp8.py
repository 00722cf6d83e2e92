"""A product of fp8 matrices, with a scale for each row and column."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.examples.comparison import Case, Comparison, example


@triton.jit
def fp8_gemm_twin(xs, ws, x_scales, w_scales, ys, m, n, k, BN: tl.constexpr, UNBROKEN: tl.constexpr):
    down, across = tl.cdiv(m, 128), tl.cdiv(n, BN)
    row, column = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, down, across, 8)
    total = tl.zeros([128, BN], tl.float32)
    for at in range(0, k, 128):
        a, b = xs.load([row * 128, at]), ws.load([column * BN, at])
        total = tl.dot(a, b.T, total, max_num_imprecise_acc=UNBROKEN)
    rows, columns = row * 128 + tl.arange(0, 128), column * BN + tl.arange(0, BN)
    total = total * tl.load(x_scales + rows, rows < m)[:, None] * tl.load(w_scales + columns, columns < n)
    ys.store([row * 128, column * BN], total.to(tl.bfloat16))


def fp8_gemm(make, m, n, k, fast):
    x, w = (make.normal(rows, k, scale=30).to(torch.float8_e4m3fn) for rows in (m, n))
    x_scales, w_scales = (make.normal(rows, dtype=torch.float32).abs() + 0.5 for rows in (m, n))
    y, columns = make.empty(m, n), 256 if fast else 128

    def twin():
        blocks = (x, [128, 128]), (w, [columns, 128]), (y, [128, columns])
        xs, ws, ys = (TensorDescriptor.from_tensor(*each) for each in blocks)
        grid, unbroken = (triton.cdiv(m, 128) * triton.cdiv(n, columns),), None if fast else 128
        fp8_gemm_twin[grid](
            xs, ws, x_scales, w_scales, ys, m, n, k, columns, unbroken, num_warps=8, num_stages=4
        )

    def by_torch():
        return [
            torch._scaled_mm(
                x, w.T, x_scales[:, None], w_scales[None], out_dtype=y.dtype, use_fast_accum=fast
            )
        ]

    def expected():
        return [x.double() @ w.double().T * x_scales[:, None] * w_scales]

    ours = example("fp8_gemm").fp8_gemm
    runs = {
        "teenyc": lambda: ours(x, w, x_scales, w_scales, y, m, n, k, FAST=fast),
        "Triton": twin,
        "torch": by_torch,
    }
    return Comparison(runs, (y,), expected, {"Triton": 1.0, "torch": 0.85})


SIZES = {"m": (200, 4096), "n": (136, 4096), "k": (304, 4096)}
CASES = {
    "fp8_gemm": Case(fp8_gemm, SIZES | {"fast": (True, True)}),
    "fp8_gemm_ieee": Case(fp8_gemm, SIZES | {"fast": (False, False)}),
}
