"""What each name in a file refers to.

It starts from a token, and not from the syntax tree. So it also answers in `use` lines, in attributes, and in a
statement that does not parse.
"""

from __future__ import annotations

import contextlib
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from ...frontend import lookup, syntax
from ...frontend.builtin import Builtin
from ...frontend.context import Abandoned, AlreadyReported, Context, Diverged, Scope, Variable
from ...frontend.items import Item, members_of_impl, uses_of
from ...frontend.lexer import RIGHT_ANGLES, TokenFile, angle_change
from ...frontend.names import is_generic, members_named, resolve, variable_named
from ...frontend.namespaces import Binding, Definition, External, Namespace, Space
from ...frontend.ops import METHODS
from ...frontend.parser import header_of
from ...frontend.prelude import PRELUDE, Meaning, builtin_at, members_of
from ...frontend.source_types import TRITON, Ty
from ...frontend.structure_methods import STRUCTURE_METHODS
from ...frontend.typecheck import BOUNDS
from ...frontend.values import Intrinsic
from ...ir.diagnostics import Span
from ...ir.errors import CompileError
from .dependencies import first_token
from .program import Program
from .scopes import ItemScopes

Target = Variable | syntax.Generic | syntax.FieldDeclaration | Namespace | External | Meaning
"""What a name can refer to."""


class Symbol(NamedTuple):
    target: Target
    declared: Span | None
    """Its name, where it is declared. A built-in has none."""

    @property
    def builtin(self) -> Builtin | None:
        return self.target.builtin if isinstance(self.target, Intrinsic) else None


