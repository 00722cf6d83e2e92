"""Warns of attributes that are misspelt, or that stand where they do nothing.

A kernel file may also hold host code, with the attributes of any macro. There, an unknown name gets a warning only if
it is close to one of ours, or seems meant to make a kernel. In code that a kernel reaches, every unknown name does.
"""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator
from dataclasses import replace

from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, Span, did_you_mean, warning
from ..ir.loop_attributes import LOOP_ATTRIBUTES
from .attributes import DIFFERENTIABLE_KEYS, TUNE_KEYS
from .crate import Crate
from .items import (
    ITEM_STARTS,
    KERNEL_ATTRIBUTES,
    Attribute,
    Item,
    loop_attributes,
    read_attributes,
    scan_item,
)
from .lexer import TokenFile
from .literals import SCALAR_TYPES
from .namespaces import Namespace

_OURS = (*KERNEL_ATTRIBUTES, "launch", "tune", "differentiable", "derivative")
_OUR_CRATES = ("teeny_macros", "teenyc")
_CONDITIONS = ("cfg", "cfg_attr")
_RUST = frozenset(
    """allow automatically_derived bench cfg cfg_attr cold collapse_debuginfo coverage crate_name crate_type
    debugger_visualizer deny deprecated derive doc expect export_name feature forbid global_allocator ignore inline
    instruction_set lang link link_name link_ordinal link_section macro_export macro_use must_use naked no_builtins
    no_core no_implicit_prelude no_link no_main no_mangle no_std non_exhaustive optimize panic_handler path
    proc_macro proc_macro_attribute proc_macro_derive recursion_limit register_tool repr should_panic stable
    target_feature test track_caller type_length_limit unsafe unstable used warn windows_subsystem""".split()  # noqa: SIM905
)
_RUST_TOOLS = ("clippy", "diagnostic", "miri", "rust_analyzer", "rustfmt")
_KERNEL_KEYS = ("backward", "dtypes")
_LAUNCH_KEYS = ("grid", "num_warps", "num_stages", "max_registers", "disable")
_CFG_NAMES = ("teenyc", "feature", "true")
_CFG_OPERATORS = ("not", "all", "any")

OUR_ATTRIBUTES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*_OURS, *LOOP_ATTRIBUTES), ()),
    **dict.fromkeys(KERNEL_ATTRIBUTES, _KERNEL_KEYS),
    "launch": _LAUNCH_KEYS,
    "tune": TUNE_KEYS,
    "differentiable": DIFFERENTIABLE_KEYS,
}
"""teenyc's attributes, each with the names of its settings, for an editor to offer."""


def near_miss(name: str, known: Collection[str]) -> str:
    """The known name of which this one is probably a typo, or ""."""
    folded = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), folded, n=1, cutoff=0.75)
    swapped = [each for each in folded if sorted(each) == sorted(name.lower())]
    return next((folded[each] for each in close + swapped), "")


def attribute_warnings(crate: Crate) -> list[Diagnostic]:
    """The attribute warnings that apply to the whole file, whichever kernel is compiled."""
    on_kernels = {
        attribute.span
        for item, _ in crate.definitions
        if item.kernel_attribute
        for attribute in item.attributes
    }
    imported = {name for _, namespace in crate.definitions for name in namespace.imports}
    passed_over = {
        attribute.span: item
        for item, namespace in crate.definitions
        if item.keyword == "fn" and not item.kernel_attribute
        for attribute in item.attributes
        if _seems_to_make_a_kernel(attribute, item, namespace)
    }
    found: list[Diagnostic] = []
    for file in crate.files:
        for attribute, is_inner, is_enabled in _attributes_in(file, range(len(file.tokens) - 1)):
            name, is_ours = attribute.name, attribute.owner in ("", *_OUR_CRATES)
            if name in _CONDITIONS:
                found += _condition_warnings(file, attribute)
            elif not is_enabled:
                continue
            elif name == "derivative":  # Host code may use the `derivative` crate's attribute on its structs.
                if attribute.span in on_kernels:
                    help = "it belongs on a helper, and a kernel takes `#[differentiable(..)]`"
                    found.append(_ignored("`#[derivative]` does nothing here", attribute.span, help))
            elif name in _OURS and attribute.span in on_kernels:
                found += _argument_warnings(file, attribute)
            elif attribute.span in passed_over:
                found.append(_not_a_kernel(attribute, passed_over[attribute.span]))
            elif name in KERNEL_ATTRIBUTES or (name in _OURS and is_ours and name not in imported):
                found.append(_misplaced(attribute, is_inner))
            elif name not in _OURS and name not in _RUST:
                is_foreign = not is_ours or name in imported
                if (
                    (_meant(name) and not is_foreign)
                    or name.endswith("_kernel")
                    or (is_inner and not attribute.owner)
                ):
                    found.append(_unknown(attribute))
    return found


