"""`sin`, `cos` and `atan`."""

from __future__ import annotations

import math

from llvmlite import ir

from ..llvm import F64, I8, I32, I64, Builder, Register
from .coefficients import ATAN, COS, HALF_PI, SIN, TWO_OVER_PI
from .terms import DOUBLE, Term, exact_sum, fma, nearest_integer, out_of_line, polynomial, where

_NEAR = {32: 2.0**20, 64: 2.0**40}
"""Up to this argument, range reduction with pi in three floats is accurate enough."""
_WINDOW = ir.IntType(192)


@out_of_line
def sin(x: Term) -> Term:
    return _wave(abs(x), 0).times_sign_of(x)


@out_of_line
def cos(x: Term) -> Term:
    return _wave(abs(x), 1)


def atan(x: Term) -> Term:
    size = abs(x)
    t = size.at_most(1) / size.at_least(1)
    square = t * t
    first, *rest = ATAN[x.format.bits]
    angle = fma(t * square, fma(polynomial(square, rest), square, first), t)
    return where(size > 1, math.pi / 2 - angle, angle).times_sign_of(x)


def _wave(x: Term, phase: int) -> Term:
    """`sin(x + phase * pi / 2)`, for an x that is not negative."""
    b, bits = x.b, x.format.bits
    n, quarters = nearest_integer(x, 2 / math.pi, phase)
    r = x
    for piece in HALF_PI[bits]:
        r = fma(n, -piece, r)
    near, start = _turned_sine(r, quarters), b.block
    is_far = x > _NEAR[bits]
    with b.rarely(b.any(is_far.register)):
        mended, end = where(is_far, _far_waves(x.at_least(1), phase), near), b.block
    result = b.phi(x.register.type)
    result.add_incoming(near.register, start)
    result.add_incoming(mended.register, end)
    return Term(b, result)


def _turned_sine(r: Term, quarters: Term) -> Term:
    """`sin(r + quarters * pi / 2)`, for an r of up to an eighth of a turn."""
    bits, square = r.format.bits, r * r
    sine = fma(r * square, polynomial(square, SIN[bits]), r)
    first, *rest = COS[bits]
    cosine = fma(fma(polynomial(square, rest), square, first), square, 1)
    return where(quarters << bits - 1 < 0, cosine, sine).times_sign_of((quarters << bits - 2).real)


def _far_waves(x: Term, phase: int) -> Term:
    """`_wave` for large arguments, computed lane by lane in f64."""

    def one(register: Register) -> Register:
        wave = _far_wave(Term(b, register).to("fpext", F64), Term(b, I64(phase)))
        return wave.to("fptrunc", x.element).register

    b = x.b
    if x.lanes == 1:
        return Term(b, one(x.register))
    entry, loop, done = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(loop)
    b.position_at_end(loop)
    lane, before = b.phi(I32), b.phi(x.register.type)
    after = b.insert_element(before, one(b.extract_element(before, lane)), lane)
    following = b.add(lane, I32(1))
    for phi, first, later in ((lane, I32(0), following), (before, x.register, after)):
        phi.add_incoming(first, entry)
        phi.add_incoming(later, loop)
    b.cbranch(b.icmp_signed("<", following, I32(x.lanes)), loop, done)
    b.position_at_end(done)
    return Term(b, after)


@out_of_line
def _far_wave(x: Term, phase: Term) -> Term:
    """`_wave` for one f64 of at least 1, with range reduction in integers (the Payne-Hanek method).

    Write x as `m * 256^k`. Only a window of the digits of `2 / pi` matters: earlier ones add whole turns to the
    product with x, and later ones add too little. The product is in quarter turns, with 2 bits before the point.
    """
    b, fraction = x.b, DOUBLE.fraction
    exponent = (x.bits >> fraction & 0x7FF) - (DOUBLE.bias + fraction)
    m = (x.bits & (1 << fraction) - 1 | 1 << fraction) << (exponent & 7)
    at = b.gep(_digits(b), [(121 - exponent.op("ashr", 3)).register], source_etype=I8)
    at.type = _WINDOW.as_pointer()
    turns = m.to("zext", _WINDOW) * Term(b, b.load(at, align=1))
    quarters = (turns + (1 << 189) >> 190).to("trunc", I64)

    def digits(place: int, shift: str) -> Term:
        """48 bits of the fraction, which is signed, from that place after the point."""
        word = (turns >> 126 - place).to("trunc", I64)
        return word.op(shift, 16).to("sitofp", F64) * 2.0 ** (-48 - place)

    head, tail = exact_sum(digits(0, "ashr"), digits(48, "lshr"))
    high, low, _ = HALF_PI[64]
    r = fma(head, high, fma(head, low, (tail + digits(96, "lshr")) * high))
    return where(x < math.inf, _turned_sine(r, quarters + phase), math.nan)


def _digits(b: Builder) -> Register:
    """The bytes of `2 / pi`, last first. The window for the greatest k, which is 121, starts at 0."""
    data = bytearray(TWO_OVER_PI.to_bytes(152, "little"))
    table = ir.GlobalVariable(b.module, ir.ArrayType(I8, len(data)), "arithmetic.two_over_pi")
    table.linkage, table.global_constant, table.initializer = "private", True, table.value_type(data)
    return table
