"""`disable=` in `load`, and `#[launch(disable = [..])]`."""

import numpy as np
import pytest

import teenyc
from teenyc.ir.pass_names import NEEDED_PASSES, OPTIONAL_PASSES
from teenyc.passes import pipeline
from tests.agreement import assert_agrees
from tests.tools.command import MATMUL, SCALE, storing

N = 2**20


def disabling(names, text=SCALE):
    return text.replace("#[kernel]", f"#[kernel]\n#[launch(disable = {names})]")


def launched(kernel):
    """The passes that changed a large launch of `scale`, and what `explain` says of it."""
    x, y = np.arange(N, dtype=np.float32), np.zeros(N, np.float32)
    kernel[N // 256](x, y, N, 2.0, BLOCK=256)
    np.testing.assert_array_equal(y, x * 2)
    (variant,) = kernel._variants()
    return set(variant.plan.passes), teenyc.explain(kernel[N // 256], x, y, N, 2.0, BLOCK=256)


def test_every_pass_is_either_optional_or_needed():
    assert sorted([*OPTIONAL_PASSES, *NEEDED_PASSES]) == sorted(pipeline.PASSES)
    optimising = {each.__name__ for each in (*pipeline.OPTIMISE, *pipeline.OPTIMISE_LEGAL)}
    assert optimising - {*OPTIONAL_PASSES} == {"pad_tiles"}  # Which runs with the optimiser off too.
    assert {each.__name__ for each in pipeline.WORKAROUNDS} <= {*NEEDED_PASSES}


def test_the_option_and_the_attribute_add_up():
    passes, said = launched(teenyc.loads(SCALE).scale)
    assert {"schedule_formulas", "align_accesses"} <= passes
    assert "disabled" not in said

    both = teenyc.loads(
        disabling('["schedule_formulas"]') + SCALE.replace("fn scale", "fn other"), disable=["align_accesses"]
    )
    passes, said = launched(both.scale)
    assert not {"schedule_formulas", "align_accesses"} & passes
    assert "\ndisabled passes: align_accesses, schedule_formulas\n" in said
    passes, said = launched(both.other)
    assert {"schedule_formulas", "align_accesses"} & passes == {"schedule_formulas"}
    assert "\ndisabled passes: align_accesses\n" in said


@pytest.mark.parametrize(
    "given", ["merge_programs", ("merge-programs",), {"merge_programs"}, iter(["merge_programs"] * 2)]
)
def test_the_option_takes_one_name_or_any_collection(given):
    assert "disabled passes: merge_programs\n" in launched(teenyc.loads(SCALE, disable=given).scale)[1]


@pytest.mark.parametrize(
    "names", ["[merge_programs]", '"merge_programs"', '[merge_programs, "merge_programs",]']
)
def test_the_attribute_takes_names_with_or_without_quotes(names):
    assert "disabled passes: merge_programs\n" in launched(teenyc.loads(disabling(names)).scale)[1]


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"disable": ["presist"]}, ValueError, "no pass named `presist`; did you mean `persist`"),
        ({"disable": [""]}, ValueError, "no pass named ``; the passes that can be disabled are select_branches, "),
        ({"disable": ["persist", "order_memory"]}, ValueError, "`order_memory` cannot be .* correctness needs"),
        ({"disable": "guard_divisors", "optimize": False}, ValueError, "a fault of Triton's"),
        ({"disable": ["choose_tma"], "descriptors": "strict"}, ValueError, "while `descriptors` is `strict`"),
        ({"disable": ["count_loops"], "descriptors": "strict"}, ValueError, "while `descriptors` is `strict`"),
        ({"disable": ["flatten_loops"], "flatten_loops": "always"}, ValueError, "`flatten_loops` is `always`"),
        ({"disable": [3]}, TypeError, "as a str, not int"),
        ({"disable": True}, TypeError, "names of passes, not bool"),
        ({"disable": b"persist"}, TypeError, "names of passes, not bytes"),
        ({"disable": {"persist": False}}, TypeError, "names of passes, not dict"),
    ],
)  # fmt: skip
def test_a_bad_option_is_refused_when_loading(options, kind, message):
    with pytest.raises(kind, match=message):
        teenyc.load(MATMUL, **options)
    with pytest.raises(kind, match=message):
        teenyc.loads(SCALE, **options)


def test_an_attribute_that_an_option_forbids_stops_only_its_own_kernel():
    loaded = teenyc.loads(disabling("[choose_tma]") + storing(7), descriptors="strict")
    with pytest.raises(teenyc.CompileError, match=r"(?s)E0508.*`strict`.*fn scale.*`#\[launch\]` of `scale`"):
        launched(loaded.scale)
    loaded.fill[1](y := np.zeros(1, np.int32))
    assert y[0] == 7


@pytest.mark.parametrize(
    ("names", "expected"),
    [([], {"persist", "flatten_loops"}), (["persist"], set()), (["flatten_loops"], set())],
)
def test_a_matmul_persists_only_if_its_nest_may_be_flattened(names, expected):
    m, n, k = 2**16, 8, 64
    a, b, bias = (np.zeros(shape, np.float16) for shape in ((m, k), (k, n), n))
    kernel = teenyc.load(MATMUL, disable=["schedule_formulas", *names]).matmul_bias
    said = teenyc.explain(kernel, a, b, bias, np.zeros((m, n), np.float16), m, n, k, TILE_M=128, TILE_N=256)
    (variant,) = kernel._variants()
    assert {"persist", "flatten_loops"}.intersection(variant.plan.passes) == expected, said


def test_a_matmul_is_right_with_every_optional_pass_disabled():
    m, n, k = 72, 40, 104
    rng = np.random.default_rng(0)
    a, b, bias = (rng.standard_normal(shape).astype(np.float16) for shape in ((m, k), (k, n), n))
    kernel = teenyc.load(MATMUL, disable=OPTIONAL_PASSES).matmul_bias
    kernel(a, b, bias, c := np.zeros((m, n), np.float16), m, n, k)
    assert_agrees(c, a.astype(np.float64) @ b.astype(np.float64) + bias)
    assert kernel._variants()[0].plan.passes == ("lower_descriptors",)
