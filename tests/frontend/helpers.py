"""Short ways to wrap a few statements in a kernel."""

import numpy as np
import pytest

import teenyc
from teenyc.frontend.module import parse_module
from teenyc.ir.errors import CompileError


def lower(source, **bindings):
    module = parse_module(source)
    return module.instantiate(module.kernels[0], bindings)


def ops_of(function, code):
    return [op for op in function.walk() if op.code is code]


def errors_of(source, **bindings):
    with pytest.raises(CompileError) as raised:
        lower(source, **bindings)
    return raised.value.diagnostics


def in_kernel(body, items=""):
    return f"{items}\n#[kernel] fn k<T: Triton>(out: T::Pointer<i32>, n: i32) {{ {body} }}"


def map_scalars(launch, body, inputs, result="i32", argument="i32", items=""):
    """`fn f(x: argument) -> result { body }` on each input, one program for each."""
    module = teenyc.loads(f"""
        {items}
        fn f(x: {argument}) -> {result} {{ {body} }}
        #[kernel]
        fn k<T: Triton>(xs: T::Pointer<{argument}>, ys: T::Pointer<{result}>) {{
            let i = T::program_id(Axis::X);
            T::store(ys.add_offsets(i), f(T::load(xs.add_offsets(i))));
        }}
    """)
    xs, ys = np.array(inputs, numpy_type(argument)), np.zeros(len(inputs), numpy_type(result))
    launch(module.k, len(xs), xs, ys)
    return ys.tolist()


def numpy_type(name):
    return np.dtype({"i": "int", "u": "uint", "f": "float"}[name[0]] + name[1:])
