"""NAME.h and NAME.c: a package's kernels for C and C++ programs, which need only libcuda."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ...ir.dtypes import DTYPES
from ...ir.packages import Instance, Package, PackedKernel, describe_settings
from ...ir.plans import SCRATCH_ALIGNMENT
from ..package import GENERATED
from .c import Images
from .c_instance import InstanceCode
from .c_text import Names, comment, function, string
from .standalone import own_settings

_TYPES = {name: dtype.c_type for name, dtype in DTYPES.items() if dtype.c_type}
_BITS_OF = {"f32": "floatBits", "f64": "doubleBits"}
_GRID = ("grid_x", "grid_y", "grid_z")
_SIZE_SUFFIX = "_scratch_size"
_NEW_CALL = ("Call call;", "memset(&call, 0, sizeof call);")

_HEADER = """\
/* {generated} Compile {stem}.c with gcc or clang, as C or C++, and link it with -lcuda. */
#ifndef {guard}
#define {guard}

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Every function returns one of these, or else the driver's CUresult, which is positive. */
#ifndef TEENYC_OK
#define TEENYC_OK 0
#define TEENYC_BAD_ARGUMENT (-1)
#define TEENYC_BAD_GRID (-2)
#define TEENYC_BAD_SCRATCH (-3)
#define TEENYC_NO_CODE (-4)
#define TEENYC_DOES_NOT_FIT (-5)
#define TEENYC_SCRATCH_ALIGNMENT {alignment}
#endif

#ifdef __cplusplus
extern "C" {{
#endif

struct CUstream_st; /* What CUstream and cudaStream_t point to. */

/*
 * A launch runs in the calling thread's current CUDA context, and any thread may make one.
 * Each pointer is a device address, and comes with the number of elements that it may reach.
 * `scratch` is device memory that nothing else uses until the launch is done. The `_scratch_size`
 * function gives its size for the same arguments. Where that is 0, it may be NULL.
 */

/* Why this thread's latest failed call failed. The text is never freed. */
const char *{last_error}(void);

/* Loads the code for the current context now. Else each variant is loaded by its first launch. */
int {load}(void);

{declarations}
#ifdef __cplusplus
}}
#endif

