"""The analyses against every case at 8 bits.

They follow only i32 and i64. So a byte stands at the top of the word, where it wraps as an i8 does, as well as at
the bottom, and the narrow types come in through casts.
"""

import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest

from teenyc.executor.buffers import Buffer
from teenyc.executor.run import run
from teenyc.ir import expr
from teenyc.ir.analysis.dependence import describe, is_one_to_one, lie_apart
from teenyc.ir.analysis.indices import Indices
from teenyc.ir.analysis.intervals import Intervals
from teenyc.ir.analysis.polynomial import Host, Lane, ProgramId, factors
from teenyc.ir.analysis.probes import Probe
from teenyc.ir.dtypes import DType
from teenyc.ir.opcodes import Opcode
from teenyc.ir.rewrite import Rewriter
from teenyc.passes.device_guard import DeviceGuard
from teenyc.passes.shared.facts import Fact, Facts
from tests.ir.analysis.integer_programs import PROGRAMS, points, random_function, wrapped
from tests.passes.harness import function_of, leaves_for, source

BYTES = range(-128, 128)
WORD_EDGES = [0, 1, -1, 2, -7, 2**31 - 1, -(2**31), 2**31, 2**32, 3037000500, -(2**62), 2**63 - 1, -(2**63)]


def placed(rng, byte, bits):
    """At the bottom of a word, at its top, or that far from where it wraps."""
    return wrapped(rng.choice([byte, byte, byte << bits - 8, byte + 2 ** (bits - 1)]), bits)


def value_of(expression, leaves):
    try:
        return expr.evaluate(expression, leaves)
    except expr.Undefined:
        return None


def guard_for(function, condition):
    """What is left of the condition in a plan's guard."""
    facts = Facts(lambda kind, wanted: True)
    facts.intervals = Intervals(function.params)
    return facts.guard if facts.assume(Fact.RANGE, condition) else (0,)


def polynomial_at(polynomial, leaves, program, lane, values):
    def atom_value(atom):
        if isinstance(atom, Host):
            return value_of(atom.value, leaves)
        return (
            program if isinstance(atom, ProgramId) else lane if isinstance(atom, Lane) else values[atom.value]
        )

    terms = [[factor, *map(atom_value, factors(monomial))] for monomial, factor in polynomial.terms.items()]
    return None if any(None in term for term in terms) else sum(map(math.prod, terms))


def check_function(seed, checked):
    rng = random.Random(seed)
    function = random_function(rng)
    indices = Indices(function)
    probe = Probe(indices, (0, 0, 0))
    results = [value for op in function.walk() for value in op.results if value.constant is None]
    bounds = {value: found for value in results if (found := indices.bounds(value))}
    signs = {v: guard_for(function, expr.all_of(b.given, expr.at_most(0, b.low))) for v, b in bounds.items()}
    # Eight functions in a row see every byte.
    for byte in BYTES[seed % 8 :: 8]:
        a, w = placed(rng, byte, 32), placed(rng, rng.choice(BYTES), 64)
        leaves, seen = leaves_for(function, (PROGRAMS,), a=a, w=w), list(points(function, a, w))
        for value in results:
            places = [place for place in seen if value in place[2]]
            actual, where = [values[value] for _, _, values in places], (seed, a, w, value.op.code)
            if not places:
                continue
            if (known := indices.host(value)) is not None:
                checked["host" if (found := value_of(known, leaves)) is not None else "undefined"] += 1
                assert found is None or set(actual) == {found}, where
            if value in probe.values and places[0][:2] == (0, 0):
                checked["narrow"] += value.dtype.bits == 8
                assert value_of(probe.values[value], leaves) in (None, actual[0]), where
            if indices.is_polynomial(value):
                found = polynomial_at(indices.of(value), leaves, *places[-1])
                checked["wrapped"] += found not in (None, actual[-1])
                assert found is None or (found - actual[-1]) % 2**value.dtype.bits == 0, where
            if value in bounds and expr.holds(bounds[value].given, leaves):
                low, high = (value_of(end, leaves) for end in bounds[value][:2])
                checked["bounded"] += low != high
                assert low is None or low <= min(actual), where
                assert high is None or max(actual) <= high, where
            if value in signs and all(expr.holds(fact, leaves) for fact in signs[value]):
                checked["sign"] += 1
                assert min(actual) >= 0, where


