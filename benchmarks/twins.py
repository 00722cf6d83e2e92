"""The reference kernels' algorithms in Python Triton, with the same parameters and constants."""

import torch
import triton
import triton.language as tl


def allow_device_descriptors():
    """Triton needs an allocator for them, set in each thread."""
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))


@triton.jit
def _grouped_tile(row_tiles, column_tiles, GROUP: tl.constexpr):
    group, member = tl.program_id(0) // (GROUP * column_tiles), tl.program_id(0) % (GROUP * column_tiles)
    height = tl.minimum(row_tiles - group * GROUP, GROUP)
    return group * GROUP + member % height, member // height


@triton.jit
def _matrix(base, rows, columns, row_stride, column_stride, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    return tl.make_tensor_descriptor(base, [rows, columns], [row_stride, column_stride], [HEIGHT, WIDTH])


@triton.jit
def linear_forward(
    x_ptr, w_ptr, b_ptr, y_ptr, M, N, K, stride_xm, stride_xk, stride_wn, stride_wk, stride_ym, stride_yn,
    USE_BIAS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
):  # fmt: skip
    row, column = _grouped_tile(tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), GROUP_M)
    inputs = _matrix(x_ptr, M, K, stride_xm, stride_xk, BLOCK_M, BLOCK_K)
    weights = _matrix(w_ptr, N, K, stride_wn, stride_wk, BLOCK_N, BLOCK_K)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        left = inputs.load([row * BLOCK_M, step * BLOCK_K])
        right = weights.load([column * BLOCK_N, step * BLOCK_K])
        total = tl.dot(left, right.T, total, input_precision="tf32")
    if USE_BIAS:
        columns = column * BLOCK_N + tl.arange(0, BLOCK_N)
        total += tl.load(b_ptr + columns, mask=columns < N, other=0.0)[None, :]
    outputs = _matrix(y_ptr, M, N, stride_ym, stride_yn, BLOCK_M, BLOCK_N)
    outputs.store([row * BLOCK_M, column * BLOCK_N], total.to(y_ptr.dtype.element_ty))


@triton.jit
def linear_backward(
    x_ptr, w_ptr, dy_ptr, dx_ptr, dw_ptr, db_ptr, M, N, K, stride_xm, stride_xk, stride_wk, stride_wn,
    stride_dym, stride_dyn, stride_dxm, stride_dxk, stride_dwk, stride_dwn, stride_dbn,
    USE_BIAS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
):  # fmt: skip
    k_tiles, n_tiles = tl.cdiv(K, BLOCK_K), tl.cdiv(N, BLOCK_N)
    k = tl.program_id(0) % k_tiles * BLOCK_K
    n = tl.program_id(0) // k_tiles % n_tiles * BLOCK_N
    m = tl.program_id(0) // k_tiles // n_tiles * BLOCK_M
    inputs = _matrix(x_ptr, M, K, stride_xm, stride_xk, BLOCK_M, BLOCK_K)
    weights = _matrix(w_ptr, N, K, stride_wn, stride_wk, BLOCK_N, BLOCK_K)
    upstream = _matrix(dy_ptr, M, N, stride_dym, stride_dyn, BLOCK_M, BLOCK_N)
    input_grads = _matrix(dx_ptr, M, K, stride_dxm, stride_dxk, BLOCK_M, BLOCK_K)
    if n == 0:
        input_grad = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
        for step in range(n_tiles):
            at = step * BLOCK_N
            input_grad = tl.dot(
                upstream.load([m, at]), weights.load([at, k]), input_grad, input_precision="tf32"
            )
        input_grads.store([m, k], input_grad)
    weight_grads = _matrix(dw_ptr, N, K, stride_dwn, stride_dwk, BLOCK_N, BLOCK_K)
    if m == 0:
        weight_grad = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
        for step in range(tl.cdiv(M, BLOCK_M)):
            at = step * BLOCK_M
            weight_grad = tl.dot(
                upstream.load([at, n]).T, inputs.load([at, k]), weight_grad, input_precision="tf32"
            )
        weight_grads.store([n, k], weight_grad)
        if USE_BIAS and k == 0:
            bias_grad = tl.zeros((BLOCK_N,), tl.float32)
            for step in range(tl.cdiv(M, BLOCK_M)):
                bias_grad += tl.sum(upstream.load([step * BLOCK_M, n]), axis=0)
            columns = n + tl.arange(0, BLOCK_N)
            tl.store(db_ptr + columns, bias_grad, mask=columns < N)


