import ast
import json
import os
import shlex
import sys

import numpy as np
import pytest

import teenyc
from teenyc.ir import expr
from teenyc.ir.packages import target_for
from teenyc.runtime.arguments import Config
from teenyc.runtime.package import Manifest, PackageCode
from tests.agreement import assert_agrees
from tests.buffers import Guarded, cdiv
from tests.packages.opening import import_package
from tests.tools.command import COMMAND, MATMUL, SCALE, contents, run_program, storing, succeed, write

# M, N, K, and how many elements into its buffer each view starts. The last is large enough for a plan of two steps.
MATMULS = [(64, 128, 32, 0), (70, 100, 52, 0), (33, 10, 30, 0), (64, 64, 32, 1), (128, 1024, 512, 0)]


def check_matmul(launch, kernel, m, n, k, skew):
    memory = Guarded()
    a, b, bias = (memory.random(*shape, skew=skew) for shape in ((m, k), (k, n), (n,)))
    c = memory.output(m, n, skew=skew)
    launch(kernel, (cdiv(m, 64), cdiv(n, 64)), a, b, bias, c, m, n, k)
    assert_agrees(c, a.astype(np.float64) @ b + bias, "tf32")
    memory.check()


def run_scale(kernel, dtype=np.float32, **keywords):
    x, y = np.arange(300, dtype=dtype), np.zeros(300, dtype)
    kernel[2](x, y, 300, 0.5, **keywords)
    np.testing.assert_array_equal(y, x / 2)


@pytest.mark.parametrize("sizes", MATMULS)
def test_an_imported_kernel_is_right(launch, matmul, sizes):
    check_matmul(launch, import_package(matmul).matmul_bias, *sizes)


@pytest.mark.gpu
def test_a_card_with_no_cubin_runs_the_ptx(tmp_path):
    import torch

    from tests.devices import launch_on_gpu

    other = "sm_90" if torch.cuda.get_device_capability()[0] == 8 else "sm_80"
    succeed("compile", MATMUL, "--arch", other, "-o", tmp_path)
    kernel = import_package(tmp_path / "matmul").matmul_bias
    for sizes in MATMULS:
        check_matmul(launch_on_gpu, kernel, *sizes)
    assert all(b".entry" in binary.image for variant in kernel._variants() for binary in variant.binaries)


def test_the_example_program(matmul):
    assert "agrees with NumPy" in run_program(sys.executable, MATMUL.with_suffix(".py"), matmul.parent)


def test_a_package_is_like_a_module(scale):
    package = import_package(scale)
    assert dir(package) == package.__all__ == ["scale"]
    assert package.scale is package.scale
    assert package.scale.__doc__ == "Multiplies by `factor`."
    with pytest.raises(AttributeError, match="no kernel `scael`; it has scale"):
        package.scael  # noqa: B018


def test_what_was_built_one_way_may_be_left_out_or_named(scale):
    kernel = import_package(scale).scale
    run_scale(kernel)
    run_scale(kernel, np.float16, BLOCK=256)
    run_scale(kernel, num_warps=kernel._variants()[0].plan.steps[0].num_warps)


@pytest.mark.parametrize(
    ("keywords", "flags"),
    [
        ({"BLOCK": 512}, "-D BLOCK=256,512"),
        ({"dtype": np.float64}, "-D D=f32,f16,f64"),
        ({"num_warps": 32}, "--num-warps 32"),
    ],
)
def test_what_was_not_built_is_refused_with_a_command_that_builds_it(scale, keywords, flags):
    with pytest.raises(teenyc.LaunchError) as refusal:
        run_scale(import_package(scale).scale, **keywords)
    assert "only with D=f32, BLOCK=256 or with D=f16, BLOCK=256" in str(refusal.value)
    assert f"`teenyc compile ops.rs -D BLOCK=256 -D D=f32,f16 --arch sm_80 --arch sm_90 {flags}`" in str(
        refusal.value
    )


@pytest.mark.parametrize(
    ("card", "built", "expected"),
    [
        (89, "sm_80 sm_86 sm_90 ptx", "sm_86"),
        (86, "sm_80 sm_89 ptx", "sm_80"),
        (80, "sm_86 ptx", "ptx"),
        (87, "sm_80 ptx", "ptx"),
        (90, "sm_80 sm_90 ptx", "sm_90"),
        (103, "sm_100 ptx", "ptx"),
        (130, "sm_120 ptx", "ptx"),
        (100, "sm_90", None),
        (75, "sm_80 ptx", None),
    ],
)
def test_which_code_a_card_runs(card, built, expected):
    assert target_for(card, built.split()) == expected


def test_a_launch_gets_the_first_variant_that_admits_it_on_its_card(scale):
    manifest = Manifest(scale)
    code, config = PackageCode(manifest, manifest.kernels["scale"]), Config((("D", "f32"), ("BLOCK", 256)))

    def chosen(arch, x):
        leaves = {
            expr.arg("n"): 2**17,
            expr.SM_COUNT: 100,
            expr.grid(0): 2**9,
            expr.grid(1): 1,
            expr.grid(2): 1,
        }
        for name, address in (("x", x), ("y", 2**20)):
            leaves |= {expr.address(name): address, expr.extent(name): 2**17, expr.before(name): 0}
        return code.variant(config, leaves, arch)

    assert "address(x) % 16 == 0" in chosen(90, 4096).plan.describe_guard()
    assert "address(x) % 16" not in chosen(90, 4100).plan.describe_guard()
    assert chosen(86, 4096) == chosen(80, 4096) != chosen(90, 4096)
    assert b".target sm_80" in chosen(120, 4096).binaries[0].image
    with pytest.raises(teenyc.LaunchError, match=r"for sm_75, only for sm_80, sm_90, ptx;.* --arch sm_75`"):
        chosen(75, 4096)


