"""A gradient that could be wrong is refused, at its line."""

import numpy as np
import pytest

import teenyc

ASM = 'T::inline_asm_elementwise::<f32>("ex2.approx.f32 $0, $1;", "=r,r", true, 1, v)'
REFUSED = {
    f"T::store(y + i, {ASM});": "inline assembly has no derivative",
    "T::store(y + i, f32::from_bits(v.to_bits() & 0xffff0000));": "a bit cast has no derivative",
    "T::atomic_max(y + i, v);": "only an addition has a derivative",
    "T::atomic_xchg(y + i, v);": "only an addition has a derivative",
    "T::store(y + i, T::atomic_add(spare + i, v));": "the result of an atomic",
    "T::store(y + i, v * T::atomic_add(count, 1) as f32);": "needs the result of an atomic",
    "let old = T::load(spare + i); T::store(spare + i, 0.0); T::store(y + i, v * old);": "overwrites `spare`",
    "T::store(y + i, v); let u = T::load(y + i); T::store(y + i, u * u);": "overwrites `y`",
    "T::store(y + i, T::load(x.cast::<u32>() + i) as f32);": "as another type",
    "T::store(spare + i, v); while T::atomic_cas(count, 0, 1) != 0 {} T::store(y + i, T::load(spare + i));": (
        "programs that synchronise"
    ),
}


def derive(statement, inputs=("x",), outputs=("y",), **options):
    source = f"""#[kernel] fn k<T: Triton>(x: T::Pointer<f32>, y: T::Pointer<f32>, spare: T::Pointer<f32>,
        count: T::Pointer<i32>, n: i32) {{ let i = T::arange(0, 4); let v = T::load(x + i);
        {statement}
    }}"""
    return teenyc.loads(source, **options).k.vjp(inputs=inputs, outputs=outputs)


def run(derived, **changed):
    arguments = {name: np.ones(4, np.float32) for name in ("x", "y", "spare", "grad_y", "grad_x")}
    arguments |= {"count": np.zeros(1, np.int32), "n": 4} | changed
    derived[1](**arguments)
    return arguments["grad_x"]


@pytest.mark.parametrize("statement", REFUSED)
def test_it_is_refused_at_its_line(statement):
    with pytest.raises(teenyc.CompileError, match=REFUSED[statement]) as caught:
        run(derive(statement))
    (diagnostic,) = caught.value.diagnostics
    assert (diagnostic.code.number, diagnostic.span.line) == ("E0601", 3)


@pytest.mark.parametrize(
    "statement",
    [
        f"T::store(spare + i, {ASM}); T::store(y + i, v * 2.0);",
        "T::store(y + i, T::where_(v.to_bits() >> 31 == 0, v * 2.0, v));",
        "T::store(x + i, 0.0); T::store(y + i, v * 2.0); T::atomic_max(count, n);",
    ],
)
def test_the_same_ops_are_fine_off_the_gradients_path(statement):
    assert run(derive(statement)).tolist() == [3] * 4


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["z"], ["y"], "has no parameter `z`"),
        (["n"], ["y"], "is a scalar"),
        (["count"], ["y"], "does not hold floats"),
        (["x", "x"], ["y"], "named twice"),
        (["x"], [], "at least one output"),
    ],
)
def test_bad_names(inputs, outputs, message):
    with pytest.raises(ValueError, match=message):
        derive("T::store(y + i, v);", inputs, outputs)


def test_inputs_and_outputs_the_wrong_way_round():
    with pytest.raises(teenyc.CompileError, match="the input `y` is only written"):
        run(derive("T::store(y + i, v);", ["y"], ["x"]))


def test_launches_that_would_be_wrong():
    derived, one = derive("T::store(y + i, v * v);"), np.ones(4, np.float32)
    with pytest.raises(teenyc.LaunchError, match="the forward pass has overwritten"):
        run(derived, x=one, y=one)
    with pytest.raises(teenyc.LaunchError, match="`grad_x` overlaps `grad_y`"):
        run(derived, grad_x=one, grad_y=one)
    with pytest.raises(teenyc.LaunchError, match="`grad_y` is smaller than `y`"):
        run(derived, grad_y=np.broadcast_to(np.float32(1), 4))
    with pytest.raises(teenyc.LaunchError, match="`x` is None"):
        run(derived, x=None)
