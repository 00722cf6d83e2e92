"""What a native launch costs beside its work: `python -m benchmarks.cpu.overheads [launch] [threads] [compile]`.

`launch` is a tiny kernel against `torch.add`. `threads` is the same at sizes where handing over shows, with the
gain over one thread. `compile` is planning and compiling for this CPU, against the same for sm_90.
"""

import argparse
import itertools
import statistics
import time

import torch

import teenyc
from benchmarks.ahead import launch_of
from benchmarks.cpu.timing import add_threads_option, interleaved, machine, use_threads
from benchmarks.profiles import ARCH
from benchmarks.style_cases import CASES
from benchmarks.timing import markdown_table
from teenyc.passes.shared.facts import judge_by_launch
from teenyc.runtime.threads import recount

_BLOCK = 256
_ADD = f"""
#[kernel]
#[launch(grid = [cdiv(n, {_BLOCK})])]
fn add<T: Triton>(x: T::Pointer<f32>, y: T::Pointer<f32>, out: T::Pointer<f32>, n: i32) {{
    let at = T::program_id(Axis::X) * {_BLOCK} + T::arange(0, {_BLOCK});
    let live = Some(at < n);
    T::store(out + at, T::load(x + at, live) + T::load(y + at, live), live);
}}
"""
_MORE_THAN_THE_MEMO = 1500
_TORCH_SPINS_SECONDS = 0.1


def _adding(n, wrap=lambda tensor: tensor):
    """A kernel that has been checked, its arrays, and the same as tensors."""
    add, tensors = teenyc.loads(_ADD, cpu="native").add, [torch.randn(n) for _ in range(3)]
    arrays = [*map(wrap, tensors)]
    for _ in range(3):
        tensors[2].zero_()
        add(*arrays, n)
        assert torch.equal(tensors[2], tensors[0] + tensors[1])
    return add, arrays, tensors


def _row(name, ours, theirs):
    times = interleaved({"ours": ours, "torch": theirs}, rounds=15)
    return name, f"{times['ours']:.2f}", f"{times['torch']:.2f}", f"{times['ours'] / times['torch']:.2f}x"


def _tiny_rows(library, wrap):
    add, (x, y, out), (a, b, c) = _adding(64, wrap)
    yield _row(f"{library}, the same arrays", lambda: add[1](x, y, out, 64), lambda: torch.add(a, b, out=c))
    add, _, whole = _adding(2 * _MORE_THAN_THE_MEMO, wrap)
    views = [
        [each[start : start + 33 + start % 32] for each in whole] for start in range(_MORE_THAN_THE_MEMO)
    ]
    ours = itertools.cycle([(*map(wrap, each), len(each[0])) for each in views])
    theirs = itertools.cycle(views)

    def launch():
        x, y, out, n = next(ours)
        add[1](x, y, out, n)

    def in_torch():
        a, b, c = next(theirs)
        torch.add(a, b, out=c)

    for _ in views:
        launch()
    yield _row(f"{library}, new addresses and sizes", launch, in_torch)


def launch():
    rows = [*_tiny_rows("torch", lambda tensor: tensor), *_tiny_rows("NumPy", torch.Tensor.numpy)]
    return markdown_table(("Adding up to 64 f32", "teenyc, µs", "torch, µs", "Ratio"), rows)


def _with_threads(count):
    use_threads(count)
    recount()


def _threaded_row(n, count):
    """How much quicker each is than on one thread."""
    (add, _, (x, y, out)), times = _adding(n), []
    arrays = [each.numpy() for each in (x, y, out)]
    for threads in 1, count:
        _with_threads(threads)
        time.sleep(_TORCH_SPINS_SECONDS)
        times.append(interleaved({"arrays": lambda: add(*arrays, n)}))
        times[-1] |= interleaved(
            {
                "tensors": lambda: add(x, y, out, n),
                "torch": lambda: torch.add(x, y, out=out),
                "in turns": lambda: (add(x, y, out, n), torch.add(x, y, out=out)),
            }
        )
    alone, shared = times
    return f"{n:,}", *(f"{shared[name]:.0f} ({alone[name] / shared[name]:.1f}x)" for name in shared)


def threads():
    count = torch.get_num_threads()
    header = "Elements added", "teenyc on arrays, µs", "teenyc on tensors", "torch", "Both in turns"
    return markdown_table(header, [_threaded_row(2**power, count) for power in (16, 18, 20, 22)])


def _compile_seconds(case):
    """The time to compile for this CPU and for the GPU: the quicker of two tries, as the first loads the compilers."""
    case.checked_launch("indexed", case.values("small", "cpu", torch.float32))
    kernel, grid, arguments, settings = case.described("indexed", "odd")
    config, leaves = launch_of(kernel, grid, [_as_f32(each) for each in arguments], settings)
    times = {kernel._code.best_processor: [], ARCH: []}
    for arch in [*times] * 2:
        job, start = kernel._code._job(config, arch), time.perf_counter()
        job.compile(judge_by_launch(leaves))
        times[arch].append(time.perf_counter() - start)
    return [min(each) for each in times.values()]


def _as_f32(argument):
    return argument.float() if isinstance(argument, torch.Tensor) else argument


def compiling():
    times = {name: _compile_seconds(case) for name, case in CASES.items()}
    rows = [(name, f"{1e3 * a:.0f}", f"{1e3 * b:.0f}", f"{a / b:.2f}x") for name, (a, b) in times.items()]
    mean = statistics.geometric_mean(a / b for a, b in times.values())
    rows.append(("geometric mean", "", "", f"{mean:.2f}x"))
    return markdown_table(("Compiling", "Native, ms", "Cubin, ms", "Ratio"), rows)


def main():
    parts = {"launch": launch, "threads": threads, "compile": compiling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all by default")
    add_threads_option(parser)
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in parts]:
        parser.error(f"no part is called {', '.join(unknown)}")
    use_threads(args.threads)
    print(machine())
    for name in args.parts or parts:
        print(f"\n{parts[name]()}", flush=True)


if __name__ == "__main__":
    main()
