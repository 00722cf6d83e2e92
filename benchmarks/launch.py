"""Times the host's side of a launch, beside `@triton.jit`.

python -m benchmarks.launch FOLDER
"""

import argparse
import itertools
import statistics
import time
import tracemalloc
from pathlib import Path

import torch

import teenyc
from benchmarks import twins
from benchmarks.llm import twins as llm_twins
from benchmarks.timing import markdown_table, relative_error

_BATCHES, _BATCH_SIZE = 20, 200
_LAUNCHES = _BATCHES * _BATCH_SIZE
DEVICE = "cuda"

# Each case checks one result, and then gives an endless supply of launches. Making one is not timed.


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE, dtype=dtype)


def check(found, expected, tolerance):
    assert relative_error(found, expected) < tolerance


def update(kernel, grid=(8,), wrap=lambda tensor: tensor, is_tuned=False):
    tensors = random(2**20), random(2**20)
    expected, (w, g) = tensors[0][:1000].double() - 0.01 * tensors[1][:1000].double(), map(wrap, tensors)
    if is_tuned:
        launches = itertools.repeat(lambda: kernel[grid](w, g, 1000, 0.01))
    else:
        launches = itertools.repeat(lambda: kernel[grid](w, g, 1000, 0.01, BLOCK_SIZE=128))
    next(launches)()
    check(tensors[0][:1000], expected, 1e-5)
    return launches