class Symbols:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._scopes: dict[Item, ItemScopes] = {}
        self._members: dict[Item, list[Definition]] = {}

    # Where a token is

    @cached_property
    def _items(self) -> dict[TokenFile, list[Definition]]:
        """Each file's definitions in the order in which they end, so an inline module comes after its items."""
        found: dict[TokenFile, list[Definition]] = {file: [] for file in self.program.module.crate.files}
        for each in sorted(self.program.module.crate.definitions, key=lambda each: each.item.extent.stop):
            found[each.item.file].append(each)
        return found

    @cached_property
    def _modules(self) -> dict[Namespace, Span]:
        items = (each for each in self.program.module.crate.definitions if each.item.keyword == "mod")
        bindings = (b for item, around in items for b in around.items.get((item.name, Space.TYPES), ()))
        return {b.target: b.span for b in bindings if isinstance(b.target, Namespace) and b.span}

    def members_of_impl(self, impl: Definition) -> list[Definition]:
        if impl.item not in self._members:
            self._members[impl.item] = [
                Definition(each, impl.namespace) for each in members_of_impl(impl.item)
            ]
        return self._members[impl.item]

    def scopes_of(self, definition: Definition) -> ItemScopes:
        if definition.item not in self._scopes:
            self._scopes[definition.item] = ItemScopes(definition)
        return self._scopes[definition.item]

    def holder(self, file: TokenFile, index: int) -> Definition | None:
        """The innermost item that holds the token. Between items, it is the next one."""
        items = self._items[file]
        at = bisect_right(items, index, key=lambda each: each.item.extent.stop)
        inner = items[at : at + 1] or items[-1:]
        found = None
        while inner:
            found = inner[0]
            parts = (
                self.members_of_impl(found) if found.item.keyword == "impl" else self.scopes_of(found).nested
            )
            inner = [each for each in parts if first_token(each.item) <= index < each.item.extent.stop]
        return found

    def scope_at(
        self, file: TokenFile, index: int, offset: int | None = None
    ) -> tuple[Scope, ItemScopes | None]:
        """The scope at the token, or at an offset just after it, and the scopes of the item around it."""
        if not (holder := self.holder(file, index)):
            return Scope(self.program.module.root), None
        start = file.tokens[index].start if offset is None else offset
        return self.scopes_of(holder).scope_at(file.span(start, start).start), self.scopes_of(holder)

    # What a token means

    def at(self, file: TokenFile, index: int) -> list[Symbol]:
        """Nothing, or one symbol. The `x` of `Point { x }` has two: the variable, and then the field."""
        token, before, after = file.tokens[index], file.tokens[index - 1], file.tokens[index + 1]
        if token.kind != "NAME" or before.kind == "$":
            return []
        if before.kind in ("fn", "const", "static", "type", "struct", "enum", "trait", "mod") and (
            declared := self._item_declared_at(file, index)
        ):
            return [declared]
        scope, scopes = self.scope_at(file, index)
        if before.kind == ".":
            return self.members_called(file, index)[:1] if not self.is_ambiguous(file, index) else []
        fields = self._field_at(file, index, scope, scopes) if scopes else []
        if scopes and (variable := scopes.declared.get(token.span.start)) and variable.name == token.name:
            return [Symbol(variable, variable.span), *fields]
        is_new = before.kind == "fn" or (before.kind == "let" and after.kind not in ("{", "(", "::"))
        if is_new or (fields and after.kind == ":"):
            return fields
        names, is_prefix = self.path_at(file, index, scopes)
        found = self.follow(names, scope, scopes, is_prefix)
        # Before a `:`, or a setting's `=`, an unknown name is being declared. A generic can stand there, though.
        is_label = after.kind == ":" or (
            after.kind == "=" and bool(scopes) and in_attribute(file, index) is not None
        )
        if found and is_label and not isinstance(found.target, syntax.Generic):
            found = None
        return [found, *fields] if found else fields

    def _item_declared_at(self, file: TokenFile, index: int) -> Symbol | None:
        token = file.tokens[index]
        if file.tokens[index - 1].kind == "mod":
            return next(
                (Symbol(each, span) for each, span in self._modules.items() if span == token.span), None
            )
        holder = self.holder(file, index)
        return self.symbol(holder) if holder and holder.item.name_token is token else None

    def _field_at(self, file: TokenFile, index: int, scope: Scope, scopes: ItemScopes) -> list[Symbol]:
        token, struct = file.tokens[index], scopes.definition
        if use := scopes.fields.get(token.span.start):
            named = self.follow([each.name for each in use.struct.segments], scope, scopes, is_prefix=True)
            owner = named and self.struct_of(named)
            return [
                self.symbol(each)
                for each in (self.fields_of(owner) if owner else ())
                if each.name == token.name
            ]
        return [self.symbol(each) for each in self.fields_of(struct) if each.span == token.span]

    def path_at(self, file: TokenFile, index: int, scopes: ItemScopes | None) -> tuple[list[str], bool]:
        """The names of the path that ends with the token, and whether more follow."""
        tokens = file.tokens
        is_prefix = tokens[index + 1].kind == "::" and tokens[index + 2].kind != "<"
        if scopes and (item := scopes.definition.item).keyword == "use":
            for use in uses_of(item):
                if tokens[index] in use.path or tokens[index] is use.name:
                    count = use.path.index(tokens[index]) + 1 if tokens[index] in use.path else None
                    return [token.name for token in use.path[:count]], is_prefix or use.is_self
        return [*path_before(file, index - 1), tokens[index].name], is_prefix

    def follow(
        self, names: Sequence[str], scope: Scope, scopes: ItemScopes | None, is_prefix: bool
    ) -> Symbol | None:
        found = self._first(names[0], scope, scopes, is_prefix or len(names) > 1)
        for at, name in enumerate(names[1:], 2):
            found = found and self.member(found, name, scope, is_prefix or at < len(names))
        return found

    def _first(self, name: str, scope: Scope, scopes: ItemScopes | None, is_prefix: bool) -> Symbol | None:
        if not is_prefix and (variable := variable_named(scope, name)):
            return Symbol(variable, variable.span)
        if scopes and name in scopes.generics and any(is_generic(scope, name, space) for space in Space):
            return Symbol(scopes.generics[name], scopes.generics[name].span)
        if name == "Self" and scopes and (owner := scopes.definition.item.owner):
            with contextlib.suppress(CompileError):
                if isinstance(written := header_of(owner).result, syntax.Path) and written.name != "Self":
                    return self.follow([each.name for each in written.segments], scope, None, is_prefix=True)
        with contextlib.suppress(CompileError):
            for space in _spaces(is_prefix):
                if found := self._bound(lookup.visible(scope.namespace, name, space)):
                    return found
        return self.symbol(builtin_at([name]) or External((name,))) if name in PRELUDE or is_prefix else None

    def member(self, owner: Symbol, name: str, scope: Scope, is_prefix: bool = False) -> Symbol | None:
        """What `owner::name` means."""
        if isinstance(owner.target, Namespace):
            with contextlib.suppress(CompileError):
                bindings = (
                    lookup.member(owner.target, name, space, scope.namespace) for space in _spaces(is_prefix)
                )
                return next(filter(None, map(self._bound, bindings)), None)
        if isinstance(owner.target, External):
            path = (*owner.target.path, name)
            return self.symbol(builtin_at(path) or External(path))
        if struct := self.struct_of(owner):
            return next(map(self.symbol, members_named(name, struct)), None)
        meaning = self.builtin_members(owner).get(name)
        return None if meaning is None else self.symbol(meaning)

    def _bound(self, binding: Binding | None) -> Symbol | None:
        if binding and isinstance(binding.target, External):
            return self.symbol(builtin_at(binding.target.path) or binding.target)
        return self.symbol(binding.target) if binding else None

    def symbol(self, target: Target) -> Symbol:
        if isinstance(target, Definition):
            return Symbol(target, target.item.name_token.span)
        if isinstance(target, syntax.FieldDeclaration):  # Those of `Tile` are in no file.
            return Symbol(target, target.span if target.span.source in self.program.module.sources else None)
        return Symbol(target, self._modules.get(target) if isinstance(target, Namespace) else None)

    # Types and their members

    def _type_of(self, symbol: Symbol) -> Ty | None:
        target = symbol.target
        if isinstance(target, syntax.Generic) and not target.const_type:
            bound = next((BOUNDS[trait] for trait in target.traits if trait in BOUNDS), None)
            return Ty("f32" if any(each.is_float for each in bound) else str(bound[0])) if bound else TRITON
        if isinstance(target, Definition) and target.item.keyword == "type":
            path, cx = (
                syntax.named(target.item.name_token.span, target.item.name),
                Context({}, frozenset(), {}),
            )
            with contextlib.suppress(CompileError, AlreadyReported, Abandoned, Diverged):
                target = resolve(cx, path, Scope(target.namespace), "struct")
        return target if isinstance(target, Ty) else None

    def struct_of(self, symbol: Symbol) -> Definition | None:
        if isinstance(symbol.target, Definition) and symbol.target.item.keyword == "struct":
            return symbol.target
        type_ = self._type_of(symbol)
        return type_.struct if type_ else None

    def builtin_members(self, owner: Symbol) -> dict[str, Meaning]:
        """The ops of `T`, the variants of an enum, or the constants and functions of a number type."""
        type_ = self._type_of(owner)
        return (
            members_of(type_, isinstance(owner.target, syntax.Generic)) if type_ and not type_.struct else {}
        )

    def fields_of(self, struct: Definition) -> list[syntax.FieldDeclaration]:
        with contextlib.suppress(CompileError):
            declared = header_of(struct.item).parameters if struct.item.keyword == "struct" else []
            return [each for each in declared if isinstance(each, syntax.FieldDeclaration)]
        return []

    def receivers(self, file: TokenFile, dot: int) -> list[Definition]:
        """The structs that the value before a `.` may be.

        Lowering tells, if it gets there, and so does a variable's written type. Otherwise it may be any struct
        that the function can reach.
        """
        last, (scope, scopes) = file.tokens[dot - 1], self.scope_at(file, dot)
        reached = self.program.items.reached_from(scopes.definition) if scopes else []
        built_in = [each.struct for each in PRELUDE.values() if isinstance(each, Ty) and each.struct]
        structs = [each for each in (*reached, *built_in) if each.item.keyword == "struct"]
        if shapes := self.program.shapes_ending_with(last.span):
            return [each for each in structs if any(shaped.struct == each.item.name for shaped in shapes)]
        variable = variable_named(scope, last.name) if file.tokens[dot - 2].kind != "." else None
        let = scopes.lets.get(variable) if scopes and variable else None
        if let and let.type and isinstance(written := syntax.unborrowed(let.type), syntax.Path):
            named = self.follow([each.name for each in written.segments], scope, scopes, is_prefix=True)
            return list(filter(None, [named and self.struct_of(named)]))
        return structs

    def members_called(self, file: TokenFile, index: int) -> list[Symbol]:
        """The fields or the methods that the name after a `.` may mean."""
        name, structs = file.tokens[index].name, self.receivers(file, index - 1)
        if file.tokens[index + 1].kind not in ("(", "::"):
            fields = [each for struct in structs for each in self.fields_of(struct) if each.name == name]
            return list(map(self.symbol, fields))
        own = [self.symbol(each) for struct in structs for each in members_named(name, struct)]
        return own or ([Symbol(Intrinsic(METHODS[name]), None)] if name in METHODS else [])

    def is_ambiguous(self, file: TokenFile, index: int) -> bool:
        """Whether the name after a `.` could be a member of several types."""
        found, name = self.members_called(file, index), file.tokens[index].name
        is_built_in_too = file.tokens[index + 1].kind in ("(", "::") and (
            name in METHODS or name in STRUCTURE_METHODS
        )
        if len(found) == 1 and found[0].declared and is_built_in_too:
            return len(self.receivers(file, index - 1)) > 1
        return len(found) > 1


