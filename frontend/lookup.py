"""Name resolution: what a name means in a module or a block, by Rust's rules.

Items and named imports shadow what globs import, and a glob imports only what is visible. Where those rules find
nothing, teenyc is lenient: an inner module sees the items around it, and a private item is accepted with a warning.
Using a name that could mean two things is an error.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial, reduce

from ..ir.codes import Code
from ..ir.diagnostics import Diagnostic, Label, Span, did_you_mean, warning
from ..ir.errors import CompileError, error
from .limits import MAX_IMPORT_ROUNDS
from .namespaces import Binding, Definition, External, Import, Namespace, Space
from .prelude import PRELUDE, builtin_at
from .source_types import TRITON, ConstArgument, Ty
from .values import Intrinsic, Variant

_NOT_IN_CORE = ("ZERO", "ONE", "BITS")
"""A number type has these, but its module in `core` does not."""


def visible(namespace: Namespace, name: str, space: Space) -> Binding | None:
    """What a bare name means here."""
    return _answer(namespace, ("visible", name, space), lambda search: search.visible(namespace, name, space))


def member(module: Namespace, name: str, space: Space, origin: Namespace) -> Binding | None:
    """What `module::name` means, where it is written in `origin`."""
    found = _answer(module, ("member", name, space), lambda search: search.member(module, name, space))
    return found and _seen_from(origin, found, name)


def _held(namespace: Namespace, name: str, space: Space) -> Binding | None:
    return _answer(namespace, ("held", name, space), lambda search: search.held(namespace, name, space))


def declares(block: Namespace, name: str, space: Space) -> bool:
    """Whether the block declares the name.

    For an import from another crate, only capitals tell a const from, say, a module.
    """
    found = _held(block, name, space)
    return found is not None and (_is_known(found) or name.isupper())


def has_constant(namespace: Namespace, name: str, *, of_other_crates: bool) -> bool:
    """Whether the name is a constant by Rust's own rules of scope, and so cannot name a variable."""
    found = next(filter(None, (_held(outer, name, Space.VALUES) for outer in _to_module(namespace))), None)
    if found is None or (isinstance(found.target, External) and not of_other_crates):
        return False
    return _is_constant(found) or (not _is_known(found) and name.isupper())


def definition(namespace: Namespace, name: str) -> Definition:
    """The function of that name that is written in this module."""
    first, *others = namespace.items[name, Space.VALUES]
    if others:
        raise CompileError(_defined_twice(name, first, others[0]))
    assert isinstance(first.target, Definition)
    return first.target


def around(namespace: Namespace) -> list[Namespace]:
    """The namespaces whose names are in scope, or nearly so."""
    search, outward = _Search(), list(namespace.outward())
    sources = [search.source_of(glob) for outer in outward for glob in outer.globs]
    return outward + [source.target for source in sources if source and isinstance(source.target, Namespace)]


def glob_flaws(block: Namespace) -> Iterator[Diagnostic]:
    """Warnings for globs with a wrong path.

    Such a glob imports nothing, so its names would silently resolve further out.
    """
    for glob in block.globs:
        first = glob.use.path[0]
        # The glob may itself import the name that its path starts with.
        start = partial(_Search.visible, origin=block, name=first.name, space=Space.TYPES, imports=True)
        for ask in (partial(_Search.source_of, glob=glob), start):
            if found := _Search().settle(ask):
                yield from map(_tolerated, flaws_at(found, first.span))


def flaws_at(binding: Binding, use: Span) -> tuple[Diagnostic, ...]:
    """The binding's diagnostics. One with no position of its own is shown where the name is used."""
    return tuple(flaw if flaw.span else replace(flaw, span=use) for flaw in binding.flaws)


def _answer(
    namespace: Namespace, question: tuple[str, str, Space], ask: Callable[[_Search], Binding | None]
) -> Binding | None:
    if question not in namespace.answers:
        namespace.answers[question] = _Search().settle(ask)
    return namespace.answers[question]


