"""`teenyc compile --launches`."""

import json
import shlex
from pathlib import Path

import pytest

import teenyc as library
from tests.packages.opening import import_package
from tests.packages.test_recording import run_scale
from tests.tools.command import SCALE, contents, storing, succeed, teenyc, write

RECORDING = Path("launches.jsonl")
UNUSED = storing("VALUE", "unused", "const VALUE: i32")


@pytest.fixture
def ops(monkeypatch):
    """A file of which one kernel was launched once, at an odd size and offset."""
    monkeypatch.setenv("TEENYC_RECORD", str(RECORDING.absolute()))
    loaded = library.load(write("ops.rs", SCALE + UNUSED + storing(7)))
    run_scale(loaded.scale, 301, 1, BLOCK=256)
    return loaded


def planned(*words):
    """The instances that would be built, and the result."""
    result = teenyc("compile", *words, "--launches", RECORDING, "--emit", "ir")
    heads = [line[3:].split(", sm_")[0] for line in result.out.splitlines() if ", variant 1 of" in line]
    return heads, result


def edit_line(**changes):
    RECORDING.write_text(json.dumps(json.loads(RECORDING.read_text()) | changes) + "\n")


def ran(kernel):
    return kernel._variants()[-1].plan.steps


def test_the_package_runs_what_was_run_and_leaves_better_launches_to_the_ladder(ops, monkeypatch):
    run_scale(ops.scale, 301, 0, BLOCK=512, num_warps=2)
    result = succeed("compile", "ops.rs", "--launches", RECORDING, "--c-api")
    assert "left out of `ops.rs`, as not recorded: `unused`" in result.err
    package = import_package("build/ops")
    assert package.__all__ == ["scale", "fill"]
    assert succeed("inspect", "build/ops").out.count("variant 1, as recorded") == 2

    monkeypatch.setenv("TEENYC_RECORD", "again.jsonl")
    for launch in [(301, 1, {"BLOCK": 256}), (301, 0, {"BLOCK": 512, "num_warps": 2})]:
        fresh = library.load("ops.rs").scale
        for kernel in (package.scale, fresh):
            run_scale(kernel, *launch[:2], **launch[2])
        assert ran(package.scale) == ran(fresh)
    run_scale(package.scale, 2**17, 0, BLOCK=256)
    assert "align_accesses" in package.scale._variants()[-1].plan.passes

    # Its own command rebuilds it, from lines in any order.
    before, lines = contents("build/ops"), RECORDING.read_text().splitlines(keepends=True)
    RECORDING.write_text("".join(reversed(lines)))
    succeed(*shlex.split(json.loads(before["manifest.json"])["rebuild"])[1:])
    assert contents("build/ops") == before


def test_a_recording_of_a_package_rebuilds_it(monkeypatch):
    succeed("compile", write("ops.rs", SCALE), "-D", "BLOCK=256")
    monkeypatch.setenv("TEENYC_RECORD", str(RECORDING.absolute()))
    run_scale(import_package("build/ops").scale, 301, 1)
    heads, result = planned(write("renamed.rs", SCALE))
    assert (heads, result.err) == (["scale<D=f32, BLOCK=256>"], "")
    assert "n % 4 != 0" in result.out.splitlines()[1]


def test_callers_of_a_tuned_kernel_still_leave_out_its_consts(monkeypatch):
    monkeypatch.setenv("TEENYC_RECORD", str(RECORDING.absolute()))
    kernel = library.load(write("ops.rs", SCALE)).scale
    run_scale(kernel.tune(BLOCK=[64], key=["n"]), 100)
    run_scale(kernel.tune(BLOCK=[128], key=["n"]), 9000)
    succeed("compile", "ops.rs", "--launches", RECORDING)
    for n, block in [(90, 64), (8000, 128)]:
        packed = import_package("build/ops").scale
        run_scale(packed, n)
        assert f"i32[{block}]" in ran(packed)[0].ir


