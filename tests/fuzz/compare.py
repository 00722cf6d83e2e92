"""Runs a generated kernel through teenyc, and compares its memory with the reference's."""

import importlib.util
import io
import random
import re
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from teenyc import driver
from teenyc.backend.triton import server, workarounds
from teenyc.driver import Job, Options
from teenyc.executor.run import run
from teenyc.ir.errors import KernelFault, LaunchError
from teenyc.ir.opcodes import Opcode
from teenyc.ir.pass_names import OPTIONAL_PASSES
from teenyc.ir.targets import CARDS
from teenyc.library import loads_with
from teenyc.passes import pipeline
from teenyc.passes.pipeline import PASSES, RESHAPE
from teenyc.passes.shared.context import Context, replace_ops
from teenyc.runtime import on_cpu
from teenyc.tools import compile as compile_command
from teenyc.tools.main import main as teenyc_command
from tests.devices import launch_on_cpu, launch_on_gpu
from tests.edges import DTYPES, FLOATS
from tests.fuzz.faults import generate_faulty
from tests.fuzz.generate import family_of, generate
from tests.fuzz.launches import relaunched
from tests.fuzz.machine import Invalid
from tests.fuzz.passing import Pointer
from tests.fuzz.statements import If, walk
from tests.guard_pages import guarded
from tests.passes.drop_in import dealing_small_launches, run_as_drop_in, watching_rungs
from tests.passes.formulas.pointwise import scheduling_pointwise
from tests.passes.harness import function_of

SETTINGS = {
    "default": {},
    "plain": {"optimize": False, "flatten_loops": "never", "descriptors": "pointers"},
    "flat": {"optimize": False, "flatten_loops": "always"},
    "optimised": {"flatten_loops": "never"},
    "optimised-flat": {"flatten_loops": "always", "descriptors": "pointers"},
    "eager": {"eager": True},
    "eager-less-one": {"eager": True},
    # These two are `deterministic` only so that the cache tells them from the others.
    "by-chance": {"deterministic": True},
    "pointwise": {"deterministic": True, "flatten_loops": "never"},
    "sanitized": {"sanitize": True},
    # On the CPU, this one also runs the passes whose result only Triton otherwise gets.
    "worked-round": {"eager": True, "flatten_loops": "never"},
}
NATIVE_SETTINGS = ["default", "plain", "eager"]
DROP_IN_SETTINGS = ("default", "eager", "by-chance")
_SHARES = {"default": 12, "plain": 2, "flat": 1, "eager": 4, "by-chance": 2, "optimised-flat": 1}
WORKAROUNDS = [*workarounds.FAULTS, *(each.__name__ for each in pipeline.WORKAROUNDS)]


class Outcome(NamedTuple):
    seed: int
    features: set
    passes: set
    failure: str = ""
    """The kernel's source under comments that say what went wrong. Empty if all agreed."""
    kind: str = ""
    """The first line of what went wrong."""
    notices: tuple = ()
    """Each warning, and each time that the compiler said it had fallen back on something."""
    seconds: float = 0


def setting_of(seed, way=None):
    """For a run that can afford only one compile of each kernel."""
    shares = _SHARES | {"eager": 14} if family_of(seed) == "merged" else _SHARES
    if isinstance(way, DropIn):
        shares = dict(zip(DROP_IN_SETTINGS, (2, 3, 1), strict=True))
    return random.Random(f"setting {seed}").choices(list(shares), list(shares.values()))[0]


def options_for(setting, seed, fired):
    if setting != "eager-less-one":
        return Options(**SETTINGS[setting])
    # Leaving out a pass that did not fire would change nothing.
    rng = random.Random(seed)
    left_out = rng.choice(sorted(fired.intersection(OPTIONAL_PASSES) or OPTIONAL_PASSES))
    return Options(eager=True, disabled=frozenset([left_out]), flatten_loops=rng.choice(["auto", "always"]))


def _arguments(kernel):
    pools = {pool: np.array(pool.initial, DTYPES[pool.dtype]) for pool in kernel.pools}

    def argument(value):
        if isinstance(value, Pointer):
            view = value.view
            return pools[view.pool][view.start : view.start + view.size].view(DTYPES[value.dtype])
        return [*map(argument, value)] if isinstance(value, list) else value

    return pools, argument(kernel.passing.values)