def test_host_values_polynomials_and_bounds_are_true_of_every_lane():
    checked = Counter()
    for seed in range(40):
        check_function(seed, checked)
    assert (
        min(checked[kind] for kind in ("host", "undefined", "wrapped", "bounded", "sign", "narrow")) > 100
    ), checked


ARITIES = dict.fromkeys(["+", "-", "*", "/", "%", "cdiv", "min", "max", "<", "<=", "==", "!="], 2)
ARITIES |= {"i32": 1, "abs": 1, "if": 3}
WORDS = function_of(source("y: *i32, a: i32, w: i64, u: u64", "T::store(y, 1);"))


def random_expression(rng, depth):
    if depth == 0:
        return rng.choice([*map(expr.arg, "aaawwu"), expr.grid(0), *rng.choices(WORD_EDGES, k=2), 0, 1])
    if rng.random() < 0.15:
        tests = [
            ("<", random_expression(rng, rng.randrange(depth)), random_expression(rng, 0)) for _ in range(2)
        ]
        return (rng.choice(["and", "or"]), *tests)
    head = rng.choice(list(ARITIES))
    return (head, *(random_expression(rng, rng.randrange(depth)) for _ in range(ARITIES[head])))


def random_scalars(rng):
    a, w = (
        rng.choice([placed(rng, rng.choice(BYTES), n), wrapped(rng.choice(WORD_EDGES), n)]) for n in (32, 64)
    )
    return {"a": a, "w": w, "u": rng.choice(WORD_EDGES) % 2**64}


def test_simplifying_keeps_what_is_undefined_and_a_guard_admits_no_more_than_was_asked():
    rng, intervals, counts = random.Random(0), Intervals(WORDS.params), Counter()
    for _ in range(1200):
        expression = random_expression(rng, 4)
        simpler, defined = intervals.simplify(expression), intervals.defined(expression)
        guard = guard_for(WORDS, expression)
        for _ in range(6):
            leaves = leaves_for(WORDS, (rng.choice([1, 2**31 - 1]),), **random_scalars(rng))
            value, where = value_of(expression, leaves), (expr.show(expression), leaves)
            assert value_of(simpler, leaves) == value, where
            assert all(expr.holds(fact, leaves) for fact in guard) == bool(value), where
            # It raises if it is undefined itself.
            is_defined = expr.evaluate(defined, leaves)
            assert is_defined == (value is not None) or (not is_defined and "'u'" in repr(expression)), where
            low, high = intervals.of(expression)
            assert value is None or low <= value <= high, where
            counts.update(undefined=value is None, shortened=simpler != expression)
    assert min(counts.values()) > 1000


def guarded(guard, function):
    class Guarded(Rewriter):
        def build(self):
            holds = DeviceGuard(self.b, function.params, Intervals(function.params)).holds(guard)
            self.b.if_(holds, lambda: self.inline(function.body, function.params))

    return Guarded().run(function)


def test_the_device_passes_only_guards_that_the_host_does():
    rng, counts = random.Random(1), Counter()
    for _ in range(250):
        guard = (rng.choice(["<", "<=", "!="]), random_expression(rng, 3), random_expression(rng, 1))
        function = guarded(guard, WORDS)
        for is_tame in (True, False, False):
            scalars = {name: rng.randint(1, 9) for name in "awu"} if is_tame else random_scalars(rng)
            leaves, y = leaves_for(WORDS, (1,), **scalars), np.zeros(1, np.int32)
            run(function, (1, 1, 1), [Buffer("y", y.ctypes.data, DType.I32, 0, 1), *scalars.values()])
            holds = expr.holds(guard, leaves)
            assert y[0] <= holds, (expr.show(guard), scalars)
            assert y[0] == holds or not all(is_plain(part, leaves) for part in parts_of(guard)), (
                guard,
                scalars,
            )
            counts[bool(y[0]), holds] += 1
    assert counts[True, True] > 5 * counts[False, True]


