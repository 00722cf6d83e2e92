"""Compiles one function to a cubin, with no need for a GPU.

If Triton crashes, hangs or emits code that our checks refuse, the compile is retried in a plainer `Way`.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence

from ...ir.codes import Code
from ...ir.diagnostics import Diagnostic
from ...ir.dtypes import DType
from ...ir.errors import CompileError, TeenycError, error
from ...ir.gpu_support import gpu_refusals
from ...ir.nodes import Function
from ...ir.opcodes import ACCESSES, ELEMENTWISE, Opcode, Precision
from ...ir.plans import Binary, TensorMap
from ...ir.targets import has_warp_group_products
from ...ir.verify import verify
from ...ir.warp_specialization import obstacle, specialized_loops
from . import ptxas, server, workarounds
from .line_table import sass_with_true_lines
from .messages import Lowered, Request, Unsound
from .pass_list import Settings, Way

MAX_INSTRUCTIONS = 100_000
"""Triton unrolls every op over a thread's elements. At this size it takes about a minute."""
Listener = Callable[[str, str], None]
"""Gets the name and the text of each phase's output."""

_DRIVER_TYPE_NUMBERS = {8: 10, 9: 8, 10: 9}
"""Triton numbers TMA's element types as the device does, which differs from the driver in these."""
_AS_TF32 = 11
"""The driver's type for f32 elements that TMA rounds as it loads them."""
_COMPLAINT = re.compile(
    r"^\S.*(?:\berror:|Assertion).*|^(?:LLVM ERROR|Fatal Python error|UNREACHABLE).*", re.MULTILINE
)
_CPP_CONTEXT = re.compile(r".*/([\w.]+:\d+): .*: (?=Assertion)")
_REGISTERS_OF_A_PROGRAM = 65536
_MOST_NOTES, _WIDEST_NOTE = 4, 300


class BackendHung(CompileError):
    """Triton or ptxas timed out, and more attempts would take too long."""


class _Failure(Exception):
    def __init__(self, tool: str, notes: Sequence[str], hung: bool = False) -> None:
        self.tool, self.hung = tool, hung
        self.notes = tuple(dict.fromkeys(note[:_WIDEST_NOTE] for note in notes if note))[:_MOST_NOTES]


