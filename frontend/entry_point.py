"""Reads what teenygrad gives its compiler: a prelude, some kernels, and an entry point that calls them."""

from __future__ import annotations

from pathlib import Path

from ..ir.codes import Code
from ..ir.diagnostics import Label
from ..ir.errors import error
from ..ir.nodes import Function
from ..ir.signature import Signature
from .crate import Crate, read_source
from .instantiate import instantiate
from .items import Item
from .lookup import definition
from .module import signature_of
from .namespaces import Definition, Namespace
from .parser import header_of


def read_entry_point(path: Path) -> tuple[Function, Signature]:
    """The file's one `extern "C"` function as a kernel, with its calls inlined, and its signature."""
    crate = Crate(read_source(path, path.name), path)
    _forget_repeats(crate.root)
    entry = _entry_point(crate, path)
    signature = signature_of(entry, entry.item.name)
    for param, written in zip(signature.params, header_of(entry.item).parameters, strict=True):
        if param.is_list:
            message = f"`{param.name}` is a list, and teenygrad's launcher builds no table for one"
            help = "pass each by itself, or launch the kernel through `teenyc.load` or a package"
            raise error(Code.BAD_SIGNATURE, message, written.pattern.span, help=help)
        if param.is_optional:
            message = f"`{param.name}` is optional, and teenygrad's launcher passes only plain pointers"
            help = "have the entry point call the kernel with `Some(..)` or `None`"
            raise error(Code.BAD_SIGNATURE, message, written.pattern.span, help=help)
    function, reached, _ = instantiate(entry, signature, {})
    for called in reached:
        if called.item.keyword == "fn" and called.item.attribute("launch"):
            own = signature_of(called, called.item.name)
            # The kernels of a fused chain share their threads, so the largest limit holds.
            most = max(signature.max_registers or 0, own.max_registers or 0) or None
            signature = signature.disabling(own.disable)._replace(max_registers=most)
    return function, signature


def _entry_point(crate: Crate, path: Path) -> Definition:
    found = [item for item, namespace in crate.definitions if namespace is crate.root and item.is_entry_point]
    if not found:
        help = 'teenygrad writes one as `pub extern "C" fn NAME_entry_point(..)`'
        raise error(Code.NO_KERNEL, f"`{path}` has no entry point", help=help)
    first, *others = found
    if others:
        raise error(
            Code.BAD_SIGNATURE,
            'there is more than one `extern "C"` function, so the entry point is unclear',
            others[0].name_token.span,
            secondary=[Label(first.name_token.span, "this is the first")],
        )
    if generics := header_of(first).generics:
        raise error(Code.BAD_SIGNATURE, "an entry point cannot be generic", generics[0].span)
    return definition(crate.root, first.name)


def _forget_repeats(root: Namespace) -> None:
    """Drops identical copies of an item, since a kernel that occurs twice in a fused chain is pasted twice.

    Copies that differ stay an error.
    """

    def words(item: Item) -> tuple[str, ...]:
        return tuple(item.file.tokens[index].text for index in item.extent)

    for key, bindings in root.items.items():
        items = [each.target.item for each in bindings if isinstance(each.target, Definition)]
        if len(bindings) == len(items) > 1 and len(set(map(words, items))) == 1:
            root.items[key] = bindings[:1]
