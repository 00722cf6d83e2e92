"""Two warp groups that take turns on the tensor cores."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from teenyc.backend.triton import ptx_loops
from tests.backend.triton.harness import phases
from tests.passes.harness import fired, integers, kernel, source

pytestmark = pytest.mark.gpu_plans


def chained(between="", stages=3):
    """The tiles come from descriptors of rank 3, which must not pass through registers to lose an axis."""
    body = f"""let p = T::program_id(Axis::X);
    let qs = T::make_tensor_descriptor(q, &[128, 64], &[64, 1], &[128, 64]);
    let ks = T::make_tensor_descriptor(k, &[n, 64, 64], &[4096, 64, 1], &[1, 64, 64]);
    let vs = T::make_tensor_descriptor(v, &[n, 64, 64], &[4096, 64, 1], &[1, 64, 64]);
    let queries = T::load_tensor_descriptor(qs, &[0, 0]);
    let mut total = T::zeros::<f32>(&[128, 64]);
    for t in 0..p % (n + 1) {{
        let keys = T::reshape(T::load_tensor_descriptor(ks, &[t, 0, 0]), &[64, 64]);
        let values = T::reshape(T::load_tensor_descriptor(vs, &[t, 0, 0]), &[64, 64]);
        let scores = T::dot::<f16, f32>(queries, T::trans(keys), None, InputPrecision::IEEE);
        let mut weights = scores - T::max(scores, Some(1), true);
        {between}
        total = T::dot(weights.cast::<f16>(), values, Some(total), InputPrecision::IEEE);
    }}
    T::store(y + p * 8192 + T::expand_dims(T::arange(0, 128), 1) * 64 + T::arange(0, 64), total);"""
    text = source("q: *f16, k: *f16, v: *f16, y: *f32, n: i32", body)
    return text.replace("#[kernel]", f"#[kernel] #[launch(num_warps = 8, num_stages = {stages})]")


THIRD_PRODUCT = "weights += T::dot::<f16, f32>(queries, T::trans(values), None, InputPrecision::IEEE) * 2.0;"
DOWN_THE_COLUMNS = "weights -= T::max(scores, Some(0), true);"


def barriers_in_the_loop(text, **settings):
    blocks = ptx_loops.blocks_of(phases(text, warps=8, n=7, **settings)["ptx"])
    return re.findall(
        r"(@!?is_early )?bar(?:rier)?\S*\.sync", "".join(block.text for block in blocks if block.depth)
    )


@pytest.mark.parametrize("between", ["", THIRD_PRODUCT])
def test_each_group_has_one_barrier_a_turn(between):
    assert barriers_in_the_loop(chained(between)) == ["@is_early ", "@!is_early "]


def test_a_loop_whose_warps_exchange_values_keeps_triton_s_barriers():
    assert set(barriers_in_the_loop(chained(DOWN_THE_COLUMNS))) == {""}


@pytest.mark.parametrize("stages", [1, 2, 3])
@pytest.mark.parametrize("between", ["", THIRD_PRODUCT, DOWN_THE_COLUMNS])
def test_loops_of_every_length_are_exact(launch, between, stages):
    q, k, v = (integers(*shape, dtype=np.float16) for shape in ((128, 64), (7, 64, 64), (8, 64, 64)))
    programs = 8 if launch.__name__.endswith("cpu") else 800
    y = np.zeros((programs // 8, 8, 128, 64), np.float32)
    launch(staggered := kernel(chained(between, stages), eager=False), programs, q, k, v, y, 7)
    scores = q.astype(np.float64) @ k.swapaxes(1, 2)
    weights = scores - scores.max(2, keepdims=True)
    weights += (between == THIRD_PRODUCT) * 2 * (q.astype(np.float64) @ v[:7].swapaxes(1, 2))
    weights -= (between == DOWN_THE_COLUMNS) * scores.max(1, keepdims=True)
    assert_array_equal(
        y, np.broadcast_to(np.pad((weights @ v[:7]).cumsum(0), ((1, 0), (0, 0), (0, 0))), y.shape)
    )
    assert "stagger_warps" in fired(staggered)
