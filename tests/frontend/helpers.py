"""Short ways to wrap a few statements in a kernel."""

import numpy as np
import pytest

import teenyc
from teenyc.frontend.module import parse_module
from teenyc.ir.errors import CompileError
from tests.tools.command import run_program, write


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


def assert_rustc_agrees(tmp_path, items, cases, inputs):
    """Each case is the body of a function from `x: i32` to `i32`, with its values for the inputs."""
    functions = [f"fn f{index}(x: i32) -> i32 {{ {body} }}" for index, (body, _) in enumerate(cases.values())]
    prints = [f'println!("{{:?}}", {inputs}.map(f{index}));' for index in range(len(cases))]
    source = write(tmp_path / "cases.rs", "\n".join([items, *functions, "fn main() {", *prints, "}"]))
    run_program("rustc", "--edition=2021", "-Awarnings", source, "-o", tmp_path / "cases")
    assert run_program(tmp_path / "cases").splitlines() == [str(expected) for _, expected in cases.values()]
