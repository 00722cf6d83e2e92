"""A package's `.pyi`, from which editors learn each kernel's parameters and doc comment."""

from __future__ import annotations

from ..backend.package import GENERATED
from ..ir.dtypes import FLOAT_DTYPES
from ..ir.packages import Package, PackedKernel
from ..runtime.arguments import spellings
from ..runtime.library import attribute_names
from ..runtime.names import as_parsed


def stub_of(package: Package) -> str:
    kernels = {kernel.signature.name: kernel for kernel in package.kernels}
    attributes = attribute_names(kernels)
    # A kernel or a parameter may be called `int`, so the types go by names that none has.
    taken = [
        *attributes,
        *(name for kernel in package.kernels for name in spellings(kernel.signature).values()),
    ]
    own = "_"
    while any(name.startswith(own) and name[len(own) :][:1].islower() for name in map(as_parsed, taken)):
        own += "t_"
    parts = [f"# {GENERATED}\nimport builtins as {own}builtins\nimport typing as {own}typing\n"]
    for attribute, name in attributes.items():
        parts.append(_declaration(attribute, kernels[name], own))
    return "\n".join(parts)


def _declaration(attribute: str, kernel: PackedKernel, own: str) -> str:
    signature, spelled = kernel.signature, spellings(kernel.signature)
    tuned = {name for winner in kernel.winners for name in winner["chosen"]}

    def number(dtype: str) -> str:
        is_float = dtype in FLOAT_DTYPES or any(dtype == param.name for param in signature.dtypes)
        return f"{own}builtins.{'bool' if dtype == 'bool' else 'float' if is_float else 'int'}"

    anything = f"{own}typing.Any"
    parameters = [f"{own}self", "/"]
    parameters += [
        f"{spelled[p.name]}: {anything if p.is_pointer or p.is_list else number(p.dtype)}"
        for p in signature.params
    ]
    parameters.append("*")
    for const in signature.consts:
        default = (
            " = ..."
            if spelled[const.name] in tuned
            else ""
            if const.default is None
            else f" = {const.default}"
        )
        parameters.append(f"{spelled[const.name]}: {number(const.dtype)}{default}")
    parameters += [f"{name}: {number('i32')} | None = None" for name in ("num_warps", "num_stages")]
    parameters.append(f"stream: {anything} = None")

    call = "    def __call__(\n" + "".join(f"        {each},\n" for each in parameters) + "    ) -> None:\n"
    call += _docstring(signature.doc, "        ") or "        ...\n"
    launch, indexed = f"{own}launch_{attribute}", f"{own}kernel_{attribute}"
    return (
        f"class {launch}:\n{call}\n"
        f"class {indexed}{f'({launch})' if signature.grid else ''}:\n"
        f"    def __getitem__(self, grid: {anything}, /) -> {launch}: ...\n\n"
        f"{attribute}: {indexed}\n{_docstring(signature.doc, '')}"
    )


def _docstring(text: str, indent: str) -> str:
    def escaped(character: str) -> str:
        return '\\"' if character == '"' else repr(character)[1:-1]

    lines = ["".join(map(escaped, line)) for line in text.split("\n")]
    body = "\n".join(indent + line if line and index else line for index, line in enumerate(lines))
    return f'{indent}"""{body}"""\n' if text else ""
