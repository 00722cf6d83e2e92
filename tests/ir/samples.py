"""IR text that the tests of this folder share."""

from teenyc.ir.diagnostics import Source
from teenyc.ir.text import parse_functions

EVERY_FORM = r"""teenyc-ir 1
kernel "sum of rows"(%x: ptr<f32>, %n: i32, %d: desc<f16>[8x8]) {  @ rows.rs:1:1-9:2
  %0: i32 = const value=0  @ rows.rs:2:5-6
  %"\u00e9 1": f32 = const value=-1.52587890625e-05  @ "my dir/a:b.rs":3:9-14
  %small: bool = lt %0, %n
  %total: f32 = for %0, %n, %"\u00e9 1" stages=2 independent=true (%i: i32, %total.1: f32) {  @ rows.rs:4:5-8:6
    %total.2: f32 = if %small {
      assert %small message="a \"b\"\n// c @ d"
      %v: f32 = load %x, %small, %total.1 cache=cg volatile=true
      yield %v
    } else {
      yield %total.1
    }
    yield %total.2
  }
  %1: i32 = while %0 (%j: i32) {
    %2: bool = lt %j, %n
    yield %2
  } do (%j.1: i32) {
    barrier
    yield %n
  }
  %tile: f16[8x8] = descriptor_load %d, %0, %1
  %3: f16[8x8] = transpose %tile order=[1, 0]
  %4: f16[8] = reduce %3 kind=max axis=0
  %5: f16 = fold %4 axis=0 (%6: f16, %7: f16) {
    yield %7
  }
  %8: f32 = atomic %x, %total, %small kind=add sem=relaxed
}
"""


def parsed(text):
    return parse_functions(text, Source("k.ir", "k.ir", text))


def kernel(body, params="%x: ptr<i32>, %n: i32, %c: bool"):
    """The function with those lines. The first of them is line 3."""
    lines = "".join(f"  {line.strip()}\n" for line in body.strip().splitlines())
    return parsed(f"teenyc-ir 1\nkernel k({params}) {{\n{lines}}}\n")[0]
