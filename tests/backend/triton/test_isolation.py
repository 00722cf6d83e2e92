"""Whatever Triton, ptxas or the disk do, the caller gets a result or an error that names the cause."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import teenyc
from teenyc.backend.triton import compiler, ptxas, server
from teenyc.backend.triton.bindings import get_ptxas
from teenyc.backend.triton.pass_list import Way
from teenyc.driver import Job
from teenyc.frontend.module import read_module
from teenyc.ir.codes import Code
from teenyc.passes.shared.facts import assume_nothing
from tests.backend.triton.harness import compiled
from tests.passes.harness import function_of, source

SCALE = source("x: *f32", "let at = x + T::arange(0, 128); T::store(at, T::load(at) * 2.0);")


class Trap:
    """A request that makes a call as Triton's process reads it."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def spring(monkeypatch, trap, when=lambda request: True):
    """Gives the list of the requests that are made."""
    requests, ask = [], server.ask

    def trapped(request, seconds):
        requests.append(request)
        return ask(trap if when(request) else request, seconds)

    monkeypatch.setattr(server, "ask", trapped)
    return requests


@pytest.mark.parametrize(
    ("trap", "cause"),
    [
        (Trap(os.abort), "Aborted"),
        (Trap(ctypes.string_at, 8), "Segmentation fault"),
        (Trap(signal.raise_signal, signal.SIGKILL), "its process was killed"),
    ],
    ids=["abort", "wild pointer", "killed"],
)
def test_a_death_in_triton_is_a_compile_error(monkeypatch, trap, cause):
    spring(monkeypatch, trap)
    with pytest.raises(teenyc.CompileError, match=rf"(?s)E0505.*could not compile `k`.*{cause}"):
        compiled(SCALE)
    monkeypatch.undo()
    assert not compiled(SCALE).warnings


def test_a_hang_in_triton_is_a_compile_error_after_one_more_attempt(monkeypatch):
    monkeypatch.setenv("TEENYC_COMPILE_TIMEOUT", "1")
    requests = spring(monkeypatch, Trap(time.sleep, 1000))
    with pytest.raises(
        teenyc.CompileError, match="not finished after 1 s, a limit that TEENYC_COMPILE_TIMEOUT"
    ):
        compiled(SCALE)
    assert len(requests) == 2


def test_a_time_limit_must_be_a_number(monkeypatch):
    monkeypatch.setenv("TEENYC_COMPILE_TIMEOUT", "soon")
    with pytest.raises(teenyc.TeenycError, match="whole number of seconds, not 'soon'"):
        compiled(SCALE)


@pytest.mark.sweep(6)
@pytest.mark.parametrize("arch", [80, 90, 100])
@pytest.mark.parametrize("way", [way for way in Way if way > Way.USUAL], ids=str)
def test_each_plainer_way_compiles_a_matmul_and_says_so(monkeypatch, way, arch):
    spring(monkeypatch, Trap(os.abort), lambda request: request.settings.way < way)
    function = read_module(Path(__file__).parents[3] / "examples/matmul.rs").instantiate(
        "matmul_bias", {"D": "f16"}
    )
    result = Job(function, arch=arch, as_ptx=True).compile(assume_nothing)
    (warning,), ptx = result.warnings, result.variant.binaries[0].image.decode()
    assert f"so it is compiled {way}" in warning.message
    assert ("wgmma" in ptx or "tcgen05" in ptx) == (arch >= 90 and way < Way.WITHOUT_ASYNCHRONOUS_PRODUCTS)
    assert ("mma" in ptx) == (way < Way.WITHOUT_TENSOR_CORES)


def test_dropping_the_optimiser_is_a_warning_that_gives_the_cause(monkeypatch):
    def is_optimised(request):
        return any(op.attrs.get("sem") == "relaxed" for op in request.function.walk())

    spring(monkeypatch, Trap(os.abort), is_optimised)
    (warning,) = compiled(source("x: *f32", "T::atomic_add(x, 1.0);")).warnings
    assert warning.code is Code.OPTIMISER_DROPPED
    assert "Aborted" in warning.notes[1]


def with_ptxas(monkeypatch, tmp_path, script):
    real, fake = get_ptxas(90).path, tmp_path / "ptxas"
    fake.write_text(
        f'#!/bin/sh\nreal() {{ "{real}" "$@"; }}\n[ "$1" = --version ] && real "$@" && exit\n{script}\n'
    )
    fake.chmod(0o755)
    for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH"):
        monkeypatch.setenv(name, str(fake))


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("kill -SEGV $$", "status -11"),
        ('real "$@" 2>/dev/null; truncate -s -8 kernel.cubin', "no whole cubin"),
    ],
    ids=["crash", "short cubin"],
)
def test_a_failure_of_ptxas_is_a_compile_error(monkeypatch, tmp_path, script, cause):
    with_ptxas(monkeypatch, tmp_path, script)
    with pytest.raises(teenyc.CompileError, match=rf"(?s)ptxas could not compile `k`.*{cause}"):
        compiled(SCALE)