class _Search:
    """One look-up. If imports form a cycle, it is repeated until what they import reaches a fixed point."""

    def __init__(self) -> None:
        self._brought: dict[Import, dict[Space, Binding]] = {}
        self._followed: set[Import] = set()
        self._following: list[Import] = []
        self._has_circled = False

    def settle(self, ask: Callable[[_Search], Binding | None]) -> Binding | None:
        for _ in range(MAX_IMPORT_ROUNDS):
            before, self._followed = dict(self._brought), set()
            answer = ask(self)
            changed = [each for each, brought in self._brought.items() if brought != before.get(each)]
            if not self._has_circled or not changed:
                return answer
        raise error(Code.RECURSION, "this import depends on itself", changed[0].use.name.span)

    def visible(self, origin: Namespace, name: str, space: Space, *, imports: bool = False) -> Binding | None:
        """`imports` says that the name starts the path of a `use`."""
        if name in ("crate", "self", "super"):
            return self.member(origin.module, name, space)
        in_scope = (
            (outer, found) for outer in _to_module(origin) if (found := self.held(outer, name, space))
        )
        for holder, found in in_scope:
            if imports and not self._own(holder, name, space):  # For a `use`, a glob shadows nothing.
                return reduce(lambda a, b: _either(name, a, b), (other for _, other in in_scope), found)
            return found

        candidates = []
        for outer in origin.outward():
            if found_outside := self.held(outer, name, space):
                candidates.append(found_outside)
                break
            candidates += filter(None, [self._hidden(outer, name, space)])
        if not candidates:
            return None
        chosen = reduce(lambda a, b: _either(name, a, b), candidates)
        if found_outside or name not in PRELUDE or isinstance(chosen.target, External):
            return chosen
        # A private item does not shadow a built-in. Rust's prelude lacks `min` and `max`, so those are ambiguous.
        if isinstance(PRELUDE[name], Intrinsic):
            return _either(name, chosen, Binding(External((name,)), origin.root, None))
        return None

    def member(self, module: Namespace, name: str, space: Space) -> Binding | None:
        """What the name means in the module. The caller checks whether it is visible."""
        if module.failure:
            return Binding(External((module.name, name)), module.root, None, module.failure)
        if name in ("crate", "self", "super"):
            above = module.parent and module.parent.module
            named = {"crate": module.root, "self": module, "super": above}[name]
            return Binding(named, module.root, None) if named and space is Space.TYPES else None
        return self.held(module, name, space) or self._hidden(module, name, space)

    def held(self, namespace: Namespace, name: str, space: Space) -> Binding | None:
        return self._own(namespace, name, space) or self._from_globs(
            namespace, name, space, private_too=False
        )

    def _hidden(self, namespace: Namespace, name: str, space: Space) -> Binding | None:
        """What the globs would import if nothing were private."""
        found = self._from_globs(namespace, name, space, private_too=True)
        if found is None or isinstance(found.target, External):
            return found
        flaw = _private(name, found, "so the glob does not import it")
        return found._replace(reach=namespace.root, flaws=(*found.flaws, flaw), is_hidden=True)

    def _own(self, namespace: Namespace, name: str, space: Space) -> Binding | None:
        """The namespace's own item or named import with that name, ignoring globs."""
        found = [_as_builtin(each, name) for each in namespace.items.get((name, space), ())]
        for each in namespace.imports.get(name, ()):
            found += filter(None, [self.imported(each).get(space)])
        found = list(filter(_is_known, found)) or found[:1]
        if len(found) < 2:
            return next(iter(found), None)
        first, *others = found
        twice = _defined_twice(name, first, others[0])
        if all(_is_same(first, other) for other in others):
            if isinstance(first.target, External):
                return first
            twice = _tolerated(twice)
        return first._replace(flaws=(*first.flaws, twice))

    def _from_globs(self, start: Namespace, name: str, space: Space, private_too: bool) -> Binding | None:
        """Finds the modules that have the name, then passes it back along the globs for as long as it is visible."""
        importers: dict[Namespace, list[tuple[Import, Binding]]] = {start: []}
        offers: list[tuple[Import, Binding, Binding]] = []
        own: dict[Namespace, Binding | None] = {start: None}
        pending = [start]
        while pending:
            for glob in pending.pop().globs:
                source = self.source_of(glob)
                if source and isinstance(source.target, External):
                    builtin = Binding(External((*source.target.path, name)), start.root, glob.use.name.span)
                    if _glob_brings(source.target, name, space, private_too):
                        offers.append((glob, source, builtin))
                elif source and isinstance(module := source.target, Namespace):
                    importers.setdefault(module, []).append((glob, source))
                    if module not in own:
                        own[module] = self._own(module, name, space)
                        # The import that is being followed will shadow what its module's globs import.
                        is_coming = any(each in module.imports.get(name, ()) for each in self._following[-1:])
                        pending += [] if own[module] or is_coming else [module]
                    offers += [(glob, source, found) for found in [own[module]] if found]

        held: dict[Namespace, Binding] = {}
        for glob, source, found in offers:  # The list grows during the loop.
            holder = glob.namespace
            if not (private_too or holder.is_within(found.reach)):
                continue
            reach = max(glob.reach, found.reach, key=_depth)
            found = _with_flaws(found._replace(reach=reach), source.flaws)
            if holder in held:
                found = _either(name, held[holder], found)
            if holder not in held or _rank(found) > _rank(held[holder]):
                held[holder] = found
                offers += [(*importer, found) for importer in importers.get(holder, ())]
        return held.get(start)

    def source_of(self, glob: Import) -> Binding | None:
        return self.imported(glob).get(Space.TYPES)

    def imported(self, each: Import) -> dict[Space, Binding]:
        """What a named import brings, or the module that a glob takes from."""
        if self._following[-1:] == [each]:
            return {}
        self._has_circled |= each in self._following
        if each not in self._followed:
            self._followed.add(each)
            self._following.append(each)
            self._brought[each] = self._follow(each)
            self._following.pop()
        return self._brought[each] if each in self._brought else _leading_out(each, (), ())

    def _follow(self, each: Import) -> dict[Space, Binding]:
        origin, path = each.namespace, each.use.path
        module: Namespace | None = None
        flaws: tuple[Diagnostic, ...] = ()
        for index, token in enumerate(path):
            name, is_last = token.name, index == len(path) - 1
            found = {
                space: binding
                for space in (_spaces_of(each) if is_last else [Space.TYPES])
                if (
                    binding := self.member(module, name, space)
                    if module
                    else self.visible(origin, name, space, imports=True)
                )
            }
            # The import means a private item, or one of unknown kind, only if nothing else has the name.
            known = {space: binding for space, binding in found.items() if _is_known(binding)}
            allowed = {s: b for s, b in found.items() if origin.is_within(b.reach) and not b.is_hidden}
            found = allowed or known or found
            found = {space: _seen_from(origin, binding, name) for space, binding in found.items()}
            if is_last and found:
                return _brought_by(each, found, flaws)
            step = found.get(Space.TYPES)
            flaws += flaws_at(step, token.span) if step else ()
            if not step and module and self._is_complete(module):
                message, help = f"cannot find `{name}` in `{module.name}`", did_you_mean(name, module.names())
                flaws += (warning(Code.RUST_REFUSES, message, token.span, help=help),)
            if not step or not isinstance(step.target, Namespace):
                rest = [later.name for later in path[index + 1 :]]
                outside = (*step.target.path, *rest) if step and isinstance(step.target, External) else ()
                return _leading_out(each, outside, flaws)
            module = step.target
        raise AssertionError("a `use` has a path")

    def _is_complete(self, module: Namespace) -> bool:
        """Whether all the module's names are known.

        Those of the main file are not, since it may be part of a larger crate.
        """
        sources = map(self.source_of, module.globs)
        return bool(module.parent) and not any(each and isinstance(each.target, External) for each in sources)


