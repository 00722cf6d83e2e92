"""Helpers, consts, aliases, modules and attributes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import teenyc
from teenyc.frontend.entry_point import read_entry_point
from teenyc.frontend.module import parse_module, read_module
from teenyc.ir import expr
from teenyc.ir.codes import Code
from teenyc.ir.errors import CompileError
from teenyc.ir.opcodes import Opcode
from teenyc.ir.signature import ConstParam, DTypeParam, Param
from teenyc.ir.text import print_function
from tests.frontend.helpers import in_kernel, lower, map_scalars, ops_of
from tests.frontend.test_mutants import SEEDS


def test_generic_helpers_consts_and_aliases(launch):
    items = """
        const BASE: i32 = OFFSETS[1] * square(2);
        const OFFSETS: [i32; 2] = [1, 25];
        type Pair<A> = (A, A);
        const fn square(x: i32) -> i32 { x * x }
        fn ordered<N>((a, b): Pair<N>) -> Pair<N> where N: Num { if a < b { (a, b) } else { (b, a) } }
        fn scaled<const BY: i32>(x: &i32) -> i32 { *x * BY }
        fn twice(f: fn(i32) -> i32, x: i32) -> i32 { f(f(x)) }
        fn one<F: Float>() -> F { F::ONE }
    """
    body = """
        fn local(x: i32) -> i32 { x + STEP }
        const STEP: i32 = 1000;
        let (low, _) = ordered((x, 3));
        let half: f64 = one();
        BASE + scaled::<{ 2 + 3 }>(&low) + twice(local, 0) + ordered((2.5, half / 2.0)).1 as i32
    """
    assert map_scalars(launch, body, [1, 9], items=items) == [2107, 2117]


def test_functions_as_arguments_and_array_lengths(launch):
    items = """
        fn fold<const N: usize>(f: impl Fn(i32, i32) -> i32, items: &[i32; N]) -> i32 { f(items[0], items[N - 1]) }
        fn largest<T: Triton>(x: T::I32Tensor) -> T::I32Tensor { T::reduce(x, 0, T::maximum::<i32>, false) }
    """
    body = "fold(i32::min, &[5, 0, x]) * 100 + largest::<T>(T::arange(0, 8) * x)"
    assert map_scalars(launch, body, [-2, 9], items=items) == [-200, 563]


def test_paths_and_imports(launch):
    items = """
        use std::f32::consts::*;
        use teeny_triton::triton::{self as dsl, Axis as Dim};
        use shapes::{inner::area as surface, *};
        const N: i32 = 7;
        mod shapes {
            pub const SIDE: i32 = 3;
            pub mod inner {
                pub fn area() -> i32 { let N = super::SIDE; N * self::unit() * crate::N }
                fn unit() -> i32 { 2 }
            }
        }
    """
    body = (
        "surface() + SIDE + PI as i32 + <T as dsl::Triton>::program_id(Dim::X) + T::program_id(dsl::Axis::Y)"
    )
    assert map_scalars(launch, body, [0, 0], items=items) == [48, 49]


def test_module_files_are_found_beside_the_kernel_and_listed(tmp_path):
    (tmp_path / "util").mkdir()
    (tmp_path / "util/mod.rs").write_text("pub mod deep; pub fn double(x: i32) -> i32 { deep::TWO * x }")
    (tmp_path / "util/deep.rs").write_text("mod deep; pub const TWO: i32 = 2;")
    (tmp_path / "broken.rs").write_text("/* never closed")
    path = tmp_path / "main.rs"
    path.write_text(
        in_kernel("T::store(out, util::double(n));", "mod util; mod broken; mod absent; use absent::a::*;")
    )
    assert [source.name for source in read_module(path).sources] == [
        "main.rs",
        "util/mod.rs",
        "util/deep.rs",
        "broken.rs",
    ]
    assert {tmp_path / "util.rs", tmp_path / "absent/mod.rs"} <= set(read_module(path).probed)
    out = np.zeros(1, np.int32)
    teenyc.load(path).k[1](out, 21)
    assert out.tolist() == [42]


def test_host_code_is_skipped_unparsed():
    module = parse_module(r"""
        #![allow(unused)]
        /* #[kernel] /* nested */ fn no() {} */
        // #[kernel] fn no() {}
        struct Host<'a, const N: usize = { 1 + 2 }> { text: &'a str }
        impl<'a> Host<'a> { fn go(&self) -> Result<(), Box<dyn Error>> {
            let f = |c| c == '}' || c == '\''; f("#[kernel] \" {")?; } }
        macro_rules! make { ($name:ident) => { #[kernel] fn $name() {} }; }
        static RAW: &str = r##"a "# } b"##;
        fn unreached() { vec![1].iter().map(|x| x + 1) }
        unsafe auto trait Marker {}
        #[cfg(test)] mod tests { #[kernel] fn hidden<T: Triton>() {} }
        #[cfg(not(feature = "training"))] #[kernel] fn only<T: Triton>() { wrong }
        #[cfg(feature = "training")] #[teeny_macros::kernel(backward = Other)]
        pub(crate) fn only<T: Triton>() { #[cfg(test)] wrong(); #[allow(unused)] let r#type = 1; }
    """)
    assert module.kernels == ["only"]
    assert module.check("only", {}) == []


def test_kernels_in_modules_keep_their_names_unless_they_collide():
    kernel = "#[kernel] fn {}<T: Triton>() {{}}".format
    module = parse_module(
        f"mod a {{ {kernel('k')} {kernel('alone')} }} {kernel('k')} mod b {{ mod c {{ {kernel('k')} }} }}"
    )
    assert module.kernels == ["a_k", "alone", "k", "b_c_k"]
    assert module.instantiate("b_c_k", {}).name == "b_c_k"


TUNED = """
    const WARPS: i32 = 8;
    /// Adds.
    ///
    ///   Indented.
    #[kernel]
    #[cfg_attr(teenyc, launch(grid = [cdiv(n, BLOCK) * 2, if WIDE { n.min(3) } else { 1 }], num_warps = WARPS))]
    #[tune(BLOCK = [64, 1 << 7], num_stages = [2, 3], key = [n])]
    fn add<T: Triton, E, const BLOCK: i32 = 128, const WIDE: bool>(x: T::Pointer<E>, n: i32, _: f64, mut lambda: E)
    where E: Float + Copy, T::Pointer<E>: AddOffsets<i32, 1, T::I32Tensor, Output = T::Tensor<T::Pointer<E>>>,
    {}
"""


def test_signature():
    signature = parse_module(TUNED).signature("add")
    assert signature.params == (
        Param("x", "E", True),
        Param("n", "i32", False),
        Param("_2", "f64", False),
        Param("lambda", "E", False),
    )
    assert signature.dtypes == (DTypeParam("E", ("f16", "bf16", "f32", "f64", "f8e4m3", "f8e5m2")),)
    assert signature.consts == (ConstParam("BLOCK", "i32", 128), ConstParam("WIDE", "bool"))
    assert (signature.doc, signature.num_warps, signature.num_stages) == ("Adds.\n\n  Indented.", 8, None)
    assert (signature.tune, signature.tune_key) == ((("BLOCK", (64, 128)), ("num_stages", (2, 3))), ("n",))
    leaves = {expr.arg("n"): 130, expr.arg("BLOCK"): 64, expr.arg("WIDE"): 1}
    assert [expr.evaluate(size, leaves) for size in signature.grid] == [6, 3]


def test_check_names_the_consts_that_it_lacked():
    assert parse_module(TUNED).check("add", {}) == ["WIDE"]


@pytest.mark.parametrize(
    ("bindings", "code"),
    [
        ({}, Code.MISSING_CONST),
        ({"WIDE": 1}, Code.BAD_DEFINE),
        ({"WIDE": True, "BLOCK": 2**31}, Code.BAD_DEFINE),
        ({"WIDE": True, "E": "i32"}, Code.BAD_DEFINE),
    ],
)
def test_bad_bindings(bindings, code):
    with pytest.raises(CompileError) as raised:
        lower(TUNED, **bindings)
    assert [diagnostic.code for diagnostic in raised.value.diagnostics] == [code]


def test_static_print_writes_once_though_the_kernel_is_lowered_twice(capsys):
    lower(in_kernel('T::static_print("hello"); let half = 0.5 * 1.0; let y = n as f32 * half;'))
    assert capsys.readouterr().err == "hello\n"


def test_ops_carry_their_source_line():
    function = lower(
        in_kernel(
            "\nlet y = helper(n as f32);\nT::store(out, y as i32);",
            "fn helper(x: f32) -> f32 { T::sigmoid(x) }",
        )
    )
    assert [ops_of(function, code)[0].span.line for code in (Opcode.EXP, Opcode.STORE)] == [1, 4]


def test_the_tree_is_shown_with_precedence_and_positions():
    shown = parse_module(in_kernel("n + 2 * n;")).show_ast("k")
    assert (
        "    value: Binary operator=+ @2:59\n" in shown and "      right: Binary operator=* @2:63\n" in shown
    )


def test_threads_get_the_same_ir_as_one_thread():
    source = SEEDS[0].read_text()
    module, blocks = parse_module(source), [16, 32, 64, 128] * 2
    with ThreadPoolExecutor(4) as pool:
        texts = list(
            pool.map(lambda block: print_function(module.instantiate("rows", {"BLOCK": block})), blocks)
        )
    assert texts == [print_function(lower(source, BLOCK=block)) for block in blocks]


def test_entry_point_gives_the_instance_that_it_calls(tmp_path):
    path = tmp_path / "fill.rs"
    path.write_text("""
        #![no_core] pub mod triton { pub enum Axis { X } pub trait Triton { fn lt<'a>(); } } pub use triton::*;
        pub fn fill < T : Triton, D : Num, const ON : bool, const V : i32, > (y : T :: Pointer < D > , _n : i32,)
        { if ON { T :: store(y.add_offsets(T :: program_id(Axis :: X)), V as D); } }
        type LlvmTriton = triton::llvm::triton::LlvmTriton;
        #[no_mangle]
        pub extern "C" fn fill_entry_point(y: *mut i16, _n: i32) {
            let y = LlvmPointer(y as *mut _);
            fill::<LlvmTriton, i16, true, -7>(y, _n);
        }
    """)
    function, _ = read_entry_point(path)
    assert function.name == "fill_entry_point"
    assert [(param.name, str(param.type)) for param in function.params] == [("y", "ptr<i16>"), ("_n", "i32")]
    assert ops_of(function, Opcode.STORE)[0].operands[1].constant == -7
