"""What does not change the compiled kernel is still not passed over in silence."""

import pytest

from teenyc.frontend.module import parse_module
from teenyc.ir.codes import Code
from teenyc.ir.errors import CompileError
from tests.frontend.helpers import in_kernel

KERNEL = "fn k<T: Triton>(n: i32) {}"


def warnings_of(source):
    """The code, the marked text and the help of each."""
    module = parse_module(source)
    module.instantiate("k", {})
    return [
        (
            each.code,
            source.split("\n")[each.span.line - 1][each.span.column - 1 : each.span.end_column - 1],
            each.help,
        )
        for each in module.file_warnings + module.kernel_warnings("k")
    ]


@pytest.mark.parametrize(
    ("source", "marked", "help"),
    [
        (f"#[kernel] #[lauch(grid = [n])] {KERNEL}", "lauch", "`launch`"),
        (f"#[cfg_attr(teenyc, tnue(key = [n]))] #[kernel] {KERNEL}", "tnue", "`tune`"),
        (f"#[kernel] #[num_warps(8)] {KERNEL}", "num_warps", "#[launch(num_warps"),
        (f"#[kernel] #[fast] {KERNEL}", "fast", ""),
        (in_kernel("", "#[kernal] fn other() {}"), "kernal", "`kernel`"),
        (in_kernel("", "#[teeny_macros::Kernel] fn other() {}"), "Kernel", "`kernel`"),
        (in_kernel("", "#[tile_kernel] fn other() {}"), "tile_kernel", "`tiled_kernel`"),
        (in_kernel("", "use gpu::kernel_v2; #[kernel_v2] fn other() {}"), "kernel_v2", "`kernel`"),
        (in_kernel("", "use gpu::kernal; #[kernal] fn other() {}"), "kernal", "`kernel`"),
        (in_kernel("", "#[gpu::warp_specialised_kernel] fn other() {}"), "warp_specialised_kernel", "#[kernel]"),
        (in_kernel("", "use teeny_macros::kernel as gpu; #[gpu] fn other() {}"), "gpu", "#[kernel]"),
        (in_kernel("", "#[teeny_macros::fused] fn other() {}"), "fused", "#[kernel]"),
        (in_kernel("", "#[triton::jit] fn other<T: Triton>(x: T::Pointer<f32>) {}"), "jit", "#[kernel]"),
        (in_kernel("", "impl Host { #[gpu::tiled_kernel] fn inner() {} }"), "tiled_kernel", "outside any"),
        (f"#[tiled_kernel(backwards = B)] {KERNEL}", "backwards", "`backward`"),
        (in_kernel("", "#[cgf(test)] mod tests {}"), "cgf", "`cfg`"),
        (in_kernel("", "#![alow(unused)]"), "alow", "`allow`"),
        (in_kernel("#[vectorize] for i in 0..n {}"), "vectorize", ""),
        (in_kernel("match n { #[cfgg(test)] 0 => {} _ => {} }"), "cfgg", "`cfg`"),
        (in_kernel("f(1);", "fn f(#[alow(unused)] a: i32) {}"), "alow", "`allow`"),
        (in_kernel("f();", "#[inlin] fn f() {}"), "inlin", "`inline`"),
        (in_kernel("#[rustfnt::skip] let a = 1;"), "skip", "`rustfmt`"),
        (f"#[kernel(backwards = B)] {KERNEL}", "backwards", "`backward`"),
        (f"#[kernel(num_warps = 8)] {KERNEL}", "num_warps", "#[launch(..)]"),
        (f"#[kernel(dtypes = [f32, f46])] {KERNEL}", "f46", "did you mean"),
        (f'#[kernel] #[launch = "grid"] {KERNEL}', "launch", "name = value"),
        (f"#[kernel] #[cfg_attr(teeny, launch(grid = [n]))] {KERNEL}", "teeny", "`teenyc`"),
        (in_kernel("", '#[cfg(feture = "x")] fn f() {}'), "feture", "`feature`"),
        (in_kernel("", "#[cfg(nto(test))] fn f() {}"), "nto", "`not`"),
        (in_kernel("", "#[cfg(teenyc, test)] fn f() {}"), "cfg", "all(..)"),
        (in_kernel("f();", "#[launch(num_warps = 8)] fn f() {}"), "launch", "`#[kernel]` function"),
        (in_kernel("#[tune(num_stages = [2])] for i in 0..n {}"), "tune", "`#[kernel]` function"),
        (in_kernel("#![launch(num_warps = 8)]"), "launch", "no `!`"),
        (in_kernel("#[kernel] fn inner() {}"), "kernel", "outside any"),
        (in_kernel("", "impl Host { #[kernel] fn inner() {} }"), "kernel", "outside any"),
        (in_kernel("", "macro_rules! make { () => { #[kernel] fn made() {} } }"), "kernel", "outside any"),
    ],
)  # fmt: skip
def test_an_attribute_that_does_nothing(source, marked, help):
    ((code, text, said),) = warnings_of(source)
    assert (code, text) == (Code.IGNORED_ATTRIBUTE, marked) and help in said


