"""The entry point that teenygrad writes is code like any other."""

import numpy as np
import pytest

from teenyc.executor.run import run
from teenyc.frontend.entry_point import read_entry_point
from teenyc.ir.codes import Code
from teenyc.ir.errors import CompileError
from tests.executor.harness import buffer_of

PRELUDE = """
#![no_core]
pub enum Option<T> { None, Some(T) }
pub mod triton {
    pub enum Axis { X }
    pub trait Triton { fn lt<'a>(); }
    pub mod llvm { pub mod triton {
        pub struct LlvmTriton {}
        pub mod pointer { pub struct LlvmPointer<D>(pub *mut D); }
    } }
}
pub use triton::*;
"""


def member(name, value):
    return f"""
        pub fn {name} < T : Triton, D : Num, const BLOCK : i32, > (from : T :: Pointer < D > , to : T :: Pointer < D >,
        n : i32,) {{ if n <= 0 {{ return; }}
        let at = T :: arange(0, BLOCK) + T :: program_id(Axis :: X) * BLOCK;
        let x = T :: load(from.add_offsets(at), Some(at.lt(n)));
        T :: store(to.add_offsets(at), {value}, Some(at.lt(n))); }}
    """


TWICE, SQUARE = member("twice", "x + x"), member("square", "x * x")


def call(name, arguments):
    return f"{name}::<LlvmTriton, i16, 4>({arguments});"


def driver_input(kernels, body, header="fused(a: *mut i16, b: *mut i16, n: i32)"):
    return f"""{PRELUDE} {kernels}
        use triton::llvm::triton::pointer::LlvmPointer;
        type LlvmTriton = triton::llvm::triton::LlvmTriton;
        #[no_mangle]
        pub extern "C" fn {header} {{
            let a = LlvmPointer(a as *mut _);
            let b = LlvmPointer(b as *mut _);
            {body}
        }}
    """


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "k.rs").write_text(text)
        return read_entry_point(tmp_path / "k.rs")[0]

    return read


@pytest.mark.parametrize(
    ("kernels", "body", "expected"),
    [
        (TWICE, call("twice", "a, b, n"), ([1, 2, 3], [2, 4, 30])),
        (TWICE, call("twice", "b, a, n"), ([20, 40, 3], [10, 20, 30])),
        (TWICE, call("twice", "a, b, n + 1"), ([1, 2, 3], [2, 4, 6])),
        (TWICE + SQUARE, call("twice", "a, b, n") + call("square", "b, a, n"), ([4, 16, 3], [2, 4, 30])),
        (TWICE + TWICE, call("twice", "a, b, n") + call("twice", "b, b, n"), ([1, 2, 3], [4, 8, 30])),
        (TWICE + SQUARE, call("twice", "a, b, 0") + call("square", "a, a, n"), ([1, 4, 3], [10, 20, 30])),
        (TWICE, f"if n > 2 {{ {call('twice', 'a, b, n')} }}", ([1, 2, 3], [10, 20, 30])),
    ],
    ids=["plain", "swapped", "computed", "chain", "pasted twice", "a member returns", "branch"],
)
def test_the_body_is_followed(read, kernels, body, expected):
    function = read(driver_input(kernels, body))
    assert function.name == "fused"
    a, b = np.array([1, 2, 3], np.int16), np.array([10, 20, 30], np.int16)
    run(function, (1, 1, 1), [buffer_of("a", a), buffer_of("b", b), 2])
    assert (a.tolist(), b.tolist()) == expected


def test_the_parameters_are_the_entry_s_own(read):
    header = "fused(unused: f64, b: *mut i16, n: i32, a: *const i16)"
    function = read(driver_input(TWICE, call("twice", "a, b, n"), header))
    assert [f"{param.name}: {param.type}" for param in function.params] == [
        "unused: f64",
        "b: ptr<i16>",
        "n: i32",
        "a: ptr<i16>",
    ]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (driver_input(TWICE + member("twice", "x"), call("twice", "a, b, n")), Code.DUPLICATE_NAME),
        (driver_input(TWICE, call("twice", "a, b, n").replace("i16", "u16")), Code.TYPE_MISMATCH),
        (driver_input(TWICE, "let c = a as *mut f32;"), Code.TYPE_MISMATCH),
        (driver_input(TWICE, "let c = LlvmPointer(n);"), Code.TYPE_MISMATCH),
        (driver_input(TWICE, "unsafe { *a = 1; }"), Code.IMMUTABLE),
        (driver_input(TWICE, call("twice", "a, b")), Code.ARGUMENT_COUNT),
        (driver_input(TWICE, call("thrice", "a, b, n")), Code.UNKNOWN_NAME),
        (driver_input(TWICE + 'extern "C" fn other() {}', ""), Code.BAD_SIGNATURE),
        (driver_input(TWICE, "", "fused<const N: i32>(a: *mut i16, b: *mut i16)"), Code.BAD_SIGNATURE),
        (PRELUDE + TWICE, Code.NO_KERNEL),
    ],
    ids=lambda value: value.name if isinstance(value, Code) else "",
)
def test_what_cannot_be_followed_is_refused(read, text, code):
    with pytest.raises(CompileError) as raised:
        read(text)
    assert [each.code for each in raised.value.diagnostics] == [code]
