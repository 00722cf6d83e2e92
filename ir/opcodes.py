"""Every op of the IR. Each comment lists its operands, then its {attributes}, of which those with `?` are optional.

The type rules are in `rules.py`, and the attributes in `attributes.py`.
"""

from __future__ import annotations

from enum import StrEnum, auto


class Opcode(StrEnum):
    CONST = auto()  # {value}: a scalar
    PROGRAM_ID = auto()  # {axis}
    NUM_PROGRAMS = auto()  # {axis}
    ARANGE = auto()  # {start}: consecutive i32

    # Elementwise. Operands have one shape. Integers wrap, and 16-bit floats compute in f32 and round once.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()  # integers truncate; f32 may be 2 ulp off on the GPU
    DIV_RN = auto()  # floats, correctly rounded
    CDIV = auto()  # integers, the true ceiling
    REM = auto()  # takes the dividend's sign, for floats too
    MULHI = auto()  # the high half of an unsigned product
    POW = auto()
    MIN = auto()  # propagates NaN
    MAX = auto()  # propagates NaN
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()  # the count is masked to the width
    SHR = auto()  # likewise; arithmetic when signed
    LT = auto()
    LE = auto()
    GT = auto()
    GE = auto()
    EQ = auto()
    NE = auto()  # true on NaN
    NEG = auto()
    NOT = auto()
    ABS = auto()
    EXP = auto()  # this and EXP2 may flush subnormal f32 results on the GPU
    EXP2 = auto()
    LOG = auto()
    LOG2 = auto()
    SQRT = auto()  # f32 is approximate on the GPU
    SQRT_RN = auto()
    RSQRT = auto()
    SIN = auto()
    COS = auto()
    ATAN = auto()
    TANH = auto()
    ERF = auto()
    FLOOR = auto()
    CEIL = auto()
    FMA = auto()
    SELECT = auto()  # condition, if true, if false
    DERIVE_AS = auto()  # the first operand, with the derivative of the second
    CAST = auto()  # Rust's `as`; to bool is `!= 0`. {toward_zero?} for a narrowing of floats
    BITCAST = auto()  # keeps the width of numbers, and the address of pointers
    ADDPTR = auto()  # pointers, i32 or i64 offsets in elements
    ADDRESS = auto()  # a pointer's byte address, as i64

    BROADCAST = auto()  # from a scalar, or stretching dimensions of 1
    EXPAND_DIMS = auto()  # {axis}, of a tensor
    RESHAPE = auto()  # row-major, between tensors
    TRANSPOSE = auto()  # {order}
    JOIN = auto()  # two tensors, along a new last axis
    SPLIT = auto()  # the inverse of JOIN
    SLICE = auto()  # {axis, start}, of numbers; the result's type says how many
    CONCAT = auto()  # two tensors of numbers {axis}
    GATHER = auto()  # source, i32 indices {axis}; an index out of range is a fault
    HISTOGRAM = auto()  # 1-D i32 values, mask; values outside the bins are not counted

    REDUCE = auto()  # {kind, axis}; the axis goes away
    FOLD = auto()  # tensors {axis}; the region combines (left..., right...) scalars, in any order
    SCAN = auto()  # tensors {axis, reverse}; inclusive; the region gets (accumulated..., next...)
    ITEM = auto()  # list, i64 index, i32 length; out of range is a fault. With only a list of pointers: null
    # results..., arguments...: gives the results. The region takes their gradients to those of the arguments.
    DERIVE_BY = auto()
    DOT = auto()  # a, b, accumulator {precision}; rank 2, or 3 with a batch

    # Each may be {inside?}: the guard shows that its unmasked lanes are within their buffer, and that their offsets
    # do not wrap. Native code then tests neither.
    LOAD = auto()  # pointers, mask, fill {cache?, evict?, volatile?}
    # {ordered?: after every thread's earlier stores; streamed?: past a CPU's caches}
    STORE = auto()  # pointers, values, mask {cache?, evict?, repeated?: other programs may store the same}
    ATOMIC = auto()  # pointers, values, mask {kind, sem?, scope?}; masked lanes give zero
    ATOMIC_CAS = auto()  # pointers, expected, values {sem?, scope?}; compares bits

    # Only the CPU's schedules make these two. A PRIVATE must be outside all regions.
    PRIVATE = auto()  # {elements}: a pointer to memory of the program's own, with no particular contents
    PREFETCH = auto()  # a pointer, which may point anywhere: what it points at will soon be used

    # A descriptor is never a region's argument or result, so each use can see where it was made.
    DESCRIPTOR = auto()  # base, shape..., strides... {pad_nan?}: any strided view
    TMA_DESCRIPTOR = auto()  # the same, bound by the hardware's rules, as a descriptor parameter is
    DESCRIPTOR_LOAD = auto()  # descriptor, i32 offsets... {as_tf32?}: which only `round_operands` sets
    DESCRIPTOR_STORE = (
        auto()
    )  # descriptor, values, i32 offsets... {ordered?: after earlier TMA stores, repeated?}

    HINT = auto()  # value {kind, values}: a promise about the value, from here on
    ASSUME = auto()  # condition
    ASSERT = auto()  # condition {message}
    PRINT = auto()  # value {prefix, hex, sizes?: its true shape, if it has been padded}
    BARRIER = auto()  # {copies?: it orders TMA stores too}
    INLINE_ASM = auto()  # operands... {asm, constraints, pure, pack, more?: the dtypes of further results}

    IF = auto()  # condition {alone?}; two regions
    # The step is 1, and the region gets (index, carried...). Native code does not stop within a `brief` loop.
    # Either loop may have {unroll?, stages?, warp_specialize?}.
    FOR = auto()  # start, end, initial... {independent?, stagger?, brief?}
    WHILE = auto()  # initial...; both regions get the carried values, and the first yields the condition


