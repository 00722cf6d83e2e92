"""Products as their authors might write them, with small tiles."""

from tests.passes.harness import source

_PLACE = """
    let rows = T::expand_dims(T::program_id(Axis::X) * 16 + T::arange(0, 16), 1);
    let columns = T::expand_dims(T::program_id(Axis::Y) * 16 + T::arange(0, 16), 0);
    let inside = (rows < m) & (columns < n);"""


def gemm(dtype="f32", precision="TF32", left="x", right="y", result="total", write=None, second=False):
    """`c = result`, where `total` sums `left * right` and `other` sums `x * z`. Each matrix has any strides."""
    wide = {"i8": "i32", "f64": "f64"}.get(dtype, "f32")
    write = write or f"T::store(at, {result}, Some(inside))"
    body = f"""{_PLACE}
    let (mut total, mut other) = (T::zeros::<{wide}>(&[16, 16]), T::zeros::<{wide}>(&[16, 16]));
    for step in 0..T::cdiv(k, 32) {{
        let across = T::expand_dims(step * 32 + T::arange(0, 32), 0);
        let down = T::expand_dims(step * 32 + T::arange(0, 32), 1);
        let (live, live_down) = ((rows < m) & (across < k), (down < k) & (columns < n));
        let x = T::load(a + (rows * am + across * ak), Some(live));
        let y = T::load(b + (down * bk + columns * bn), Some(live_down));
        total = T::dot({left}, {right}, Some(total), InputPrecision::{precision});
        if {str(second).lower()} {{
            let z = T::load(b + (down * bk + (columns + n) * bn), Some(live_down));
            other = T::dot(x, z, Some(other), InputPrecision::{precision});
        }}
    }}
    let at = c + (rows * cm + columns * cn);
    {write};"""
    pointers = f"a: *{dtype}, b: *{dtype}, c: *{wide}, _d: *{wide}"
    return source(
        f"{pointers}, m: i32, n: i32, k: i32, am: i32, ak: i32, bk: i32, bn: i32, cm: i32, cn: i32", body
    )


BY_ADDENDS = source(
    "a: *f32, b: *f32, c: *f32, _d: *f32, m: i32, n: i32, k: i32, am: i32, ak: i32, bk: i32, bn: i32, cm: i32, cn: i32",
    f"""{_PLACE}
    let mut total = T::zeros::<f32>(&[16, 16]);
    for at in 0..k {{
        let x = T::load(a + (rows * am + at * ak), Some(rows < m));
        total += x * T::load(b + (at * bk + columns * bn), Some(columns < n));
    }}
    T::store(c + (rows * cm + columns * cn), total, Some(inside));""",
)


def gram(precision):
    return source(
        "a: *f32, shift: *f32, c: *f32, m: i32, k: i32, am: i32, ak: i32",
        f"""let n = m; {_PLACE}
    let view = T::make_tensor_descriptor(a, &[m, k], &[am, ak], &[16, 16]);
    let mut total = T::zeros::<f32>(&[16, 16]);
    for step in 0..T::cdiv(k, 16) {{
        let x = T::load_tensor_descriptor(view, &[T::program_id(Axis::X) * 16, step * 16]);
        let y = T::load_tensor_descriptor(view, &[T::program_id(Axis::Y) * 16, step * 16]);
        total = T::dot(x, T::trans(y, &[1, 0]), Some(total), InputPrecision::{precision});
    }}
    T::store(c + (rows * m + columns), total + T::load(shift + columns, Some(columns < m)), Some(inside));""",
    )


def batched(shares_b):
    return source(
        "a: *f16, b: *f16, c: *f32, m: i32, n: i32, k: i32",
        f"""{_PLACE}
    let item = T::program_id(Axis::Z);
    let mut total = T::zeros::<f32>(&[16, 16]);
    for step in 0..T::cdiv(k, 16) {{
        let across = T::expand_dims(step * 16 + T::arange(0, 16), 0);
        let down = T::expand_dims(step * 16 + T::arange(0, 16), 1);
        let x = T::load(a + ((item * m + rows) * k + across), Some((rows < m) & (across < k)));
        let own = {"0" if shares_b else "item"};
        let y = T::load(b + ((own * k + down) * n + columns), Some((down < k) & (columns < n)));
        total = T::dot(x, y, Some(total), InputPrecision::TF32);
    }}
    T::store(c + ((item * m + rows) * n + columns), total, Some(inside));""",
    )


CONVOLUTION = source(
    "x: *f16, w: *f16, y: *f32, m: i32, n: i32, k: i32, taps: i32",
    f"""{_PLACE}
    let item = T::program_id(Axis::Z);
    let mut total = T::zeros::<f32>(&[16, 16]);
    for tap in 0..taps {{
        for step in 0..T::cdiv(k, 16) {{
            let across = T::expand_dims(step * 16 + T::arange(0, 16), 0);
            let down = T::expand_dims(step * 16 + T::arange(0, 16), 1);
            let from = rows + tap - 1;
            let inputs = T::load(x + ((item * m + from) * k + across), Some((from >= 0) & (from < m) & (across < k)));
            let weights = T::load(w + ((tap * k + down) * n + columns), Some((down < k) & (columns < n)));
            total = T::dot(inputs, weights, Some(total), InputPrecision::TF32);
        }}
    }}
    T::store(y + ((item * m + rows) * n + columns), total, Some(inside));""",
)
"""Along one axis, with the channels last, and a border of zeros that is 1 wide at the start."""

DIRECT_CONVOLUTION = source(
    "x: *f32, w: *f32, y: *f32, inputs: i32, outputs: i32, height: i32, width: i32",
    """
    let (channel, row) = (T::program_id(Axis::Y), T::program_id(Axis::Z));
    let columns = T::program_id(Axis::X) * 16 + T::arange(0, 16);
    let mut total = T::zeros::<f32>(&[16]);
    for input in 0..inputs {
        for down in 0..3 {
            for across in 0..3 {
                let (from, at) = (row + down - 1, columns + across - 1);
                let live = (at >= 0) & (at < width) & (columns < width) & (from >= 0) & (from < height);
                let pixels = T::load(x + ((input * height + from) * width + at), Some(live));
                total += pixels * T::load(w + (((channel * inputs + input) * 3 + down) * 3 + across));
            }
        }
    }
    T::store(y + ((channel * height + row) * width + columns), total, Some(columns < width));""",
)
"""3 x 3, with the channels first, a border of zeros, and no `dot`."""
