"""The frontend's entry point: a source file, its kernels, and their instances as IR."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path

from ..ir.codes import Code
from ..ir.derived import derived_name
from ..ir.diagnostics import Diagnostic, Label, Source, Span, did_you_mean
from ..ir.dtypes import DType
from ..ir.errors import CompileError, error
from ..ir.nodes import Function, Value
from ..ir.signature import Bindings, Signature
from . import syntax
from .attribute_check import attribute_warnings
from .attributes import backward_of
from .crate import Crate, Editing, make_source, read_source
from .instantiate import instantiate, lower_kernel, run_checked, unique
from .lookup import definition
from .marker_check import marker_warnings
from .name_check import name_warnings
from .namespaces import Definition
from .parser import body_of, header_of, syntax_errors_of
from .signatures import read_signature

_STAND_IN_SIZE = 16
_MOST_FLAGS_COMBINED = 3


class Module:
    def __init__(
        self,
        source: Source,
        path: Path | None = None,
        *,
        recovers: bool = False,
        editing: Editing | None = None,
    ) -> None:
        """Reads a source file.

        With `recovers` it goes on after a syntax error to find more, and the caller must report `file_errors`.
        """
        crate = Crate(source, path, recovers, editing)
        self.source = source
        self.sources = crate.sources
        self.probed = crate.probed
        self.root = crate.root
        self.crate = crate
        self.definitions: dict[str, Definition] = {}
        self._signatures: dict[str, Signature] = {}
        self._warnings: dict[str, list[Diagnostic]] = {}
        self._met_while_lowering: dict[str, dict[Diagnostic, None]] = {}
        """The warnings that need types, such as that of a private field."""
        found = {(kernel.namespace, kernel.item.name): kernel for kernel in crate.kernels}
        uses = Counter(name for _, name in found)
        for (namespace, name), kernel in found.items():
            if uses[name] > 1 and namespace.path:
                name = "_".join((*namespace.path, name))
                while name in uses or name in self.definitions:
                    name += "_"
            self.definitions[name] = kernel
        self._forwards: dict[str, str] = {}
        """Maps the name of each kernel that `#[differentiable]` adds to that of its forward kernel."""
        self.kernels: list[str] = []
        for name, kernel in list(self.definitions.items()):
            self.kernels.append(name)
            if kernel.item.attribute("differentiable") and derived_name(name) not in self.definitions:
                self.definitions[derived_name(name)], self._forwards[derived_name(name)] = kernel, name
                self.kernels.append(derived_name(name))

    @property
    def file_errors(self) -> list[Diagnostic]:
        """The errors, such as unclosed brackets, that were repaired in order to read the files."""
        return [each for file in self.crate.files for each in file.errors]

    @cached_property
    def file_warnings(self) -> list[Diagnostic]:
        """The warnings about the file and its module files, whichever kernel is compiled."""
        found = unique([*self.crate.warnings, *attribute_warnings(self.crate)], most=None)
        return [replace(each, kernel=each.kernel or self._kernel_at(each.span)) for each in found]

    def _kernel_at(self, span: Span | None) -> str:
        return next(
            (name for name, kernel in self.definitions.items() if span and kernel.item.covers(span)), ""
        )

    @property
    def kernels_elsewhere(self) -> Counter[Source]:
        """How many kernels each module file has. Those are compiled from that file, and not from this one."""
        sources = (item.file.source for item, _ in self.crate.definitions if item.kernel_attribute)
        return Counter(source for source in sources if source is not self.source)

    def kernel_warnings(self, name: str) -> list[Diagnostic]:
        """The warnings about the code that the kernel reaches.

        Call it only after an instance has been lowered with no error.
        """
        name = self._forwards.get(name, name)
        if name not in self._warnings:
            said = {each.span for each in self.file_warnings}
            found = unique(name_warnings(self.definition(name)))
            self._warnings[name] = [replace(each, kernel=name) for each in found if each.span not in said]
        return self._warnings[name]

    def instance_warnings(self, function: Function) -> list[Diagnostic]:
        """The kernel's warnings, and those that depend on what this instance does."""
        name = function.derivation.forward if function.derivation else function.name
        typed = [replace(each, kernel=name) for each in list(self._met_while_lowering.get(name, ()))]
        marked = marker_warnings(header_of(self.definition(name).item), function)
        return unique([*self.kernel_warnings(name), *typed, *marked])

    def require_kernels(self) -> None:
        if not self.source.text.strip():
            raise error(Code.NO_KERNEL, f"`{self.source.path}` is empty")
        if not self.kernels:
            help = (
                "mark a function with `#[kernel]`" if self.crate.is_enabled else "its `#![cfg]` does not hold"
            )
            if files := [f"`{source.path}`" for source in self.kernels_elsewhere]:
                help = f"a module file's kernels are compiled from that file: name {files[0]}, or its folder"
            failure = Diagnostic(Code.NO_KERNEL, f"`{self.source.path}` has no kernel", help=help)
            raise CompileError(failure, *self.file_warnings)

    def definition(self, name: str) -> Definition:
        if name not in self.definitions:
            message = f"`{self.source.path}` has no kernel named `{name}`"
            raise error(Code.UNKNOWN_KERNEL, message, help=did_you_mean(name, self.kernels))
        item, namespace = self.definitions[name]
        return definition(namespace, item.name)

    def signature(self, name: str) -> Signature:
        if name not in self._signatures:
            self._signatures[name] = self._read_signature(name)
        return self._signatures[name]

    def _read_signature(self, name: str) -> Signature:
        kernel = self.definition(name)
        if name in self._forwards:
            read = partial(backward_of, forward=self.signature(self._forwards[name]), kernel=kernel)
            derived = run_checked(read, kernel.item.name_token.span, {})
            assert derived
            return derived
        if (attribute := kernel.item.attribute("differentiable")) and derived_name(
            name
        ) not in self._forwards:
            label = Label(
                self.definition(derived_name(name)).item.name_token.span, "this kernel has that name"
            )
            message = f"the backward pass of `{name}` would be called `{derived_name(name)}`"
            raise error(Code.DUPLICATE_NAME, message, attribute.span, secondary=[label])
        return signature_of(kernel, name)

    def instantiate(self, name: str, bindings: Bindings) -> Function:
        """The verified IR of one instance. Safe to call from several threads."""
        if name in self._forwards:
            return self.derive(self.signature(name), bindings)
        return self._instance(name, bindings, is_differentiated=False)

    def derive(self, derived: Signature, bindings: Bindings) -> Function:
        """The forward kernel's IR with the derived one's name and parameters, for `differentiate` to work on."""
        assert derived.derivation
        forward = self._instance(derived.derivation.forward, bindings, is_differentiated=True)
        params = {param.name: param for param in forward.params}
        gradients = []
        for name, gradient in (*derived.derivation.outputs, *derived.derivation.inputs):
            if not params[name].dtype.is_float:
                message = f"`{name}` holds `{params[name].dtype}`, so it has no gradient"
                raise error(Code.NOT_DIFFERENTIABLE, message, forward.span)
            gradients.append(Value(params[name].type, name=gradient))
        own = len(derived.params) - len(gradients)
        forward.body.args[own:own] = gradients
        return Function(derived.name, forward.body, forward.span, derived.derivation)

    def _instance(self, name: str, bindings: Bindings, *, is_differentiated: bool) -> Function:
        kernel, signature = self.definition(name), self.signature(name)
        given = with_defaults(kernel, signature, bindings)
        if missing := [const.name for const in signature.consts if const.name not in given]:
            raise error(
                Code.MISSING_CONST,
                f"`{name}` needs a value for {', '.join(f'`{const}`' for const in missing)}",
                _generic_span(kernel, missing[0]),
                help=f"give it as `-D {missing[0]}=..` or as a launch keyword, or write a default for it",
            )
        function, _, warnings = instantiate(kernel, signature, given, is_differentiated)
        self._met_while_lowering.setdefault(name, {}).update(dict.fromkeys(warnings))
        return function

    def check(self, name: str, bindings: Bindings) -> list[str]:
        """Raises the errors that do not depend on a missing const, and returns the names of the missing consts."""
        kernel, signature = self.definition(name), self.signature(name)
        if signature.derivation:
            return self.check(signature.derivation.forward, bindings)
        given = with_defaults(kernel, signature, bindings)
        missing = [const for const in signature.consts if const.name not in given]
        if not missing:
            instantiate(kernel, signature, given)
            return []
        flags = [const.name for const in missing if const.dtype == "bool"]
        settings = list(product((True, False), repeat=min(len(flags), _MOST_FLAGS_COMBINED)))
        names = [const.name for const in missing]
        errors: list[Diagnostic] = []
        for setting in settings:
            stand_ins = dict.fromkeys(names, _STAND_IN_SIZE) | dict(
                zip(flags, setting * len(flags), strict=False)
            )
            try:
                action = partial(lower_kernel, kernel=kernel, signature=signature)
                run_checked(action, kernel.item.name_token.span, {**given, **stand_ins}, frozenset(names))
            except CompileError as failure:
                errors += failure.diagnostics
        if errors:
            raise CompileError(*unique(errors))
        return names

    def show_ast(self, name: str) -> str:
        item = self.definition(name).item
        return syntax.show(header_of(item)) + syntax.show(body_of(item))