class Combine(StrEnum):
    """The `kind` of a REDUCE (any but XCHG) or an ATOMIC."""

    ADD = auto()
    MAX = auto()
    MIN = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    XCHG = auto()


class Precision(StrEnum):
    TF32 = auto()
    TF32ROUNDED = auto()
    TF32X3 = auto()
    IEEE = auto()


class Hint(StrEnum):
    """`values` has one power of two for each dimension, and one for a scalar. Pointers count in bytes."""

    MULTIPLE_OF = auto()  # each run of consecutive values along the dimension starts at such a multiple
    CONTIGUOUS = auto()  # aligned groups of that many values are consecutive
    CONSTANT = auto()  # aligned groups of that many values are equal


CACHE_MODIFIERS = ("ca", "cg", "cv", "wb", "cs")
EVICTION_POLICIES = ("evict_first", "evict_last")
MEMORY_ORDERS = ("relaxed", "acquire", "release", "acq_rel")
MEMORY_SCOPES = ("cta", "gpu", "sys")


def _span(first: Opcode, last: Opcode) -> frozenset[Opcode]:
    members = list(Opcode)
    return frozenset(members[members.index(first) : members.index(last) + 1])


ELEMENTWISE = _span(Opcode.ADD, Opcode.ADDRESS)
STRETCHING = frozenset({Opcode.BROADCAST, Opcode.EXPAND_DIMS})
COMPARISONS = _span(Opcode.LT, Opcode.NE)
FLOAT_FUNCTIONS = _span(Opcode.EXP, Opcode.CEIL)
DIVISIONS = frozenset({Opcode.DIV, Opcode.CDIV, Opcode.REM})
ATOMICS = frozenset({Opcode.ATOMIC, Opcode.ATOMIC_CAS})
LOADS = frozenset({Opcode.LOAD, Opcode.DESCRIPTOR_LOAD})
READS = ATOMICS | LOADS
WRITES = ATOMICS | {Opcode.STORE, Opcode.DESCRIPTOR_STORE}
ACCESSES = READS | WRITES
MASK_SLOTS = {Opcode.LOAD: 1, Opcode.STORE: 2, Opcode.ATOMIC: 2}
"""For the accesses that have a mask, which operand it is."""
CPU_ONLY = frozenset({Opcode.PRIVATE, Opcode.PREFETCH})
DERIVATIVE_MARKS = frozenset({Opcode.DERIVE_AS, Opcode.DERIVE_BY})
"""Ops that supply a custom derivative. They exist only until the pass `differentiate` has run."""
LOOPS = frozenset({Opcode.FOR, Opcode.WHILE})
CONTROL = LOOPS | {Opcode.IF}
PURE = _span(Opcode.CONST, Opcode.DOT) | {Opcode.DESCRIPTOR, Opcode.TMA_DESCRIPTOR}
"""Ops whose results depend on their operands alone. Some can still fault: see `Op.can_fault`."""