def _to_module(namespace: Namespace) -> Iterator[Namespace]:
    """The blocks around a place, and their module."""
    for outer in namespace.outward():
        yield outer
        if outer is namespace.module:
            return


def _spaces_of(each: Import) -> list[Space]:
    return [Space.TYPES] if each.use.is_self or each.use.name.kind == "*" else list(Space)


def _brought_by(
    each: Import, found: dict[Space, Binding], flaws: tuple[Diagnostic, ...]
) -> dict[Space, Binding]:
    last, brought = each.use.path[-1], {}
    is_glob = each.use.name.kind == "*"
    is_allowed = is_glob or any(each.reach.is_within(binding.reach) for binding in found.values())
    for space, binding in found.items():
        if not is_allowed and each.namespace.is_within(binding.reach):
            binding = _with_flaws(binding, (_private(last.name, binding, "so it cannot be re-exported"),))
        reach = max(each.reach, binding.reach, key=_depth) if is_allowed else each.reach
        others = [
            flaw
            for other in found.values()
            if other.target != binding.target
            for flaw in flaws_at(other, last.span)
        ]
        beside = tuple(_tolerated(flaw) for flaw in others if flaw.code is Code.AMBIGUOUS_NAME)
        own = tuple(dict.fromkeys(flaws + flaws_at(binding, last.span) + beside))
        brought[space] = Binding(binding.target, reach, each.use.name.span, own)
    return brought


def _leading_out(each: Import, path: tuple[str, ...], flaws: tuple[Diagnostic, ...]) -> dict[Space, Binding]:
    """The bindings of an import from another crate. Unless it is a built-in, it could be a type or a value."""
    path = path or tuple(token.name for token in each.use.path)
    spaces = [space for space in _spaces_of(each) if _space_of(path) in (space, None)]
    return dict.fromkeys(spaces, Binding(External(path), each.reach, each.use.name.span, flaws))