def _passes(loaded):
    return [name for variant in loaded._variants() for name in variant.plan.passes]


def _wrong_values(kernel, machine, loaded, launch, fired):
    pools, arguments = _arguments(kernel)
    # The CPU runs programs in lockstep, which could hide a race that a pass has made.
    with mock.patch.object(on_cpu, "run", lambda *args, sanitize: run(*args, sanitize=True)):
        launch(loaded, kernel.grid, *arguments)
    fired.update(_passes(loaded))
    return _differences(kernel, machine, pools, _passes(loaded))


def _differences(kernel, machine, pools, passes):
    for number, (pool, array) in enumerate(pools.items()):
        wide = np.float64 if pool.dtype in FLOATS else array.dtype
        actual, expected = array.astype(wide), machine.memory[pool].astype(wide)
        differs = actual != expected
        if kernel.compares_bits:
            differs |= np.signbit(actual) != np.signbit(expected)
        if len(wrong := np.flatnonzero(differs)):
            return (
                f"wrong values\n{len(wrong)} in pool {number}, from {wrong[:4]}: {actual[wrong[:4]].tolist()} "
                f"should be {expected[wrong[:4]].tolist()}\npasses: {', '.join(passes)}"
            )
    return ""


# Each class below is one way to try a kernel. `attempt` says what went wrong, or gives an empty string.


class Launch(NamedTuple):
    launch: object

    def attempt(self, seed, kernel, machine, options, fired):
        loaded = loads_with(kernel.source(), options).generated
        return _wrong_values(kernel, machine, loaded, self.launch, fired)


def _guarded_launch(kernel, grid, *args, at_end):
    with guarded(args, at_end, alignment=1) as moved:
        kernel[grid](*moved)


def _native_launches(kernel, options):
    """One compile serves each way of spreading the programs. The buffers end at guard pages, or start at them."""
    from tests.spreading import SPREADS, spreading  # A machine that only tests its GPU needs no llvmlite.

    with spreading() as pool:
        loaded = loads_with(kernel.source(), options, cpu="native").generated
        for number, (how, pool.spread) in enumerate(SPREADS.items()):
            yield how, loaded, partial(_guarded_launch, at_end=number != 1)


class Native:
    def attempt(self, seed, kernel, machine, options, fired):
        for how, loaded, launch in _native_launches(kernel, options):
            if problem := _wrong_values(kernel, machine, loaded, launch, fired):
                return f"{problem}\n{how}"
        return ""


def _fault_of(kernel, loaded, launch):
    try:
        launch(loaded, kernel.grid, *_arguments(kernel)[1])
    except (KernelFault, LaunchError) as fault:
        return fault
    return None


class NativeFault:
    """Takes a spoilt kernel. Whatever the threads, it must give one fault, and touch nothing outside its buffers."""

    def attempt(self, seed, kernel, expected, options, fired):
        messages = set()
        for how, loaded, launch in _native_launches(kernel, options):
            fault = _fault_of(kernel, loaded, launch)
            fired.update(_passes(loaded))
            if fault is None:
                # A load that nothing reads is dropped, on every device.
                if _fault_of(kernel, loads_with(kernel.source(), options).generated, launch_on_cpu):
                    return f"no fault\n{expected}\n{how}"
                warnings.warn("the fault is in dead code", stacklevel=1)
            elif isinstance(fault, KernelFault) and "\n   | " not in str(fault):
                return f"a fault has no source line\n{fault}"
            messages.add(str(fault))
        return "\n".join(["the fault depends on the threads", *messages]) if len(messages) > 1 else ""