def parts_of(expression):
    yield expression
    if isinstance(expression, tuple) and expression[0] not in expr.LEAVES:
        for operand in expression[1:]:
            yield from parts_of(operand)


def is_plain(part, leaves):
    value, divides = value_of(part, leaves), isinstance(part, tuple) and part[0] in expr.DIVISIONS
    return value is not None and abs(value) < 2**61 and not (divides and value_of(part[2], leaves) < 0)


T, R, C = np.indices((3, 2, 4), np.int32)
LOOP = "let r = T::expand_dims(T::arange(0, 2), 1); let c = T::expand_dims(T::arange(0, 4), 0); for t in 0..3"
NEAR_WRAPS = [
    *range(-9, 13),
    *(wrapped(2**31 + n, 32) for n in range(-4, 5)),
    2**30,
    -(2**30),
    2**16,
    2**16 + 1,
]


def in_numpy(text, a, b):
    """Rust and NumPy spell these alike, and both wrap."""
    a, b = np.full((2, 1), [[a], [b]], np.int32)
    return np.broadcast_to(eval(text, {"t": T, "r": R, "c": C, "a": a, "b": b}), T.shape)


@pytest.mark.parametrize(
    ("address", "mask"),
    [
        ("t * a + r * b + c", "c < 9"),
        ("t * 6 + r * 3 + c", "c < a + b"),
        ("t * 6 + r * 3 + c", "c < a * b"),
        ("t * a + r * 40 + c", "c < a - b"),
        ("t * 6 + r * 3 + c", "c + b < a"),
        ("t * (a + b) + r * 4 + c", "c < 9"),
        ("r * a + (t * 4 + c) * b", "t * 4 + c < a"),
        ("t * a * b + r * a + c", "(c < a) & (r < b)"),
    ],
)
def test_lanes_said_never_to_meet_do_not(address, mask):
    function = function_of(
        source("y: *i32, a: i32, b: i32", f"{LOOP} {{ T::store(y + ({address}), 1, Some({mask})); }}")
    )
    indices = Indices(function)
    condition = is_one_to_one(indices, describe(indices, *indices.accesses), *indices.having(Opcode.FOR))
    guard, proved = guard_for(function, condition), 0
    for a, b in itertools.product(NEAR_WRAPS, repeat=2):
        if expr.holds(("and", *guard), leaves_for(function, (1,), a=a, b=b)):
            live = in_numpy(address, a, b)[in_numpy(mask, a, b)]
            assert len(set(live)) == len(live), (a, b)
            proved += len(live) > 1
    assert proved > 5


@pytest.mark.parametrize(
    ("first", "second"), [("r * 4 + c", "r * 4 + c + a + b"), ("r * a + c + t", "r * a + c + t + a * b")]
)
def test_blocks_said_to_lie_apart_do(first, second):
    body = f"{LOOP} {{ T::store(y + ({first}), 1); T::store(y + ({second}), 2); }}"
    function = function_of(source("y: *i32, a: i32, b: i32", body))
    indices, proved = Indices(function), 0
    guard = guard_for(function, lie_apart(indices, *(describe(indices, op) for op in indices.accesses)))
    for a, b in itertools.product(NEAR_WRAPS, repeat=2):
        if expr.holds(("and", *guard), leaves_for(function, (1,), a=a, b=b)):
            assert not set(in_numpy(first, a, b)[0].flat) & set(in_numpy(second, a, b)[0].flat), (a, b)
            proved += 1
    assert proved > 50
