"""What the command says of many kernels at once."""

import json

import pytest

from tests.api.test_warnings import RACY
from tests.tools.command import storing, succeed, teenyc, write


def tree(kernel, count=40):
    for number in range(count):
        write(
            f"tree/file{number // 4}.rs",
            "".join(kernel(f"k{each}") for each in range(number // 4 * 4, number + 1)),
        )


@pytest.mark.parametrize("command", ["check", "compile"])
def test_one_cause_is_said_once_with_a_count_and_another_is_not_lost(command):
    tree(lambda name: storing("missing + missing", name))
    write("tree/other.rs", storing("absent", "other"))
    status, out, err = teenyc(command, "tree")
    assert status == 1
    assert err.count("error[") == 2 and "`absent`" in err
    assert "40 kernels have this" in err and "`k1` at tree/file0.rs:7:" in err and "and 34 more" in err
    assert len(err.splitlines()) < 30 and len(out.splitlines()) < 10


def test_editors_get_every_place():
    tree(lambda name: storing("missing", name))
    lines = teenyc("check", "tree", "--message-format", "json").err.splitlines()
    assert len({json.dumps(json.loads(line)["spans"]) for line in lines}) == 40


def test_one_kernel_s_errors_are_each_given_and_a_helper_s_once():
    body = "#[kernel] fn a<T: Triton>() { gone; gone; }\nfn f() -> i32 { lost }\n"
    err = teenyc("check", write("k.rs", body + storing("f()", "b") + storing("f()", "c"))).err
    assert (err.count("value `gone`"), err.count("value `lost`")) == (2, 1)
    assert "2 kernels have this" in err


def test_consts_without_values_are_one_cause_and_are_all_named():
    tree(lambda name: storing(1, name, f"const SIZE_{name[-1]}: i32"))
    err = teenyc("compile", "tree").err
    assert err.count("error[") == 1 and "40 kernels have this" in err
    assert all(f"`SIZE_{digit}`" in err for digit in range(10))


def test_an_attribute_on_every_function_is_one_warning():
    tree(lambda name: storing(1, name).replace("#[kernel]", "#[fused_kernel]"))
    err = teenyc("check", "tree").err
    assert err.count("warning[") == 1 and "`k0` is not compiled" in err and "40 kernels have this" in err


@pytest.mark.parametrize(
    "text",
    [
        RACY,
        "#[lauch(grid = [1])]\n" + storing(1, "smooth"),
        storing("if true { 1 } else { missing }", "smooth"),
        "mod m { fn f() -> i32 { 1 } }\n" + storing("m::f()", "smooth"),
        storing(1, "smooth").replace("T::Pointer<i32>", "In<T::Pointer<i32>>"),
    ],
    ids=["race", "attribute", "left out", "private", "marker"],
)
def test_a_warning_names_its_kernel(text):
    err = succeed("check", write("k.rs", storing(1, "before") + text + storing(1, "after"))).err
    assert err.count("warning[") == err.count("in kernel `smooth`") == 1


def test_a_module_file_s_kernels_are_not_left_out_in_silence():
    write("tree/inner.rs", storing(1, "inside"))
    assert "inner.rs" in teenyc("check", write("tree/lib.rs", "mod inner;")).err
    write("tree/lib.rs", "mod inner;\n" + storing(1))
    assert "1 kernel in the module file `tree/inner.rs`" in succeed("check", "tree/lib.rs").err
    assert succeed("check", "tree").err == ""
