import numpy as np
import pytest

from tests.edges import DTYPES, edge_values
from tests.ops.harness import Case, check, exact


@pytest.mark.sweep
@pytest.mark.parametrize("name", DTYPES)
def test_ops_that_move_elements(launch, name):
    rng = np.random.default_rng(0)
    arrays = {"x": (4, 8), "y": (4, 8), "v": (8,), "column": (4, 1), "cube": (2, 4, 2)}
    tensors = {key: rng.choice(edge_values(name), shape) for key, shape in arrays.items()}
    x, y, v, column, cube = map(exact, tensors.values())
    rows, columns = rng.integers(0, 4, (16, 8), np.int32), rng.integers(0, 8, (4, 2), np.int32)
    moves = {
        f"T::zeros::<{name}>(&[2, 4])": np.zeros((2, 4)),
        "T::zeros_like(x)": np.zeros((4, 8)),
        f"T::full::<{name}>(&[2, 4], s)": np.ones((2, 4)),
        "T::broadcast_to(column, &[4, 8])": np.tile(column, (1, 8)),
        "T::broadcast_to(v, &[2, 8])": np.tile(v, (2, 1)),
        "T::broadcast(column, v).0": np.tile(column, (1, 8)),
        "T::broadcast(column, v).1": np.tile(v, (4, 1)),
        "T::expand_dims(v, 0)": v[None],
        "T::expand_dims(x, -1)": x[..., None],
        "T::trans(x, &[1, 0])": x.T,
        "T::permute(cube, &[2, 0, 1])": cube.transpose(2, 0, 1),
        "T::reshape(x, &[2, 16], false)": x.reshape(2, 16),
        "T::reshape(T::trans(x, &[1, 0]), &[32], true)": x.T.ravel(),
        "T::reshape(T::broadcast_to(column, &[4, 8]), &[8, 4], false)": np.repeat(column, 8).reshape(8, 4),
        "T::view(x, &[8, 2, 2])": x.reshape(8, 2, 2),
        "T::ravel(cube, false)": cube.ravel(),
        "T::ravel(x, true)": x.ravel(),
        "T::cat(x, y, false)": np.concatenate([x, y]),
        "T::cat(v, T::flip(v, None), true)": np.concatenate([v, v[::-1]]),
        "T::join(x, y)": np.stack([x, y], -1),
        "T::interleave(x, y)": np.stack([x, y], -1).reshape(4, 16),
        "T::split(cube).0": cube[..., 0],
        "T::split(cube).1": cube[..., 1],
        "T::flip(x, Some(0))": x[::-1],
        "T::flip(x, Some(-1))": x[:, ::-1],
        "T::flip(cube, None)": cube[::-1, ::-1, ::-1],
        "T::gather(x, rows, 0)": np.take_along_axis(x, rows, 0),
        "T::gather(x, columns, 1)": np.take_along_axis(x, columns, 1),
    }
    cases = [Case(source, expected, name) for source, expected in moves.items()]
    check(launch, cases, **tensors, rows=rows, columns=columns, s=DTYPES[name].type(1))


def test_ranges(launch):
    top = 2**31 - 1
    cases = [
        Case("T::arange(0, 1)", [0], "i32"),
        Case("T::arange(-3, 5)", range(-3, 5), "i32"),
        Case(f"T::arange({top - 4}, {top})", range(top - 4, top), "i32"),
        Case("T::arange_f32(-2, 1022)", range(-2, 1022), "f32"),
    ]
    check(launch, cases)
