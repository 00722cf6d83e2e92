"""The static warning, held against what the sanitizer finds on a launch of four programs."""

import numpy as np
import pytest

import teenyc
from teenyc.ir.codes import Code
from teenyc.ir.render import render
from teenyc.passes.race_warning import race_warnings
from tests.passes.harness import function_of, source

PRELUDE = "let id = T::program_id(Axis::X);\nlet lanes = T::arange(0, 4);\n"


def at(offset, buffer="x"):
    return f"{buffer}.add_offsets(lanes + ({offset}))"


def add_to(offset, mask="None"):
    """Adds this program's own part of `y` to `x`, by a load and a store."""
    total = f"T::load({at(offset)}, {mask}) + T::load({at('id * 4', 'y')})"
    return f"T::store({at(offset)}, {total}, {mask});"


def sum_into(offset, loaded, steps="0..n"):
    return f"""let mut total = T::zeros::<f32>(&[4]);
for k in {steps} {{ total = total + T::load({at(loaded)}); }}
T::store({at(offset)}, total);"""


def product_into(buffer, loaded):
    return f"""let (row, column) = (id / n * 4, id % n * 4);
let tiles = T::make_tensor_descriptor(x, &[8, 8], &[8, 1], &[4, 4]);
let mut total = T::zeros::<f32>(&[4, 4]);
for k in 0..n {{ total = total + T::load_tensor_descriptor(tiles, &[{loaded}]); }}
let out = T::make_tensor_descriptor({buffer}, &[8, 8], &[8, 1], &[4, 4]);
T::store_tensor_descriptor(out, &[row, column], total);"""


ROW = "let row = id / n;\n"
MARK_ROW = f"T::store({at('32 + id * 4', 'y')}, T::full::<f32>(&[4], row as f32));"
RACING = {
    "one total for all": add_to("0"),
    "one total, behind a bounds check": f"if id >= 2 * n {{ return; }}\n{add_to('0')}",
    "a total for each remainder": ROW + add_to("id % n * 4") + MARK_ROW,
    "a remainder worked out by hand": ROW + add_to("(id - row * n) * 4"),
    "a total for each quotient": f"{add_to('id / n * 4')} T::store({at('32 + id * 4', 'y')}, (id % n) as f32);",
    "a sweep over every part": sum_into("id * 4", "k * 4"),
    "a sweep in a while": f"""let mut total = T::zeros::<f32>(&[4]);
let mut done = 0;
while done < 4 * n {{ total = total + T::load({at("done")}); done += 4; }}
T::store({at("id * 4")}, total);""",
    "scaling by the first part": f"T::store({at('id * 4')}, T::load({at('id * 4')}) * T::load({at('0')}));",
    "tiles down a column": product_into("x", "k * 4, column"),
    "tiles along a row": product_into("x", "row, k * 4"),
}
SOUND = {
    "each its own part": add_to("id * 4"),
    "both halves of the id": add_to("(id % n * n + id / n) * 4"),
    "a rotation of the parts": add_to("(id + 1) % (2 * n) * 4"),
    "the first program alone": f"if id == 0 {{ {add_to('0')} }}",
    "the others leave": f"if id > 0 {{ return; }}\n{add_to('0')}",
    "the last program alone": f"if id == 2 * n - 1 {{ {add_to('0')} }}",
    "a mask that deals out the lanes": add_to("0", "Some(lanes.ge(id) & lanes.lt(id + 1))"),
    "an atomic": f"T::atomic_add({at('0')}, T::load({at('id * 4', 'y')}));",
    "a sweep over its own row": sum_into("id * n * 4", "(id * n + k) * 4"),
    "a place in its own row": sum_into("(id * n + id % n) * 4", "(id * n + k) * 4"),
    "the output beside the input": sum_into("(n + id) * 4", "k * 4"),
    "the input beside the output": sum_into("id * 4", "k * 4", steps="2 * n..3 * n"),
    "tiles to another buffer": product_into("y", "k * 4, column"),
    "its own tile": product_into("x", "row, column"),
}


def text_of(body):
    return source("x: *f32, y: *f32, n: i32", PRELUDE + body)


def warnings_of(body):
    return race_warnings(function_of(text_of(body)))


def sanitize(body, grid=(4,)):
    x, y = np.arange(128, dtype=np.float32).reshape(2, 64) + 2
    teenyc.loads(text_of(body), sanitize=True).k[grid](x, y, 2)


@pytest.mark.parametrize("name", RACING)
def test_a_race_is_warned_of_once(name):
    with pytest.raises(teenyc.KernelFault, match="race"):
        sanitize(RACING[name])
    (warning,) = warnings_of(RACING[name])
    assert (warning.code, warning.level) == (Code.PROGRAMS_RACE, "warning")
    assert "`x`" in warning.message


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_kernel_gets_no_warning(name):
    sanitize(SOUND[name])
    assert warnings_of(SOUND[name]) == []


def test_an_axis_that_the_address_ignores():
    batch = "let id = id + 2 * T::program_id(Axis::Y);\n"
    racing = f"let channel = id;\n{batch}{add_to('channel * 4')}"
    with pytest.raises(teenyc.KernelFault, match="race"):
        sanitize(racing, (2, 2))
    assert len(warnings_of(racing)) == 1
    sanitize(batch + add_to("id * 4"), (2, 2))
    assert warnings_of(batch + add_to("id * 4")) == []


def test_a_kernel_for_one_program_gets_no_warning():
    assert warnings_of(sum_into("0", "k * 4") + f"T::store({at('0')}, T::load({at('0')}) * 2.0);") == []


def test_programs_that_synchronise_get_no_warning():
    ticket = (
        f"let ticket = T::atomic_add({at('0', 'y')}, 1.0);\nT::store({at('32 + id * 4', 'y')}, ticket);\n"
    )
    assert warnings_of(ticket + RACING["a sweep over every part"]) == []


def test_it_points_at_the_load_and_the_store():
    (warning,) = warnings_of(RACING["a sweep over every part"])
    lines = render(warning).splitlines()
    marked = {
        label: lines[i - 1]
        for i, line in enumerate(lines)
        for label in ("loaded", "stored")
        if f"{label} here" in line
    }
    assert "T::load(" in marked["loaded"]
    assert "T::store(" in marked["stored"]
