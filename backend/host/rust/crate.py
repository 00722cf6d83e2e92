"""Cargo.toml, lib.rs and the code that it includes: a package's kernels for Rust programs."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ....ir.dtypes import DTYPES
from ....ir.packages import Package, PackedKernel, describe_settings
from ....ir.signature import Param
from ...package import GENERATED
from ..standalone import own_settings
from .printer import InstanceModule
from .text import Names, block, camel_case, comment, literal, snake_case, verbatim, with_suffix

_SIZE_SUFFIX = "_scratch_size"
_TYPES = (
    "Bf16",
    "Built",
    "DeviceSlice",
    "Element",
    "Error",
    "F16",
    "F8e4m3",
    "F8e5m2",
    "Result",
    "Stream",
    "SCRATCH_ALIGNMENT",
)
_STANDARD_CRATES = ("alloc", "core", "proc_macro", "std", "test")
_SUPPORT = ("types", "plans", "driver")

_MANIFEST = f"""\
# {GENERATED}
[package]
name = "{{name}}"
version = "0.0.0"
edition = "2021"
rust-version = "1.78"
build = false
publish = false

[lib]
path = "lib.rs"
"""

_INTRODUCTION = """\
GPU kernels, compiled by teenyc. Each function checks its arguments, picks the variant that suits them and the
card, and launches it in the calling thread's current CUDA context. Any thread may call it.

To rebuild:

{rebuild}

# Safety

A launch is `unsafe`, since the checks cannot see all that a kernel does, and it runs after the call returns.
The caller promises that:

- the stream is one of the current context, and has not been destroyed;
- each slice, and the scratch memory if any is given, is memory that the context may use until the launch is done;
- with this grid and these arguments, the kernel stays within its slices;
- until the launch is done, nothing else writes to its slices, or uses what it writes or its scratch memory.
"""

_PRELUDE = """\
#![deny(unsafe_op_in_unsafe_fn)]
#![allow(clippy::too_many_arguments)] // A function has its kernel's.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("this crate is for 64-bit, little-endian Linux");

pub use types::{Bf16, DeviceSlice, Element, Error, F8e4m3, F8e5m2, F16, SCRATCH_ALIGNMENT, Stream};

/// Marks the [`instances`] that were compiled.
#[diagnostic::on_unimplemented(
    message = "`{Self}` was not compiled into this crate",
    note = "give `teenyc compile` these settings with `-D`"
)]
pub trait Built {
    #[doc(hidden)]
    const PROGRAM: plans::Program;
}
"""
_PROGRAMS_PRELUDE = """\
#![forbid(unsafe_code)]
#![allow(unused_variables)] // A plan may leave out an argument, or the grid.

use crate::driver::{Aligned, Device, Image, Loaded};
use crate::plans::*;
use crate::types::Error;
"""


def crate_name(stem: str) -> str:
    is_usable = re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*_*", stem)
    return Names(*_STANDARD_CRATES).add(stem if is_usable else snake_case(stem))


def rust_files(stem: str, package: Package) -> dict[str, bytes]:
    """The crate's files. All the Rust is in lib.rs, so replacing that one file replaces the crate."""
    functions, types = Names("load"), Names()
    kernels = [_Kernel(kernel, number, functions, types) for number, kernel in enumerate(package.kernels, 1)]
    modules = {name: module for kernel in kernels for name, module in kernel.modules.items()}
    programs = _PROGRAMS_PRELUDE.splitlines()
    for name, module in modules.items():
        programs += ["", *block(f"pub mod {name}", module.lines)]
    sections = [
        [*comment(GENERATED), "", *comment(_INTRODUCTION.format(rebuild=verbatim(package.rebuild)), "//!")],
        _PRELUDE.splitlines(),
        *(section for kernel in kernels for section in kernel.sections()),
        [*_load(list(modules))],
        [
            "/// A type for each kernel that has several instances. A generic caller asks that it be [`Built`].",
            *block("pub mod instances", (line for kernel in kernels for line in kernel.marker())),
        ],
        *([*block(f"mod {name}", _support(name))] for name in _SUPPORT),
        ["#[rustfmt::skip]", *block("mod programs", programs)],
    ]
    source = "\n\n".join("\n".join(section) for section in sections) + "\n"
    return {
        **{module.code_name: module.code for module in modules.values()},
        "Cargo.toml": _MANIFEST.format(name=crate_name(stem)).encode(),
        "lib.rs": source.encode(),
    }


def _support(name: str) -> list[str]:
    return Path(__file__).with_name(f"{name}.rs").read_text(encoding="utf-8").splitlines()


def _load(modules: list[str]) -> Iterator[str]:
    yield "/// Loads the code for the current context now. Else each variant is loaded by its first launch."
    loads = (f"programs::{name}::PROGRAM.load(&device)?;" for name in modules)
    yield from block(
        "pub fn load() -> Result<(), Error>", ["let device = driver::Device::current()?;", *loads, "Ok(())"]
    )


def _slot_maker(param: Param) -> str:
    return (
        "optional"
        if param.is_optional
        else ("pointer" if param.is_pointer else "scalar") + "s" * param.is_list
    )


