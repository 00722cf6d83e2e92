"""Random exact arithmetic."""

from tests.fuzz.expressions import COMPARISONS, binary, cast, literal, where
from tests.fuzz.machine import INTEGERS


def converted(value, dtype):
    """Keeps an integer small on its way to a float."""
    return cast(value % 7 if value.dtype in INTEGERS and dtype not in INTEGERS else value, dtype)


def mixed(k, first, others, depth=2):
    """An expression with the dtype of `first`, made of it, some of the others and constants."""
    if depth == 0:
        return first
    rng, dtype = k.rng, first.dtype
    a = mixed(k, first, others, depth - 1)
    if others and k.chance(0.75):
        b = converted(mixed(k, rng.choice(others), others, rng.randrange(depth)), dtype)
    else:
        b = literal(k.number(dtype), dtype)
    if k.chance(0.12) and a.shape:
        return where(binary(rng.choice(list(COMPARISONS)), a, b), a + b, a - 1)
    if dtype not in INTEGERS:
        return binary(rng.choice(["+", "+", "-", "*", "min", "max"]), a, b)
    symbol = rng.choice(
        ["+", "+", "+", "-", "-", "*", "*", "^", "^", "&", "|", "/", "%", "<<", ">>", "min", "max"]
    )
    if symbol in "/%":
        b = rng.choice([(b & 7) + 1, literal(rng.choice([2, 3, 4, 7]), dtype), (b & 3) - 5])
    return binary(symbol, a, b)
