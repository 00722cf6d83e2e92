"""The words that hover, completion and signature help show for a symbol."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...frontend import syntax
from ...frontend.attribute_check import OUR_ATTRIBUTES
from ...frontend.items import Item
from ...frontend.lexer import Token
from ...frontend.namespaces import Definition, Namespace
from ...frontend.source_types import TRITON, ConstArgument, Ty
from ...frontend.values import ENUMS, Intrinsic, Variant
from .symbols import Target

_LONGEST_DECLARATION = 1200
_ATTRIBUTE_MEANINGS = {
    "kernel": "Makes the function a kernel, which each program of a launch runs once.",
    "tiled_kernel": "A kernel whose `In<Tile<..>>` parameters are loaded before its body runs.",
    "launch": "The kernel's grid, and its defaults for a launch.",
    "tune": "Candidates for consts and launch settings. The first launch times them, and keeps the fastest.",
    "differentiable": "Also compiles the kernel's backward pass, as a kernel whose name ends in `_vjp`.",
    "derivative": "Names the function that gives the gradients of this helper's arguments.",
    "inputs": "The pointers whose gradients the backward pass computes.",
    "outputs": "The pointers whose gradients the backward pass is given.",
    "overwrite": "Whether the backward pass overwrites the gradients' buffers, in place of adding to them.",
    "unroll": "Unrolls the loop completely, or by a count: `#[unroll(4)]`.",
    "stages": "How many iterations deep the loop's loads are pipelined: `#[stages(3)]`.",
    "warp_specialize": "Has some warps load the loop's tiles while others compute.",
    "grid": "The number of programs along one to three axes: `grid = [cdiv(n, BLOCK)]`.",
    "num_warps": "The warps in each program: a power of two from 1 to 32.",
    "num_stages": "How many iterations deep loops are pipelined.",
    "max_registers": "The most registers that a thread may use. Fewer raise the occupancy, but may spill.",
    "disable": 'Optimiser passes to leave out: `disable = ["persist"]`.',
    "key": "The parameters whose values decide which candidate is fastest: `key = [n]`.",
}
"""Of attributes and of their settings. Which of them exist is for the frontend to say."""


class Description(NamedTuple):
    code: str
    prose: str = ""

    @property
    def markdown(self) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", self.code))])
        return f"{fence}rust\n{self.code}\n{fence}\n\n{self.prose}".rstrip()


def describe(name: str, target: Target) -> Description:
    match target:
        case Intrinsic(builtin=builtin):
            return Description(f"fn {builtin.signature}", builtin.doc)
        case Definition(item=item):
            return Description(declaration_of(item), item.doc.strip())
        case syntax.FieldDeclaration(type=syntax.Node(span=span)):
            return Description(f"{name}: {span.text}")
        case syntax.Generic(const_type=syntax.Node(span=span)):
            return Description(f"const {name}: {span.text}")
        case syntax.Generic():
            return Description(": ".join(filter(None, [name, " + ".join(target.traits)])))
        case Namespace():
            return Description(f"mod {name}")
        case ConstArgument():
            return Description(f"const {name}: {target.dtype} = {target.value}")
        case Variant():
            return Description(f"{target.enum}::{target.name}")
        case Ty(struct=Definition() as struct):
            return describe(name, struct)
        case Ty() if target.name in ENUMS:
            return Description(f"enum {target.name} {{ {', '.join(ENUMS[target.name])} }}")
        case Ty() if target == TRITON:
            return Description(
                name, "Holds the ops and the tensor types, as in `T::load` and `T::Tensor<f32>`."
            )
    return Description(name)


def describe_attribute(name: str) -> Description:
    settings = ", ".join(f"{key} = .." for key in OUR_ATTRIBUTES[name])
    return Description(f"#[{name}({settings})]" if settings else f"#[{name}]", meaning_in_attribute(name))


def meaning_in_attribute(name: str) -> str:
    return _ATTRIBUTE_MEANINGS.get(name, "")


def declaration_of(item: Item) -> str:
    """A function's header, or all of any other item."""
    end = (item.find("where") or item.body) if item.keyword in ("fn", "impl", "mod") else None
    written = one_line(item.file.tokens[item.extent.start : end or item.extent.stop]).removesuffix(";")
    return written if len(written) <= _LONGEST_DECLARATION else f"{written[:_LONGEST_DECLARATION]} .."


def one_line(tokens: list[Token]) -> str:
    """The tokens with their own spacing, but with no comments, line breaks or trailing commas."""
    text, end = "", 0
    for token in tokens:
        if token.kind in (")", "]", ">") and text.endswith(","):
            text = text[:-1]
        elif text and token.start > end and not text.endswith(("(", "[", "<")):
            text += " "
        text, end = text + token.text, token.start + len(token.text)
    return text
