"""Times a new process from its import to the end of its first launch, with torch and CUDA already up.

python -m benchmarks.startup FOLDER [--kernel NAME] [--rounds N]
"""

import argparse
import compileall
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_FILES = {"muon_update": "muon.rs", "linear_forward": "linear.rs"}
_COMPILERS = ("teenyc", "triton")


def arguments_of(name):
    """The grid, the arguments, the consts, the output, and what it should hold."""
    import torch

    if name == "muon_update":
        w, g = torch.randn(2**14), torch.randn(2**14)
        args = w.cuda(), g.cuda(), 2**14, 0.01
        return (128,), args, {"BLOCK_SIZE": 128}, args[0], w.double() - 0.01 * g.double()
    x, w, b, y = (torch.randn(*shape) for shape in ((256, 256), (256, 256), (256,), (256, 256)))
    args = x.cuda(), w.cuda(), b.cuda(), y.cuda(), 256, 256, 256, *[256, 1] * 3
    consts = {"USE_BIAS": True, "BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 32, "GROUP_M": 8}
    return (32,), args, consts, args[3], x.double() @ w.double().T + b


def first_launch(folder, name, compiler):
    """Runs in a process of its own, which gets ready and then waits for its turn."""
    import torch

    from benchmarks.timing import relative_error

    grid, args, consts, output, expected = arguments_of(name)
    torch.cuda.synchronize()
    print("ready", flush=True)
    input()
    start = time.perf_counter()
    if compiler == "teenyc":
        import teenyc

        kernel = getattr(teenyc.load(folder / _FILES[name]), name)
    else:
        from benchmarks import twins

        twins.allow_device_descriptors()
        kernel = getattr(twins, name)
    kernel[grid](*args, **consts)
    torch.cuda.synchronize()
    elapsed = time.perf_counter() - start
    assert relative_error(output.cpu(), expected) < (1e-5 if name == "muon_update" else 3e-3)
    print(1000 * elapsed, flush=True)
    sys.stdin.read()  # Its exit would disturb the next one.


def compile_to_bytecode():
    """Writes teenyc's bytecode, as pip does when it installs a package, and has done for Triton."""
    for package in ("", ".ir", ".frontend", ".passes", ".backend", ".runtime"):
        compileall.compile_dir(Path(importlib.util.find_spec(f"teenyc{package}").origin).parent, quiet=1)


def start_processes(rounds, caches):
    """All at once, since starting torch takes seconds. Each cache serves a cold process, then a warm one."""
    for turn, state, compiler in itertools.product(range(rounds), ("cold", "warm"), _COMPILERS):
        cache = str(caches / f"{turn}-{compiler}")
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.startup", *sys.argv[1:], "--child", compiler],
            env=os.environ | {"TEENYC_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        yield (state, compiler), process


def measure(processes):
    """The shortest time of each case."""
    for _, process in processes:
        assert process.stdout.readline() == "ready\n"
    times = {}
    for case, process in processes:
        print(file=process.stdin, flush=True)
        milliseconds = float(process.stdout.readline())
        print(*case, f"{milliseconds:.0f} ms", file=sys.stderr, flush=True)
        times[case] = min(milliseconds, times.get(case, milliseconds))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the reference kernels")
    parser.add_argument("--kernel", choices=_FILES, default="muon_update")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        first_launch(options.folder, options.kernel, options.child)
        return
    with tempfile.TemporaryDirectory() as caches:
        processes = list(start_processes(options.rounds, Path(caches)))
        try:
            from benchmarks.timing import markdown_table  # It imports torch, while the others do.

            compile_to_bytecode()
            times = measure(processes)
        finally:
            for _, process in processes:
                process.kill()
    rows = []
    for state in ("warm", "cold"):
        ours, theirs = (times[state, compiler] for compiler in _COMPILERS)
        rows.append(
            [f"`{options.kernel}`, {state} cache", f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"]
        )
    print(markdown_table(["First launch", "teenyc (ms)", "Triton (ms)", "Ratio"], rows))


if __name__ == "__main__":
    main()