def _type(dtype: str) -> str:
    return dtype.capitalize() if DTYPES[dtype].is_half or DTYPES[dtype].is_fp8 else str(dtype)


class _Kernel:
    """A kernel's two public functions. They are generic over the settings in which its instances differ."""

    def __init__(self, kernel: PackedKernel, number: int, functions: Names, types: Names) -> None:
        self._kernel, signature = kernel, kernel.signature
        self._name = functions.add(snake_case(signature.name), _SIZE_SUFFIX)
        self.modules = {
            f"kernel{number}_{own}": InstanceModule(signature, instance)
            for own, instance in enumerate(kernel.instances, 1)
        }
        differing, names = own_settings(kernel, kernel.instances[0]), Names(*_TYPES)
        consts = {const.name: str(const.dtype) for const in signature.consts}
        consts |= {"num_warps": "u32", "num_stages": "u32"}
        self._dtypes = {name: names.add(camel_case(name)) for name in differing if name not in consts}
        self._consts = {name: names.add(snake_case(name).upper()) for name in differing if name in consts}
        self._const_params = [f"const {own}: {consts[name]}" for name, own in self._consts.items()]
        self._marker = types.add(camel_case(signature.name)) if differing else ""
        names = Names("stream", "grid")
        self._params = {param: names.add(snake_case(param.name)) for param in signature.params}

    def marker(self) -> Iterator[str]:
        if self._marker:
            generics = ", ".join([*self._dtypes.values(), *self._const_params])
            held = "".join(f"{name}, " for name in self._dtypes.values()).rstrip()
            yield f"/// The settings of [`{self._name}`](crate::{self._name}())."
            yield f"pub struct {self._marker}<{generics}>(std::marker::PhantomData<({held})>);"

    def sections(self) -> Iterator[list[str]]:
        generics = bound = ""
        program = f"programs::{next(iter(self.modules))}::PROGRAM"
        if self._marker:
            generics = (
                f"<{', '.join([*(f'{n}: Element' for n in self._dtypes.values()), *self._const_params])}>"
            )
            marker = f"instances::{self._marker}<{', '.join((self._dtypes | self._consts).values())}>"
            bound, program = f"\nwhere\n    {marker}: Built,\n", f"<{marker} as Built>::PROGRAM"

        def function(head: str, first: list[str], result: str, body: list[str]) -> list[str]:
            params = "".join(f"    {each},\n" for each in (*first, *self._parameters()))
            start = f"{head}{generics}(\n{params}) -> Result<{result}, Error>{bound or ' '}{{"
            return [start, *(f"    {line}" for line in body), "}"]

        slots = ", ".join(f"plans::{_slot_maker(param)}({name})" for param, name in self._params.items())
        given = f"{'[1; 3]' if self._kernel.signature.grid else 'grid'}, &[{slots}]"
        launch = [
            f"let plan = {program}.plan({given})?;",
            "// SAFETY: the caller's promise.",
            "unsafe { driver::launch(&plan, stream) }",
        ]
        yield [
            *comment(self._documentation(), "///"),
            *function(f"pub unsafe fn {self._name}", ["stream: Stream"], "()", launch),
        ]
        size = f"pub fn {with_suffix(self._name, _SIZE_SUFFIX)}"
        yield [
            f"/// The bytes of scratch memory that [`{self._name}()`] needs for these arguments, on this card.",
            *function(size, [], "usize", [f"{program}.scratch_size({given})"]),
        ]
        yield from self._implementations() if self._marker else ()

    def _parameters(self) -> Iterator[str]:
        if not self._kernel.signature.grid:
            yield "grid: [u32; 3]"
        dtypes = next(iter(self.modules.values())).dtypes
        for param, name in self._params.items():
            type_ = self._dtypes.get(param.dtype) or _type(dtypes[param.name])
            item = f"DeviceSlice<{type_}>" if param.is_pointer else type_
            item = f"Option<{item}>" if param.is_optional else item
            yield f"{name}: &[{item}]" if param.is_list else f"{name}: {item}"

    def _implementations(self) -> Iterator[list[str]]:
        for instance, module in zip(self._kernel.instances, self.modules, strict=True):
            settings = own_settings(self._kernel, instance)
            values = [settings[name] for name in self._dtypes | self._consts]
            spelt = (_type(v) if isinstance(v, str) else literal(0 if v is None else v) for v in values)
            head = f"impl Built for instances::{self._marker}<{', '.join(spelt)}>"
            yield [*block(head, [f"const PROGRAM: plans::Program = programs::{module}::PROGRAM;"])]

    def _documentation(self) -> str:
        signature, instances = self._kernel.signature, self._kernel.instances
        written = {name for instance in instances for name in instance.contract.written}
        writes = ", ".join(f"`{name}`" for param, name in self._params.items() if param.name in written)
        settings = "\n".join(describe_settings(*instance[:3]) for instance in instances).strip()
        paragraphs = [
            f"Launches `{signature.name}`" + f", which writes {writes}" * bool(writes) + ".",
            signature.doc.strip() and verbatim(signature.doc.strip()),
            settings and f"It was built with:\n\n{verbatim(settings)}",
            "# Safety\n\nThe conditions in [the crate's documentation](crate#safety) must hold.",
        ]
        return "\n\n".join(filter(None, paragraphs))
