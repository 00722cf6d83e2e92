"""NAME.h and NAME.c: a package's kernels for C and C++ programs, which need only libcuda."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ...ir.lists import length_of, sharing_of, summaries
from ...ir.optional import presence_of
from ...ir.packages import Instance, Package, PackedKernel
from ..package import GENERATED
from .c import Images
from .c_header import (
    GRID,
    RESULTS,
    ParameterNames,
    head,
    instance_comment,
    instance_name,
    parameter_names,
    parameters,
)
from .c_instance import InstanceCode
from .c_text import Names, comment, function, string

_BITS_OF = {"f32": "floatBits", "f64": "doubleBits"}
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
{results}

#ifdef __cplusplus
extern "C" {{
#endif

struct CUstream_st; /* What CUstream and cudaStream_t point to. */

/*
 * A launch runs in the calling thread's current CUDA context, and any thread may make one.
 * Each pointer is a device address, and comes with the number of elements that it may reach.
 * A list is an array on the host, which only the call itself reads.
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
            names.add(instance_name(stem, kernel, instance), _SIZE_SUFFIX),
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
        results=RESULTS,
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


class _Entry:
    """The two public functions of an instance."""

    def __init__(
        self, name: str, kernel: PackedKernel, instance: Instance, own_name: str, images: Images
    ) -> None:
        self.name, self.signature, self.instance = name, kernel.signature, instance
        self.code = InstanceCode(own_name, self.signature, instance, images)
        self.grid = () if self.signature.grid else GRID

    def _heads(self, names: list[ParameterNames]) -> tuple[str, str]:
        own = parameters(self.signature, self.instance, names)
        return (
            head(
                f"int {self.name}", ["struct CUstream_st *stream", *own, "void *scratch, size_t scratch_size"]
            ),
            head(f"int {self.name}{_SIZE_SUFFIX}", [*own, "size_t *scratch_size"]),
        )

    def declarations(self) -> str:
        heads = self._heads(parameter_names(self.signature, "stream", "scratch", "scratch_size"))
        return (
            instance_comment(self.signature, self.instance) + "\n" + "".join(f"{each};\n" for each in heads)
        )

    def definitions(self) -> Iterator[str]:
        """The C definitions. Parameters are named by position here, so that no user's name can shadow one of ours."""
        yield from self.code.definitions()
        params = list(enumerate(self.signature.params))
        flags = {presence_of(param.name): f"p{index} != NULL" for index, param in params}
        summed = [flags.get(param.name, "0") for param in summaries(self.signature)]
        values = [
            "0"
            if param.is_list
            else f"(uint64_t)(uintptr_t)p{index}"
            if param.is_pointer
            else f"{_BITS_OF.get(self.code.dtypes[param.name], '(uint64_t)')}(p{index})"
            for index, param in params
        ]
        lengths = [f"n{index}" if param.is_pointer and not param.is_list else "0" for index, param in params]
        start = [
            *(f"if (!p{index}) n{index} = 0;" for index, param in params if param.is_optional),
            f"uint64_t values[] = {{{', '.join(values + summed) or 0}}};",
            f"uint64_t lengths[] = {{{', '.join(lengths) or 0}}};",
            *_NEW_CALL,
            "call.values = values;",
            "call.lengths = lengths;",
            *(f"call.grid[{axis}] = {size};" for axis, size in enumerate(self.grid or (1, 1, 1))),
            *(self._lists() if any(param.is_list for _, param in params) else ()),
        ]
        run = f"return {self.code.name}(&call);"
        launch, size = self._heads(
            [ParameterNames(f"p{index}", f"n{index}", f"k{index}") for index, _ in params]
        )
        scratch = ["call.scratch = (uint64_t)(uintptr_t)scratch;", "call.scratchBytes = scratch_size;"]
        yield function(launch, [*start, "call.stream = stream;", *scratch, run])
        refusal = f"if (!scratch_size) return fail(TEENYC_BAD_ARGUMENT, {string('`scratch_size` is NULL')});"
        yield function(size, [*start, refusal, "call.sizeWanted = scratch_size;", run])

    def _lists(self) -> Iterator[str]:
        slots = {name: slot for slot, name in enumerate(self.code.dtypes)}
        yield "const List lists[] = {"
        for index, param in enumerate(self.signature.params):
            name, lengths = param.name, f"n{index}" if param.is_pointer else "NULL"
            alone = f"&p{index}, &n{index}, 1" if param.is_pointer else "NULL, NULL, 0"
            items = f"p{index}, {lengths}, k{index}" if param.is_list else alone
            summary = ", ".join(str(slots.get(each(name), 0)) for each in (length_of, sharing_of))
            yield f"  {{{items}, {self.code.dtypes[name].bytes}, {summary}}},"
        yield from ("};", f"TRY(readLists(&call, lists, {len(self.signature.params)}));")
