"""Runs the command, and has the small kernels that its tests share."""

import contextlib
import io
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from teenyc.tools.main import main

ROOT = Path(__file__).parents[2]
MATMUL = ROOT / "examples" / "matmul.rs"
COMMAND = [sys.executable, "-m", "teenyc.tools"]

SCALE = """\
/// Multiplies by `factor`.
#[kernel]
fn scale<T: Triton, D: Float, const BLOCK: i32>(x: T::Pointer<D>, y: T::Pointer<D>, n: i32, factor: D) {
    let i = T::arange(0, BLOCK) + T::program_id(Axis::X) * BLOCK;
    let value = T::load(x.add_offsets(i), Some(i.lt(n)));
    T::store(y.add_offsets(i), value * factor, Some(i.lt(n)));
}
"""
BROKEN = "#[kernel]\nfn broken<T: Triton>(y: T::Pointer<i32>) {\n    let a = missing;\n}\n"


def storing(value, name="fill", generics=""):
    """A kernel that writes one i32."""
    return (
        f"#[kernel]\nfn {name}<T: Triton, {generics}>(y: T::Pointer<i32>) {{\n"
        f"    T::store(y.add_offsets(T::arange(0, 1)), T::full::<i32>(&[1], {value}));\n}}\n"
    )


class Result(NamedTuple):
    status: int
    out: str
    err: str


def teenyc(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
    assert "internal error" not in err.getvalue(), err.getvalue()
    return Result(status, out.getvalue(), err.getvalue())


def succeed(*words):
    result = teenyc(*words)
    assert result.status == 0, result.err
    return result


def run_program(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}
