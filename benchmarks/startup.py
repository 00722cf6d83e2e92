"""Times a new process from its import to the end of its first launch, with torch and CUDA already up.

python -m benchmarks.startup FOLDER
"""

import argparse
import compileall
import importlib.util
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.timing import markdown_table, relative_error

_FILES = {"muon_update": "muon.rs", "linear_forward": "linear.rs"}
_COMPILERS = ("teenyc", "triton")
_ROUNDS = 3


def arguments_of(name):
    """The grid, the arguments, the consts, the output, and what it should hold."""
    if name == "muon_update":
        w, g = torch.randn(2**16, device="cuda"), torch.randn(2**16, device="cuda")
        return (512,), (w, g, 2**16, 0.01), {"BLOCK_SIZE": 128}, w, w.double() - 0.01 * g.double()
    x, w, b, y = (
        torch.randn(*shape, device="cuda") for shape in ((256, 256), (256, 256), (256,), (256, 256))
    )
    consts = {"USE_BIAS": True, "BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 32, "GROUP_M": 8}
    expected = (x.cpu().double() @ w.cpu().double().T + b.cpu()).cuda()
    return (32,), (x, w, b, y, 256, 256, 256, *[256, 1] * 3), consts, y, expected


def first_launch(folder, compiler, name):
    """Runs in a process of its own, which gets ready and then waits for its turn."""
    grid, args, consts, output, expected = arguments_of(name)
    torch.cuda.synchronize()
    assert not set(_COMPILERS) & set(sys.modules)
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
    assert relative_error(output, expected) < (1e-5 if name == "muon_update" else 3e-3)
    print(1000 * elapsed, flush=True)
    sys.stdin.read()  # Its exit would disturb the next one.


def compile_to_bytecode():
    """As pip does when it installs a package, and has done for Triton."""
    for package in ("", ".ir", ".frontend", ".passes", ".backend", ".runtime"):
        compileall.compile_dir(Path(importlib.util.find_spec(f"teenyc{package}").origin).parent, quiet=1)


def measure(folder, caches):
    """Each cache folder serves a cold process, then a warm one."""
    processes = []
    for turn, name, state, compiler in itertools.product(
        range(_ROUNDS), _FILES, ("cold", "warm"), _COMPILERS
    ):
        cache = str(caches / f"{turn}-{name}-{compiler}")
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.startup", str(folder), "--child", compiler, name],
            env=os.environ | {"TEENYC_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        processes.append(((name, state, compiler), process))
    times = {}
    try:
        for _, process in processes:
            assert process.stdout.readline() == "ready\n"
        for case, process in processes:
            print(file=process.stdin, flush=True)
            times.setdefault(case, []).append(float(process.stdout.readline()))
    finally:
        for _, process in processes:
            process.kill()
        for _, process in processes:
            process.wait()
    return {case: statistics.median(each) for case, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the reference kernels")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        first_launch(options.folder, *options.child)
        return
    compile_to_bytecode()
    with tempfile.TemporaryDirectory() as caches:
        times = measure(options.folder, Path(caches))
    rows = []
    for name, state in itertools.product(_FILES, ("warm", "cold")):
        ours, theirs = (times[name, state, compiler] for compiler in _COMPILERS)
        rows.append([f"`{name}`", state, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"])
    print(markdown_table(["Kernel", "Cache", "teenyc (ms)", "Triton (ms)", "Ratio"], rows))


if __name__ == "__main__":
    main()