def growing_update(kernel):
    w, g = random(2**20), random(2**20)

    def at(n):
        a, b, grid = w[:n], g[:n], (-(-n // 128),)
        return lambda: kernel[grid](a, b, n, 0.01, BLOCK_SIZE=128)

    expected = w[:999].double() - 0.01 * g[:999].double()
    at(999)()
    check(w[:999], expected, 1e-5)
    return map(at, itertools.count(1000))


def dropout(kernel):
    x, y, seeds = random(1000), random(1000), itertools.count()

    def launch():
        kernel[(8,)](x, y, 1000, next(seeds), BLOCK=128)

    masks = set()
    for _ in range(8):
        launch()
        check(y, 2 * x * (y != 0), 1e-9)
        masks.add(tuple((y != 0).tolist()))
    assert len(masks) == 8
    return itertools.repeat(launch)


def linear(kernel, rows, buffers=1):
    """With several sets of buffers, each launch has descriptors for other addresses than the last."""
    most = 64 + _LAUNCHES
    sets = [[random(*shape) for shape in ((most, 64), (64, 64), (64,), (most, 64))] for _ in range(buffers)]

    def at(m, tensors):
        x, w, b, y, grid = tensors[0][:m], *tensors[1:3], tensors[3][:m], (-(-m // 32),)
        return lambda: kernel[grid](
            x, w, b, y, m, 64, 64, 64, 1, 64, 1, 64, 1,
            USE_BIAS=True, BLOCK_M=32, BLOCK_N=64, BLOCK_K=32, GROUP_M=8,
        )  # fmt: skip

    for x, w, b, y in sets:
        at(63, (x, w, b, y))()
        check(y[:63], x[:63].double() @ w.double().T + b, 3e-3)
    return map(at, rows, itertools.cycle(sets))


def attention(kernel, head_counts):
    most, n, d = 2 + _LAUNCHES, 128, 64
    tensors = [*(random(most, n, d, dtype=torch.bfloat16) for _ in range(4)), random(most, n)]

    def at(heads):
        q, k, v, o, lse = (each[:heads] for each in tensors)
        return lambda: kernel[(1, heads)](
            q, k, v, o, lse, heads, n, 0.125, HEAD=d, BM=128, BN=64, num_warps=8, num_stages=3
        )

    at(2)()
    q, k, v, o = (each[:2].double() for each in tensors[:4])
    check(o, torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True), 2e-2)
    return map(at, head_counts)


def copies(pointers, lengths):
    """A kernel that doubles half of its buffers into the others. Its guard has a fact for most pairs of them."""
    pairs = range(pointers // 2)
    params = "".join(f"x{i}: T::Pointer<f32>, y{i}: T::Pointer<f32>, " for i in pairs)
    body = "".join(f"T::store(y{i} + at, T::load(x{i} + at, live) * 2.0, live);" for i in pairs)
    kernel = teenyc.loads(f"""#[kernel] fn copies<T: Triton>({params}n: i32) {{
        let at = T::program_id(Axis::X) * 128 + T::arange(0, 128);
        let live = Some(at.lt(n));
        {body}
    }}""").copies
    tensors = list(random(pointers, 2**13))

    def at(n):
        grid = (-(-n // 128),)
        return lambda: kernel[grid](*tensors, n)

    at(2**13)()
    check(tensors[-1], 2 * tensors[-2], 1e-9)
    return map(at, lengths)


def host_microseconds(supplies):
    """The median of batches, taken in turns. A batch is too short to fill the GPU's queue."""
    times = [[] for _ in supplies]
    for _ in range(_BATCHES):
        for supply, each in zip(supplies, times, strict=True):
            batch = list(itertools.islice(supply, _BATCH_SIZE))
            torch.cuda.synchronize()
            start = time.perf_counter()
            for launch in batch:
                launch()
            each.append(1e6 * (time.perf_counter() - start) / _BATCH_SIZE)
    return [statistics.median(each) for each in times]


def table(titles, cases):
    rows = []
    for name, supplies in cases.items():
        first, second = host_microseconds(supplies)
        rows.append([name, f"{first:.2f}", f"{second:.2f}", f"{first / second:.2f}"])
    print(markdown_table(["Launch", *(f"{title} (µs)" for title in titles), "Ratio"], rows), end="\n\n")


def peak_kilobytes(supply):
    """The peak of Python's memory in each of five runs of 20,000 launches."""
    tracemalloc.start()
    for _ in range(5):
        tracemalloc.reset_peak()
        for launch in itertools.islice(supply, 20_000):
            launch()
        yield tracemalloc.get_traced_memory()[1] // 1024
    tracemalloc.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the reference kernels")
    args = parser.parse_args()
    twins.allow_device_descriptors()
    updates = teenyc.load(args.folder / "muon.rs").muon_update, twins.muon_update
    linears = teenyc.load(args.folder / "linear.rs").linear_forward, twins.linear_forward
    dropouts = teenyc.load(Path(__file__).with_name("kernels") / "dropout.rs").dropout, twins.dropout
    flashes = (
        teenyc.load(Path(__file__).parent / "llm/attention.rs").flash_forward,
        llm_twins.flash_forward,
    )

    def grid(named):
        return (-(-named["n_elements"] // named["BLOCK_SIZE"]),)

    tuned, same, growing = (
        updates[0].tune(BLOCK_SIZE=[128, 256], key=["n_elements"]),
        itertools.repeat,
        itertools.count,
    )
    beside_triton = {
        "`muon_update`": [update(kernel) for kernel in updates],
        "`muon_update`, with a grid function": [update(kernel, grid) for kernel in updates],
        "`muon_update`, tuned, with a grid function": [
            update(tuned, grid, is_tuned=True),
            update(updates[1], grid),
        ],
        "`muon_update`, a new size each time": [growing_update(kernel) for kernel in updates],
        "dropout, a new seed each time": [dropout(kernel) for kernel in dropouts],
        "`linear_forward`": [linear(kernel, same(64)) for kernel in linears],
        "`linear_forward`, other buffers each time": [linear(kernel, same(64), 2) for kernel in linears],
        "`linear_forward`, a new size each time": [linear(kernel, growing(65)) for kernel in linears],
        "attention": [attention(kernel, same(2)) for kernel in flashes],
        "attention, a new size each time": [attention(kernel, growing(3)) for kernel in flashes],
    }
    table(["teenyc", "`@triton.jit`"], beside_triton)

    import cupy

    table(["CuPy", "torch"], {"`muon_update`": [update(updates[0], wrap=cupy.asarray), update(updates[0])]})
    by_pointers = {
        "the same size": [copies(count, same(1024)) for count in (160, 16)],
        "a new size each time": [copies(count, growing(1024)) for count in (160, 16)],
    }
    table(["160 pointers", "16 pointers"], by_pointers)
    print("Peak KiB over 100,000 sizes:", *peak_kilobytes(growing_update(updates[0])))


if __name__ == "__main__":
    main()
