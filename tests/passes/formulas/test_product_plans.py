"""The schedules that launches too large to run here get, from `load` and from a package."""

import functools
import re

import pytest

from teenyc.backend.triton import ptxas
from teenyc.driver import Job
from teenyc.ir import expr
from teenyc.ir.options import Options
from teenyc.ir.targets import CARDS
from teenyc.passes.shared.facts import judge_by_launch
from tests.buffers import cdiv
from tests.passes.formulas.product_kernels import gemm
from tests.passes.harness import function_of, leaves_for, remarks

N = 4096


@functools.cache
def product():
    return function_of(gemm("f16"))


def launch_of(m, n, k):
    grid = cdiv(m, 16), cdiv(n, 16)
    return leaves_for(product(), grid, m=m, n=n, k=k, am=k, ak=1, bk=n, bn=1, cm=n, cn=1)


def planned(*size, **options):
    return Job(product(), Options(**options)).plan(judge_by_launch(launch_of(*size)))


def schedule(compiled):
    return re.findall(r"its tiles are.*", remarks(compiled))


@pytest.mark.parametrize(
    ("size", "programs"),
    [
        ((N, N, N), [132]),
        ((512, 512, 512), [64]),
        ((1, 2 * N, N), [128]),
        ((1, N // 2, 4 * N), [128, 16]),
        ((64, 64, 2**18), [64, 16]),
    ],
)
def test_the_card_is_filled_with_as_few_launches_as_will_do(size, programs):
    grids = [expr.mul(*step.grid) for step in planned(*size).variant.plan.steps]
    assert [expr.evaluate(grid, launch_of(*size)) for grid in grids] == programs


@pytest.mark.parametrize(
    ("m", "k", "copied"), [(5000, 5000, ["b_copy"]), (1024, 5000, ["a_copy"]), (64, 5000, [])]
)
def test_a_large_product_copies_one_operand_whose_rows_start_between_sectors(m, k, copied):
    plan = planned(m, 5000, k).variant.plan
    assert [each.name for each in plan.scratch if each.name.endswith("copy")] == copied


def test_a_schedule_heeds_the_options():
    assert "loops over" in remarks(planned(N, N, N))
    assert "loops over" not in remarks(planned(N, N, N, disabled=frozenset({"persist"})))
    by_pointers = planned(N, N, N, descriptors="pointers")
    assert schedule(by_pointers)
    assert not by_pointers.variant.plan.descriptors


@pytest.mark.parametrize(("axis", "size"), [(0, [0, 2048, 2048]), (1, [256, 0, 2048])])
def test_a_sweep_of_one_size_makes_at_most_12_variants(axis, size):
    variants = []
    for step in range(80):
        for offset in (0, 1):
            size[axis] = cdiv(round(2 ** (step / 4)), 8) * 8 - offset
            leaves = launch_of(*size)
            fitting = (each for each in variants if each.variant.plan.admits(leaves))
            if all(any(expr.holds(fact, leaves) for fact in each.refused) for each in fitting):
                variants.append(planned(*size))
    assert 6 < len(variants) <= 12


def test_a_package_has_the_main_schedules():
    job = Job(product())
    ladder = [job.plan(judge) for judge in job.ladder()]
    sizes = [
        (N, N, N),
        (3072, 3072, N),
        (512, 512, 512),
        (256, N, N),
        (8, N, N),
        (8, 4 * N, N),
        (64, 64, 2**16),
    ]
    for size in [*sizes, (N - 1, N - 1, N - 1)]:
        taken = next(each for each in ladder if each.variant.plan.admits(launch_of(*size)))
        assert schedule(taken) == schedule(planned(*size)) != [], size
    assert "copies" in remarks(
        next(each for each in ladder if each.variant.plan.admits(launch_of(5000, 5000, 5000)))
    )
    ragged = launch_of(N, N, N) | {expr.arg("cm"): N + 1}
    (only,) = schedule(next(each for each in ladder if each.variant.plan.admits(ragged)))
    assert "copies" not in only
    transposed = launch_of(N, N, N) | {expr.arg("bk"): 1, expr.arg("bn"): N}
    assert schedule(next(each for each in ladder if each.variant.plan.admits(transposed)))
    partial = launch_of(N, N, N) | {expr.grid(0): 3}
    assert (
        "schedule_formulas"
        not in next(each.variant.plan for each in ladder if each.variant.plan.admits(partial)).passes
    )


@pytest.mark.parametrize(
    ("arch", "size"),
    [
        (90, (N, N, N)),
        (90, (512, 6144, N)),
        (90, (8, N, N)),
        (80, (N, N, N)),
        (100, (N, N, N)),
        (120, (256, N, N)),
    ],
)
def test_a_schedule_fits_its_card_and_keeps_its_tensor_cores_running(monkeypatch, arch, size):
    logs, assemble = [], ptxas.assemble
    monkeypatch.setattr(ptxas, "assemble", lambda *args: logs.append(assemble(*args)) or logs[-1])
    job, judge = Job(product(), arch=arch), judge_by_launch(launch_of(*size))
    compiled = job.compile(judge)
    assert schedule(compiled)
    assert arch != 90 or compiled.variant.plan.steps == job.plan(judge).variant.plan.steps
    assert not compiled.warnings
    room = CARDS[86 if arch == 80 else arch].shared_bytes  # Later cards run the PTX for sm_80.
    assert all(each.shared_bytes <= room and not each.spilled_bytes for each in compiled.variant.binaries)
    assert logs
    assert not any("serialized" in log for _, log in logs)