def test_strict_descriptors_get_no_ptx_and_refuse_what_tma_cannot_take(tmp_path):
    succeed("compile", MATMUL, "--descriptors", "strict", "--arch", "sm_90", "-O0", "-o", tmp_path)
    assert not list(tmp_path.glob("matmul/*.ptx"))
    with pytest.raises(teenyc.LaunchError, match="`a` cannot use TMA"):
        check_matmul(
            lambda kernel, grid, *args: kernel(*args),
            import_package(tmp_path / "matmul").matmul_bias,
            8,
            8,
            30,
            0,
        )


def edit_manifest(folder, change):
    data = json.loads((folder / "manifest.json").read_text())
    change(data)
    (folder / "manifest.json").write_text(json.dumps(data, indent=7, sort_keys=True))


def test_a_formatter_may_rewrite_the_manifest(scale):
    edit_manifest(scale, lambda data: None)
    run_scale(import_package(scale).scale)


def truncate(folder, pattern):
    for path in folder.glob(pattern):
        path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (
            lambda p: edit_manifest(p, lambda data: data.update(format_version=2)),
            "version 2.* upgrade teenyc",
        ),
        (lambda p: edit_manifest(p, lambda data: data["kernels"].clear()), "manifest.json does not match"),
        (lambda p: truncate(p, "*.json"), "not a JSON object"),
        (lambda p: (p / "manifest.json").write_text("3"), "not a JSON object"),
        (lambda p: (p / "manifest.json").unlink(), "cannot read manifest.json"),
        (lambda p: truncate(p, "*.cubin"), r"cubin does not match its checksum.* ops.rs -D BLOCK=256"),
        (lambda p: truncate(p, "*.ir"), "ir does not match"),
        (lambda p: [path.unlink() for path in p.glob("*.cubin")], "cannot read scale"),
    ],
)
def test_damage_is_named(scale, damage, expected):
    damage(scale)
    with pytest.raises(teenyc.LaunchError, match=expected) as refusal:
        run_scale(import_package(scale).scale)
    assert "`teenyc compile" in str(refusal.value)


def test_the_rebuild_command_gives_the_same_bytes_anywhere(tmp_path):
    source = write(tmp_path / "here" / "it's.rs", SCALE + storing(1))
    other = write(tmp_path / "other.rs", storing(1, generics="const OTHER: i32"))
    flags = [
        "-k",
        "scale",
        "-D",
        "BL*=64",
        "-D",
        "OTHER=1",
        "--num-stages",
        "2",
        "--deterministic",
        "--c-api",
    ]
    succeed("compile", source, other, *flags, "-j8", "-o", tmp_path / "first")
    first = contents(tmp_path / "first" / "it_s")
    elsewhere = write(
        tmp_path / "else" / "where" / source.name, source.read_text().replace("\n", "\r\n")
    ).parent
    _, *words = shlex.split(json.loads(first["manifest.json"])["rebuild"])
    run_program(*COMMAND, *words, "-j1", cwd=elsewhere, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert contents(elsewhere / "build" / "it_s") == first


def test_awkward_names_and_doc_comments_stay_names_and_text(tmp_path):
    doc = 'Ends """ and \\N{x} here, in é: \\\nraise SystemExit "'
    text = "".join(f"/// {line}\n" for line in doc.split("\n")) + storing("int + stream", "lambda")
    text = text.replace("<i32>)", "<i32>, int: i32, stream: i32, _builtins: bool)") + storing(
        3, "open_package"
    )
    succeed("compile", write(tmp_path / "class.rs", text), "-o", tmp_path)
    package, y = import_package(tmp_path / "class_"), np.zeros(1, np.int32)
    package.lambda_[1](y, int=4, stream_=5, _builtins=True)
    assert y[0] == 9
    package.open_package[1](y)
    assert y[0] == 3

    stub = (tmp_path / "class_" / "__init__.pyi").read_text(encoding="utf-8")
    tree = ast.parse(stub)
    assert [node.target.id for node in tree.body if isinstance(node, ast.AnnAssign)] == [
        "lambda_",
        "open_package",
    ]
    call = next(node for node in ast.walk(tree) if getattr(node, "name", "") == "__call__")
    assert [arg.arg for arg in call.args.args] == ["y", "int", "stream_", "_builtins"]
    assert ast.get_docstring(call) == doc
    exec(stub, {})


def test_tuned_packages_pick_the_winners(tmp_path, monkeypatch):
    monkeypatch.setenv("TEENYC_CACHE_DIR", str(tmp_path))
    attributes = "#[kernel]\n#[launch(grid = [cdiv(n, BLOCK)])]\n#[tune(BLOCK = [32, 64], key = [n])]"
    source = write(tmp_path / "ops.rs", SCALE.replace("#[kernel]", attributes))
    assert "no tuning results" in succeed("compile", source, "--tuned", "-D", "BLOCK=8", "--emit", "ir").err
    x, y = np.arange(300, dtype=np.float32), np.zeros(300, np.float32)
    teenyc.load(source).scale(x, y, 300, 2.0)
    succeed("compile", source, "--tuned", "-o", tmp_path)
    (kernel,) = Manifest(tmp_path / "ops").read_all().kernels
    assert [each.bindings["BLOCK"] for each in kernel.instances] == [kernel.winners[0]["chosen"]["BLOCK"]]
    assert "tuned on cpu at n=300" in succeed("inspect", tmp_path / "ops").out
    import_package(tmp_path / "ops").scale(x, y, 299, 3.0)
    np.testing.assert_array_equal(y, [*(x[:299] * 3), 598])
