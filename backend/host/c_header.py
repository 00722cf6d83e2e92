"""What NAME.h and NAME_cpu.h share: the result codes, and the declarations of instances and parameters."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.dtypes import DType
from ...ir.packages import Instance, PackedKernel, describe_settings
from ...ir.plans import SCRATCH_ALIGNMENT
from ...ir.signature import Signature
from .c_text import Names, comment
from .standalone import own_settings

GRID = ("grid_x", "grid_y", "grid_z")
RESULTS = f"""\
#ifndef TEENYC_OK
#define TEENYC_OK 0
#define TEENYC_BAD_ARGUMENT (-1)
#define TEENYC_BAD_GRID (-2)
#define TEENYC_BAD_SCRATCH (-3)
#define TEENYC_NO_CODE (-4)
#define TEENYC_DOES_NOT_FIT (-5)
#define TEENYC_SCRATCH_ALIGNMENT {SCRATCH_ALIGNMENT}
#endif"""


class ParameterNames(NamedTuple):
    own: str
    length: str
    """The name of a pointer's length, or for a list the name of its array of lengths."""
    items: str
    """The name of a list's number of items."""


def instance_name(stem: str, kernel: PackedKernel, instance: Instance) -> str:
    settings = own_settings(kernel, instance).items()
    parts = (
        f"{name}_{str(value).lower().replace('-', 'minus')}" for name, value in settings if value is not None
    )
    return "_".join((stem, kernel.signature.name, *parts))


def instance_comment(signature: Signature, instance: Instance) -> str:
    settings = describe_settings(*instance[:3])
    title = f"`{signature.name}`" + f", with {settings}" * bool(settings) + "."
    return comment(f"{title}\n\n{signature.doc}".strip())


def parameter_names(signature: Signature, *others: str) -> list[ParameterNames]:
    """C names for the parameters, which clash neither with `others` nor with the grid's names."""
    taken = Names(*others, *(() if signature.grid else GRID))
    own = [taken.add(_unreserved(param.name)) for param in signature.params]
    return [
        ParameterNames(
            name,
            taken.add(f"{name.rstrip('_')}_length{'s' * param.is_list}") if param.is_pointer else "",
            taken.add(f"{name.rstrip('_')}_count") if param.is_list else "",
        )
        for name, param in zip(own, signature.params, strict=True)
    ]


def parameters(
    signature: Signature, instance: Instance, names: Sequence[ParameterNames], *, with_pointers: bool = True
) -> list[str]:
    """The grid, unless the source gives it, and the arguments."""
    found = [] if signature.grid else [", ".join(f"int64_t {axis}" for axis in GRID)]
    for param, (name, length, count) in zip(signature.params, names, strict=True):
        dtype = DType(str(instance.bindings.get(param.dtype, param.dtype)))
        scalar = dtype.c_type or f"uint16_t /* the bits of an {dtype} */"
        const = "const " * (param.name not in instance.contract.written)
        pointer = f"{const}{dtype.c_type or f'void /* {dtype} */'} *"
        if param.is_list:
            items = (
                f"{pointer}const *{name}, const size_t *{length}"
                if param.is_pointer
                else f"const {scalar} *{name}"
            )
            found.append(f"{items}, " * with_pointers + f"size_t {count}")
        elif not param.is_pointer:
            found.append(f"{scalar} {name}")
        elif with_pointers:
            found.append(f"{pointer}{name}{' /* or NULL */' * param.is_optional}, size_t {length}")
        elif signature.derivation:
            found.append(f"size_t {length}")
    return found


def head(start: str, parameters: Sequence[str]) -> str:
    return f"{start}(\n    " + ",\n    ".join(parameters) + ")"


def _unreserved(name: str) -> str:
    """Puts `p` before a name that C reserves. Appending underscores would not do: `__asm_` would become a keyword."""
    return f"p{name}" if re.match(r"[^A-Za-z0-9]{2}|[^A-Za-z0-9][A-Z]", name) else name
