"""Builds LLVM functions in which every value is a 64-bit word, so that code with no vectors reads as it would in C."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from ...ir.processors import Processor
from .llvm import I32, I64, VOID, Builder, LlvmType, Register

Operand: TypeAlias = "Word | int"
_ADDRESS = ir.PointerType(I64)


def _arithmetic(name: str) -> Callable[[Word, Operand], Word]:
    return lambda a, b: Word(a.code, getattr(a.code, name)(a.value, a.code.register(b)))


def _comparison(sign: str) -> Callable[[Word, Operand], Word]:
    return lambda a, b: Word(a.code, a.code.zext(a.code.icmp_signed(sign, a.value, a.code.register(b)), I64))


class Word:
    """A signed integer, a boolean, or an address. Indexing an address reads or writes a word atomically."""

    def __init__(self, code: Routine, value: Register) -> None:
        self.code, self._value = code, value

    @property
    def value(self) -> Register:
        return self._value

    __add__, __sub__, __mul__, __floordiv__ = map(_arithmetic, ("add", "sub", "mul", "sdiv"))
    __mod__, __and__, __or__, __xor__ = map(_arithmetic, ("srem", "and_", "or_", "xor"))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = map(_comparison, ("==", "!="))

    def __bool__(self) -> bool:
        raise TypeError("a word has no value until the code runs")

    def at(self, index: Operand) -> Word:
        """The address of a word."""
        return self + index * 8

    def __getitem__(self, index: Operand) -> Word:
        return Word(self.code, self.code.load_atomic(self._pointer(index), "seq_cst", 8))

    def __setitem__(self, index: Operand, value: Operand) -> None:
        """A release store, which later reads may overtake. `update` is sequentially consistent."""
        self.code.store_atomic(self.code.register(value), self._pointer(index), "release", 8)

    def update(self, index: Operand, how: str, value: Operand) -> Word:
        """An atomic update, which gives the old value. `how` is an operation of LLVM's `atomicrmw`."""
        code = self.code
        return Word(code, code.atomic_rmw(how, self._pointer(index), code.register(value), "seq_cst"))

    def _pointer(self, index: Operand) -> Register:
        return self.code.inttoptr(self.at(index).value, _ADDRESS)

    def as_int(self) -> Word:
        """The low 32 bits, sign-extended, for the result of a C function that returns `int`."""
        return Word(self.code, self.code.sext(self.code.trunc(self.value, I32), I64))


class Variable(Word):
    @property
    def value(self) -> Register:
        return self.code.load(self._value)

    def set(self, value: Operand) -> None:
        self.code.store(self.code.register(value), self._value)


class Routine(Builder):
    """One function, which takes words and gives a word."""

    def __init__(
        self, module: ir.Module, processor: Processor, name: str, arity: int | list[LlvmType]
    ) -> None:
        """`arity` is the number of word parameters, or a list of types for a function that C calls with floats."""
        function = ir.Function(
            module, ir.FunctionType(I64, [I64] * arity if isinstance(arity, int) else arity), name
        )
        self._locals = ir.IRBuilder(function.append_basic_block())
        super().__init__(function.append_basic_block(), processor)
        self._locals.position_before(self._locals.branch(self.block))
        self.parameters = [Word(self, each) for each in function.args]

    def register(self, operand: Operand) -> Register:
        return operand.value if isinstance(operand, Word) else I64(int(operand))

    def word(self, number: int) -> Word:
        return Word(self, self.register(number))

    def address_of(self, routine: Routine) -> Word:
        return Word(self, self.ptrtoint(routine.function, I64))

    def variable(self, value: Operand) -> Variable:
        variable = Variable(self, self._locals.alloca(I64))
        variable.set(value)
        return variable

    def on_stack(self, words: int) -> Word:
        return Word(self, self.ptrtoint(self._locals.alloca(I64, words), I64))

    def run(self, callee: Routine | Operand, *arguments: Operand) -> Word:
        """Calls a routine, or the C function at an address. On Linux, a variadic call suits any such function."""
        values = [self.register(each) for each in arguments]
        if isinstance(callee, Routine):
            return Word(self, self.call(callee.function, values))
        type_ = ir.PointerType(ir.FunctionType(I64, [], var_arg=True))
        return Word(self, self.call(self.inttoptr(self.register(callee), type_), values))

    def give(self, result: Operand = 0) -> None:
        self.ret(self.register(result))

    def choose(self, condition: Word, if_true: Operand, if_false: Operand) -> Word:
        return Word(self, self.select(self._truth(condition), *map(self.register, (if_true, if_false))))

    def least(self, a: Word, b: Operand) -> Word:
        return self.choose(a < b, a, b)

    def most(self, a: Word, b: Operand) -> Word:
        return self.choose(a > b, a, b)

    def _truth(self, condition: Word) -> Register:
        return self.icmp_signed("!=", condition.value, I64(0))

    def when(self, condition: Word) -> AbstractContextManager[Any]:
        return self.if_then(self._truth(condition))  # type: ignore[no-any-return]

    @contextmanager
    def looping(self) -> Iterator[Callable[[Word], None]]:
        """Builds an endless loop. It yields a function, `leave_if(condition)`, that emits a conditional break."""
        start, end = self.append_basic_block(), self.append_basic_block()

        def leave_if(condition: Word) -> None:
            self.cbranch(self._truth(condition), end, rest := self.append_basic_block())
            self.position_at_end(rest)

        self.branch(start)
        self.position_at_end(start)
        yield leave_if
        self.branch(start)
        self.position_at_end(end)

    @contextmanager
    def counting(self, end: Word) -> Iterator[Word]:
        index = self.variable(0)
        with self.looping() as leave_if:
            leave_if(index >= end)
            yield index
            index.set(index + 1)

    def relax(self) -> None:
        """Tells the core that this thread is only waiting."""
        if self.processor.machine == "x86_64":
            self.intrinsic("x86.sse2.pause", VOID, [], [])
        else:
            self.intrinsic("aarch64.isb", VOID, [I32(15)], [])
