"""The report, used in a real browser."""

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from teenyc import explain
from teenyc.ir import expr
from teenyc.runtime.processors import runnable
from teenyc.tools.report.launch_form import encoded
from tests.backend.host import test_values
from tests.packages.opening import import_package
from tests.tools.browser import CONTROL, SHIFT, Browser
from tests.tools.command import SCALE, storing, succeed, teenyc, write

HOSTILE = "// </script><script>document.title = 'run'</script><img src=x> <!-- {{script}} &amp; \u2028 é"
SOURCE = f"""\
{HOSTILE}
mod maths;
#[kernel]
fn k<T: Triton>(x: T::Pointer<f32>, y: T::Pointer<f32>) {{
    let i = T::arange(0, 512);
    let value = T::load(x.add_offsets(i));
    T::store(y.add_offsets(i), maths::root::<T>(value));
}}
"""
# Its `sqrt` has the line and the column of the kernel's load, which is all that Triton keeps.
HELPER = (
    "\n" * 4
    + "pub fn root<T: Triton>(x: T::Tensor<f32>) -> T::Tensor<f32> {\n"
    + " " * 16
    + "T::sqrt(x)\n}\n"
)

PRODUCT = """\
#[kernel]
fn product<T: Triton>(a: T::Pointer<f16>, b: T::Pointer<f16>, y: T::Pointer<f32>) {
    let tile = T::expand_dims(T::arange(0, 64), 1) * 64 + T::arange(0, 64);
    let view = T::make_tensor_descriptor(a, &[1024, 64], &[64, 1], &[64, 64]);

    let mut total = T::zeros::<f32>(&[64, 64]);
    for t in 0..16 {
        let left = T::load_tensor_descriptor(view, &[t * 64, 0]);
        total = T::dot(left, T::load(b + tile), Some(total), InputPrecision::IEEE);
    }
    T::store(y + tile, total);
}
"""
LONG_SUM = """\
#[kernel]
#[launch(grid = [2])]
fn long_sum<T: Triton>(x: T::Pointer<f32>, y: T::Pointer<f32>, n: i32) {
    let mut total = T::zeros::<f32>(&[32]);
    for t in 0..n {
        total += T::load(x + t * 32 + T::arange(0, 32));
    }
    T::store(y + T::program_id(Axis::X), T::sum(total));
}
"""
COPY = """\
#[kernel]
#[launch(grid = [cdiv(n, BLOCK)])]
fn copy<T: Triton, const BLOCK: i32 = 64>(x: T::Pointer<f32>, y: T::Pointer<f32>, n: i32, step: i32) {
    let i = T::program_id(Axis::X) * BLOCK + T::arange(0, BLOCK);
    let value = T::load(x + i * step, Some(i < n));
    let root = T::sqrt(value);
    T::store(y + i, root, Some(i < n));
}
"""
DERIVED = """\
#[kernel]
#[differentiable(inputs = [x], outputs = [y])]
fn wave<T: Triton>(x: T::Pointer<f32>, y: T::Pointer<f32>) {
    let value = T::load(x + T::arange(0, 16));
    let height = T::sin(value);
    T::store(y + T::arange(0, 16), height);
}
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(
        shutil.which("chromium") or pytest.skip("needs chromium"), tmp_path_factory.mktemp("profile")
    )
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """Makes each when it is first asked for."""
    folder = tmp_path_factory.mktemp("report")
    write(folder / "maths.rs", HELPER)
    recipes = {
        "naïve <k>": (SOURCE, "sm_90", "-O0", "--disable", "align_accesses"),
        "product": (PRODUCT, "sm_90", "-O0", "--disable", "align_accesses"),
        "long_sum": (
            LONG_SUM,
            "sm_90",
            "--disable",
            "schedule_formulas,align_accesses,resize_strips,merge_programs",
        ),
        "copy": (COPY, runnable()[0]),
        "derived": (DERIVED, runnable()[0], "-k", "wave_vjp", "-O0"),
    }

    def page(name):
        if not (path := folder / f"{name}.html").exists():
            text, *flags = recipes[name]
            succeed("report", write(folder / f"{name}.rs", text), "--arch", *flags, "-o", path)
        return path

    return page


def in_view(browser, selector):
    """The texts of the matches that can be seen without scrolling."""
    return browser.js(
        f"findAll({json.dumps(selector)}).filter(isInView).map((node) => node.textContent.trim())"
    )


def test_the_page_refers_to_nothing_outside_itself(pages):
    assert not re.search(
        r"<\w+[^<>]* (src|href)=|url\(|@import|https?://", pages("naïve <k>").read_text("utf-8")
    )


def test_text_from_the_source_and_the_address_stays_text(browser, pages):
    browser.open(pages("naïve <k>"), "#view=Launch&grid.x=<img src=x>&line=__proto__&variant=length&pass=<b>")
    assert browser.texts("#source .line")[1] == HOSTILE
    assert browser.js("[document.title, document.images.length]") == ["k - teenyc report", 0]
    assert browser.texts(".errors") == ["x: expected a whole number or a name."]


def test_lines_light_one_another_across_phases_and_files(browser, pages):
    browser.open(pages("naïve <k>"), "#show=IR-TTIR-TTGIR-PTX-SASS")
    loads = {"IR": "load", "TTIR": "tt.load", "TTGIR": "tt.load", "PTX": "ld.global", "SASS": "LDG"}
    browser.click("#source .line", "T::load")
    for phase, load in loads.items():
        assert load in in_view(browser, f"[data-phase={phase}] .current")[0]
        assert not re.search("sqrt|MUFU", "".join(browser.texts(f"[data-phase={phase}] .lit")))
    browser.click("#source .line", "T::sqrt")
    assert "line=maths.rs%3A6" in browser.js("location.hash")
    for phase in loads:
        assert re.search("sqrt|MUFU", "".join(in_view(browser, f"[data-phase={phase}] .lit")))
    browser.click("[data-phase=PTX] .line", "st.global")
    assert ["T::store" in line for line in browser.texts("#source .lit")] == [True]


def test_a_line_leads_to_its_main_instructions_and_then_to_the_rest(browser, pages):
    browser.open(pages("product"), "#show=PTX-SASS")
    browser.click("#source .line", "T::dot")
    assert [each.count("wgmma.mma") + each.count("HGMMA") for each in in_view(browser, ".current")] == [1, 1]
    assert set(browser.texts("[data-phase=SASS] .main")) == {
        line for line in browser.texts("[data-phase=SASS] .line") if "HGMMA" in line
    }
    first = in_view(browser, ".current")
    browser.click("[data-phase=SASS] .next")
    assert [a == b for a, b in zip(first, in_view(browser, ".current"), strict=True)] == [True, False]
    browser.press("p")
    assert in_view(browser, ".current") == first

    # A pipeline's first loads come before its loop, and are only set-up.
    browser.click("#source .line", "let left")
    copies = [
        line.strip() for line in browser.texts("[data-phase=SASS] .line") if re.search("UTMALDG|LDGSTS", line)
    ]
    assert len(copies) > 1 and in_view(browser, "[data-phase=SASS] .current") == copies[-1:]


def test_the_passes_view_tells_what_changed_and_why(browser, pages):
    browser.open(pages("long_sum"), "#view=Passes&arg.n=100000")
    split, resources = (
        next(each for each in browser.texts(".accounts li") if each.startswith(name))
        for name in ("split_loops", "pick_resources")
    )
    assert re.search(r"shared among programs along grid axis Z.*\(line 5\).*too few programs", split)
    assert re.search(r"1 warps? and 3 stages.*leave some idle", resources)
    before, first, second = browser.texts(".shapes b")
    assert before == second == "2 \xd7 1 \xd7 1" and re.fullmatch(r"2 \xd7 1 \xd7 \d\d+", first)

    browser.click("#pass-list a", "split_loops")
    assert browser.texts(".shapes b") == [before, first, second]
    assert browser.texts("#diff .file") == ["Step 1 of 2", "Step 2 of 2"]
    assert all(
        any(" for " in line for line in browser.texts(f"#diff .{side}")) for side in ("added", "removed")
    )
    browser.click("#pass-list a", "pick_resources")
    assert browser.texts(".shapes td:nth-child(4)")[::2] == ["4", "1"]
    assert "changed nothing" not in browser.texts("#diff")[0]
    # The steps get their names after the last of these passes, which is no work of the next.
    assert not [name for name in browser.texts("#pass-list a") if name.startswith("add_in_dots")]

    browser.press("1")
    first, second = browser.texts("#steps .step")
    assert re.fullmatch(
        r"Step 1 writes partial_sums1 warp3 stages\d+ registers0 bytes spilled\d+ bytes shared"
        "50% occupancy: 32 programs per SM, limited by the SM's slots for programs",
        first,
    )
    assert second.startswith("Step 2 writes y4 warps")


def test_a_cpu_has_formulas_and_source_lines_and_no_warps(browser, pages):
    browser.open(pages("copy"), "#show=IR-LLIR-ASM")
    browser.click("#source .line", "T::sqrt")
    assert ["sqrt" in each for each in in_view(browser, ".current")] == [True] * 3
    browser.press("3")
    assert browser.texts("#diff pre") == ["for i < n:\n    y[i] = sqrt(x[i])"]
    browser.press("2")
    assert not re.search("warp|SM|occupancy", "".join(browser.texts("#steps, #diff, #form, #outcome")))


def test_a_derived_kernel_is_linked_to_the_forward_lines(browser, pages):
    browser.open(pages("derived"))
    assert "derives from wave" in browser.texts("#derived")[0]
    for forward, backward in {"T::sin": "cos", "T::load": "%grad_x", "T::store": "%grad_y"}.items():
        browser.click("#source .line", forward)
        assert backward in "".join(browser.texts("[data-phase=IR] .lit"))
    browser.press("2")
    assert browser.texts(".verdict")[0].startswith("This launch gets variant 1")


def explained(kernel, pool, n, step, grid, offsets, shares):
    """What the page should say, from `explain` on real arrays."""
    x = pool[offsets[0] :][: n * abs(step) + 1]
    y = pool[offsets[1] + (0 if shares else pool.size // 2) :][:n]
    said = explain(kernel[grid] if grid else kernel, x, y, n, step)
    missed = said.partition("facts that this launch missed:")[2].splitlines()
    return {
        "variant": re.findall(r"variant (\d+) of the package's (\d+)", said),
        "grids": re.findall(r"\d\. grid \((\d+), (\d+), (\d+)\)", said),
        "missed": [line.strip().replace("`", "") for line in missed if line.startswith("  ")],
    }


def test_a_launch_gets_the_variant_grids_and_missed_facts_that_explain_gives(
    browser, pages, tmp_path, monkeypatch
):
    monkeypatch.setenv("TEENYC_CPU", "native")
    succeed("compile", pages("copy").with_suffix(".rs"), "--arch", runnable()[0], "-o", tmp_path)
    kernel, rng, seen = import_package(tmp_path / "copy").copy, random.Random(0), set()
    pool = np.empty(2**24, np.float32)
    pool = pool[-pool.ctypes.data % 64 // 4 :][: 2**24 - 32]
    browser.open(pages("copy"), "#view=Launch")
    for _ in range(60):
        n, step = rng.choice([1, 7, 64, 1000, 2**20]), rng.choice([1, 1, 3, 0, -1])
        grid, shares = rng.choice([None, None, None, 1, 2**26]), rng.random() < 0.3
        offsets = rng.randrange(5), rng.randrange(5)
        fields = {"arg.n": n, "arg.step": step, "grid.x": grid, "buffer.y": "x" * shares}
        fields |= {
            "offset.x": offsets[0],
            "offset.y": offsets[1],
            "length.x": n * abs(step) + 1,
            "length.y": n,
        }
        browser.js(
            f"go({json.dumps({key: '' if value is None else str(value) for key, value in fields.items()})})"
        )
        shown = {
            "variant": re.findall(r"variant (\d+) of (\d+)", browser.texts(".verdict")[0]),
            "grids": [tuple(each.split(" \xd7 ")) for each in browser.texts("#outcome .grid")],
            "missed": browser.texts(".missed li"),
        }
        assert shown == explained(kernel, pool, n, step, grid, offsets, shares), fields
        seen.update(shown["variant"])
    assert len(seen) >= 3


def test_the_page_evaluates_expressions_as_python_does(browser, pages):
    expressions, rows = test_values.cases(600, 4)
    browser.open(pages("copy"))

    def value(each, leaves):
        try:
            return str(expr.evaluate(each, leaves))
        except expr.Undefined:
            return "null"

    for row in rows:
        given = dict(zip(test_values.TYPES, row, strict=True))
        leaves = f"(_, name) => BigInt({json.dumps({name: str(n) for name, n in given.items()})}[name])"
        found = browser.js(
            f"{json.dumps([*map(encoded, expressions)])}.map((e) => String(valueOf(e, {leaves})))"
        )
        assert found == [
            value(each, {expr.arg(name): n for name, n in given.items()}) for each in expressions
        ]
        assert 0 < found.count("null") < len(found)


def test_fields_take_arithmetic_and_say_what_is_wrong(browser, pages):
    browser.open(pages("copy"), "#view=Launch")
    browser.fill("arg.n", "cdiv(1_000, 3) * (BLOCK - 0x3e) % 500")
    assert "on grid 3 \xd7 1 \xd7 1, and" in browser.texts("#outcome")[0]  # 334 * 2 % 500 is 168.
    for text, error in {
        "n+1": "it depends on itself",
        "m": "there is no integer argument or const m",
        "1.5": "unexpected .",
        "1/0": "it divides by zero",
        "3000000000": "3000000000 is not from -2147483648 to 2147483647",
    }.items():
        browser.fill("arg.n", text)
        assert browser.texts(".errors") == [f"n: {error}."]
    browser.fill("arg.n", "0")
    assert browser.texts(".verdict") == ["The grid is empty, so nothing would run."]
    browser.open(pages("product"), "#view=Launch&length.a=5")
    assert re.match(r"This launch is refused: .*extent\(a\) = 5", browser.texts(".verdict")[0])


def test_the_address_is_the_state(browser, pages):
    def seen():
        return browser.js("""[find("#views [aria-current=true]").text, find("#variant").selectedIndex,
            find("#source .lit .gutter")?.dataset.number ?? null, find("[name='arg.n']").value]""")

    browser.open(pages("copy"), "#variant=2")
    browser.click("#source .line", "T::load")
    browser.click("#views a", "Launch")
    browser.fill("arg.n", "100")
    typed, address = seen(), browser.js("location.hash")
    assert typed[::3] == ["Launch", "100"]
    for earlier in (["Launch", 1, "5", ""], ["Code", 1, "5", ""], ["Code", 1, None, ""]):
        browser.go_back()
        assert seen() == earlier
    browser.js("location.hash = '#view=Passes&pass=schedule_formulas&line=7'")
    browser.wait_for("find('#diff h2').textContent === 'schedule_formulas'")
    assert seen()[::2] == ["Passes", "7"]
    browser.open(pages("copy"), address)
    assert seen() == typed


def test_the_keyboard_and_selections_work(browser, pages):
    browser.open(pages("product"))
    browser.press("ArrowDown", "ArrowDown", "ArrowDown", "ArrowUp")
    assert "let tile" in browser.texts("#source .lit")[0]
    browser.press("ArrowDown", modifiers=SHIFT)
    browser.press("Escape")
    assert not browser.texts(".lit")
    browser.press("Tab", "Tab", "Tab", "Enter")
    assert browser.js("[location.hash, document.activeElement.text]") == ["#view=Passes", "Passes"]

    browser.open(pages("product"), "#line=9")
    browser.click("[data-phase=SASS] .line", "HGMMA")
    top = browser.js("find('[data-phase=SASS] .code').scrollTop")
    browser.press("ArrowUp")
    browser.wait_for(f"find('[data-phase=SASS] .code').scrollTop < {top}")
    browser.drag(
        browser.centre_of("#source .line", "let mut total"), browser.centre_of("#source .line", "let left")
    )
    assert "\n    for t in 0..16 {\n        let left" in browser.js("getSelection().toString()")
    assert browser.js("location.hash") == "#line=9"
    browser.press("a", modifiers=CONTROL)
    assert browser.js("getSelection().toString()").strip() == PRODUCT.strip()


@pytest.mark.parametrize("size", [(1366, 650), (1024, 600), (600, 800)])
def test_nothing_scrolls_or_is_cut_off_sideways(browser, pages, size):
    browser.resize(*size)
    browser.open(pages("product"), "#show=IR-TTIR-TTGIR-PTX-SASS&line=9")
    for view in "123":
        browser.press(view)
        wide = "findAll('html, .figures, .pane, .code, .list').filter((box) => box.scrollWidth > box.clientWidth + 1)"
        assert browser.js(f"{wide}.map((each) => each.outerHTML.slice(0, 80))") == []
    browser.resize(1366, 650)


def test_a_report_needs_one_kernel_and_its_consts():
    source = write("k.rs", SCALE + storing(1))
    assert "choose with `-k` from `scale`, `fill`" in teenyc("report", source).err
    assert "needs a value for `BLOCK`" in teenyc("report", source, "-k", "scale").err
    assert "would overwrite its source" in teenyc("report", source, "-k", "fill", "-o", source).err
    assert not Path("report.html").exists()