def _spaces(is_prefix: bool) -> tuple[Space, ...]:
    return (Space.TYPES,) if is_prefix else (Space.VALUES, Space.TYPES)


def before_generic_arguments(file: TokenFile, index: int) -> int:
    """If the token closes a `<..>`, the index before its `<`. Otherwise its own."""
    if file.tokens[index].kind not in RIGHT_ANGLES:
        return index
    depth = 0
    for at in range(index, -1, -1):
        depth -= angle_change(file.tokens[at].kind)
        if depth <= 0:
            return at - 1
        if file.tokens[at].kind == ";":
            break
    return index


def path_before(file: TokenFile, index: int) -> list[str]:
    """The names before the token, if it is a `::`. For `Point::<f32>::` they are just `Point`."""
    tokens, names = file.tokens, list[str]()
    while index > 0 and tokens[index].kind == "::":
        last = before_generic_arguments(file, index - 1)
        if last < index - 1 and tokens[last].kind != "::":  # As in `<T as Triton>::load`.
            return [tokens[last + 2].name, *names]
        last -= last < index - 1
        if tokens[last].kind != "NAME":
            break
        names.insert(0, tokens[last].name)
        index = last - 1
    return names


def in_attribute(file: TokenFile, index: int) -> int | None:
    """The `[` of the attribute that the token is in or opens."""
    for at in range(index, 0, -1):
        kind = file.tokens[at].kind
        if (
            kind == "["
            and file.tokens[at - 1].kind in ("#", "!")
            and "#" in (t.kind for t in file.tokens[max(at - 2, 0) : at])
        ):
            return at if file.closer[at] > index else None
        if kind in (";", "fn"):
            break
    return None
