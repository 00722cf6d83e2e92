"""One version of a file and its module files, with what the compiler makes of its kernels."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from ...frontend.lexer import TokenFile
from ...frontend.module import Module, signature_of
from ...frontend.name_check import name_warnings
from ...frontend.namespaces import Definition
from ...ir.diagnostics import Diagnostic, Span
from ...ir.errors import CompileError
from ...ir.signature import Signature
from ..check import check_instance
from ..console import diagnostics_of
from .dependencies import Dependencies, ItemIndex
from .optimiser import Optimised
from .settings import Instance, Settings, instance_of
from .shapes import Shaped, Shapes, shapes_of

_T = TypeVar("_T")
_MOST_CALLERS = 8
"""Of a helper: the kernels that are lowered to find its shapes."""


class Result(NamedTuple):
    value: Any
    dependencies: Dependencies
    """As they were when it was computed. Its spans are in that version of the text."""
    premises: Hashable


Results = dict[tuple[str, str], Result]
"""By what was asked, and of which function. They are handed on from one version of a file to the next."""


class Program:
    def __init__(self, module: Module, settings: Settings, results: Results) -> None:
        self.module, self.settings, self._results = module, settings, results
        self.files: dict[str, TokenFile] = {file_key(file.source.path): file for file in module.crate.files}
        written = {kernel: name for name, kernel in reversed(module.definitions.items())}
        self.kernels = {name: kernel for kernel, name in reversed(written.items())}
        """Without the backward passes that `#[differentiable]` adds, which have no text of their own."""
        self._dependencies: dict[Definition, Dependencies] = {}

    @cached_property
    def items(self) -> ItemIndex:
        return ItemIndex(self.module.crate)

    def dependencies(self, function: Definition) -> Dependencies:
        if function not in self._dependencies:
            self._dependencies[function] = self.items.dependencies(function)
        return self._dependencies[function]

    def _reused(
        self, key: tuple[str, str], function: Definition, compute: Callable[[], _T]
    ) -> tuple[_T, Dependencies]:
        """The last result, unless some text that it depends on has changed."""
        dependencies, old = self.dependencies(function), self._results.get(key)
        premises = dependencies.content, self.settings
        if old is None or old.premises not in (premises, (premises, self.items.names)):
            value = compute()
            has_hints = isinstance(value, list) and any(each.help for each in value)
            old = Result(value, dependencies, (premises, self.items.names) if has_hints else premises)
            self._results[key] = old
        return old.value, old.dependencies

    def _signature(self, kernel: str) -> Signature | None:
        """If an attribute has an error, as while it is being typed, the kernel is taken without its attributes."""
        with contextlib.suppress(CompileError):
            return self.module.signature(kernel)
        item, namespace = self.kernels[kernel]
        marker = [each for each in item.attributes if each is item.kernel_attribute]
        with contextlib.suppress(CompileError):
            return signature_of(Definition(replace(item, attributes=marker), namespace), kernel)
        return None

    def instance(self, kernel: str) -> Instance | None:
        """The kernel's dtypes and consts under the settings, or None if its header has an error."""
        signature = self._signature(kernel)
        return instance_of(signature, self.settings) if signature else None

    # Diagnostics

    def diagnostics(self) -> Iterator[list[Diagnostic]]:
        """Yields diagnostics one kernel at a time, so that the caller can pause between kernels."""
        yield [*self.module.file_errors, *self.module.file_warnings]
        for name, kernel in self.module.definitions.items():
            yield self._checked(("check", name), kernel, partial(self._check, name))

    def _checked(
        self, key: tuple[str, str], function: Definition, check: Callable[[], list[Diagnostic]]
    ) -> list[Diagnostic]:
        def run() -> list[Diagnostic]:
            name = function.item.name_token.span
            try:
                with contextlib.redirect_stderr(io.StringIO()):  # `static_print` would fill the editor's log.
                    found = check()
            except Exception as failure:
                found = list(diagnostics_of(failure, name))
            return [each if each.span else replace(each, span=name) for each in found]

        found, then = self._reused(key, function, run)
        return [self.dependencies(function).moved_from(then, each) for each in found]

    def _check(self, kernel: str) -> list[Diagnostic]:
        bindings = instance_of(self.module.signature(kernel), self.settings).bindings
        return check_instance(self.module, kernel, bindings)[0]

    def diagnostics_of_unused_helpers(self, file: TokenFile) -> Iterator[list[Diagnostic]]:
        """Nothing calls a helper that is still being written, so only its syntax and its names can be checked."""
        for each in self.module.crate.definitions:
            item = each.item
            if item.file is file and item.keyword == "fn" and item.name and not item.kernel_attribute:
                header = file.tokens[item.extent.start : item.find("(") or 0]
                if any(token.text == "Triton" for token in header) and not self.kernels_using(
                    item.name_token.span
                ):
                    key = "names", f"{file.source.path}:{each.namespace.path}:{item.name}"
                    yield self._checked(key, each, partial(name_warnings, each))

    # Shapes and remarks

    def kernels_using(self, span: Span) -> list[str]:
        """The kernel that holds the span, or else those that may call the helper that does."""
        places = {
            name: self.dependencies(kernel).place(span.source, *span.start)
            for name, kernel in self.kernels.items()
        }
        holders = [name for name, place in places.items() if place and place[0] == 0]
        return holders or [name for name, place in places.items() if place][:_MOST_CALLERS]

    def shapes(self, kernel: str) -> Shapes:
        definition = self.kernels[kernel]

        def compute() -> Shapes:
            if not (signature := self._signature(kernel)):
                return Shapes({}, {})
            bindings = instance_of(signature, self.settings).bindings
            return shapes_of(definition, signature, bindings, self.dependencies(definition))

        return self._reused(("shapes", kernel), definition, compute)[0]

    def shapes_ending_with(self, span: Span) -> list[Shaped]:
        """The shapes of the name or call whose last token is at `span`."""
        found: list[Shaped] = []
        for kernel in self.kernels_using(span):
            if place := self.dependencies(self.kernels[kernel]).place(span.source, *span.end):
                found += self.shapes(kernel).at.get(place, ())
        return list(dict.fromkeys(found))

    def optimised(self, kernel: str, instance: Instance) -> tuple[Optimised, Dependencies]:
        """What the optimiser does to the instance, and the version of the text that its remarks refer to."""
        return self._reused(
            ("optimise", kernel),
            self.kernels[kernel],
            lambda: Optimised(self.module, kernel, instance.bindings, self.settings.arch),
        )


def file_key(path: str) -> str:
    """What identifies a file, however it was reached. A document that is no file has its URI for a path."""
    return os.path.realpath(path) if os.path.isabs(path) else path