def _space_of(path: tuple[str, ...]) -> Space | None:
    builtin = builtin_at(path)
    return None if builtin is None else Space.TYPES if isinstance(builtin, Ty) else Space.VALUES


def _glob_brings(source: External, name: str, space: Space, private_too: bool) -> bool:
    """Whether a glob from another crate imports the name.

    That is known only for a built-in of the glob's own source, as with `Axis::*`.
    """
    path, owner = (*source.path, name), builtin_at(source.path)
    if _space_of(path) is not space:
        return False
    if owner is None:
        return source.path[-1] == "cmp" and name in ("min", "max")
    return private_too or not (
        owner == TRITON or name in _NOT_IN_CORE or isinstance(builtin_at(path), Intrinsic)
    )


def _as_builtin(item: Binding, name: str) -> Binding:
    """Maps teenygrad's own declarations of `Axis`, `Triton` and the like, in its prelude, to the built-ins."""
    keywords = ("struct", "type") if name in ("LlvmTriton", "LlvmPointer") else ("enum", "trait")
    is_declared = isinstance(item.target, Definition) and item.target.item.keyword in keywords
    return item._replace(target=External((name,))) if is_declared and name in PRELUDE else item


def _is_known(binding: Binding) -> bool:
    return not isinstance(binding.target, External) or builtin_at(binding.target.path) is not None


def _is_constant(binding: Binding) -> bool:
    if isinstance(binding.target, External):
        return isinstance(builtin_at(binding.target.path), ConstArgument | Variant)
    return isinstance(binding.target, Definition) and binding.target.item.keyword == "const"


def _is_same(first: Binding, second: Binding) -> bool:
    a, b = (builtin_at(t.path) if isinstance(t, External) else t for t in (first.target, second.target))
    return a == b


def _is_broken(binding: Binding) -> bool:
    return any(flaw.level == "error" for flaw in binding.flaws)


def _depth(namespace: Namespace) -> int:
    return len(namespace.path)


def _rank(binding: Binding) -> tuple[int, ...]:
    """A rank that rises with each change that `_either` can make, so that resolving a cycle of globs terminates."""
    return (
        _is_known(binding),
        _is_broken(binding),
        -_depth(binding.reach),
        _is_constant(binding),
        not binding.flaws,
    )


def _either(name: str, first: Binding, second: Binding) -> Binding:
    """The binding of a name that two globs both import. It is flagged as ambiguous if they differ."""
    chosen = max(first, second, key=_rank)
    if not (_is_known(first) and _is_known(second)):
        return chosen
    chosen = chosen._replace(reach=min(first.reach, second.reach, key=_depth))
    if _is_same(first, second) or _is_broken(chosen):
        return chosen
    labels = tuple(Label(each.span, "it could be this") for each in (first, second) if each.span)
    notes = ("it could be the built-in",) * (len(labels) < 2)
    help = "import the one that you mean by its name, or write its path"
    flaw = Diagnostic(Code.AMBIGUOUS_NAME, f"`{name}` is ambiguous", secondary=labels, notes=notes, help=help)
    # In a pattern, a name that could be a constant must not pass for a new variable.
    return chosen._replace(target=max(first, second, key=_is_constant).target, flaws=(flaw,))


def _with_flaws(binding: Binding, flaws: tuple[Diagnostic, ...]) -> Binding:
    return binding._replace(flaws=tuple(dict.fromkeys(binding.flaws + flaws))) if flaws else binding


def _seen_from(origin: Namespace, binding: Binding, name: str) -> Binding:
    if origin.is_within(binding.reach) or not _is_known(binding):
        return binding
    return _with_flaws(binding, (_private(name, binding, "so rustc would not let it be named here"),))


def _tolerated(flaw: Diagnostic) -> Diagnostic:
    return replace(flaw, code=Code.RUST_REFUSES, level="warning")


def _private(name: str, binding: Binding, consequence: str) -> Diagnostic:
    labels = [Label(binding.span, "it gets its name here")] if binding.span else []
    message = f"`{name}` is private, {consequence}"
    return warning(Code.RUST_REFUSES, message, secondary=labels, help="mark it, or its `use`, as `pub`")


def _defined_twice(name: str, first: Binding, second: Binding) -> Diagnostic:
    labels = (Label(first.span, "first defined here"),) if first.span else ()
    return Diagnostic(
        Code.DUPLICATE_NAME, f"the name `{name}` is defined more than once", second.span, "", labels
    )
