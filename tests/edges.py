"""The values at which arithmetic goes wrong, for each dtype."""

import ml_dtypes
import numpy as np

INTEGERS = {f"{sign}{bits}": np.dtype(f"{sign}{bits // 8}") for sign in "iu" for bits in (8, 16, 32, 64)}
FLOATS = {
    "f16": np.dtype("f2"),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
}
NUMBERS = INTEGERS | FLOATS
FP8 = {"f8e4m3": np.dtype(ml_dtypes.float8_e4m3fn), "f8e5m2": np.dtype(ml_dtypes.float8_e5m2)}
"""They have no arithmetic, so they are not among the rest."""
DTYPES = NUMBERS | {"bool": np.dtype(bool)}


def edge_values(name):
    """Sixteen values of that dtype."""
    dtype = DTYPES[name]
    if name == "bool":
        return np.arange(16) % 3 == 0
    if name in FLOATS:
        info = ml_dtypes.finfo(dtype)
        ordinary = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 0.1, -7.75, 300.7]
        return np.array([*ordinary, info.smallest_normal, info.max, info.min, np.inf, -np.inf, np.nan], dtype)
    info = np.iinfo(dtype)
    shared = [0, 1, 2, 3, 7, 33, 100, info.bits, info.max // 3, info.max - 1, info.max]
    middle = info.max // 2
    rest = [-1, -2, -7, info.min + 1, info.min] if info.min else [5, 64, middle, middle + 1, info.max - 6]
    return np.array(shared + rest, dtype)


def edge_pairs(name):
    """Two arrays of 256 that hold every pair of edge values."""
    values = edge_values(name)
    return np.repeat(values, 16), np.tile(values, 16)


def as_python(array):
    return (array.astype(np.float64) if array.dtype in FLOATS.values() else array).tolist()