@triton.jit
def _copy_tile(source, target, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    across = tl.cdiv(columns, WIDTH)
    top, left = tl.program_id(0) // across * HEIGHT, tl.program_id(0) % across * WIDTH
    target.store([top, left], source.load([top, left]))


@triton.jit
def flatten_forward(
    input_ptr, output_ptr, B, N, stride_ib, stride_in, BLOCK_B: tl.constexpr, BLOCK_N: tl.constexpr
):
    source = _matrix(input_ptr, B, N, stride_ib, stride_in, BLOCK_B, BLOCK_N)
    _copy_tile(source, _matrix(output_ptr, B, N, N, 1, BLOCK_B, BLOCK_N), N, BLOCK_B, BLOCK_N)


@triton.jit
def flatten_backward(
    dy_ptr, dx_ptr, B, N, stride_dxb, stride_dxn, BLOCK_B: tl.constexpr, BLOCK_N: tl.constexpr
):
    source = _matrix(dy_ptr, B, N, N, 1, BLOCK_B, BLOCK_N)
    _copy_tile(source, _matrix(dx_ptr, B, N, stride_dxb, stride_dxn, BLOCK_B, BLOCK_N), N, BLOCK_B, BLOCK_N)


@triton.jit
def _add_bias(x_ptr, bias_ptr, y_ptr, first, length, stride, BLOCK: tl.constexpr):
    bias = tl.load(bias_ptr + tl.program_id(0) + tl.arange(0, 1))
    done = 0
    while done < length:
        positions = done + tl.arange(0, BLOCK)
        elements, live = first + positions * stride, positions < length
        tl.store(y_ptr + elements, tl.load(x_ptr + elements, mask=live, other=0.0) + bias, mask=live)
        done += BLOCK


@triton.jit
def _copy_and_sum(dy_ptr, dx_ptr, dbias_ptr, first, length, stride, BLOCK: tl.constexpr):
    total = tl.zeros((1,), tl.float32)
    done = 0
    while done < length:
        positions = done + tl.arange(0, BLOCK)
        elements, live = first + positions * stride, positions < length
        gradients = tl.load(dy_ptr + elements, mask=live, other=0.0)
        tl.store(dx_ptr + elements, gradients, mask=live)
        total += tl.sum(gradients, axis=0, keep_dims=True)
        done += BLOCK
    tl.atomic_add(dbias_ptr + tl.program_id(0) + tl.arange(0, 1), total)


@triton.jit
def channel_bias_add_forward(x_ptr, bias_ptr, y_ptr, N, C, BLOCK_N: tl.constexpr):
    _add_bias(x_ptr, bias_ptr, y_ptr, tl.program_id(0), N, C, BLOCK_N)


@triton.jit
def channel_bias_add_backward(dy_ptr, dx_ptr, dbias_ptr, N, C, BLOCK_N: tl.constexpr):
    _copy_and_sum(dy_ptr, dx_ptr, dbias_ptr, tl.program_id(0), N, C, BLOCK_N)


@triton.jit
def nchw_bias_add_forward(x_ptr, bias_ptr, y_ptr, C, HW, BLOCK_HW: tl.constexpr):
    _add_bias(x_ptr, bias_ptr, y_ptr, (tl.program_id(1) * C + tl.program_id(0)) * HW, HW, 1, BLOCK_HW)


@triton.jit
def nchw_bias_add_backward(dy_ptr, dx_ptr, dbias_ptr, C, HW, BLOCK_HW: tl.constexpr):
    _copy_and_sum(dy_ptr, dx_ptr, dbias_ptr, (tl.program_id(1) * C + tl.program_id(0)) * HW, HW, 1, BLOCK_HW)


@triton.jit
def muon_frob_norm_sq(x_ptr, out_ptr, n_elements, BLOCK_SIZE: tl.constexpr):
    elements = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    values = tl.load(x_ptr + elements, mask=elements < n_elements, other=0.0)
    tl.atomic_add(out_ptr + tl.arange(0, 1), tl.sum(values * values, axis=0, keep_dims=True))


@triton.jit
def muon_update(params_ptr, grad_ptr, n_elements, lr, BLOCK_SIZE: tl.constexpr):
    elements = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    live = elements < n_elements
    weights, gradients = tl.load(params_ptr + elements, mask=live), tl.load(grad_ptr + elements, mask=live)
    tl.store(params_ptr + elements, weights - lr * gradients, mask=live)


@triton.jit
def muon_ns_xtx(
    x_ptr, t_ptr, M, N, stride_xm,
    TRANSPOSE: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_R: tl.constexpr,
):  # fmt: skip
    tl.static_assert(not TRANSPOSE, "Triton's descriptors need a last stride of 1")
    row, column = _grouped_tile(tl.cdiv(M, BLOCK_R), tl.cdiv(M, BLOCK_R), GROUP_R)
    x = _matrix(x_ptr, M, N, stride_xm, 1, BLOCK_R, BLOCK_K)
    gram = tl.zeros((BLOCK_R, BLOCK_R), tl.float32)
    for step in range(tl.cdiv(N, BLOCK_K)):
        left, right = x.load([row * BLOCK_R, step * BLOCK_K]), x.load([column * BLOCK_R, step * BLOCK_K])
        gram = tl.dot(left, right.T, gram, input_precision="ieee")
    _matrix(t_ptr, M, M, M, 1, BLOCK_R, BLOCK_R).store([row * BLOCK_R, column * BLOCK_R], gram)


@triton.jit
def muon_ns_step(
    t_ptr, x_ptr, M, N, stride_tm, stride_xm, a, b,
    TRANSPOSE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
):  # fmt: skip
    row, column = _grouped_tile(tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N), GROUP_M)
    if TRANSPOSE:
        inner = N
        left = _matrix(x_ptr, M, N, stride_xm, 1, BLOCK_M, BLOCK_K)
        right = _matrix(t_ptr, N, N, stride_tm, 1, BLOCK_K, BLOCK_N)
    else:
        inner = M
        left = _matrix(t_ptr, M, M, stride_tm, 1, BLOCK_M, BLOCK_K)
        right = _matrix(x_ptr, M, N, stride_xm, 1, BLOCK_K, BLOCK_N)
    product = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    top, side = row * BLOCK_M, column * BLOCK_N
    for step in range(tl.cdiv(inner, BLOCK_K)):
        at = step * BLOCK_K
        product = tl.dot(left.load([top, at]), right.load([at, side]), product, input_precision="ieee")
    x = _matrix(x_ptr, M, N, stride_xm, 1, BLOCK_M, BLOCK_N)
    x.store([top, side], a * x.load([top, side]) + b * product)


@triton.jit(do_not_specialize=["seed"])
def dropout(x, y, n, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.where(tl.rand(seed, at) < 0.5, 0.0, 2.0 * tl.load(x + at, at < n)), at < n)