def test_the_attributes_of_rust_of_tools_and_of_host_code_are_left_alone():
    source = """
        #![allow(non_snake_case)] #![cfg_attr(docsrs, feature(doc_cfg))] #![rustfmt::skip]
        use tracing::instrument;
        #[derive(Debug, Error)] #[serde(tag = "t")] enum Host { #[error("a")] A(#[from] Io), #[default] B }
        #[pyfunction] fn host() {}
        #[rocket::launch] fn serve() {}
        #[cfg(all(has_cuda, target_os = "linux", not(test)))] mod off { #[kernal] fn f() {} }
        mod also_off { #![cfg(test)] #[launch(num_warps = 1)] fn f() {} }
        #[inline(always)] #[must_use] #[doc = "Doc."] #[instrument] #[unsafe(no_mangle)] fn f() {}
        #[cfg(test)] #[kernel] #[launch(grid = [1])] fn k() {}
        #[kernel] fn k() { #![cfg(test)] }
        #[kernel(backward = Back<A, B>, dtypes = [f32, f64])] #[allow(clippy::all)] #[cfg_attr(test, whatever)]
        fn k<T: Triton>(#[allow(unused)] n: i32) { #[rustfmt::skip] #[expect(unused)] let a = f(); }
    """
    assert warnings_of(source) == []


def test_a_file_whose_only_kernel_is_misspelt_says_so():
    with pytest.raises(CompileError, match=r"(?s)has no kernel.*did you mean `kernel`"):
        parse_module(f"#[kernal] {KERNEL}").require_kernels()


LEFT_OUT = {
    "if": "if OFF {{ {} }}",
    "else": "if !OFF {{}} else {{ {} }}",
    "arm": "match OFF {{ true => {{ {} }} false => {{}} }}",
    "guard": "match 1 {{ 0 if {{ {} true }} => {{}} _ => {{}} }}",
    "if let": "if let Some(x) = None {{ {} }}",
    "and": "let a = OFF && {{ {} true }};",
    "return": "return; {}",
    "break": "loop {{ break; {} }}",
    "no iterations": "for i in [] {{ {} }}",
    "helper": "fn outer<T: Triton>(n: i32) {{ inner::<T>(n) }}"
    "fn inner<T: Triton>(n: i32) {{ {} }} return; outer::<T>(n);",
}
MISTAKES = {
    "let a = nn + 1;": "nn",
    "helpr();": "helpr",
    "m::helpr();": "helpr",
    "T::arrange(0, 8);": "arrange",
    "n.abz();": "abz",
    "let a: f23 = 1.0;": "f23",
    "n as T::Tensr;": "Tensr",
    "n.cast::<f23>();": "f23",
    "T::zeros::<f23>(&[8]);": "f23",
    "sized::<{ OF as i32 }>();": "OF",
    "sized::<SIZ>();": "SIZ",
    "f32::MAXX;": "MAXX",
    "T::program_id(Axis::W);": "W",
    "match Axis::X { Axis::W => {} _ => {} }": "W",
    "{ let gone = 1; } gone = 2;": "gone",
    "loop { break 'outer; }": "break 'outer",
    "BROKEN;": "MISSING",
}
ITEMS = """const OFF: bool = false; const SIZE: i32 = 4; const BROKEN: i32 = MISSING;
    fn helper() {} fn sized<const N: i32>() {} mod m { pub fn helper() {} }"""


