"""Hints and debugging."""

from __future__ import annotations

from functools import partial

from ...ir.codes import Code
from ...ir.nodes import Value
from ...ir.opcodes import Hint, Opcode
from ...ir.types import Shape, is_power_of_two
from .table import Call, declare


def _hint(kind: Hint, c: Call, x: Value, values: Shape) -> Value:
    if len(values) != max(1, x.type.rank) or not all(map(is_power_of_two, values)):
        raise c.error(
            Code.BAD_VALUE, "values", f"`{c.name}` needs one power of two for each axis of its tensor"
        )
    if x.type.is_pointer or x.type.is_int:
        c.b.emit(Opcode.HINT, [x], kind=kind, values=values)
    return x


for _name, _kind, _promise in [
    (
        "multiple_of",
        Hint.MULTIPLE_OF,
        "each run of consecutive values starts at a multiple of `values[i]`, in bytes for pointers",
    ),
    ("max_contiguous", Hint.CONTIGUOUS, "each aligned group of `values[i]` elements is consecutive"),
    ("max_constancy", Hint.CONSTANT, "each aligned group of `values[i]` elements is equal"),
]:
    declare(
        f"{_name}<E: Dtype>(x: Tensor<E>, values: const &[i32]) -> Tensor<E>",
        f"`x`, with a promise that along axis `i` {_promise}. A false promise is a fault on the CPU.",
    )(partial(_hint, _kind))


@declare("assume(cond: Tensor<bool>)", "Promises that `cond` holds. A false promise is a fault on the CPU.")
def assume(c: Call, cond: Value) -> None:
    c.b.emit(Opcode.ASSUME, [cond])


@declare(
    "debug_barrier()", "Waits for the program's other threads. teenyc adds the barriers that order needs."
)
def debug_barrier(c: Call) -> None:
    c.b.emit(Opcode.BARRIER)


@declare(
    "device_assert(cond: Tensor<bool>, message: &str, mask: Option<Tensor<bool>> = None)",
    "Stops the launch if `cond` is false in a lane that is not masked.",
)
def device_assert(c: Call, cond: Value, message: str, mask: Value | None) -> None:
    c.common_shape(cond=cond, mask=mask)
    holds = c.b.apply(Opcode.OR, cond, c.b.apply(Opcode.NOT, mask)) if mask else cond
    c.b.emit(Opcode.ASSERT, [holds], message=message)


@declare(
    "device_print<E: Dtype>(prefix: &str, x: Tensor<E>, hex: const bool = false)",
    "Prints `x` as the kernel runs.",
)
def device_print(c: Call, prefix: str, x: Value, in_hex: bool) -> None:
    shown = c.b.one(Opcode.ADDRESS, [x]) if x.type.is_pointer else x
    c.b.emit(Opcode.PRINT, [shown], prefix=prefix, hex=in_hex)


@declare("static_assert(cond: const bool, message: &str)", "An error while compiling, if `cond` is false.")
def static_assert(c: Call, cond: bool, message: str) -> None:
    if not cond:
        raise c.error(
            Code.STATIC_ASSERT, "cond", f"static assertion failed: {message}", label="this is false"
        )


@declare("static_print(message: &str)", "Prints to stderr while compiling.")
def static_print(c: Call, message: str) -> None:
    c.cx.printed.append(message)
