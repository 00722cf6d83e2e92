"""`check`, `opt`, `inspect` and `cache`."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import teenyc as package
from teenyc.ir.render import render_json
from teenyc.passes.pipeline import PASSES
from tests.tools.command import BROKEN, MATMUL, SCALE, run_program, storing, succeed, teenyc, write

RACING = """\
#[kernel]
fn smooth<T: Triton, const BLOCK: i32>(x: T::Pointer<f32>, n: i32) {
    let mut total = T::zeros::<f32>(&[BLOCK]);
    for k in 0..n {
        total = total + T::load(x.add_offsets(T::arange(0, BLOCK) + k * BLOCK));
    }
    T::store(x.add_offsets(T::arange(0, BLOCK) + T::program_id(Axis::X) * BLOCK), total);
}
"""
NEST = """\
#[kernel]
fn nest<T: Triton>(y: T::Pointer<i32>, n: i32) {
    for i in 0..4 {
        for j in 0..8 {
            T::store(y.add_offsets(T::arange(0, 1) + i * 8 + j), T::full::<i32>(&[1], n));
        }
    }
}
"""
ATOMIC = "#[kernel]\nfn count<T: Triton, D: Num>(y: T::Pointer<D>) {\n    T::atomic_max(y, D::ONE);\n}\n"


def test_version():
    assert succeed("--version").out == f"teenyc {package.__version__}\n"


def test_check_says_which_consts_it_lacked():
    assert "depend on `BLOCK` are not checked" in succeed("check", write("k.rs", SCALE)).err
    assert succeed("check", "k.rs", "-D", "BLOCK=32").err == ""
    status, _, err = teenyc("check", "k.rs", "-D", "BLOCK=32,0")
    assert status == 1
    assert "E0402" in err


def test_check_refuses_an_op_that_no_gpu_has_and_the_cpu_still_runs_it():
    assert succeed("check", write("k.rs", ATOMIC), "-D", "D=i32,f64").err == ""
    status, _, err = teenyc("check", "k.rs", "-D", "D=i8,u8")
    assert status == 1
    assert re.findall(r"E0504.* for (\w+)\n --> (.*)", err) == [("i8", "k.rs:3:5"), ("u8", "k.rs:3:5")]
    y = np.zeros(1, np.int8)
    package.load("k.rs").count[1](y)
    assert y.tolist() == [1]


def test_check_warns_of_what_is_left_out_and_fails_where_it_is_compiled():
    source = write(
        "k.rs", "#[lauch(grid = [1])]\n" + storing("if ON { wrong } else { 1 }", generics="const ON: bool")
    )
    assert re.findall(r"\w+\[\w+\]", succeed("check", source, "-D", "ON=false").err) == [
        "warning[W0005]",
        "warning[W0006]",
    ]
    assert teenyc("check", source, "-D", "ON=false,true").status == 1


AMISS = "#[lauch(grid = [1])]\n" + storing("if false { wrong } else { 1 }")


def test_compile_gives_the_frontends_warnings():
    err = succeed("compile", write("k.rs", AMISS), "--emit", "ir").err
    assert re.findall(r"\w+\[\w+\]", err) == ["warning[W0005]", "warning[W0006]"]


def test_a_misspelt_kernel_is_noticed_in_a_folder():
    write("src/good.rs", storing(1))
    write("src/bad.rs", storing(1).replace("kernel", "kernal"))
    assert "did you mean `kernel`?" in succeed("check", "src").err


def test_load_gives_the_frontends_warnings_and_keeps_them_in_the_cache():
    script = "import sys, numpy, teenyc; teenyc.load('k.rs').fill[1](numpy.zeros(1, 'i4'))"
    write("k.rs", AMISS)
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
        assert re.findall(r"warning\[(\w+)\]", done.stderr) == ["W0005", "W0006"]
    script = "import sys, teenyc; teenyc.load('k.rs'); assert 'lark' not in sys.modules"
    assert (
        "W0005"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    )


@pytest.mark.filterwarnings("ignore:.*W0005")
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "bom"])
@pytest.mark.parametrize("end", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_json_offsets_count_the_files_own_bytes(mark, end):
    texts = {
        "k.rs": "/* é */ #[lauch] #[kernel]\n// 界 🦀\r\nfn k<T: Triton>(out: T::Pointer<i32>) {\n"
        "\t/* Σ */ T::store(oot, 1);\n\tutil::f();\n}\nmod util;\n",
        "util.rs": "// ü\n\npub fn f() {\n\tlet é: i32 = (1,\n\t\t2);\n}",
    }
    for name, text in texts.items():
        Path(name).write_bytes((mark + text.replace("\n", end).replace("\r\r", "\r")).encode())

    def marked(span):
        return Path(span["file_name"]).read_bytes()[span["byte_start"] : span["byte_end"]].decode()

    found = [
        json.loads(line) for line in teenyc("check", "k.rs", "--message-format", "json").err.splitlines()
    ]
    assert [list(map(marked, each["spans"])) for each in found] == [
        ["lauch"],
        ["oot"],
        [f"(1,{end}\t\t2)", "i32", "util::f()"],
    ]
    offers = [span for each in found for child in each["children"] for span in child["spans"]]
    assert [(marked(span), span["suggested_replacement"]) for span in offers] == [
        ("lauch", "launch"),
        ("oot", "out"),
    ]

    with pytest.raises(package.CompileError) as raised:
        package.load("k.rs").k[1](np.zeros(1, np.int32))
    assert marked(json.loads(render_json(raised.value.diagnostics[0]))["spans"][0]) == "oot"


def test_check_reports_each_kernel_once():
    source = write("k.rs", BROKEN + storing("other", generics="const N: i32"))
    status, out, err = teenyc("check", source, "-D", "N=1,2,3")
    assert status == 1
    assert re.findall(r"k\.rs:\d+", err) == ["k.rs:3", "k.rs:7"]
    assert "2 errors" in out


@pytest.mark.parametrize("words", ["check", "check -D BLOCK=8", "compile -D BLOCK=8 --emit ir"])
def test_a_race_is_a_warning(words):
    assert succeed(*words.split(), write("k.rs", RACING)).err.count("warning[W0001]") == 1


def test_check_imports_no_backend():
    script = (
        "import sys; from teenyc.tools.main import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    )
    modules = run_program(sys.executable, "-c", script, "check", MATMUL).split()
    assert "lark" in modules
    assert not {"triton", "numpy", "teenyc.backend"} & set(modules)


def frontend_ir(source):
    succeed("compile", source, "--emit", "ir", "--dump-dir", "dumps", "-O0")
    return next(Path("dumps").rglob("*-frontend.ir"))


def test_opt_runs_the_named_passes_and_reads_its_own_output():
    before = frontend_ir(write("k.rs", NEST))
    assert succeed("opt", before).out == before.read_text()
    _, out, err = succeed("opt", before, "--passes", "count_loops, flatten-loops", "--remarks")
    assert (before.read_text().count(" for "), out.count(" for ")) == (2, 1)
    assert "k.rs:3" in err
    assert succeed("opt", write("after.ir", out)).out == out


def test_opt_assumes_facts_only_when_told_and_then_shows_them():
    before = frontend_ir(MATMUL)
    assert "tma_descriptor" not in succeed("opt", before, "--passes", "choose_tma").out
    out = succeed("opt", before, "--passes", "choose_tma", "--assume").out
    assert re.match(r"// guard: .*address\(a\) % 16 == 0", out)
    assert succeed("opt", write("after.ir", out)).out.count("tma_descriptor") == 3


def test_opt_takes_any_pass_by_itself():
    before = frontend_ir(MATMUL)
    for name in PASSES:
        for flags in ((), ("--assume",)):
            out = succeed("opt", before, "--passes", name, *flags).out
            assert "dot" in succeed("opt", write("after.ir", out)).out


@pytest.mark.parametrize(
    ("text", "passes", "expected"),
    [
        ("teenyc-ir 1\nkernel k() {\n  frobnicate\n}\n", "", "bad.ir:3:3"),
        ("", "", "expected the header"),
        ("teenyc-ir 1\nkernel k() {\n}\n", "flaten_loops", "the passes are differentiate, select_branches"),
    ],
)
def test_opt_refuses_bad_input(text, passes, expected):
    status, out, err = teenyc("opt", write("bad.ir", text), "--passes", passes)
    assert (status, out) == (1, "")
    assert expected in err


def test_inspect_lists_variants_and_finds_damage():
    succeed("compile", write("k.rs", SCALE), "-D", "BLOCK=256", "--num-warps", "2", "--arch", "sm_86")
    out = succeed("inspect", "build").out
    assert out == succeed("inspect", "build/k").out
    for expected in ("kernel scale(x: *D", "BLOCK=256", "sm_86 variant 2", "ptx variant 1", "guard: always"):
        assert expected in out
    assert re.search(r"\d+ registers, 0 spilled bytes, 0 bytes of shared memory, 2 warps", out)
    next(Path("build/k").glob("*.cubin")).write_bytes(b"")
    status, _, err = teenyc("inspect", "build")
    assert status == 1
    assert "E0506" in err
    assert "holds no package" in teenyc("inspect", ".").err
    assert "is not a folder" in teenyc("inspect", "k.rs").err


def test_cache_clear_removes_only_our_entries(monkeypatch, tmp_path):
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path))
    package.load(write("teenygrad.rs", SCALE))
    assert not re.search(r"holds: +0 files", succeed("cache", "info").out)
    succeed("cache", "clear")
    assert re.search(r"holds: +0 files", succeed("cache", "info").out)
    assert os.path.exists("teenygrad.rs")
    monkeypatch.setenv("TEENYC_CACHE_LIMIT_MB", "lots")
    assert "must be a number" in teenyc("cache", "info").err
