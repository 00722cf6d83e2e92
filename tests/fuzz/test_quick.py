import ast
import functools
from pathlib import Path
from unittest import mock

import pytest

from tests.devices import launch_natively, launch_on_cpu
from tests.fuzz.compare import SETTINGS, DropIn, Launch, Native, NativeFault, check
from tests.fuzz.generate import FIRST_EXTENDED, generate
from tests.spreading import SPREADS

PASS_SEEDS = range(0, 3 * 44, 3)


@pytest.mark.parametrize("seed", PASS_SEEDS)
def test_generated_kernels_agree(launch, seed):
    if launch is not launch_on_cpu and seed >= 3 * 22:
        pytest.skip("one round of the families is enough where kernels are compiled")
    # Every kernel meets the eager optimiser. The other settings take turns, to keep this quick.
    others = [setting for setting in SETTINGS if setting not in ("eager", "default")]
    if launch is launch_natively:
        failure = check(seed, Native(), ["eager"]).failure
    else:
        failure = check(seed, Launch(launch), ["eager", *others[seed // 6 % 3 :: 3]]).failure
    assert not failure, failure


@pytest.mark.parametrize("seed", range(3, 3 * 24, 6))
def test_spoilt_kernels_fault_safely(seed):
    outcome = check(seed, NativeFault(), ["eager"])
    assert (outcome.failure, outcome.notices) == ("", ())


def test_a_launch_that_should_have_faulted_is_reported():
    with mock.patch.dict(SPREADS, {"by doing nothing": lambda reporter, call: None}):
        assert check(9, NativeFault(), ["plain"]).kind == "no fault"


@pytest.mark.parametrize("seed", [3, 9, 15, 27, 33, 45, 51, 69, 75, 87])
def test_generated_kernels_agree_in_drop_in_form(seed):
    failure = check(seed, DropIn(False, 90), ["eager"]).failure
    assert not failure, failure


def test_the_quick_run_has_every_shape_of_nest():
    features = [generate(seed)[0].features for seed in PASS_SEEDS]
    assert 2 * sum("nest" in found for found in features) >= len(PASS_SEEDS)
    assert set().union(*features) >= {
        *(
            "perfect nest",
            "imperfect nest",
            "sibling inner loops",
            "three or more levels",
            "loop kinds mixed",
        ),
        *("inner loop under an if", "inner bound from an outer index", "inner bound from a load"),
        *("break in a nest", "continue in a nest", "labelled break in a nest", "return in a nest"),
    }


@functools.cache
def seeds_with_extensions():
    """For each way of passing an argument or of marking a loop, the first kernel that has it."""
    found = {}
    for seed in range(FIRST_EXTENDED, FIRST_EXTENDED + 90):
        for feature in generate(seed)[0].features:
            if feature.startswith(("list", "pointer cast", "option", "loop: unroll(", "loop: stages")):
                found.setdefault(feature, seed)
    assert len(found) == 17
    return sorted(set(found.values()))


def test_kernels_with_lists_casts_options_and_loop_attributes_agree(launch):
    for seed in seeds_with_extensions():
        failure = check(seed, Native() if launch is launch_natively else Launch(launch), ["eager"]).failure
        assert not failure, failure


def test_a_seed_gives_the_same_kernel_each_time():
    assert generate(7)[0].source() == generate(7)[0].source() != generate(8)[0].source()


def test_a_stray_write_is_reported_and_the_kernel_minimised():
    def launch_and_hit_a_canary(kernel, grid, *args):
        launch_on_cpu(kernel, grid, *args)
        args[0].base[0] += 1

    failure = check(6, Launch(launch_and_hit_a_canary), minimises=True).failure
    assert "// wrong values\n// 1 in pool 0" in failure
    assert failure.endswith("{\n}\n")


def test_only_the_comparison_imports_teenyc():
    def imports_teenyc(path):
        nodes = [
            node
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        return any("teenyc" in ast.unparse(node) for node in nodes)

    folder = Path(__file__).parent
    assert {str(path.relative_to(folder)) for path in folder.rglob("*.py") if imports_teenyc(path)} == {
        "compare.py",
        "through_c.py",
        "gradients/compare.py",
        "gradients/test_quick.py",  # It spoils a derivative, to show that the comparison notices.
    }
