import json
import random

import pytest

from teenyc.ir import expr

A, B = expr.arg("a"), expr.extent("b")


@pytest.mark.parametrize(
    ("head", "a", "b", "expected"),
    [
        ("/", -7, 2, -3),
        ("%", -7, 2, -1),
        ("%", 7, -2, 1),
        ("cdiv", 7, 2, 4),
        ("cdiv", -7, 2, -3),
        ("<", 1, 2, 1),
    ],
)
def test_arithmetic_is_that_of_c(head, a, b, expected):
    assert expr.evaluate((head, A, B), {A: a, B: b}) == expected


@pytest.mark.parametrize("undefined", [("*", A, A), ("/", A, B), ("%", A, B), ("cdiv", A, B)])
def test_an_undefined_guard_does_not_hold_either_way(undefined):
    leaves = {A: 2**32, B: 0}
    with pytest.raises(expr.Undefined):
        expr.evaluate(undefined, leaves)
    assert not expr.holds(undefined, leaves)
    assert not expr.holds(("not", undefined), leaves)


def test_and_or_and_if_are_lazy():
    trap, leaves = ("/", 1, B), {B: 0}
    assert expr.evaluate(("and", B, trap), leaves) == 0
    assert expr.evaluate(("or", ("not", B), trap), leaves) == 1
    assert expr.evaluate(("if", B, trap, 5), leaves) == 5


def test_plain_simplifications():
    assert expr.add(0, expr.mul(A, 1)) == A
    assert expr.cdiv(7, 2) == 4
    assert expr.all_of(1, expr.at_most(A, B), expr.all_of(expr.at_most(A, B))) == ("<=", A, B)
    assert expr.any_of(expr.at_most(A, B), expr.equal(A, A)) == 1


def test_simplifying_keeps_every_defined_value():
    rng = random.Random(0)

    def number(depth):
        if depth == 0:
            return rng.choice([A, B, 0, 1, -1, 3])
        if rng.random() < 0.2:
            return ("if", condition(depth - 1), number(depth - 1), number(depth - 1))
        return (rng.choice(["+", "-", "*", "/", "%", "cdiv", "min", "max"]), number(depth - 1), number(0))

    def condition(depth):
        if depth and rng.random() < 0.5:
            return (rng.choice(["and", "or"]), condition(depth - 1), condition(depth - 1))
        return (rng.choice(["==", "!=", "<", "<="]), number(depth), number(0))

    compared = 0
    for _ in range(2000):
        tree, leaves = number(3), {A: rng.randint(-5, 5), B: rng.randint(0, 5)}
        try:
            expected = expr.evaluate(tree, leaves)
        except expr.Undefined:
            continue
        assert expr.evaluate(expr.substitute(tree, {}), leaves) == expected
        assert expr.substitute(tree, leaves) == expected
        compared += 1
    assert compared > 1000


def test_expressions_survive_json_and_read_well():
    tree = expr.at_most(expr.mul(expr.sub(A, expr.sub(B, 1)), expr.grid(1)), expr.cdiv(B, 4))
    assert expr.from_json(json.loads(json.dumps(tree))) == tree
    assert expr.show(tree) == "(a - (extent(b) - 1)) * grid.y <= cdiv(extent(b), 4)"
    assert set(expr.leaves_of(tree)) == {A, B, expr.grid(1)}
