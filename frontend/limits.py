"""How much input the frontend takes. Each limit is far above real use."""

from __future__ import annotations

from ..ir.codes import Code
from ..ir.diagnostics import Span
from ..ir.errors import CompileError, error

MAX_FILE_BYTES = 2**21
MAX_FILES = 256
MAX_TOKENS = 200_000
"""The most tokens in a file and its module files together."""
MAX_NESTING = 48
"""The deepest nesting of brackets, of branches and loops, and of helper calls. The passes recurse on regions."""
MAX_EXPRESSIONS = 100_000
"""The most expressions in one kernel, once its helpers are inlined."""
MAX_OPS = 20_000
MAX_AGGREGATE = 1024
"""Values in one tuple or array, nested ones included."""
MAX_UNROLLED = 1024
"""Copies of a loop's body."""
MAX_STAGES = 16
MAX_RANK = 8
MAX_INFERENCE_ROUNDS = 8
MAX_IMPORT_ROUNDS = 16
MAX_ERRORS = 20


def too_many_tokens(span: Span) -> CompileError:
    message = f"the file, with its module files, is past the limit of {MAX_TOKENS} tokens"
    return error(Code.LIMIT, message, span)


def too_deep(span: Span | None) -> CompileError:
    return error(Code.LIMIT, f"the code is nested deeper than the limit of {MAX_NESTING} levels", span)