class DropIn(NamedTuple):
    """Launches the one function that teenygrad would get, with no host to check anything."""

    on_gpu: bool
    arch: int

    def attempt(self, seed, kernel, machine, options, fired):
        function = function_of(kernel.source())
        ladder = driver.ForeignLadder(function, self.arch, options)
        # These launches are small. So most take the part of large ones, with runs of two programs.
        with dealing_small_launches() if seed % 5 else nullcontext(), watching_rungs() as rungs:
            compiled = ladder.compile(None) if self.on_gpu else ladder.plan()
        for warning in compiled.warnings:
            warnings.warn(warning.message, stacklevel=1)
        pools, arguments = _arguments(kernel)
        if self.on_gpu:
            from benchmarks.foreign_launch import ForeignKernel

            dtypes = [str(param.dtype) for param in function.params]
            launch_on_gpu(ForeignKernel(*compiled.variant.binaries, dtypes), kernel.grid, *arguments)
        else:
            run_as_drop_in(*compiled.variant.functions, kernel.grid, *arguments)
        taken = rungs.taken(kernel.grid, *arguments)
        passes = (
            *taken.passes,
            "a reshaped rung" if RESHAPE.intersection(taken.passes) else "the kernel's own tiles",
        )
        fired.update(passes)
        return _differences(kernel, machine, pools, passes)


class _Compiled(Exception):
    """Ends a launch once its variant is known."""


class CompileOnly(NamedTuple):
    """Compiles the variant that the launch would get on that architecture."""

    arch: int

    def attempt(self, seed, kernel, machine, options, fired):
        loaded = loads_with(kernel.source(), options).generated
        variant_for = loaded._code.variant

        def compile_and_stop(config, leaves, _):
            binaries = variant_for(config, leaves, self.arch).binaries
            if max(binary.shared_bytes for binary in binaries) > CARDS[self.arch].shared_bytes:
                warnings.warn("it does not fit the card's shared memory", stacklevel=1)
            raise _Compiled

        with mock.patch.object(loaded._code, "variant", compile_and_stop), suppress(_Compiled):
            launch_on_cpu(loaded, kernel.grid, *_arguments(kernel)[1])
        fired.update(_passes(loaded))
        return ""


class BuildPackage(NamedTuple):
    """Runs `teenyc compile`. To save time the ladder is the short one, and there is no PTX for other cards."""

    folder: Path
    arch: int

    def attempt(self, seed, kernel, machine, options, fired):
        server.start()  # The processes that the command forks then share one.
        build, ladder = compile_command.build, Job.ladder

        def without_ptx(requests, settings, console):
            return build(requests, settings._replace(portable=False, options=options), console)

        with (
            tempfile.TemporaryDirectory() as sources,
            mock.patch.object(Job, "ladder", lambda job, **_: ladder(job, short=True)),
            mock.patch.object(compile_command, "build", without_ptx),
            redirect_stderr(io.StringIO()) as said,
            redirect_stdout(said),
        ):
            path = Path(sources, f"seed_{seed}.rs")
            path.write_text(kernel.source())
            words = ["compile", path, "--arch", f"sm_{self.arch}", "-j", 1, "-o", self.folder]
            status = teenyc_command(list(map(str, words)))
        for warning in re.findall(r"^warning(?!\[W0001).*", said.getvalue(), re.M):
            warnings.warn(warning, stacklevel=1)
        codes = dict.fromkeys(re.findall(r"^error\[(\w+)", said.getvalue(), re.M))
        return f"{' '.join(['CompileError', *codes])}\n{said.getvalue()}" if status else ""


class LaunchPackage(NamedTuple):
    folder: Path
    launch: object

    def attempt(self, seed, kernel, machine, options, fired):
        name = f"seed_{seed}"
        spec = importlib.util.spec_from_file_location(name, self.folder / name / "__init__.py")
        package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        return _wrong_values(kernel, machine, package.generated, self.launch, fired)


def headline(text):
    """The first line, and the place of any assertion, which tells one of Triton's crashes from another."""
    place = re.search(r"\w+\.(?:cpp|h):\d+(?=: .*Assertion)", text)
    return text.partition("\n")[0] + (f" at {place[0]}" if place else "")


@contextmanager
def _noting(notices):
    """Collects warnings, and the remarks that a compile adds to those of its passes."""
    compile_ = Job.compile

    def noted_compile(*args, **keywords):
        compiled = compile_(*args, **keywords)
        notices.update(
            each.message for each in compiled.remarks if each.message.partition(":")[0] not in PASSES
        )
        return compiled

    with (
        warnings.catch_warnings(record=True) as caught,
        mock.patch.object(Job, "compile", noted_compile),
    ):
        warnings.simplefilter("always")
        yield
    notices.update(headline(str(warning.message)) for warning in caught)


