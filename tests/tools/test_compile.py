import errno
import json
import os
import pty
import re
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from teenyc.backend.triton import compiler
from teenyc.ir.diagnostics import Source
from teenyc.ir.text import parse_functions
from tests.packages.opening import import_package
from tests.tools.command import BROKEN, COMMAND, MATMUL, SCALE, contents, storing, succeed, teenyc, write


def stored_by(folder, kernel="fill"):
    y = np.zeros(1, np.int32)
    getattr(import_package(folder), kernel)[1](y)
    return y[0]


def test_a_folder_goes_on_past_failures_and_keeps_files_of_one_stem_apart():
    write("src/a/ops.rs", storing(1))
    write("src/b/ops.rs", storing(2))
    write("src/bad.rs", storing(3) + BROKEN)
    write("src/my-ops.rs", storing(4))
    write("src/my_ops.rs", storing(5))
    write("src/unclosed.rs", "/*")
    status, out, err = teenyc("compile", "src", "-j2", "--arch", "sm_90")
    assert status == 1
    assert "src/bad.rs:7:13" in err
    assert "src/unclosed.rs:1:1" in err
    assert "compiled 5 of 6 kernels for sm_90, and wrote 4 packages" in out
    assert {name: stored_by(f"build/{name}") for name in os.listdir("build")} == {
        "a_ops": 1,
        "b_ops": 2,
        "my_ops_": 4,
        "my_ops": 5,
    }


def test_a_name_from_the_standard_library_gets_a_warning():
    assert "`import math` clashes" in succeed("compile", write("math.rs", storing(1))).err


def test_a_failed_compile_leaves_the_package_as_it_was(monkeypatch):
    succeed("compile", write("k.rs", storing(1)))
    before = contents("build/k")
    status, out, _ = teenyc("compile", write("k.rs", storing(2) + BROKEN))
    assert status == 1
    assert "build/k is unchanged" in out

    def disk_is_full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fails_for_the_new_folder(path, target, rename=Path.rename):
        return disk_is_full(path, b"") if path.name == "new" else rename(path, target)

    for method, failing in (("write_bytes", disk_is_full), ("rename", fails_for_the_new_folder)):
        with monkeypatch.context() as patch:
            patch.setattr(Path, method, failing)
            status, _, err = teenyc("compile", write("k.rs", storing(2)))
        assert status == 1
        assert "cannot write `build/k`: No space left" in err
    assert contents("build/k") == before
    assert os.listdir("build") == ["k"]


def test_a_rebuild_drops_our_stale_files_and_keeps_the_users():
    succeed("compile", write("k.rs", storing(1, "old")), "--c-api")
    write("build/k/notes/mine.txt", "mine")
    write("build/k/main.c", "int main;")
    write("build/k/manifest.json", "damaged")
    succeed("compile", write("k.rs", storing(2)))
    assert stored_by("build/k") == 2
    assert not [name for name in os.listdir("build/k") if name.startswith(("old", "k."))]
    assert Path("build/k/notes/mine.txt").read_text() == "mine"
    assert Path("build/k/main.c").read_text() == "int main;"


@pytest.mark.parametrize("theirs", ["build/k/__init__.py", "build/k/manifest.json", "build/k", "build"])
def test_what_is_not_a_package_is_never_replaced(theirs):
    write(theirs, "theirs")
    status, _, err = teenyc("compile", write("k.rs", storing(1)))
    assert status == 1
    assert "E0005" in err
    assert Path(theirs).read_text() == "theirs"


def test_a_worker_that_is_killed_is_one_kernels_diagnostic(monkeypatch):
    def crash_on_one(function, *args, real=compiler.compile_function, **keywords):
        if function.name == "doomed":
            os.kill(os.getpid(), signal.SIGKILL)
        return real(function, *args, **keywords)

    monkeypatch.setattr(compiler, "compile_function", crash_on_one)
    status, _, err = teenyc("compile", write("a.rs", storing(1, "doomed")), write("b.rs", storing(2)), "-j1")
    assert status == 1
    assert "the backend crashed on `doomed`" in err
    assert "a.rs:2:4" in err
    assert os.listdir("build") == ["b"]


