"""Writes NAME_cpu.h, the static library's header, which is the same for every machine."""

from __future__ import annotations

from collections.abc import Iterable

from ....ir.packages import Instance
from ....ir.signature import Signature
from ...host.c_header import RESULTS, head, instance_comment, parameter_names, parameters
from ...host.c_text import comment
from ...package import GENERATED
from .entry import SIZE_SUFFIX
from .writing import Status

# `Field` has the words of the struct.
_HEADER = """\
{title}
#ifndef {guard}
#define {guard}

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A launch returns one of these, or TEENYC_FAULT. */
{results}

#ifdef __cplusplus
extern "C" {{
#endif

#ifndef TEENYC_FAULT
#define TEENYC_FAULT ({fault})

typedef void teenyc_task(void *work, int index);

/* Calls `task(work, i)` once for each i below `count`, on any threads in any order, and returns when all have. */
typedef void teenyc_parallel_for(void *pool, int count, teenyc_task *task, void *work);

/* All that a launch uses besides its arguments. Launches that run at the same time need one each. */
typedef struct teenyc_cpu {{
  void *workspace;                   /* Memory of any alignment and contents. */
  size_t workspace_size;             /* In bytes. */
  teenyc_parallel_for *parallel_for; /* NULL runs everything on the calling thread. */
  void *pool;                        /* What `parallel_for` is passed. */
  int workers;                       /* The largest `count` that it is passed. */

  const char *error; /* A launch that fails says why here. The text is never freed. */
  int64_t program;   /* After TEENYC_FAULT: the first program that faulted, counted with x fastest. */
  int64_t value;     /* After TEENYC_FAULT: the element, dividend or index. */
}} teenyc_cpu;
#endif

/*
 * A launch returns when its work is done. It allocates nothing and starts no thread.
 * Each pointer comes with the number of elements that it may reach. An access past that is TEENYC_FAULT.
 * The `_workspace_size` function gives enough bytes for those scalars and workers, whatever the pointers.
 */

/* Which code runs on this processor, as `--arch` names it. NULL if none can. */
const char *{target}(void);

{declarations}
#ifdef __cplusplus
}}
#endif

#endif
"""


def header(library: str, target: str, links: str, entries: Iterable[tuple[str, Signature, Instance]]) -> str:
    """The header's text.

    `target` names the function that reports the chosen target, and `links` says what to link with.
    """
    return _HEADER.format(
        title=comment(f"{GENERATED} For C or C++. Link with {links}."),
        guard=f"TEENYC_LIBRARY_{library}",
        results=RESULTS,
        fault=Status.FAULT.value,
        target=target,
        declarations="\n".join(_declarations(*entry) for entry in entries),
    )


def _declarations(name: str, signature: Signature, instance: Instance) -> str:
    names = parameter_names(signature, "cpu", "workers")
    launch = head(f"int {name}", ["teenyc_cpu *cpu", *parameters(signature, instance, names)])
    scalars = parameters(signature, instance, names, with_pointers=False)
    size = head(f"size_t {name}{SIZE_SUFFIX}", ["int workers", *scalars])
    return f"{instance_comment(signature, instance)}\n{launch};\n{size};\n"