def _seems_to_make_a_kernel(attribute: Attribute, function: Item, namespace: Namespace) -> bool:
    """Whether the attribute seems meant to make a kernel.

    That shows in its name or its crate, or in its being unknown on a function with a kernel's form.
    """
    if attribute.name in (*_RUST, *_OURS) or attribute.owner in _RUST_TOOLS:
        return False
    imports = [each for outer in namespace.outward() for each in outer.imports.get(attribute.name, ())]
    names = [attribute.owner, attribute.name, *(token.name for each in imports for token in each.use.path)]
    if any(
        "kernel" in name.lower() or name in _OUR_CRATES or near_miss(name, KERNEL_ATTRIBUTES)
        for name in names
    ):
        return True
    header = function.extent[: (function.body or function.extent.stop) - function.extent.start]
    words = {function.file.tokens[index].text for index in header}
    return {"Triton", "Pointer"} <= words and not function.find("->") and not _meant(attribute.name)


def unknown_attributes(item: Item, namespace: Namespace) -> Iterator[Diagnostic]:
    """Warnings for the unknown attributes on, and inside, an item that a kernel reaches."""
    inside = [attribute for attribute, _, is_enabled in _attributes_in(item.file, item.extent) if is_enabled]
    on_loops = {
        attribute.span
        for index in item.extent
        if item.file.tokens[index].kind == "#"
        for attribute in loop_attributes(item.file, read_attributes(item.file, index))
    }
    for attribute in (*item.attributes, *inside):
        if attribute.span in on_loops:
            continue
        if attribute.name in LOOP_ATTRIBUTES and attribute.owner in ("", "teenyc"):
            message = f"`#[{attribute.name}]` does nothing here"
            yield _ignored(message, attribute.span, "it belongs just before a `for`, `while` or `loop`")
        elif attribute.owner and attribute.owner not in _RUST_TOOLS:
            if meant := near_miss(attribute.owner, _RUST_TOOLS):
                yield _ignored(
                    f"unknown tool `{attribute.owner}`", attribute.span, f"did you mean `{meant}`?"
                )
        elif not attribute.owner and attribute.name not in _RUST and attribute.name not in _OURS:
            is_imported = any(attribute.name in outer.imports for outer in namespace.outward())
            if not is_imported and not attribute.name.startswith("rustc_"):
                yield _unknown(attribute)


def _attributes_in(file: TokenFile, extent: range) -> Iterator[tuple[Attribute, bool, bool]]:
    """Each attribute among those tokens, whether it is an inner one, and whether the `cfg`s beside it hold."""
    tokens, index = file.tokens, extent.start
    while index < extent.stop:
        if tokens[index].kind != "#":
            index += 1
            continue
        inner, outer = read_attributes(file, index, inner=True), read_attributes(file, index)
        yield from ((attribute, True, inner.is_enabled) for attribute in inner.found)
        if not inner.is_enabled:
            index = file.closer.get(index - 1, extent.stop)
            continue
        item = scan_item(file, index, extent.stop) if tokens[outer.end].kind in ITEM_STARTS else None
        is_enabled = item.is_enabled if item else outer.is_enabled
        yield from ((attribute, False, is_enabled) for attribute in outer.found)
        index = item.extent.stop if item and not outer.is_enabled else max(outer.end, index + 1)


def _ignored(message: str, span: Span, help: str) -> Diagnostic:
    return warning(Code.IGNORED_ATTRIBUTE, message, span, help=help)


