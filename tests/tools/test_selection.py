"""Paths, `-k` and `-D`."""

import re
from pathlib import Path

import pytest

from tests.tools.command import BROKEN, SCALE, storing, succeed, teenyc, write

CONSTS = storing(
    1, generics="D: Float, const BLOCK_M: i32, const BLOCK_N: i32, const TINY: u8 = 7, const FLAG: bool"
)


def instances(*defines):
    flags = [word for define in defines for word in ("-D", define)]
    printed = succeed("compile", write("k.rs", CONSTS), "--emit", "ir", "-j1", *flags).out
    return re.findall(r"// fill<(.*)>, sm_\d+, variant 1 ", printed)


@pytest.mark.parametrize(
    ("defines", "expected"),
    [
        (["*=32", "*=true"], "D=f32, BLOCK_M=32, BLOCK_N=32, TINY=32, FLAG=true"),
        (["*=256", "*=false", "*=bf16"], "D=bf16, BLOCK_M=256, BLOCK_N=256, TINY=7, FLAG=false"),
        (["BLOCK_N=8", "BLOCK*=0x10", "*=4", "FLAG=true"], "D=f32, BLOCK_M=16, BLOCK_N=8, TINY=4, FLAG=true"),
        (["BLOCK*=2", "BLOCK*=-3", "FLAG=true", "*=i32"], "D=f32, BLOCK_M=-3, BLOCK_N=-3, TINY=7, FLAG=true"),
    ],
)
def test_names_beat_patterns_and_patterns_touch_what_fits(defines, expected):
    assert instances(*defines) == [expected]


def test_lists_give_each_combination_once():
    assert instances("BLOCK_M=1,2,1", "BLOCK_N=3", "FLAG=true, false") == [
        f"D=f32, BLOCK_M={m}, BLOCK_N=3, TINY=7, FLAG={flag}" for m in (1, 2) for flag in ("true", "false")
    ]


@pytest.mark.parametrize("command", ["check", "compile"])
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["-D", "BLOK_M=2"], "did you mean `BLOCK_M`?"),
        (["-D", "D=fp16"], "did you mean `f16`?"),
        (["-D", "D=i32"], "`D` cannot be i32"),
        (["-D", "FLAG=1"], "`FLAG` has type `bool`"),
        (["-D", "TINY=256"], "`TINY` has type `u8`"),
        (["-D", "TINY=1,"], "takes integers"),
        (["-k", "fil"], "did you mean `fill`?"),
        (["-D", "*=" + ",".join(map(str, range(200)))], "8000000 instances, past the limit of 256"),
    ],
)
def test_bad_selections(command, words, expected):
    status, _, err = teenyc(command, write("k.rs", CONSTS), *words)
    assert status == 1
    assert expected in err
    assert not Path("build").exists()


def test_a_pattern_that_matches_nothing_only_warns():
    assert (
        "warning: no const matches `GROUP*`" in succeed("check", write("k.rs", SCALE), "-D", "GROUP*=8").err
    )


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["compile"],
        ["link", "k.rs"],
        *(
            ["compile", "k.rs", *flags.split()]
            for flags in (
                "-D BLOCK",
                "-j 0",
                "--arch sm_35",
                "--emit elf",
                "--num-warps 3",
                "--emit ir --c-api",
                "--emit ir --rust-api",
            )
        ),
    ],
)
def test_misuse_is_exit_2(words):
    status, _, err = teenyc(*words)
    assert status == 2
    assert "usage:" in err


@pytest.mark.parametrize(
    ("data", "expected"),
    [(None, "cannot read"), (b"", "is empty"), (b"fn f() {}", "has no kernel"), (b"\x7fELF\xff\0", "binary")],
)
def test_files_that_are_not_kernels(data, expected):
    if data is not None:
        Path("k.rs").write_bytes(data)
    status, _, err = teenyc("compile", "k.rs", "-k", "fill")
    assert status == 1
    assert expected in err


def test_a_folder_is_searched_for_kernels_but_not_in_hidden_or_cargo_folders():
    write("src/helpers.rs", "fn helper() {}")
    assert "no `.rs` file under `src` has a kernel" in teenyc("check", "src").err
    write("src/deep/er/k.rs", storing(1))
    write("src/.git/k.rs", BROKEN)
    write("src/target/k.rs", BROKEN)
    write("src/target/CACHEDIR.TAG", "")
    assert "checked 1 kernel in 1 file" in succeed("check", "src", "src/deep/../deep/er/k.rs").out
