"""Holds a Rust program that uses generated crates to the results and the device time of their packages.

python -m benchmarks.rust_api build FOLDER    needs cargo, and no GPU
python -m benchmarks.rust_api run FOLDER      needs an H100, and no cargo
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import style_cases
from benchmarks.packages import imported
from benchmarks.timing import graph_timer, markdown_table, relative_error

STYLE = "indexed"
WORK = {
    "axpy": [(2**26,), (2**20 + 3,)],
    "softmax": [(16384, 4096), (4001, 4001)],
    "column_sum": [(65536, 1024), (16381, 1001)],
    "gemm": [(4096, 4096, 4096), (4001, 4001, 4003), (128, 16384, 128)],
    "attention": [(16, 4096, 128)],
}
"""The later sums and products take scratch memory and several steps, and the products TMA descriptors."""
CASES = [style_cases.CASES[name]._replace(sizes={"": size}) for name, sizes in WORK.items() for size in sizes]
ROUNDS = 15

_MANIFEST = """\
[package]
name = "caller"
edition = "2024"
[[bin]]
name = "caller"
path = "main.rs"
[workspace]
[dependencies]
"""
_CASES = """\
fn scratch_size(case: usize, b: &[Block]) -> usize {{
    match case {{
{sizes}
        _ => unreachable!(),
    }}
}}

fn launch(case: usize, stream: Handle, b: &[Block], scratch: Option<Block>) {{
    match case {{
{launches}
        _ => unreachable!(),
    }}
}}
"""
_LAUNCH = """\
        {number} => {{
            let stream = {crate}::Stream::from_raw(stream);
            let stream = scratch.map_or(stream, |(at, size)| stream.with_scratch({crate}::DeviceSlice::new(at, size)));
            unsafe {{ {crate}::{style}(stream, {arguments}) }}.unwrap()
        }}"""


def compile_crate(case, folder):
    values = case.values("", "meta")
    settings = {k: v for k, v in case.keywords(STYLE, values).items() if k.isupper() or k.startswith("num_")}
    flags = [f"-D{k}={v}" if k.isupper() else f"--{k.replace('_', '-')}={v}" for k, v in settings.items()]
    words = style_cases.FOLDER / f"{case.name}.rs", "-k", STYLE, "-DD=bf16", *flags, "--arch", "sm_90"
    subprocess.run(
        [sys.executable, "-m", "teenyc.tools", "compile", *words, "--rust-api", "-o", folder], check=True
    )


def rust_arguments(case):
    values, arguments = case.values("", "meta"), []
    for name, _, is_pointer, *_ in case.kernel(STYLE)._code.signature.params:
        if is_pointer:
            block = f"b[{list(case.arrays).index(name)}]"
            arguments.append(f"{case.name}::DeviceSlice::new({block}.0, {values[name].numel()})")
        else:
            arguments.append(str(values[name]))
    return ", ".join(arguments)


def build(folder):
    for name in WORK:
        compile_crate(next(case for case in CASES if case.name == name), folder)
    calls = [(number, case.name, rust_arguments(case)) for number, case in enumerate(CASES)]
    sizes = (f"        {n} => {crate}::{STYLE}_scratch_size({given}).unwrap()," for n, crate, given in calls)
    launches = (
        _LAUNCH.format(number=n, crate=crate, style=STYLE, arguments=given) for n, crate, given in calls
    )
    (folder / "cases.rs").write_text(_CASES.format(sizes="\n".join(sizes), launches="\n".join(launches)))
    (folder / "Cargo.toml").write_text(_MANIFEST + "".join(f'{n} = {{ path = "{n}" }}\n' for n in WORK))
    shutil.copy(Path(__file__).with_name("rust_caller.rs"), folder / "main.rs")
    with tempfile.TemporaryDirectory() as target:
        subprocess.run(
            ["cargo", "build", "--offline", "--release", "--target-dir", target], cwd=folder, check=True
        )
        shutil.copy(Path(target, "release", "caller"), folder)


class Caller:
    def __init__(self, program):
        self._process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, *words):
        print(*words, sep="\t", file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            sys.exit(f"the Rust program failed at `{words[0]}`")
        return float(answer)


def rows(number, case, kernel, caller, files):
    """One with the caller's scratch memory and, if it needs any, one with the crate's."""
    values = case.values("", "cuda")
    keywords, paths = case.keywords(STYLE, values), [files / name for name in case.arrays]
    expected, before = case.reference(*(values[name].double() for name in case.arrays)), values["y"].clone()
    for name, path in zip(case.arrays, paths, strict=True):
        values[name].view(torch.uint8).cpu().numpy().tofile(path)
    kernel(**keywords)
    result = values["y"].clone()
    if not relative_error(result, expected) <= 2e-2:
        raise AssertionError(f"the package's {case.name} is wrong")
    time_package, repeats = graph_timer(lambda: kernel(**keywords))
    for scratch in ("given", "taken"):
        before.view(torch.uint8).cpu().numpy().tofile(paths[-1])
        needed = caller.ask("load", number, scratch, *paths)
        theirs = torch.frombuffer(bytearray(paths[-1].read_bytes()), dtype=result.dtype).cuda()
        is_same = torch.equal(theirs, result.flatten())
        # Atomics have no order.
        if not is_same and not relative_error(theirs, result.flatten().double()) <= 1e-5:
            raise AssertionError(f"Rust's {case.name} is not the package's")
        caller.ask("capture", repeats)
        times = [(time_package(), caller.ask("time") / repeats) for _ in range(ROUNDS)]
        package, rust = map(statistics.median, zip(*times, strict=True))
        yield [
            f"`{case.name}` {'x'.join(map(str, case.sizes['']))}",
            f"{int(needed)}, {scratch}" if needed else "none",
            "same bits" if is_same else "agree",
            f"{package:.1f}",
            f"{rust / package:.3f}",
            f"{min(caller.ask('host') for _ in range(3)):.1f}",
        ]
        if not needed:
            return


def run(folder):
    caller = Caller(folder.absolute() / "caller")
    header = ["Work", "Scratch (bytes)", "Result", "Package (µs)", "Rust / package", "Rust's host time (µs)"]
    print(markdown_table(header, []))
    with tempfile.TemporaryDirectory() as files:
        for number, case in enumerate(CASES):
            kernel = getattr(imported(folder / case.name / "__init__.py", case.name), STYLE)
            for row in rows(number, case, kernel, caller, Path(files)):
                print(f"| {' | '.join(row)} |", flush=True)
        if caller.ask("contexts", *(Path(files, name) for name in CASES[-1].arrays)) != 3:
            sys.exit("a thread with a context of its own got another result")
    print("\nThree threads, each in a context of its own, got the same bits too.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=("build", "run"))
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    if args.action == "build" and not shutil.which("cargo"):
        parser.error("`build` needs cargo")
    if args.action == "run" and not (torch.cuda.is_available() and (args.folder / "caller").exists()):
        parser.error("`run` needs a GPU, and a folder that `build` has filled")
    {"build": build, "run": run}[args.action](args.folder)


if __name__ == "__main__":
    main()
