"""Products of several sizes in one launch, over lists of tensors."""

import torch
import triton
import triton.language as tl

from benchmarks.examples.comparison import Case, Comparison, example

BM, BN, BK = 128, 256, 64


@triton.jit
def grouped_gemm_twin(addresses, sizes, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    tile, group = tl.program_id(0), 3 * tl.program_id(1)
    m, n, k = tl.load(sizes + group), tl.load(sizes + group + 1), tl.load(sizes + group + 2)
    down = tl.cdiv(m, BM)
    if tile >= down * tl.cdiv(n, BN):
        return
    a = tl.load(addresses + group).to(tl.pointer_type(tl.bfloat16))
    b = tl.load(addresses + group + 1).to(tl.pointer_type(tl.bfloat16))
    c = tl.load(addresses + group + 2).to(tl.pointer_type(tl.bfloat16))
    top, left = tile % down * BM, tile // down * BN
    lefts = tl.make_tensor_descriptor(a, [m, k], [k, 1], [BM, BK])
    rights = tl.make_tensor_descriptor(b, [k, n], [n, 1], [BK, BN])
    results = tl.make_tensor_descriptor(c, [m, n], [n, 1], [BM, BN])
    total = tl.zeros([BM, BN], tl.float32)
    for at in range(0, k, BK):
        total = tl.dot(lefts.load([top, at]), rights.load([at, left]), total)
    results.store([top, left], total.to(tl.bfloat16))


def grouped_gemm(make, groups, rows, width):
    """The twin's tables are made ahead, and teenyc's within the time."""
    m = [make.random.randint(rows // 4, rows) for _ in range(groups)]
    n, k = ([width * make.random.randint(2, 4) // 4 for _ in range(groups)] for _ in range(2))
    a, b, c = [*map(make.normal, m, k)], [*map(make.normal, k, n)], [*map(make.empty, m, n)]
    tiles = max(triton.cdiv(down, BM) * triton.cdiv(across, BN) for down, across in zip(m, n, strict=True))
    addresses = torch.tensor([[each.data_ptr() for each in own] for own in (a, b, c)]).T.contiguous()
    addresses, sizes = addresses.to(make.device), make.integers(zip(m, n, k, strict=True))

    def twin():
        triton.set_allocator(lambda size, alignment, stream: make.empty(size, dtype=torch.int8))
        grouped_gemm_twin[tiles, groups](addresses, sizes, BM, BN, BK, num_warps=8, num_stages=3)

    def expected():
        return [x.double() @ y.double() for x, y in zip(a, b, strict=True)]

    runs = {
        "teenyc": lambda: example("grouped_gemm").grouped_gemm(a, b, c, m, n, k, tiles, BM=BM, BN=BN, BK=BK),
        "Triton": twin,
        "torch": lambda: [torch.mm(x, y, out=z) for x, y, z in zip(a, b, c, strict=True)],
    }
    return Comparison(runs, tuple(c), expected, {"Triton": 0.97})


CASES = {"grouped_gemm": Case(grouped_gemm, {"groups": (3, 16), "rows": (200, 2048), "width": (160, 4096)})}
