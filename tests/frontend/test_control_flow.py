"""Rust's control flow gives Rust's values. Each expected list is worked out by the Python beside it."""

import numpy as np
import pytest

import teenyc
from teenyc.ir.opcodes import Opcode
from tests.frontend.helpers import in_kernel, lower, map_scalars, ops_of

INPUTS = list(range(-2, 10))
MIN, MAX = -(2**31), 2**31 - 1


def digits(values):
    """A fingerprint of a sequence and its order, as `h = h * 31 + v` gives in i32."""
    total = 0
    for value in values:
        total = (total * 31 + value - MIN) % 2**32 + MIN
    return total


def collatz_steps(x):
    return 0 if x <= 1 else 1 + collatz_steps(3 * x + 1 if x % 2 else x // 2)


PROGRAMS = {
    "else if": ("if x < 0 { -1 } else if x == 0 { 0 } else { 1 }", lambda x: (x > 0) - (x < 0)),
    "block value": ("let y = { let x = x + 1; x * x }; y - x", lambda x: (x + 1) ** 2 - x),
    "block then minus": ("let mut y = 5; if x > 0 { y = 6 } -y", lambda x: -6 if x > 0 else -5),
    "early returns": (
        "if x < 0 { return 7; } if x > 5 { return x; } -x",
        lambda x: 7 if x < 0 else x if x > 5 else -x,
    ),
    "return in an operand": (
        "1 + if x == 0 { return 50 } else { 100 / x }",
        lambda x: int(100 / x) + 1 if x else 50,
    ),
    "return from nested loops": (
        "for i in 1..x { for j in 1..i { if i * j == 12 { return i * 10 + j; } } } -1",
        lambda x: 43 if x > 4 else -1,
    ),
    "continue": (
        "let mut s = 0; for i in 0..x { if i % 3 == 0 { continue; } s += i; } s",
        lambda x: sum(i for i in range(x) if i % 3),
    ),
    "break skips an assignment": (
        "let mut y = -1; for i in 0..x { y = if i == 3 { break } else { i }; } y",
        lambda x: max(-1, min(x - 1, 2)),
    ),
    "labels": (
        "let mut s = 0; 'a: for i in 0..x { for j in 0..x {"
        "if j > i { continue 'a; } if i == 5 { break 'a; } s += 1; } } s",
        lambda x: sum(range(min(x, 5) + 1)),
    ),
    "loop value": (
        "let mut p = 1; loop { if p >= x { break p; } p *= 2; }",
        lambda x: 1 << max(x - 1, 0).bit_length(),
    ),
    "labelled block": (
        "'b: { if x < 3 { break 'b 1; } if x < 6 { break 'b 2; } 3 }",
        lambda x: 1 + (x >= 3) + (x >= 6),
    ),
    "while": (
        "let (mut y, mut n) = (x, 0); while y > 1 { y = if y % 2 == 0 { y / 2 } else { 3 * y + 1 }; n += 1 } n",
        collatz_steps,
    ),
    "condition with an effect": ("let mut i = 0; while { i += 2; i < x } {} i", lambda x: max(2, x + x % 2)),
    "condition is not tested after break": (
        "let mut d = 3; while x / d != 99 { d -= 1; if d == 0 { break; } } d",
        lambda x: 0,
    ),
    "bounds are read once": ("let mut n = x; for _ in 0..n { n += 1; } n", lambda x: x + max(x, 0)),
    "short circuit": (
        "(x != 0 && 8 / x > 1) as i32 + 2 * (x == 0 || 8 % x == 0) as i32",
        lambda x: (0 < x <= 4) + 2 * (x == 0 or 8 % x == 0),
    ),
    "match": (
        "match x { i32::MIN..0 => -1, 0 | 9 => 0, n @ 1..=4 if n % 2 == 0 => n * 10, n => { n } }",
        lambda x: -1 if x < 0 else 0 if x in (0, 9) else x * 10 if x in (2, 4) else x,
    ),
    "match on bools": (
        "match (x > 2, x % 2 == 0) { (true, true) => 1, (true, false) => 2, (false, _) => 3 }",
        lambda x: 3 if x <= 2 else 1 + x % 2,
    ),
    "long match": (
        f"match x {{ {''.join(f'{i} => {i * i},' for i in range(100, 0, -1))} _ => return -5 }}",
        lambda x: x * x if x > 0 else -5,
    ),
    "long else if": (
        " else ".join(f"if x > {i} {{ {i} }}" for i in range(100, 0, -1)) + " else { 0 }",
        lambda x: max(x - 1, 0),
    ),
    "many returns": (
        "".join(f"let y = {i}; if x == y {{ return 2 * y; }}" for i in range(100, 0, -1)) + "0",
        lambda x: 2 * max(x, 0),
    ),
    "deferred let": (
        "let y; if x < 0 { return 0; } else if x < 4 { y = 1; } else { y = x; } y",
        lambda x: 0 if x < 0 else 1 if x < 4 else x,
    ),
    "deferred let in a loop": (
        "let root; let mut i = 0; loop { if i * i >= x { root = i; break; } i += 1; } root",
        lambda x: next(i for i in range(9) if i * i >= x),
    ),
    "swap": (
        "let (mut a, mut b) = (0, 1); for _ in 0..x { (a, b) = (b, a + b); } a",
        lambda x: [0, 1, 1, 2, 3, 5, 8, 13, 21, 34][max(x, 0)],
    ),
    "tuple fields": (
        "let mut t = (1, (2, x)); if x > 3 { t.1.0 += t.0; } t.1.0 * t.1.1",
        lambda x: (2 + (x > 3)) * x,
    ),
    "over an array": (
        "let mut s = 0; for w in [3, 5, x, 7] { if w == 4 { break; } s += w; } s",
        lambda x: 8 if x == 4 else 15 + x,
    ),
    "shadowing": ("let mut y = 1; for _ in 0..x { let mut y = 5; y += 1; } y += 1; y", lambda x: 2),
    "cfg": ("#[cfg(teenyc)] { x } #[cfg(not(teenyc))] { 0 }", lambda x: x),
    "if let": ("let o = Some(x); if let Some(y) = o { y + 1 } else { 0 }", lambda x: x + 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(launch, name):
    body, reference = PROGRAMS[name]
    assert map_scalars(launch, body, INPUTS) == [reference(x) for x in INPUTS]


RANGES = {
    "1..=x": lambda x: range(1, x + 1),
    "(0..x).rev()": lambda x: range(x)[::-1],
    "(0..x).step_by(3)": lambda x: range(0, x, 3),
    "(x..9).step_by(2).rev()": lambda x: range(x, 9, 2)[::-1],
    "(-1..=x).rev().step_by(4)": lambda x: range(x, -2, -4),
    "(0..20).step_by((x + 3) as usize)": lambda x: range(0, 20, x + 3),
    "i32::MAX - 2 - x..=i32::MAX": lambda x: range(MAX - 2 - x, MAX + 1),
    "(i32::MIN + 2 + x..i32::MAX).step_by(1 << 30)": lambda x: range(MIN + 2 + x, MAX, 2**30),
    "(5..x * 1_000_000_000).step_by(1 << 30)": lambda x: range(5, (x * 10**9 - MIN) % 2**32 + MIN, 2**30),
    "(x + 246) as u8..=u8::MAX": lambda x: range(x + 246, 256),
    "(u32::MAX - 4..x as u32).rev()": lambda x: range(2**32 - 5, x % 2**32)[::-1],
    "(x as i64..=i64::MAX).step_by(1 << 62)": lambda x: range(x, 2**63, 2**62),
    "(3..x as u64).rev().step_by(1 << 63)": lambda x: range(x % 2**64 - 1, 2, -(2**63)),
}


@pytest.mark.parametrize("text", RANGES)
def test_range(launch, text):
    body = f"let mut h = 0; for i in {text} {{ h = h * 31 + i as i32 + 1; }} h"
    assert map_scalars(launch, body, INPUTS) == [digits(i + 1 for i in RANGES[text](x)) for x in INPUTS]


def test_descriptors_and_block_pointers_pass_through_control_flow(launch):
    module = teenyc.loads("""
        #[kernel]
        fn k<T: Triton>(x: T::Pointer<f32>, y: T::Pointer<f32>, n: i32) {
            let mut view = T::make_tensor_descriptor(x, &[4], &[1], &[4]);
            let mut out = T::make_block_ptr(y, &[14], &[1], &[0], &[4], &[0]);
            for i in 0..n {
                let same = if i > 9 { return } else { T::make_tensor_descriptor(x, &[16], &[1], &[4]) };
                let sum = T::load_tensor_descriptor(view, &[0]) + T::load_tensor_descriptor(same, &[12]);
                T::store(out, sum, None, &[0]);
                out = T::advance(out, &[4]);
                if i % 2 == 0 {
                    view = T::make_tensor_descriptor(x, &[3], &[i + 2], &[4]);
                }
            }
        }
    """)
    x, y = np.arange(16, dtype=np.float32), np.full(16, -1, np.float32)
    launch(module.k, 1, x, y, 4)
    views = np.array([[0, 1, 2, 3], [0, 2, 4, 0], [0, 2, 4, 0], [0, 4, 8, 0]])
    assert y.tolist() == [*(views + x[12:]).ravel()[:14], -1, -1]


def test_an_early_return_needs_no_flag():
    function = lower(in_kernel("if n < 0 { return; } T::store(out, n);"))
    (branch,) = ops_of(function, Opcode.IF)
    assert branch.operands[0].op.code is Opcode.LT and not branch.results and not branch.regions[0].ops


def test_a_for_stays_counted_with_continue_but_not_with_break():
    source = in_kernel("for i in 0..n { if i == 3 { JUMP; } T::store(out, i); }")
    assert [op.results for op in ops_of(lower(source.replace("JUMP", "continue")), Opcode.FOR)] == [[]]
    assert not ops_of(lower(source.replace("JUMP", "break")), Opcode.FOR)


def test_a_plain_while_tests_only_its_comparison():
    (loop,) = ops_of(
        lower(in_kernel("let mut i = 0; while i < n { T::store(out, i); i += 4; }")), Opcode.WHILE
    )
    assert [op.code for op in loop.regions[0].ops] == [Opcode.LT]


def test_a_loop_carries_only_the_parts_of_a_block_pointer_that_move():
    body = """let mut p = T::make_block_ptr(out, &[n, n], &[n, 1], &[0, 0], &[4, 4], &[1, 0]);
              for i in 0..n { T::store(p, i); p = T::advance(p, &[4, 0]); }"""
    (loop,) = ops_of(lower(in_kernel(body)), Opcode.FOR)
    assert len(loop.results) == 1
