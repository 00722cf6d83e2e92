"""Diagnostic codes. A released code keeps its number and its meaning."""

from __future__ import annotations

from enum import Enum


class Code(Enum):
    def __init__(self, number: str, meaning: str) -> None:
        self.number = number
        self.meaning = meaning

    UNREADABLE = "E0001", "A path is missing, or cannot be read as UTF-8 text."
    LIMIT = "E0002", "The input is past one of the compiler's limits."
    UNKNOWN_KERNEL = "E0003", "No kernel has the name that was asked for."
    BAD_DEFINE = "E0004", "A `-D` names nothing, or gives a value that does not fit."
    UNWRITABLE = "E0005", "The output cannot be written."
    NO_ROOM = "E0006", "The compiler's temporary files could not be written, as on a full disk."

    UNCLOSED = "E0101", "A comment, a string or a bracket is not closed, or a bracket closes nothing."
    SYNTAX = "E0102", "The text is not Rust."
    UNSUPPORTED = "E0103", "This is Rust, but the kernel language does not have it."
    BAD_LITERAL = "E0104", "A literal is malformed, or does not fit its type."
    NO_KERNEL = "E0105", "A file is empty, or has no `#[kernel]` function."
    BAD_ATTRIBUTE = (
        "E0106",
        "An attribute of a kernel or of a loop is malformed.",
    )
    BAD_SIGNATURE = (
        "E0107",
        "A kernel's parameters, generics or return type are not ones that a launch can have.",
    )

    UNKNOWN_NAME = "E0201", "A variable, function, type, label or module is not defined."
    UNKNOWN_OP = "E0202", "There is no such op, method or associated constant."
    DUPLICATE_NAME = "E0203", "A name is defined twice."
    IMMUTABLE = "E0204", "The target of an assignment is not a `mut` variable."
    UNINITIALIZED = "E0205", "A variable is read before every path has given it a value."
    MISPLACED_JUMP = "E0206", "A `break`, `continue` or `return` has nowhere to go."
    RECURSION = "E0207", "A function, const or type is defined in terms of itself."
    AMBIGUOUS_NAME = "E0208", "A name could mean two things, as when two globs bring it."

    TYPE_MISMATCH = (
        "E0301",
        "A value does not have the type that is needed. Types never convert by themselves.",
    )
    BAD_OPERAND = "E0302", "An operator, cast or op does not take this type."
    ARGUMENT_COUNT = "E0303", "A call has too many or too few arguments, or generic arguments."
    NOT_EXHAUSTIVE = "E0304", "The patterns of a `match` or `let` do not cover every value."
    MISSING_CONST = "E0305", "A const generic has no value."
    BAD_FIELD = "E0306", "A struct or a tuple has no such field, or a literal or a pattern leaves one out."

    # E04xx depend on the values of consts. `check` holds them back where a const was not given.
    SHAPE_MISMATCH = "E0401", "Shapes disagree, or an op does not take this shape."
    BAD_SIZE = "E0402", "A tensor's size is not positive."
    NOT_CONSTANT = "E0403", "A shape, axis or option is not known while compiling."
    BAD_VALUE = "E0404", "A constant is outside the range that its use allows."
    STATIC_ASSERT = "E0405", "A `static_assert` failed."
    TENSOR_TOO_LARGE = "E0406", "A tensor is past the limit on elements or on axes."

    MALFORMED_IR = "E0501", "IR text does not parse, or does not verify."
    UNKNOWN_PASS = "E0502", "No pass has the name that was asked for."
    ILLEGAL_DESCRIPTOR = "E0503", "Under `--descriptors strict`, a descriptor cannot use TMA."
    UNSUPPORTED_ON_TARGET = "E0504", "The target cannot run this op, or is not one that teenyc compiles for."
    BACKEND_FAILED = "E0505", "Triton or ptxas failed on the kernel."
    BAD_PACKAGE = "E0506", "A compiled package is damaged, or has a newer format."
    BAD_RECORDING = "E0507", "A file of recorded launches is damaged, has a newer format, or fits no kernel."
    NEEDED_PASS = "E0508", "A pass cannot be disabled, since correctness or another option needs it."

    NOT_DIFFERENTIABLE = "E0601", "A kernel's backward pass cannot be derived, or would not be right."

    PROGRAMS_RACE = "W0001", "Programs may overwrite memory that other programs read."
    FLATTENED_ON_RETRY = "W0002", "The backend failed on a loop nest, so the nest was flattened."
    DOES_NOT_FIT = "W0003", "A kernel needs more shared memory than its target has."
    OPTIMISER_DROPPED = "W0004", "The backend failed on the optimised kernel, so it was compiled as written."
    IGNORED_ATTRIBUTE = "W0005", "An attribute or a `cfg` is misspelt, or stands where it does nothing."
    NOT_COMPILED = (
        "W0006",
        "Code that is not compiled, such as a branch that the consts do not take, has a mistake.",
    )
    RUST_REFUSES = "W0007", "rustc would refuse this, as it does a private item, but teenyc takes it."
    PATTERN_BINDS = "W0008", "A name in a pattern is no constant, so it matches every value."
    OPTIMISED_TOO_LARGE = "W0009", "The optimised kernel did not fit the card, so it was compiled as written."
    PLAINER_WAY = "W0010", "Triton or ptxas failed on the kernel, so some of Triton's passes were left out."
    INPUT_WRITTEN = "W0011", "A kernel writes through a pointer that is marked `In` or `InPtr`."
