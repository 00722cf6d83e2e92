"""The exact ops and the casts give the executor's bits, and need no library."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from teenyc.backend.cpu.arithmetic import ops
from teenyc.executor import casts
from teenyc.executor.meanings import MEANINGS
from teenyc.executor.values import NUMPY_DTYPES, bits_of
from teenyc.ir.dtypes import DType
from teenyc.ir.opcodes import DIVISIONS, Opcode
from tests.backend.cpu.lanewise import Case, Loaded
from tests.edges import DTYPES, edge_values

COMPARISONS = {"lt le gt ge eq ne": 2}
NUMBERS = COMPARISONS | {"add sub mul div rem min max": 2, "neg abs": 1}
BITS = {"and or xor": 2, "not": 1}
FLOATS = NUMBERS | {"div_rn": 2, "sqrt sqrt_rn rsqrt floor ceil": 1, "fma": 3}
INTEGERS = NUMBERS | BITS | {"cdiv shl shr": 2}


def exact_cases(dtype):
    table = FLOATS if dtype.is_float else INTEGERS if dtype.is_int else COMPARISONS | BITS
    cases = [Case.of(Opcode(name), dtype, count) for names, count in table.items() for name in names.split()]
    if dtype in (DType.U32, DType.U64):
        cases.append(Case.of(Opcode.MULHI, dtype, 2))
    for target in map(DType, DTYPES):
        cases.append(Case(Opcode.CAST, dtype, target))
        if dtype.is_float and target.is_float and target.bits < dtype.bits:
            cases.append(Case(Opcode.CAST, dtype, target, toward_zero=True))
    return cases


def samples(dtype, rng, count=4096):
    """Any bits, numbers of every size, and those beside the ties of each narrower float."""
    if dtype is DType.BOOL:
        return rng.random(3 * count) < 0.5
    kind = NUMPY_DTYPES[dtype]
    anything = np.frombuffer(rng.bytes(count * dtype.bytes), kind)
    digits = rng.choice([1, 8, 11, 24], count)
    ties = (rng.integers(1 << digits - 1, 1 << digits) * 2 + 1) * rng.choice([-1, 1], count)
    nudges = rng.integers(-1, 2, count)
    if dtype.is_int:
        smaller = anything >> rng.integers(0, dtype.bits, count).astype(kind)
        near_ties = ((ties << rng.integers(0, dtype.bits, count)) + nudges).astype(kind)
    else:
        smaller = (rng.standard_normal(count) * 2.0 ** rng.integers(-4, 12, count)).astype(kind)
        exact = (ties * 2.0 ** (rng.integers(-30, 66, count) - digits)).astype(kind)
        near_ties = (bits_of(exact) + nudges.astype(bits_of(exact).dtype)).view(kind)
    return np.concatenate([anything, smaller, near_ties])


def operands_for(case):
    rng = np.random.default_rng(1)
    edges = list(itertools.product(range(16), repeat=max(2, case.operands)))
    operands = [
        np.concatenate([edge_values(case.source)[list(picks)], samples(case.source, rng)])
        for picks in list(zip(*edges, strict=True))[: case.operands]
    ]
    if case.code in DIVISIONS and case.source.is_int:
        x, y = operands
        x[-512:] = x[-512:] // np.where(y[-512:] > 0, y[-512:], 1) * y[-512:]
        y[(y == 0) | (x == case.source.min) & (y == -1)] = 3
    return operands


def by_executor(case, operands):
    if case.code is Opcode.CAST:
        return casts.cast(*operands, case.source, case.target, toward_zero=case.toward_zero)
    op = SimpleNamespace(
        operands=[SimpleNamespace(dtype=case.source)], result=SimpleNamespace(dtype=case.target)
    )
    return MEANINGS[case.code](None, op, *operands)


def check_exact(case, run):
    with np.errstate(all="ignore"):
        operands = operands_for(case)
        got, expected = run(case, *operands), by_executor(case, operands)
        wrong = (bits_of(got) != bits_of(expected)) & ((got == got) | (expected == expected))
    assert not wrong.any(), (case, [each[wrong][:3] for each in (*operands, got, expected)])


@pytest.mark.parametrize("lanes", [1, 16])
@pytest.mark.parametrize("dtype", list(map(DType, DTYPES)))
def test_exact_ops_give_the_executors_bits(dtype, lanes):
    loaded = Loaded(exact_cases(dtype), lanes)
    for case in loaded.cases:
        check_exact(case, loaded.run)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("dtype", [DType.I32, DType.I64])
def test_a_division_that_faults_does_not_trap(dtype, lanes):
    case = Case.of(Opcode.DIV, dtype, 2)
    assert Loaded([case], lanes).run(case, [1, dtype.min, 7, -7], [0, -1, 2, 2])[2:].tolist() == [3, -3]


@pytest.mark.parametrize(
    ("value", "dtype", "bits"),
    [
        (1.0, DType.F16, 0x3C00),
        (-0.0, DType.F16, 0x8000),
        (1e9, DType.F16, 0x7C00),
        (-2.5, DType.BF16, 0xC020),
    ],
)
def test_a_16_bit_constant_is_its_bits(value, dtype, bits):
    assert ops.number(value, dtype).constant == bits
