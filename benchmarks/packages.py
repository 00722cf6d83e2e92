"""Times the reference kernels from imported packages beside the same ones from `teenyc.load`.

python -m benchmarks.packages FOLDER
"""

import argparse
import importlib.util
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import teenyc
from benchmarks.timing import interleaved, markdown_table
from benchmarks.workloads import WORKLOADS


def compile_command(folder, workload):
    dtype = ["-DD=bf16"] if "bf16" in workload.shape else []
    consts = [f"-D{name}={str(value).lower()}" for name, value in workload.upstream.items()]
    return ("compile", str(folder / f"{workload.file}.rs"), "-k", workload.kernel, *consts, *dtype)


def imported(parent, number, command):
    output = Path(parent, str(number))
    subprocess.run(
        [sys.executable, "-m", "teenyc.tools", *command, "-j2", "-o", output], check=True, capture_output=True
    )
    spec = importlib.util.spec_from_file_location(f"package_{number}", next(output.glob("*/__init__.py")))
    package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def checked_launches(folder, packages, workload):
    libraries = {
        "package": packages[compile_command(folder, workload)],
        "load": teenyc.load(folder / f"{workload.file}.rs"),
    }
    launches = {
        name: workload.launcher(getattr(library, workload.kernel), {}) for name, library in libraries.items()
    }
    for launch in launches.values():
        workload.check(launch)
    return launches


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "folder", type=Path, help="holds linear.rs, flatten.rs, channel_bias_add.rs and muon.rs"
    )
    folder, workloads = parser.parse_args().folder, [make() for make in WORKLOADS]
    commands = list(dict.fromkeys(compile_command(folder, workload) for workload in workloads))
    with tempfile.TemporaryDirectory() as parent, ThreadPoolExecutor(14) as pool:
        packages = dict(
            zip(commands, pool.map(partial(imported, parent), range(len(commands)), commands), strict=True)
        )
        launches = list(pool.map(partial(checked_launches, folder, packages), workloads))
        times = list(map(interleaved, launches))
    rows = [
        [
            f"`{workload.kernel}` {workload.shape}",
            f"{t['package']:.1f}",
            f"{t['load']:.1f}",
            f"{t['package'] / t['load']:.3f}",
        ]
        for workload, t in zip(workloads, times, strict=True)
    ]
    print(markdown_table(["Work", "Package (µs)", "`load` (µs)", "Ratio"], rows))


if __name__ == "__main__":
    main()