def compile_function(
    function: Function,
    arch: int,
    num_warps: int,
    num_stages: int,
    *,
    without_tensor_cores: Callable[[], Function],
    as_ptx: bool = False,
    ptx_version: int | None = None,
    max_registers: int | None = None,
    listener: Listener | None = None,
    with_sass: bool = False,
    on_detour: Callable[[Diagnostic], None] = lambda diagnostic: None,
) -> Binary:
    """Compiles the function, trying plainer ways until one succeeds.

    - With `as_ptx`, the image is PTX text, and registers and spills are unknown and given as 0.
    - `without_tensor_cores` gives the function for the plainest way, and is called only if that way is tried.
    - `listener` gets the SASS only if `with_sass` is set, since the disassembler is slower to start than most compiles.
    - `on_detour` gets a diagnostic if the usual way was not taken.
    """
    verify(function)
    if refusals := gpu_refusals(function):
        raise CompileError(*refusals)
    seconds = _time_limit(_instructions_within_limit(function, 32 * num_warps))
    disabled = frozenset(workarounds.DISABLED)
    ways = [Way.USUAL] if "detours" in disabled else _ways_for(function)
    setbacks: list[_Failure | Unsound] = []
    if max_registers is not None:
        max_registers = min(max_registers, _REGISTERS_OF_A_PROGRAM // (32 * num_warps))
    usual = Settings(arch, num_warps, num_stages, ptx_version, max_registers)
    if loops := specialized_loops(function):
        try:
            request = Request(function, _specializing(function, usual), disabled, bool(listener))
            return _attempt(request, as_ptx, seconds, listener, with_sass)
        except (_Failure, Unsound) as setback:
            reason = f"{setback.tool} failed on that" if isinstance(setback, _Failure) else setback
            message = f"`{function.name}` is compiled without specialized warps, since {reason}"
            on_detour(Diagnostic(None, message, loops[0].span, level="remark"))
    for way in ways:
        settings = usual._replace(way=way)
        given = without_tensor_cores() if way is Way.WITHOUT_TENSOR_CORES else function
        try:
            request = Request(given, settings, disabled, bool(listener))
            binary = _attempt(request, as_ptx, seconds, listener, with_sass)
        except (_Failure, Unsound) as setback:
            setbacks.append(setback)
            if sum(isinstance(each, _Failure) and each.hung for each in setbacks) > 1:
                raise BackendHung(_refusal(function, arch, setbacks[-1])) from None
        else:
            if setbacks:
                on_detour(_detour(function, way, setbacks))
            return binary
    raise CompileError(_refusal(function, arch, setbacks[0]))


def _specializing(function: Function, usual: Settings) -> Settings:
    """The settings for a warp-specialised compile. Raises Unsound if the warps cannot be specialised."""
    stages = [op.attrs["stages"] for op in function.walk() if "stages" in op.attrs] or [usual.num_stages]
    if usual.max_registers is not None:
        raise Unsound("they set their own numbers of registers, which `max_registers` forbids")
    if reason := obstacle(function, usual.arch) or "the loop has one stage" * (stages[-1] == 1):
        raise Unsound(reason)
    # On Hopper these are the warps that load, and Triton adds two groups that multiply.
    warps = 4 if has_warp_group_products(usual.arch) else max(4, min(usual.num_warps, 8))
    return usual._replace(num_warps=warps, num_stages=stages[-1], way=Way.WITH_SPECIALIZED_WARPS)


def _ways_for(function: Function) -> list[Way]:
    codes = {op.code for op in function.walk()}
    pointless = set() if Opcode.FOR in codes else {Way.WITHOUT_PIPELINING}
    if Opcode.DOT not in codes:
        pointless |= {Way.WITHOUT_ASYNCHRONOUS_PRODUCTS, Way.WITHOUT_TENSOR_CORES}
    return [way for way in Way if way >= Way.USUAL and way not in pointless]


def _time_limit(instructions: int) -> float:
    """The timeout in seconds, for Triton and for ptxas each. It is many times what they should need."""
    setting = os.environ.get("TEENYC_COMPILE_TIMEOUT")
    if setting is None:
        return 60 + instructions // 100
    if not re.fullmatch(r"[1-9]\d{0,5}", setting):
        raise TeenycError(f"TEENYC_COMPILE_TIMEOUT must be a whole number of seconds, not {setting!r}")
    return int(setting)


def _attempt(
    request: Request, as_ptx: bool, seconds: float, listener: Listener | None, with_sass: bool
) -> Binary:
    lowered = _lower(request, seconds)
    image, log, texts = lowered.ptx.encode(), "", lowered.texts
    try:
        if not as_ptx:
            image, log = ptxas.assemble(lowered.ptx, lowered.ptxas, request.settings.arch, seconds)
            if listener and with_sass:
                sass = ptxas.disassemble(image, lowered.nvdisasm, seconds)
                texts["sass"] = sass_with_true_lines(sass, lowered.ptx)
    except ptxas.PtxasFailed as failure:
        raise _Failure("ptxas", str(failure).splitlines()) from None
    except subprocess.TimeoutExpired:
        raise _hung("ptxas", seconds) from None
    if listener:
        for phase, text in texts.items():
            listener(phase, text)
    names = [param.name for param in request.function.params if param.type.is_descriptor]
    rounded = {op.operands[0].name for op in request.function.walk() if op.attrs.get("as_tf32")}
    tensor_maps = tuple(
        TensorMap(
            name,
            _AS_TF32 if name in rounded else _DRIVER_TYPE_NUMBERS.get(m["elem_type"], m["elem_type"]),
            m["elem_size"],
            tuple(m["block_size"]),
            m["swizzle"],
        )
        for name, m in zip(names, lowered.tensor_maps, strict=True)
    )
    registers, spills = (
        re.search(pattern, log) for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    )
    return Binary(
        image,
        lowered.symbol,
        lowered.threads,
        lowered.shared_bytes,
        lowered.scratch_bytes,
        tensor_maps,
        int(registers[1]) if registers else 0,
        int(spills[1]) if spills else 0,
    )


def _lower(request: Request, seconds: float) -> Lowered:
    value, log, timed_out = server.ask(request, seconds)
    complaints = [_CPP_CONTEXT.sub(r"\1: ", line) for line in _COMPLAINT.findall(log)]
    if isinstance(value, Lowered) and not complaints:  # Triton may print an error and go on.
        if log:
            print(log, end="", file=sys.stderr)
        return value
    if isinstance(value, CompileError | Unsound):
        raise value
    if isinstance(value, OSError) and value.errno in ptxas.FULL:
        raise ptxas.no_room(value)
    if timed_out:
        raise _hung("Triton", seconds)
    if isinstance(value, Exception):
        complaints += str(value).splitlines()
    raise _Failure("Triton", complaints or log.splitlines()[-1:] or ["its process was killed"])


def _hung(tool: str, seconds: float) -> _Failure:
    note = f"it had not finished after {seconds} s, a limit that TEENYC_COMPILE_TIMEOUT can raise"
    return _Failure(tool, [note], hung=True)


def _refusal(function: Function, arch: int, setback: _Failure | Unsound) -> Diagnostic:
    tool, notes = (setback.tool, setback.notes) if isinstance(setback, _Failure) else ("Triton", setback.args)
    message = f"{tool} could not compile `{function.name}` for sm_{arch}"
    return Diagnostic(Code.BACKEND_FAILED, message, function.span, notes=notes)


def _detour(function: Function, way: Way, setbacks: Sequence[_Failure | Unsound]) -> Diagnostic:
    """Says why a plainer way was taken.

    A refusal is repeatable, so it is a remark. A crash may be this machine's, so it is a warning.
    """
    failure = next((each for each in setbacks if isinstance(each, _Failure)), None)
    if failure is None:
        message = f"`{function.name}` is compiled {way}, since otherwise {setbacks[0]}"
        return Diagnostic(None, message, function.span, level="remark")
    message = f"{failure.tool} failed on `{function.name}`, so it is compiled {way}, and may be slow"
    return Diagnostic(Code.PLAINER_WAY, message, function.span, notes=failure.notes, level="warning")


def _instructions_within_limit(function: Function, threads: int) -> int:
    instructions = 0
    for op in function.walk():
        if op.code is Opcode.DOT:
            operand = op.operands[0]
            on_tensor_cores = operand.dtype.bits < 32 or (
                operand.dtype is DType.F32 and op.attrs["precision"] != Precision.IEEE
            )
            instructions += (
                op.result.type.size * operand.shape[-1] // threads // (32 if on_tensor_cores else 1) * 2
            )
        elif op.code in ELEMENTWISE or op.code in ACCESSES:
            instructions += max(1, max(value.type.size for value in op.operands) // threads)
    if instructions > MAX_INSTRUCTIONS:
        raise error(
            Code.LIMIT,
            f"`{function.name}` unrolls to about {instructions} instructions a thread, "
            f"past the limit of {MAX_INSTRUCTIONS}",
            function.span,
            help="use smaller blocks, or more warps",
        )
    return instructions
