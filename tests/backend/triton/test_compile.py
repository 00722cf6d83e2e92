"""Compiles to cubins with no GPU. CI runs this folder on the oldest and the newest Triton."""

import re
from pathlib import Path

import pytest

import teenyc
from teenyc.backend.triton import compiler
from teenyc.backend.triton.ttir import EMITTERS
from teenyc.driver import Job, compile_for_foreign_host
from teenyc.frontend.module import read_module
from teenyc.ir.analysis.structure import contains
from teenyc.ir.codes import Code
from teenyc.ir.errors import error
from teenyc.ir.opcodes import CPU_ONLY, DERIVATIVE_MARKS, LOOPS, Opcode
from teenyc.ir.options import Options
from teenyc.passes.shared.facts import assume_nothing, judge_by_launch
from tests.passes.harness import OWN_TILES, function_of, leaves_for, source

ROOT = Path(__file__).parents[3]
EVERY_OP = read_module(Path(__file__).parent / "every_op.rs")


def phases_of(compiled):
    return {trace.phase: trace.text for trace in compiled.trace}


def matmul(arch=90, size=256, options=None, with_sass=False, **bindings):
    function = read_module(ROOT / "examples/matmul.rs").instantiate("matmul_bias", {"D": "f16"} | bindings)
    leaves = leaves_for(function, (size // 64, size // 64), M=size, N=size, K=size)
    return Job(
        function, options or Options(disabled=OWN_TILES), arch, traced=True, with_sass=with_sass
    ).compile(judge_by_launch(leaves))


def test_every_op_has_an_emitter():
    lowered_by_passes = {Opcode.DESCRIPTOR, Opcode.SLICE, Opcode.CONCAT}
    assert set(Opcode) - set(EMITTERS) == {*lowered_by_passes, *CPU_ONLY, *DERIVATIVE_MARKS}


@pytest.mark.parametrize("arch", [80, 86, 89, 90, 100, 120])
def test_a_matmul_compiles_for_each_architecture(arch):
    compiled = matmul(arch)
    (binary,), ptx = compiled.variant.binaries, phases_of(compiled)["ptx"]
    assert binary.image.startswith(b"\x7fELF")
    assert binary.registers > 0
    assert f".target sm_{arch}" in ptx
    assert ("cp.async.bulk.tensor" in ptx) == (arch >= 90) == (len(binary.tensor_maps) == 3)
    assert {90: "wgmma", 100: "tcgen05.mma"}.get(arch, "mma.sync") in ptx


def test_unoptimised_descriptors_are_built_on_the_device():
    (binary,) = matmul(options=Options(optimize=False)).variant.binaries
    assert (binary.scratch_bytes, binary.tensor_maps) == (3 * 128, ())


def test_the_pointer_form_is_vectorised_and_pipelined_when_its_facts_hold():
    ptx = phases_of(matmul(options=Options(descriptors="pointers")))["ptx"]
    assert re.search(r"cp\.async\.cg\.shared\.global .*0x10", ptx)
    assert "cp.async.bulk" not in ptx


def test_source_lines_reach_the_ttir_and_the_cubin():
    phases = phases_of(matmul(with_sass=True))
    line = next(
        n
        for n, text in enumerate((ROOT / "examples/matmul.rs").read_text().splitlines(), 1)
        if "T::dot" in text
    )
    assert f'"matmul.rs":{line}:' in phases["ttir"]
    assert re.search(rf'matmul\.rs", line {line}\b', phases["sass"])


def test_a_pipeline_gets_as_many_stages_as_fit():
    compiled = matmul(86, options=Options(optimize=False), TILE_M=128, TILE_N=128, TILE_K=128)
    assert compiled.variant.plan.steps[0].num_stages < 3
    assert compiled.variant.binaries[0].shared_bytes <= 99 * 1024


@pytest.mark.parametrize("name", EVERY_OP.kernels)
def test_every_op_compiles(name):
    dtypes = EVERY_OP.signature(name).dtypes
    for dtype in (
        [each for each in ("f32", "bf16", "f64", "i8", "u64") if each in dtypes[0].allowed]
        if dtypes
        else [None]
    ):
        function = EVERY_OP.instantiate(name, {"D": dtype} if dtype else {})
        assert Job(function).compile(assume_nothing).variant.binaries[0].registers > 0


def test_the_samples_hold_every_op():
    seen = {op.code for name in EVERY_OP.kernels for op in EVERY_OP.instantiate(name, {}).walk()}
    # The matmul has the descriptors, and only passes make the rest.
    assert set(Opcode) - seen == {code for code in Opcode if "descriptor" in code} | {
        *DERIVATIVE_MARKS,
        Opcode.ADDRESS,
        *CPU_ONLY,
    }


@pytest.mark.parametrize(
    "body",
    [
        "let mut i = 1; loop { if i >= 1 { break; } i += 1; T::store(x.add_offsets(T::arange(0, 64)), i); }",
        "for i in 0..n { if i != 0 { T::store(x.add_offsets(T::arange(0, 64) + 7 / i), 7 % i); } }",
        "let mut h = 4; for _ in 0..n { for _ in 0..h & 3 { h += T::sum(T::load(x + tile(4, 8))); } } T::store(x, h);",
        "let most = (n as u32).max(4294967295u32) as i32 + 1; let mut i = 0;"
        "loop { if i >= most { break; } i += 1; T::store(x.add_offsets(T::arange(0, 64)), i); }",
        "let wide = T::gather(T::load(x.add_offsets(tile(4, 8))), tile(16, 8) % 4, 0);"
        "T::store(x.add_offsets(tile(16, 8)), wide);",
    ],
    ids=["dead branch", "zero divisor", "dead loop", "absorbed bound", "long gather"],
)
def test_what_crashes_triton_is_steered_around(body, capfd):
    tile = "fn tile<T: Triton>(r: i32, c: i32) -> T::I32Tensor { T::reshape(T::arange(0, r * c), &[r, c]) }"
    function = function_of(source("x: *i32, n: i32", body.replace("tile(", "tile::<T>(")) + tile)
    assert Job(function, Options(optimize=False)).compile(assume_nothing).warnings == ()
    assert capfd.readouterr().err == ""


def test_a_sum_of_products_does_not_become_a_tf32_dot():
    body = """let at = T::reshape(T::arange(0, 256), &[16, 16]);
    let products = T::expand_dims(T::load(x.add_offsets(at)), 2) * T::expand_dims(T::load(y.add_offsets(at)), 0);
    T::store(y.add_offsets(at), T::sum(products, Some(1)));"""
    compiled = Job(function_of(source("x: *f32, y: *f32", body)), traced=True).compile(assume_nothing)
    assert "tt.dot" not in phases_of(compiled)["ttir"]


@pytest.mark.parametrize(
    ("dividend", "is_fast"), [("i + T::program_id(Axis::X) * 512", True), ("i - 256", False)]
)
def test_a_tile_divides_directly_only_where_it_is_not_negative(dividend, is_fast):
    function = function_of(
        source("y: *i32", f"let i = T::arange(0, 512); T::store(y.add_offsets(i), ({dividend}) / 8);")
    )
    ttir = phases_of(Job(function, traced=True).compile(judge_by_launch(leaves_for(function, (4,)))))["ttir"]
    assert "divsi" not in ttir
    assert ("absi" not in ttir) == is_fast


def test_a_nest_that_the_backend_fails_on_is_flattened_with_a_warning(monkeypatch):
    def fail_on_nests(function, *args, real=compiler.compile_function, **keywords):
        if any(op.code in LOOPS and contains(op, LOOPS) for op in function.walk()):
            raise error(Code.BACKEND_FAILED, "no nests")
        return real(function, *args, **keywords)

    monkeypatch.setattr(compiler, "compile_function", fail_on_nests)
    function = function_of(
        source("y: *i32, n: i32", "for i in 0..n { for j in 0..i { T::store(y.add_offsets(j), i); } }")
    )
    assert [warning.code for warning in Job(function).compile(assume_nothing).warnings] == [
        Code.FLATTENED_ON_RETRY,
        Code.OPTIMISER_DROPPED,
    ]
    with pytest.raises(teenyc.CompileError, match="no nests"):
        Job(function, Options(flatten_loops="never")).compile(assume_nothing)


def test_an_atomic_that_the_gpu_lacks_is_refused_at_its_line():
    function = function_of(source("y: *i8", "T::atomic_add(y.add_offsets(0), 1);"))
    with pytest.raises(teenyc.CompileError, match=r"(?s)no `atomic_add` for i8.*:3:1"):
        Job(function).compile(assume_nothing)


@pytest.mark.parametrize("keeps_tiles", [True, False])
def test_a_foreign_host_gets_every_form_and_the_whole_signature(keeps_tiles):
    function = read_module(ROOT / "examples/matmul.rs").instantiate("matmul_bias", {})
    options = Options(disabled=frozenset(["schedule_formulas"] * keeps_tiles))
    compiled = compile_for_foreign_host(function, 90, None, options)
    (binary,) = compiled.variant.binaries
    ptx = binary.image.decode()
    assert (
        len(re.findall(r"\.param .*matmul_bias_param_\d+", ptx[: ptx.index(".reqntid")]))
        == len(function.params) + 2
    )
    assert ("cp.async.bulk.tensor" in ptx) == (binary.scratch_bytes > 0) == keeps_tiles
    assert ("m64n128k" in ptx) != keeps_tiles
    assert "st.global" in ptx
    assert not compiled.warnings
    assert ".func" not in ptx
    assert (binary.threads, binary.tensor_maps) == (128, ())


def test_a_package_s_ladder_is_short_and_ends_in_a_variant_that_assumes_nothing():
    job = Job(read_module(ROOT / "examples/matmul.rs").instantiate("matmul_bias", {}))
    guards = [job.plan(judge).variant.plan.guard for judge in job.ladder()]
    assert 2 < len(guards) <= 9
    assert [guard == () for guard in guards] == [False] * (len(guards) - 1) + [True]


def test_a_kernel_that_would_keep_triton_busy_for_minutes_is_refused():
    body = "let p = x.add_offsets(T::arange(0, 65536)); let mut v = T::load(p);" + "v = T::exp(v) * v;" * 500
    with pytest.raises(teenyc.CompileError, match="past the limit of 100000"):
        Job(function_of(source("x: *f32", body + "T::store(p, v);"))).compile(assume_nothing)
