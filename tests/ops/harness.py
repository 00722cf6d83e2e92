"""Checks many expressions in one kernel, since a GPU run's time goes into compiling."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

import teenyc
from tests.edges import DTYPES, FLOATS, as_python

NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Case(NamedTuple):
    source: str
    expected: object
    """In float64 or Python integers. It is rounded or wrapped to the dtype."""
    dtype: str
    ulps: float | None = None
    """The error allowed in floats. With None, even the sign of zero must match."""
    scale: float = 0.0
    """Values below this magnitude are allowed the error of this magnitude."""


def exact(array):
    """As float64, or as Python integers that never overflow."""
    return array.astype(np.float64 if array.dtype in FLOATS.values() else object)


def narrowed(values, name):
    if name in FLOATS or name == "bool":
        with np.errstate(all="ignore"):
            return np.asarray(values, np.float64).astype(DTYPES[name])
    wrapped = [int(value) % 2**64 for value in np.asarray(values, object).flat]
    return np.array(wrapped, np.uint64).astype(DTYPES[name]).reshape(np.shape(values))


def lanes(shape):
    """The source of each element's row-major position."""
    return f"T::reshape(T::arange(0, {int(np.prod(shape))}), &{list(shape or (1,))}, false)"


def mismatch(case, actual):
    expected = narrowed(case.expected, case.dtype).ravel()
    if case.dtype not in FLOATS:
        agrees = actual == expected
    else:
        info, found, wanted = ml_dtypes.finfo(actual.dtype), exact(actual), exact(expected)
        agrees = (found == wanted) & ((np.signbit(found) == np.signbit(wanted)) | (case.ulps is not None))
        agrees |= np.isnan(found) & np.isnan(wanted)
        if case.ulps:
            # The GPU's approximate functions may flush subnormal results to zero.
            allowed = case.ulps * float(info.eps) * np.maximum(abs(wanted), case.scale) + float(info.tiny)
            with np.errstate(all="ignore"):
                agrees |= np.isfinite(wanted) & (abs(found - wanted) <= allowed)
    wrong = np.flatnonzero(~agrees)
    if not len(wrong):
        return ""
    shown, should_be = (as_python(values[wrong[:4]]) for values in (actual, expected))
    return f"{case.source}: {len(wrong)} wrong; lanes {wrong[:4]} are {shown}, not {should_be}"


def check(launch, cases, items="", setup="", pointers=None, **tensors):
    """Runs the cases in order, in one program.

    Each keyword is loaded as a tensor of that name, or passed as a scalar if it is a NumPy scalar.
    `pointers` are passed as they are. `items` go before the kernel, and `setup` before the cases.
    """
    arguments, params, lines = [], [], []
    for name, array in (pointers or {}).items():
        params.append(f"{name}: T::Pointer<{NAMES[array.dtype]}>")
        arguments.append(array)
    for name, array in tensors.items():
        if array.shape:
            params.append(f"{name}_ptr: T::Pointer<{NAMES[array.dtype]}>")
            lines.append(f"let {name} = T::load({name}_ptr.add_offsets({lanes(array.shape)}));")
        else:
            params.append(f"{name}: {NAMES[array.dtype]}")
        arguments.append(array.copy() if array.shape else as_python(array))
    lines.append(setup)

    sizes, places = {}, []
    for case in cases:
        shape, start = np.shape(case.expected), sizes.get(case.dtype, 0)
        places.append(slice(start, start + int(np.prod(shape))))
        sizes[case.dtype] = -(-places[-1].stop // 16) * 16
        lines += [
            f"let result = {case.source};",
            # A store would stretch a result of the wrong shape, which `cat` refuses.
            f"let _ = T::cat(result, T::zeros::<{case.dtype}>(&{list(shape)}), false);",
            f"T::store(out_{case.dtype}.add_offsets({lanes(shape)} + {start}), result);",
        ]
    outputs = {name: np.full(size, 77).astype(DTYPES[name]) for name, size in sizes.items()}
    params += [f"out_{name}: T::Pointer<{name}>" for name in outputs]
    body = "\n    ".join(lines)
    source = f"{items}\n#[kernel]\npub fn cases<T: Triton>({', '.join(params)}) {{\n    {body}\n}}\n"
    launch(teenyc.loads(source).cases, 1, *arguments, *outputs.values())

    problems = [mismatch(case, outputs[case.dtype][place]) for case, place in zip(cases, places, strict=True)]
    assert not any(problems), "\n".join(filter(None, problems))


def small_numbers(name, shape, seed=0, low=-4, high=5):
    """Whole numbers whose sums are exact in every dtype. Negative ones wrap in unsigned types."""
    values = np.random.default_rng(seed).integers(low, high, shape)
    return values > 0 if name == "bool" else narrowed(values, name)


def rust(flag):
    return str(flag).lower()