def test_defines_add_instances_and_k_narrows(ops):
    recorded = "scale<D=f32, BLOCK=256>"
    assert planned("ops.rs", "-D", "BLOCK=64,256", "-D", "VALUE=3")[0] == [
        recorded,
        "scale<D=f32, BLOCK=64>",
        "unused<VALUE=3>",
        "fill",
    ]
    assert planned("ops.rs", "-k", "scale", "--num-warps", 2)[0] == ["scale<D=f32, BLOCK=256, num_warps=2>"]
    assert "E0305" in planned("ops.rs", "-k", "scale", "-k", "unused")[1].err


def test_the_recorded_card_is_the_default(ops):
    edit_line(arch=80)
    assert ", sm_80, variant" in planned("ops.rs")[1].out
    assert ", sm_80, variant" not in planned("ops.rs", "--arch", "sm_90")[1].out


def test_launches_of_other_sources_are_left_out(ops):
    run_scale(library.load(write("other.rs", SCALE + "// other")).scale, 64, BLOCK=64)
    run_scale(library.loads(SCALE + "// a string").scale, 64, BLOCK=128)
    heads, result = planned("ops.rs", "-k", "scale")
    assert heads == ["scale<D=f32, BLOCK=256>"]
    assert "left out: 1 of `other.rs`, 1 of a string given to `loads`" in result.err
    assert planned("ops.rs", "other.rs", "-k", "scale")[0] == [*heads, "scale<D=f32, BLOCK=64>"]


def test_an_edited_source_is_planned_afresh(ops):
    write("ops.rs", SCALE.replace("const BLOCK: i32", "const BLOCK: i32, const NEW: i32 = 5"))
    heads, result = planned("ops.rs")
    assert heads == ["scale<D=f32, BLOCK=256, NEW=5>"]
    assert "has changed since it was recorded" in result.err


def test_other_options_are_pointed_out(ops):
    run_scale(library.load("ops.rs", deterministic=True).scale, 64, BLOCK=64)
    assert "recorded with `deterministic=True`" in planned("ops.rs")[1].err


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (SCALE.replace("n: i32,", "n: i32, m: i32,"), "parameters have changed"),
        (SCALE.replace("BLOCK", "WIDTH"), "takes no `BLOCK=256`"),
        (SCALE.replace("const BLOCK: i32", "const BLOCK: i32, const NEW: i32"), "no value for `NEW`"),
        (storing(1), "has no such kernel"),
    ],
    ids=range(4),
)
def test_a_launch_that_no_longer_fits_says_why(ops, text, reason):
    result = teenyc("compile", write("ops.rs", text), "--launches", RECORDING)
    assert result.status == 1
    assert reason in result.err
    assert "no launch in `launches.jsonl` fits" in result.err
    assert not Path("build").exists()


def test_line_ends_and_a_torn_line_cost_nothing(ops):
    line, clean = RECORDING.read_bytes().strip(), planned("ops.rs")[1]
    RECORDING.write_bytes(b"\xef\xbb\xbf" + line + b"\r\n\r\n" + line + b"\r\n" + line[:70])
    result = planned("ops.rs")[1]
    assert (result.status, result.out) == (0, clean.out)
    assert "line 4 of `launches.jsonl` is cut short" in result.err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"format_version": 2}, "has format version 2, and this teenyc reads up to 1"),
        ({"format_version": "1"}, "has no `format_version`"),
        ({"bindings": [256]}, "`bindings` is missing, or of the wrong type"),
        ({"leaves": {"arg": {"n": 1.5}}}, "`n` is missing, or of the wrong type"),
        ({"leaves": {"device": {"sms": 132}}}, "`grid.x` is missing or out of range"),
        ({"num_warps": 3}, "out of range"),
        (b"", "it is empty"),
        (b"[" * 100_000, "line 1 of `launches.jsonl` is not a recorded launch"),
        (bytes(range(255, 0, -1)), "it is not JSON"),
        (17 << 20, "larger than the limit of 16 MiB"),
        (None, "cannot read `launches.jsonl`"),
    ],
    ids=range(11),
)
def test_a_bad_recording_is_refused(ops, damage, message):
    if isinstance(damage, dict):
        edit_line(**damage)
    else:
        RECORDING.unlink() if damage is None else RECORDING.write_bytes(bytes(damage))
    result = teenyc("compile", "ops.rs", "--launches", RECORDING)
    assert (result.status, message in result.err, Path("build").exists()) == (1, True, False), result.err