@pytest.mark.parametrize("place", LEFT_OUT)
def test_a_wrong_name_in_code_that_is_left_out(place):
    for mistake, marked in MISTAKES.items():
        found = warnings_of(in_kernel(LEFT_OUT[place].format(mistake), ITEMS))
        assert [each[:2] for each in found] == [(Code.NOT_COMPILED, marked)], mistake


def test_right_names_in_code_that_is_left_out_are_quiet():
    items = """
        const SIZE: i32 = 4;
        type Tile<T, D> = T::Tensor<D>;
        fn generic<T: Triton, D: Float, U, const N: i32 = SIZE>((a, mut b): (D, Tile<T, D>), f: impl Fn(D) -> D)
        -> [D; 2] where T::I32Tensor: types::Tensor<i32, 1>, D: Copy + Num {
            let c: U::Pointer<D> = U::cast::<D, f32>(b);
            'rows: for (i, _) in [(0, 1)] { while i < N { b = T::zeros::<D>(&[N]); continue 'rows; } }
            match Some(N) { Some(x @ 1..=SIZE) if x > 1 => x, Some(N | SIZE) | None => 0, other => later() };
            fn later() -> i32 { <f32>::MAX as _ }
            _ = D::from_f32(core::f32::consts::PI).max(D::INFINITY);
            [f(a); 2]
        }
    """
    body = "return; generic::<T, f32, T, SIZE>((1.0, n), f32::abs); generic::<T, _, T, { i32::MAX }>();"
    assert warnings_of(in_kernel(body, items)) == []


@pytest.mark.parametrize(
    ("body", "items", "expected"),
    [
        ("match n { LIMT => {} _ => {} }", "", (Code.PATTERN_BINDS, "LIMT", "did you mean `LIMIT`?")),
        (
            "match (n, n) { (0, 0) => {} (_, LIMT) => {} }",
            "",
            (Code.PATTERN_BINDS, "LIMT", "did you mean `LIMIT`?"),
        ),
        ("f(1.0);", "fn f<D: Flaot>(x: D) {}", (Code.NOT_COMPILED, "Flaot", "did you mean `Float`?")),
        ("f(1.0);", "fn f<Dt>(x: Dt) where D: Float {}", (Code.NOT_COMPILED, "D", "did you mean `Dt`?")),
        ("let a: [i32; LIMT] = [1];", "", (Code.NOT_COMPILED, "LIMT", "did you mean `LIMIT`?")),
        ("const _: () = assert!(LIMIT > 5);", "", (Code.NOT_COMPILED, "_", "use `T::static_assert`")),
    ],
)
def test_other_things_that_would_be_dropped(body, items, expected):
    assert warnings_of(in_kernel(body, f"const LIMIT: i32 = 1; {items}")) == [expected]


def test_a_helper_that_is_left_out_and_does_not_parse():
    ((code, text, _),) = warnings_of(in_kernel("return; f();", "fn f() { let a = ; }"))
    assert (code, text) == (Code.NOT_COMPILED, ";")


def test_a_long_sum_is_looked_through():
    assert [text for _, text, _ in warnings_of(in_kernel("return; nn" + " + n" * 3000 + ";"))] == ["nn"]