def signature_of(kernel: Definition, name: str) -> Signature:
    try:
        signature = run_checked(lambda cx: read_signature(cx, kernel, name), kernel.item.name_token.span, {})
    except CompileError as failure:  # If the header was mended, this error may come of a wrong guess.
        raise CompileError(*syntax_errors_of(kernel.item) or failure.diagnostics) from None
    assert signature
    return signature


def _generic_span(kernel: Definition, name: str) -> Span:
    return next(generic.span for generic in header_of(kernel.item).generics if generic.name == name)


def with_defaults(kernel: Definition, signature: Signature, bindings: Bindings) -> Bindings:
    """The bindings of this kernel's generics, checked, and in the order of the source."""
    result: Bindings = {}
    for param in signature.dtypes:
        result[param.name] = bindings.get(param.name, param.default)
        if result[param.name] not in param.allowed:
            message = f"`{param.name}` cannot be {result[param.name]}"
            notes = [f"its bound allows {', '.join(param.allowed)}"]
            raise error(Code.BAD_DEFINE, message, _generic_span(kernel, param.name), notes=notes)
    for const in signature.consts:
        if (value := bindings.get(const.name, const.default)) is None:
            continue
        is_flag = const.dtype == "bool"
        if type(value) is not (bool if is_flag else int) or not (
            is_flag or value in DType(const.dtype).range
        ):
            message = f"`{const.name}` has type `{const.dtype}`, and cannot be {str(value).lower()}"
            raise error(Code.BAD_DEFINE, message, _generic_span(kernel, const.name))
        result[const.name] = value
    return result


def read_module(path: Path, *, recovers: bool = False) -> Module:
    return Module(read_source(path, path.name), path, recovers=recovers)


def parse_module(text: str, name: str = "<string>") -> Module:
    return Module(make_source(text, name, name))