#endif
"""


def c_files(stem: str, package: Package) -> dict[str, str]:
    names, images = Names(), Images()
    last_error, load = names.add(f"{stem}_last_error"), names.add(f"{stem}_load")
    instances = [(kernel, instance) for kernel in package.kernels for instance in kernel.instances]
    entries = [
        _Entry(
            names.add("_".join((stem, kernel.signature.name, *_suffixes(kernel, instance))), _SIZE_SUFFIX),
            kernel,
            instance,
            f"instance{number}",
            images,
        )
        for number, (kernel, instance) in enumerate(instances, 1)
    ]
    header = _HEADER.format(
        generated=GENERATED,
        stem=stem,
        guard=f"TEENYC_HEADER_{load.removesuffix('_load')}",
        alignment=SCRATCH_ALIGNMENT,
        last_error=last_error,
        load=load,
        declarations="\n".join(entry.declarations() for entry in entries),
    )
    code = [text for entry in entries for text in entry.definitions()]
    loads = [f"TRY({entry.code.name}Load(&call));" for entry in entries]
    source = [
        "\n".join((comment(GENERATED), comment(f"To rebuild: {package.rebuild}"), f'#include "{stem}.h"\n')),
        Path(__file__).with_name("c_support.c").read_text(encoding="utf-8"),
        *images.definitions(),
        *code,
        function(f"const char *{last_error}(void)", ["return lastError;"]),
        function(f"int {load}(void)", [*_NEW_CALL, "TRY(findDevice(&call));", *loads, "return TEENYC_OK;"]),
    ]
    return {f"{stem}.h": header, f"{stem}.c": "\n".join(source)}


def _unreserved(name: str) -> str:
    """Added underscores cannot make a name safe that starts with two: `__asm_` would become a keyword."""
    return f"p{name}" if re.match(r"[^A-Za-z0-9]{2}|[^A-Za-z0-9][A-Z]", name) else name


def _suffixes(kernel: PackedKernel, instance: Instance) -> Iterator[str]:
    for name, value in own_settings(kernel, instance).items():
        if value is not None:
            yield f"{name}_{str(value).lower().replace('-', 'minus')}"


class _Entry:
    """The two public functions of an instance."""

    def __init__(
        self, name: str, kernel: PackedKernel, instance: Instance, own_name: str, images: Images
    ) -> None:
        self.name, self.signature, self.instance = name, kernel.signature, instance
        self.code = InstanceCode(own_name, self.signature, instance, images)
        self.grid = () if self.signature.grid else _GRID

    def _heads(self, names: list[tuple[str, str]]) -> tuple[str, str]:
        """`names` has each parameter's name, and that of its length."""
        parameters = [", ".join(f"int64_t {axis}" for axis in self.grid)] if self.grid else []
        for param, (name, length) in zip(self.signature.params, names, strict=True):
            type_ = _TYPES.get(dtype := self.code.dtypes[param.name])
            if param.is_pointer:
                const = "const " * (param.name not in self.instance.contract.written)
                parameters.append(f"{const}{type_ or f'void /* {dtype} */'} *{name}, size_t {length}")
            else:
                parameters.append(f"{type_ or f'uint16_t /* the bits of an {dtype} */'} {name}")
        launch = ["struct CUstream_st *stream", *parameters, "void *scratch, size_t scratch_size"]
        size = [*parameters, "size_t *scratch_size"]
        separator = ",\n    "
        return (
            f"int {self.name}(\n    {separator.join(launch)})",
            f"int {self.name}{_SIZE_SUFFIX}(\n    {separator.join(size)})",
        )

    def declarations(self) -> str:
        taken = Names("stream", "scratch", "scratch_size", *self.grid)
        own = [taken.add(_unreserved(param.name)) for param in self.signature.params]
        names = [
            (name, taken.add(f"{name.rstrip('_')}_length") if param.is_pointer else "")
            for name, param in zip(own, self.signature.params, strict=True)
        ]
        settings = describe_settings(*self.instance[:3])
        title = f"`{self.signature.name}`" + f", with {settings}" * bool(settings) + "."
        doc = comment(f"{title}\n\n{self.signature.doc}".strip())
        return doc + "\n" + "".join(f"{head};\n" for head in self._heads(names))

    def definitions(self) -> Iterator[str]:
        """Parameters go by their positions here, where no name of the user's can hide one of ours."""
        yield from self.code.definitions()
        params = list(enumerate(self.signature.params))
        values = [
            f"(uint64_t)(uintptr_t)p{index}"
            if param.is_pointer
            else f"{_BITS_OF.get(self.code.dtypes[param.name], '(uint64_t)')}(p{index})"
            for index, param in params
        ]
        lengths = [f"n{index}" if param.is_pointer else "0" for index, param in params]
        start = [
            f"uint64_t values[] = {{{', '.join(values) or 0}}};",
            f"const uint64_t lengths[] = {{{', '.join(lengths) or 0}}};",
            *_NEW_CALL,
            "call.values = values;",
            "call.lengths = lengths;",
            *(f"call.grid[{axis}] = {size};" for axis, size in enumerate(self.grid or (1, 1, 1))),
        ]
        run = f"return {self.code.name}(&call);"
        launch, size = self._heads([(f"p{index}", f"n{index}") for index, _ in params])
        scratch = ["call.scratch = (uint64_t)(uintptr_t)scratch;", "call.scratchBytes = scratch_size;"]
        yield function(launch, [*start, "call.stream = stream;", *scratch, run])
        refusal = f"if (!scratch_size) return fail(TEENYC_BAD_ARGUMENT, {string('`scratch_size` is NULL')});"
        yield function(size, [*start, refusal, "call.sizeWanted = scratch_size;", run])