def _drop_pretended_reads(draft):
    """The executor runs no assembly, even if it is empty."""
    reads = {op for op in draft.function.walk() if op.code is Opcode.INLINE_ASM and not op.attrs["asm"]}
    return replace_ops(draft, reads, lambda rewriter, op: rewriter.mapped(op.operands))


def planning_with_workarounds():
    """While this lasts, plans hold the IR that Triton would get."""

    def passes_for(options, processor, usual=pipeline.passes_for):
        chosen = [each for each in pipeline.WORKAROUNDS if each.__name__ not in options.disabled]
        return [*usual(options, processor), *chosen, _drop_pretended_reads]

    return mock.patch.object(pipeline, "passes_for", passes_for)


def paying_by_chance(seed):
    """The cost model tosses a coin, since a rewrite is right whether or not it pays."""

    def pays(context, condition, kind=None):
        return random.Random(f"{seed} {condition}").random() < 0.6

    return mock.patch.object(Context, "pays", pays)


def minimise(kernel, still_fails):
    """Drops statements and lifts branches, for as long as the kernel stays valid and fails."""
    shrinking = True
    while shrinking:
        shrinking = False
        for statement, block, _ in reversed(list(walk(kernel.body))):
            original, place = block[:], block.index(statement)
            for replacement in ([], *(statement.blocks if isinstance(statement, If) else ())):
                block[place : place + 1] = replacement
                try:
                    if still_fails(kernel.evaluate()):
                        shrinking = True
                        break
                except (Invalid, KeyError):  # The KeyError is a variable whose `let` has gone.
                    pass
                block[:] = original


def failed(seed, kernel, setting, problem):
    comments = "".join(f"// {line}\n" for line in [f"seed {seed}, {setting}", *problem.splitlines()])
    report = comments + kernel.launch_comment() + kernel.source()
    return Outcome(seed, kernel.features, set(), report, headline(problem))


def kernel_for(seed, way):
    """With what the reference makes of it."""
    if isinstance(way, DropIn):
        kernel, machine = generate(seed, has_lists=False)  # teenygrad's launcher passes none.
        return kernel, relaunched(kernel, machine, seed)
    return generate_faulty(seed) if isinstance(way, NativeFault) else generate(seed)


def check(seed, way, settings=tuple(SETTINGS), minimises=False, without=()):
    """With no `settings`, the seed chooses one. `without` names workarounds to switch off."""
    started = time.monotonic()
    kernel, machine = kernel_for(seed, way)
    outcome, fired, notices = Outcome(seed, kernel.features, set()), set(), set()
    for setting in settings or [setting_of(seed, way)]:
        options = options_for(setting, seed, fired)
        options = options._replace(disabled=options.disabled | (set(without) & PASSES.keys()))
        works_round = setting == "worked-round" and way == Launch(launch_on_cpu)
        patches = {"by-chance": partial(paying_by_chance, seed), "pointwise": scheduling_pointwise}
        planning = planning_with_workarounds if works_round else patches.get(setting, nullcontext)

        def attempt(machine, options=options, planning=planning):
            with _noting(notices), planning(), mock.patch.object(workarounds, "DISABLED", set(without)):
                try:
                    return way.attempt(seed, kernel, machine, options, fired)
                except Exception as error:
                    codes = "".join(
                        f" {each.code.number}" for each in getattr(error, "diagnostics", ()) if each.code
                    )
                    return f"{type(error).__name__}{codes}\n{traceback.format_exc(limit=-4)}"

        if problem := attempt(machine):
            if minimises:
                kind = problem.splitlines(keepends=True)[0]
                minimise(kernel, lambda machine, kind=kind: attempt(machine).startswith(kind))
                problem = attempt(kernel.evaluate()) or problem
            outcome = failed(seed, kernel, f"{setting}: {options}", problem)
            break
    return outcome._replace(passes=fired, notices=tuple(sorted(notices)), seconds=time.monotonic() - started)
