"""`--disable`, and `#[launch(disable = [..])]` under the commands."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import teenyc as library
from tests.api.test_disable import disabling
from tests.packages.opening import import_package
from tests.packages.test_recording import run_scale
from tests.tools.command import SCALE, contents, succeed, teenyc, write
from tests.tools.test_teenygrad import MATMUL_INPUT, words


def dumped_passes(*more):
    succeed("compile", "k.rs", "-D", "BLOCK=256", "--emit", "ir", "--dump-dir", "dumps", *more)
    return {path.stem.partition("-")[2] for path in Path("dumps/k/scale/sm_90.1").iterdir()}


def test_the_flags_and_the_attribute_add_up():
    write("k.rs", SCALE)
    every = dumped_passes("--arch", "sm_90")
    write("k.rs", disabling('["merge_programs"]'))
    left = dumped_passes("--arch", "sm_90", "--disable", "persist, split-loops", "--disable=fuse_sums")
    assert every - left == {"merge_programs", "persist", "split_loops", "fuse_sums"}


def test_a_package_says_what_is_disabled_and_its_command_rebuilds_it():
    write("k.rs", disabling('["merge_programs"]'))
    succeed("compile", "k.rs", "-D", "BLOCK=256", "--disable", "persist,align_accesses")
    line = "disabled passes: align_accesses, merge_programs, persist\n"
    assert line in succeed("inspect", "build/k").out

    scale = import_package("build/k").scale
    x, y = run_scale(scale, 300, BLOCK=256)
    assert line in library.explain(scale[2], x, y, 300, np.float32(2))

    before = contents("build/k")
    manifest = json.loads(before["manifest.json"])
    (kernel,) = manifest["kernels"]
    assert "disable" not in kernel["signature"]  # An older teenyc could not open it.
    ladders = kernel["instances"][0]["targets"].values()
    fired = {name for ladder in ladders for variant in ladder for name in variant["plan"]["passes"]}
    assert not fired & {"merge_programs", "align_accesses"}
    succeed(*shlex.split(manifest["rebuild"])[1:])
    assert contents("build/k") == before


def test_a_recording_says_when_the_command_disables_other_passes(monkeypatch):
    monkeypatch.setenv("TEENYC_RECORD", str(Path("launches.jsonl").absolute()))
    loaded = library.load(write("k.rs", disabling("[fuse_sums]")), disable=["split_loops", "persist"])
    run_scale(loaded.scale, 300, BLOCK=64)
    command = "compile", "k.rs", "--launches", "launches.jsonl", "--emit", "ir"
    said = succeed(*command).err
    assert "was recorded with `disable='persist,split_loops'`" in said
    assert "`--disable` sets that" in said
    assert "warning" not in succeed(*command, "--disable", "split_loops,persist").err


@pytest.mark.parametrize("command", ["compile", "report"])
@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--disable persist,split_lops", 2, "no pass named `split_lops`; did you mean `split_loops`?"),
        ("--disable pad_dots", 2, "`pad_dots` cannot be disabled, since correctness needs it"),
        ("--disable ,", 2, "expected the name of a pass"),
        ("--disable choose_tma --descriptors strict", 1, "[E0508]: `choose_tma` cannot be disabled while"),
        ("--flatten-loops always", 1, "the `#[launch]` of `scale` disables it"),
    ],
)
def test_a_pass_that_cannot_be_disabled_is_refused(command, flags, status, message):
    result = teenyc(command, write("k.rs", disabling("[flatten_loops]")), "-D", "BLOCK=64", *flags.split())
    assert (result.status, message in result.err) == (status, True), result.err
    assert [path.name for path in Path().iterdir()] == ["k.rs"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ('"presist"', "[E0502]: there is no pass named `presist`"),
        ("presist", "did you mean `persist`?"),
        ('"order_memory"', "[E0508]: `order_memory` cannot be disabled, since correctness needs it"),
        ("3", "[E0106]: expected the name of a pass"),
        ("a::persist", "[E0106]: expected the name of a pass"),
    ],
)
def test_check_points_at_a_bad_name_in_the_attribute(name, message):
    result = teenyc("check", write("k.rs", disabling(f"[fuse_sums, {name}]")))
    assert (result.status, message in result.err) == (1, True), result.err
    assert "k.rs:3:32" in result.err
    assert f" {'^' * len(name)}\n" in result.err


def test_teenygrad_s_call_honours_the_attribute():
    def uses_tma(attribute):
        text = MATMUL_INPUT.replace("pub fn matmul_bias", f"{attribute} pub fn matmul_bias")
        succeed(*words(text, "-Ctarget-cpu=sm_90"))
        return "cp.async.bulk.tensor" in Path("k_1f.o.tmp.77").read_text()

    assert uses_tma("#[launch(disable = [schedule_formulas])]")
    assert not uses_tma('#[cfg_attr(teenyc, launch(disable = ["schedule_formulas", "choose_tma"]))]')