@pytest.mark.parametrize(
    ("phase", "expected"),
    [
        ("ttir", "tt.func"),
        ("ttgir", "#ttg.blocked"),
        ("llir", "define "),
        ("ptx", ".entry"),
        ("sass", "EXIT"),
    ],
)
def test_emit_prints_a_phase_under_its_guard(phase, expected):
    out = succeed("compile", write("k.rs", storing(1)), "--emit", phase).out
    assert re.match(r"(//|;) fill, sm_\d+, variant 1 of \d\n(//|;) guard: ", out)
    assert expected in out
    assert not Path("build").exists()


def test_emitted_ir_has_every_variant_and_parses_back():
    out = succeed(
        "compile", write("k.rs", SCALE), "-D", "BLOCK=64", "--emit", "ir", "--arch", "sm_80,sm_90"
    ).out
    guards = re.findall(r"// guard: (.*)", out)
    assert "address(x) % 16 == 0" in guards[0]
    assert guards.count("always") == 2
    assert len(parse_functions(out, Source("out", "out", out))) == len(guards)
    assert "scale" in succeed("compile", "k.rs", "--emit", "ast").out


@pytest.mark.parametrize(("flag", "uses_tma"), [("auto", True), ("pointers", False)])
def test_options_reach_the_passes(flag, uses_tma):
    flags = "--emit", "ir", "--arch", "sm_90", "-O0", "--remarks"
    _, out, err = succeed("compile", MATMUL, "--descriptors", flag, *flags)
    assert ("desc<f32>" in out) == uses_tma
    assert ("the descriptor over `a` uses TMA" in err) == uses_tma
    assert "matmul.rs:28:19" in err


def test_dumps_are_numbered_and_replace_those_of_the_last_run():
    folder = Path("dumps/k/fill/sm_90.1")
    write(folder / "99-gone.ir", "")
    write(folder / "notes.txt", "")
    succeed("compile", write("k.rs", storing(1)), "--dump-dir", "dumps", "--arch", "sm_90")
    *names, notes = sorted(os.listdir(folder))
    assert notes == "notes.txt"
    assert [int(name[:2]) for name in names] == list(range(len(names)))
    phases = [name[3:] for name in names]
    assert phases[:2] == ["source.ast", "frontend.ir"]
    assert "lower_descriptors.ir" in phases
    assert [Path(name).suffix for name in phases[-5:]] == [".ttir", ".ttgir", ".llir", ".ptx", ".sass"]


def test_json_is_all_that_an_editor_gets():
    status, out, err = teenyc("compile", write("k.rs", BROKEN + SCALE), "--message-format", "json")
    assert (status, out) == (1, "")
    assert [json.loads(line)["code"]["code"] for line in err.splitlines()] == ["E0201", "E0305"]


def test_colour_and_progress_are_for_terminals():
    assert "\x1b" not in teenyc("compile", write("k.rs", BROKEN)).err
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    subprocess.run([*COMMAND, "compile", "k.rs"], stderr=theirs, stdout=subprocess.DEVNULL, env=environment)
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    os.close(theirs)
    assert "0/1 broken" in shown
    assert "\x1b[1;31merror[E0201]" in shown


def test_a_closed_pipe_ends_it_quietly():
    words = [*COMMAND, "compile", write("k.rs", storing(1)), "--emit", "ir"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_ctrl_c_ends_it_quietly_and_leaves_nothing(tmp_path):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    process = subprocess.Popen(
        [*COMMAND, "compile", MATMUL, "-D", "TILE*=32,64", "-O0", "-j2"],
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(temporary)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    )
    with process:
        while process.poll() is None and len(list(temporary.glob("*/*"))) < 2:
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGINT)
        assert process.stderr.read() == b""
    assert process.returncode == 130
    assert not list(temporary.iterdir())
    assert not Path("build").exists()
