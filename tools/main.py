"""The `teenyc` command: its arguments and its exit status. Each subcommand is a module, imported when it runs."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from .._version import __version__
from ..ir.diagnostics import Diagnostic
from ..ir.errors import CompileError, TeenycError
from ..ir.options import DESCRIPTOR_MODES, FLATTEN_MODES
from ..ir.pass_names import CannotDisable, optional_pass
from ..ir.processors import PROCESSORS
from ..ir.targets import CARDS
from .console import Console, diagnostics_of

_PHASES = ("ast", "ir", "ttir", "ttgir", "llir", "ptx", "sass", "asm")
_ARCHS = ", ".join([*(f"sm_{arch}" for arch in CARDS), *sorted(PROCESSORS)]) + ", and cpu for this machine's"


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A file's name need not be valid UTF-8.
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _teenygrad_parser() if "--frontend=triton" in words else _parser()
    args = parser.parse_args(words)
    # No argparse group can say this, since it may go with `--c-api`.
    if getattr(args, "rust_api", False) and args.emit:
        parser.error("argument --rust-api: not allowed with argument --emit")
    console = Console(getattr(args, "message_format", "human"))
    try:
        try:
            importlib.import_module(f".{args.command}", __package__).run(args, console)
        except BrokenPipeError:
            raise
        except Exception as failure:
            is_expected = isinstance(failure, TeenycError | OSError) and not isinstance(failure, CompileError)
            console.report(*[Diagnostic(None, str(failure))] if is_expected else diagnostics_of(failure))
        finally:
            console.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes the streams again as it exits.
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        return 128 + signal.SIGPIPE
    return 1 if console.errors else 0


def _arch(text: str) -> int | str:
    """A GPU's number, or a processor's name."""
    if text == "cpu":
        from ..runtime.processors import runnable

        if not runnable():
            raise argparse.ArgumentTypeError(f"this processor is none of {', '.join(sorted(PROCESSORS))}")
        return runnable()[0]
    if text in PROCESSORS:
        return text
    match = re.fullmatch(r"(?:sm_?)?([0-9]{2,3})a?", text)
    if not match or int(match[1]) not in CARDS:
        raise argparse.ArgumentTypeError(f"cannot compile for `{text}`: the targets are {_ARCHS}")
    return int(match[1])


def _archs(text: str) -> list[int | str]:
    return [_arch(word) for word in text.split(",")]


def _passes(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("expected the name of a pass")
    try:
        return [optional_pass(name) for name in names]
    except CannotDisable as refusal:
        raise argparse.ArgumentTypeError(str(refusal)) from None


def _define(text: str) -> tuple[str, str]:
    name, _, values = text.partition("=")
    if not name.strip() or not values.strip():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not `{text}`")
    return name.strip(), values


def _positive(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,5}", text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, not `{text}`")
    return int(text)


def _add_selection(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-k", dest="kernels", action="append", default=[], metavar="KERNEL", help="only this kernel")
    add(
        "-D",
        dest="defines",
        action="append",
        default=[],
        type=_define,
        metavar="NAME=VALUE",
        help="a const or a dtype: D=bf16, BLOCK=64,128 (an instance each), 'BLOCK*=32'",
    )
    add("--message-format", choices=("human", "json"), default="human", help="json is rustc's form")


def _add_code_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("code generation").add_argument
    add(
        "--arch",
        action="extend",
        default=[],
        type=_archs,
        metavar="TARGET",
        help=f"one or more of {_ARCHS} (default: this machine's GPU, else sm_90)",
    )
    add("-O", dest="optimize", type=int, choices=range(4), metavar="0", help="do not optimise")
    add(
        "--disable",
        action="extend",
        default=[],
        type=_passes,
        metavar="PASS",
        help="leave out these optimiser passes, as in persist,split_loops",
    )
    add("--flatten-loops", choices=FLATTEN_MODES, default="auto", help="turn loop nests into single loops")
    add("--descriptors", choices=DESCRIPTOR_MODES, default="auto", help="TMA where legal, always, or never")
    add("--num-warps", type=int, choices=(1, 2, 4, 8, 16, 32), metavar="N", help="warps in a program")
    add("--num-stages", type=int, choices=range(1, 17), metavar="N", help="depth of a loop's pipeline")
    add("--deterministic", action="store_true", help="the same bits on every run")
    cores = len(os.sched_getaffinity(0))
    add("-j", dest="jobs", type=_positive, default=cores, metavar="N", help="processes (default: the cores)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "teenyc",
        description="Compiles GPU kernels written in teenygrad's Rust kernel language.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"teenyc {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=help, description=f"{help[0].upper()}{help[1:]}.", allow_abbrev=False
        )

    sub = command("compile", "compile kernels to importable packages")
    add = sub.add_argument
    add("paths", nargs="+", type=Path, metavar="PATH", help="a Rust file, or a folder of them")
    _add_selection(sub)
    add("-o", dest="output", type=Path, default=Path("build"), metavar="DIR", help="default: build")
    add("--tuned", action="store_true", help="build the stored winners of autotuning")
    add(
        "--launches",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="build what a program launched with TEENYC_RECORD=FILE",
    )
    either = sub.add_mutually_exclusive_group().add_argument
    either("--c-api", action="store_true", help="also write NAME.h and NAME.c, or NAME_cpu.h and NAME_cpu.a")
    either("--emit", choices=_PHASES, help="print this phase, and write no package")
    add("--rust-api", action="store_true", help="make the package's folder a Rust crate too")
    add("--dump-dir", type=Path, metavar="DIR", help="write a file for each pass and each phase")
    add("--remarks", action="store_true", help="have each pass say what it did, or why it declined")
    _add_code_options(sub)

    sub = command("check", "report errors and warnings, without compiling")
    sub.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a Rust file, or a folder of them")
    _add_selection(sub)

    command("lsp", "run the language server, for an editor to start").add_argument(
        "--stdio", action="store_true", help="talk over standard input and output, as it always does"
    )

    add = command("inspect", "list a package's kernels, variants and resources").add_argument
    add("folder", type=Path, metavar="DIR", help="a package, or a folder of them")

    sub = command("report", "write an HTML page that shows a kernel at every phase")
    sub.add_argument("file", type=Path, metavar="FILE", help="a Rust file")
    _add_selection(sub)
    sub.add_argument(
        "-o",
        dest="output",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help="default: report.html",
    )
    _add_code_options(sub)

    add = command("opt", "run passes on IR text").add_argument
    add("file", type=Path, metavar="FILE", help="IR text, or - for standard input")
    add("--passes", default="", metavar="A,B", help="the passes to run, in order")
    add(
        "--assume",
        action="store_true",
        help="assume aligned, row-major, disjoint tensors, and print the guard",
    )
    add("--arch", type=_arch, metavar="TARGET", help="a GPU or a processor (default: sm_90)")
    add("--remarks", action="store_true", help="have each pass say what it did, or why it declined")

    command("cache", "show or empty the cache of `teenyc.load`").add_argument(
        "action", choices=("info", "clear")
    )
    return parser


def _teenygrad_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "teenyc", description="The call that teenygrad makes.", allow_abbrev=False
    )
    parser.set_defaults(command="teenygrad")
    parser.add_argument("file", type=Path)
    parser.add_argument("-o", dest="output", type=Path, required=True)
    parser.add_argument("-C", dest="codegen", action="append", default=[])
    for ignored in ("-Z", "--emit", "--target", "--crate-type", "--frontend"):
        parser.add_argument(ignored)
    return parser