def _meant(name: str) -> str:
    return near_miss(name, (*_OURS, *_CONDITIONS)) or ("tune" if name == "autotune" else "")


def _unknown(attribute: Attribute) -> Diagnostic:
    name = attribute.name
    help = (
        f"did you mean `{meant}`?"
        if (meant := _meant(name))
        else did_you_mean(name, [*_OURS, *LOOP_ATTRIBUTES, *sorted(_RUST)])
    )
    if name in _LAUNCH_KEYS:
        help = f"write `#[launch({name} = ..)]`"
    return _ignored(f"unknown attribute `{name}` is ignored", attribute.span, help)


def _not_a_kernel(attribute: Attribute, function: Item) -> Diagnostic:
    meant = near_miss(attribute.name, KERNEL_ATTRIBUTES)
    help = f"did you mean `{meant}`?" if meant else "a kernel is marked `#[kernel]` or `#[tiled_kernel]`"
    message = (
        f"unknown attribute `{attribute.name}` is ignored, so `{function.name}` is not compiled as a kernel"
    )
    return replace(_ignored(message, attribute.span, help), kernel=function.name)


def _misplaced(attribute: Attribute, is_inner: bool) -> Diagnostic:
    if is_inner:
        help = "write it before the function, with no `!`"
    elif attribute.name in KERNEL_ATTRIBUTES:
        help = "a kernel is a function of a module, outside any `impl`, function or macro"
    else:
        help = "it belongs on a `#[kernel]` function"
    return _ignored(f"`#{'!' * is_inner}[{attribute.name}]` does nothing here", attribute.span, help)


def _argument_warnings(file: TokenFile, attribute: Attribute) -> Iterator[Diagnostic]:
    """Warnings about an attribute's arguments.

    Those of `launch`, `tune` and `differentiable` are checked with the signature instead.
    """
    if attribute.name not in KERNEL_ATTRIBUTES:
        if not attribute.arguments:
            message = f"this `#[{attribute.name}]` sets nothing"
            yield _ignored(message, attribute.span, f"write `#[{attribute.name}(name = value)]`")
        return
    for part in file.split_at_commas(attribute.arguments, in_types=True):
        key, *rest = (file.tokens[index] for index in part)
        if key.name not in _KERNEL_KEYS:
            help = did_you_mean(key.name, _KERNEL_KEYS) or "it takes `backward` and `dtypes`"
            help = "it belongs in `#[launch(..)]`" if key.name in _LAUNCH_KEYS else help
            yield _ignored(f"`#[{attribute.name}]` has no setting named `{key.name}`", key.span, help)
        for token in rest if key.name == "dtypes" else ():
            if token.kind == "NAME" and token.name not in SCALAR_TYPES:
                yield _ignored(
                    f"there is no dtype named `{token.name}`",
                    token.span,
                    did_you_mean(token.name, SCALAR_TYPES),
                )


def _condition_warnings(file: TokenFile, attribute: Attribute) -> Iterator[Diagnostic]:
    """Warnings about a `cfg` condition.

    An unknown name is legal and counts as off, but one that is close to an enabled name is a typo.
    """
    parts = file.split_at_commas(attribute.arguments)
    if not parts or (attribute.name == "cfg" and len(parts) > 1):
        message = f"`{attribute.name}` takes one condition, " + (
            "so the others are ignored" if parts else "and has none"
        )
        yield _ignored(
            message, attribute.span, "join conditions with `all(..)` or `any(..)`" if parts else ""
        )
    for index in parts[0] if parts else ():
        token, is_called = file.tokens[index], file.tokens[index + 1].kind == "("
        if token.kind != "NAME" or token.name in (_CFG_OPERATORS if is_called else _CFG_NAMES):
            continue
        if meant := near_miss(token.name, _CFG_OPERATORS if is_called else _CFG_NAMES):
            yield _ignored(f"unknown condition `{token.name}` is off", token.span, f"did you mean `{meant}`?")
        elif is_called:
            yield _ignored(
                f"unknown condition `{token.name}` is off", token.span, "use `not`, `all` or `any`"
            )