def test_a_hang_in_ptxas_is_a_compile_error(monkeypatch, tmp_path):
    with_ptxas(monkeypatch, tmp_path, "exec sleep 1000")
    monkeypatch.setattr(ptxas, "assemble", lambda *args, real=ptxas.assemble: real(*args[:-1], 0.2))
    with pytest.raises(compiler.BackendHung, match="ptxas could not compile"):
        compiled(SCALE)


def command(folder, *words, **keywords):
    return subprocess.run(
        [sys.executable, "-B", "-m", "teenyc.tools", "compile", "--arch", "sm_90", *words],
        cwd=folder, capture_output=True, text=True, errors="replace", **keywords,
    )  # fmt: skip


@pytest.mark.parametrize("room", [512, 4096], ids=["for the PTX", "for the cubin"])
def test_a_full_disk_is_no_failure_of_the_compiler(tmp_path, room):
    (tmp_path / "k.rs").write_text(SCALE)
    done = command(
        tmp_path, "k.rs", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    )
    assert done.returncode == 1
    assert "error[E0006]: cannot write the compiler's temporary files: File too large" in done.stderr
    assert "E0505" not in done.stderr
    assert not (tmp_path / "build" / "k").exists()


@pytest.mark.parametrize(
    "name", [b'the "fast" one', b"caf\xe9", b"back\\slash", b"two\nlines", "größe {".encode()]
)
def test_a_file_may_have_any_name(tmp_path, name):
    path = tmp_path / os.fsdecode(name + b".rs")
    path.write_text(
        source("x: *f32", 'T::device_assert(T::sum(T::load(x + T::arange(0, 64))) > 0.0, "%1 {");')
    )
    result = Job(read_module(path).instantiate("k", {})).compile(assume_nothing)
    assert not result.warnings
    assert result.variant.binaries[0].image.startswith(b"\x7fELF")


def test_a_server_that_has_died_is_replaced():
    parent = server.ask(Trap(eval, "exec('raise ValueError(__import__(\"os\").getppid())')"), 60).log
    os.kill(pid := int(parent.split()[-1]), signal.SIGKILL)
    os.waitpid(pid, 0)
    assert not compiled(SCALE).warnings


def test_threads_compile_side_by_side():
    def image(factor):
        job = Job(function_of(SCALE.replace("2.0", f"{factor}.0")), as_ptx=True)
        return job.compile(assume_nothing).variant.binaries[0].image

    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(image, [3, 5, 3, 7]))
    assert [b"0f40400000" in each for each in images] == [True, False, True, False]


def test_a_long_chain_of_ops_reaches_triton():
    body = "let mut v = T::load(x);" + "v = v * v + 1;" * 1000 + "T::store(x, v);"
    assert Job(function_of(source("x: *i32", body)), as_ptx=True).compile(assume_nothing).warnings == ()


def test_the_caller_never_imports_triton_and_leaves_no_process(tmp_path):
    (tmp_path / "json.py").write_text("raise ImportError")
    script = f"""
import socket, sys
socket.setdefaulttimeout(1e-4)
from teenyc.driver import Job
from teenyc.frontend.module import parse_module
Job(parse_module({SCALE!r}).instantiate("k", {{}})).compile(lambda kind, condition: False)
assert "triton" not in sys.modules
import os, pathlib
print(pathlib.Path(f"/proc/self/task/{{os.getpid()}}/children").read_text())
"""
    done = subprocess.run(
        [sys.executable, "-P", "-W", "error", "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    state = Path(f"/proc/{int(done.stdout)}/cmdline")
    for _ in range(600):
        if not state.exists() or not state.read_bytes():
            return
        time.sleep(0.05)
    pytest.fail("Triton's server is still running")


def test_only_the_complaint_is_kept_of_what_triton_prints(monkeypatch, capfd):
    printed = (
        b"python: /src/Scan.cpp:7: void scan(): Assertion `layout' failed.\n" + b"  %0 = noise\n" * 50_000
    )
    spring(
        monkeypatch,
        Trap(exec, f"import os, sys; sys.stderr.buffer.write({printed!r}); sys.stderr.flush(); os._exit(1)"),
    )
    with pytest.raises(teenyc.CompileError) as caught:
        compiled(SCALE)
    assert caught.value.diagnostics[0].notes == ("Scan.cpp:7: Assertion `layout' failed.",)
    assert capfd.readouterr().err == ""
