"""What a path names: an item, a type, a variant, a constant or a built-in function."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from ..ir.codes import Code
from ..ir.diagnostics import Label, Span, did_you_mean, warning
from ..ir.errors import CompileError, error
from . import lookup, syntax
from .context import AlreadyReported, Context, Scope, Variable
from .items import Item
from .kernel_macros import MARKERS
from .namespaces import Binding, Definition, External, Namespace, Space
from .parser import header_of
from .prelude import PRELUDE, TRITON_MEMBERS, Meaning, builtin_at, members_of
from .source_types import ANY, TRITON, ConstArgument, Ty, as_type
from .typecheck import conform, constant_of_value, passes_for
from .values import Helper, Intrinsic

_TYPE_ARITY = {"Tensor": 1, "Pointer": 1, "Option": 1}
_SHARED_MEMORY = frozenset(
    {"SharedMem", "shared_alloc", "shared_store_index", "shared_load_index", "shared_trans", "shared_barrier"}
)


def enter_block(scope: Scope, items: list[Item]) -> None:
    """Gives a block's new scope the items that the block declares."""
    if items:
        outer = scope.namespace
        names = [name for each in scope.outward() if each.namespace is outer for name in each.variables]
        scope.namespace = outer.block(items, [*names, *(scope.generics if outer is scope.home else ())])


def variable_named(scope: Scope, name: str) -> Variable | None:
    """The variable of that name, or None.

    An item that a block declares shadows the variables from outside the block.
    """
    outer: Scope | None = scope if name else None
    while outer and name not in outer.variables:
        has_items = outer.parent and outer.parent.namespace is not outer.namespace
        if has_items and lookup.declares(outer.namespace, name, Space.VALUES):
            return None
        outer = outer.parent
    return outer.variables[name] if outer else None


def is_generic(scope: Scope, name: str, space: Space) -> bool:
    if name not in scope.generics or isinstance(scope.generics[name], Ty) != (space is Space.TYPES):
        return False
    blocks = takewhile(lambda namespace: namespace is not scope.home, scope.namespace.outward())
    return not any(lookup.declares(block, name, space) for block in blocks)


def resolve(cx: Context, path: syntax.Path, scope: Scope, what: str = "value") -> Meaning:
    """What a path names, other than a variable. The caller handles a helper's generic arguments."""
    first = path.segments[0]
    rest: Sequence[syntax.Segment] = path.segments[1:]
    space = Space.TYPES if rest or what in ("type", "struct") else Space.VALUES
    of_generic = path.base is not None or is_generic(scope, first.name, space)
    meaning: Meaning
    if path.base:
        meaning, rest = resolve_type(cx, path.base, scope), path.segments
    elif of_generic:
        meaning = scope.generics[first.name]
        _takes_no_arguments(cx, first)
        if scope.generics is cx.kernel_generics:
            cx.reads |= {first.name}
    else:
        meaning, rest = _leading(cx, path.segments, scope, what)
    for segment in rest:
        if isinstance(meaning, Ty) and meaning.struct:
            meaning = member_of(cx, meaning, segment, scope)
            continue
        members = members_of(meaning, of_generic) if isinstance(meaning, Ty) else {}
        if segment.name in _SHARED_MEMORY and "Tensor" in members:
            message = f"shared memory is not supported, so `T::{segment.name}` cannot be used"
            help = "the compiler moves tensors through it by itself, as for `T::trans` and `T::gather`"
            raise error(Code.UNSUPPORTED, message, segment.span, help=help)
        if segment.name not in members:
            owner = "T" if meaning == TRITON else meaning if isinstance(meaning, Ty) else first.name
            noun = "op" if meaning == TRITON and what != "type" else "item"
            message = f"no {noun} named `{segment.name}` in `{owner}`"
            raise error(Code.UNKNOWN_OP, message, segment.span, help=did_you_mean(segment.name, members))
        meaning = _applied(cx, members[segment.name], segment, scope, what)
    return meaning


def members_named(name: str, struct: Definition) -> list[Definition]:
    """The members with that name, from every `impl` block of the struct."""
    return [each for each in struct.namespace.root.members.get(name, ()) if _struct_of(each) == struct]


def _struct_of(member: Definition) -> Definition | None:
    """The struct whose `impl` holds the member.

    None for a host type's `impl`, which teenyc may not be able to parse.
    """
    assert member.item.owner
    with contextlib.suppress(CompileError, AlreadyReported):
        written = header_of(member.item.owner).result
        if isinstance(written, syntax.Path):
            bare = syntax.named(written.span, *(segment.name for segment in written.segments))
            found = resolve(Context({}, frozenset(), {}), bare, Scope(member.namespace), "struct")
            return found.struct if isinstance(found, Ty) else None
    return None


def member_of(cx: Context, owner: Ty, name: syntax.Segment, scope: Scope, noun: str = "item") -> Helper:
    """The function or const of a struct, with what the type says of the generics of its `impl`."""
    assert owner.struct
    named = members_named(name.name, owner.struct)
    fitting = [
        Helper(each, given) for each in named if (given := _impl_generics(cx, each, owner)) is not None
    ]
    if len(fitting) > 1:
        labels = [Label(each.definition.item.name_token.span, "it could be this") for each in fitting]
        message = f"`{owner}` has more than one `{name.name}`"
        raise error(Code.DUPLICATE_NAME, message, name.span, secondary=labels)
    if not fitting:
        labels = [
            Label(each.item.name_token.span, "this one is for other generic arguments") for each in named
        ]
        known = [each for each in owner.struct.namespace.root.members if members_named(each, owner.struct)]
        help = "" if named else did_you_mean(name.name, known) or "the `impl` of a trait is not read"
        message = f"no {noun} named `{name.name}` for `{owner}`"
        raise error(Code.UNKNOWN_OP, message, name.span, secondary=labels, help=help)
    member = fitting[0].definition
    cx.reached[member] = None
    warn_if_private(
        cx, f"`{owner.struct.item.name}::{name.name}`", member, member.item.visibility, name.span, scope
    )
    return fitting[0]


def _impl_generics(cx: Context, member: Definition, owner: Ty) -> tuple[Ty | ConstArgument, ...] | None:
    """The generic arguments of the member's `impl`, with `_` for each that the type leaves open.

    None if the `impl` is for others.
    """
    assert member.item.owner
    header = header_of(member.item.owner)
    assert header.result
    given: dict[str, Ty | ConstArgument] = {
        each.name: TRITON if "Triton" in each.traits else ANY for each in header.generics
    }
    pending = [(header.result, owner)]
    for written, type_ in pending:
        if isinstance(written, syntax.Path) and given.get(written.name) == ANY:
            given[written.name] = type_.constant or type_
        elif isinstance(written, syntax.Path):
            pending += zip(written.segments[-1].arguments, type_.arguments, strict=False)
    fits = passes_for(owner, resolve_type(cx, header.result, Scope(member.namespace, given)))
    return tuple(given.values()) if fits else None


def warn_if_private(
    cx: Context,
    subject: str,
    definition: Definition,
    visibility: tuple[str, ...],
    use: Span,
    scope: Scope,
    declared: Span | None = None,
) -> None:
    reach = definition.namespace.reach(visibility)
    if reach.parent and not scope.namespace.is_within(reach):
        message = f"{subject} is private, so rustc would not let it be used here"
        labels = [Label(declared or definition.item.name_token.span, "it is declared here")]
        cx.warnings[warning(Code.RUST_REFUSES, message, use, secondary=labels, help="mark it as `pub`")] = (
            None
        )


def _leading(
    cx: Context, segments: Sequence[syntax.Segment], scope: Scope, what: str
) -> tuple[Meaning, Sequence[syntax.Segment]]:
    """The first thing on the path that is no module, and the segments after it."""
    module: Namespace | None = None
    whole: tuple[str, ...] = ()

    def binding_in(space: Space) -> Binding | None:
        if module:
            return lookup.member(module, name, space, scope.namespace)
        return None if index else lookup.visible(scope.namespace, name, space)

    for index, segment in enumerate(segments):
        name, rest = segment.name, segments[index + 1 :]
        space = Space.TYPES if rest or what in ("type", "struct") else Space.VALUES
        found = _target(cx, binding_in(space), segment.span)
        if isinstance(found, Definition):
            if not index:
                _refuse_outer_local(segment, found, space, scope)
            cx.reached[found] = None
            return _applied(cx, found, segment, scope, what), rest
        if isinstance(found, Namespace) and rest:
            _takes_no_arguments(cx, segment)
            module, whole = found, (*whole, name)
            continue
        imported = found.path if isinstance(found, External) else (name,)
        whole = imported if isinstance(found, External) else (*whole, name)
        if builtin := builtin_at(whole):
            return _applied(cx, builtin, segment, scope, what), rest
        is_crate_path = imported[-1].islower() and (module is None or name in ("core", "std"))
        if not rest or not is_crate_path:
            break
        module = None
    if not found and not rest:
        other = binding_in(Space.VALUES if space is Space.TYPES else Space.TYPES)
        if (other and isinstance(other.target, Definition)) or (not index and name in scope.generics):
            wanted, kind = (what, "a value") if space is Space.TYPES else ("value", f"the type `{name}`")
            is_struct = (
                other and isinstance(other.target, Definition) and other.target.item.keyword == "struct"
            )
            help = f"write its fields, as in `{name} {{ .. }}`" if is_struct else ""
            raise error(Code.TYPE_MISMATCH, f"expected a {wanted}, found {kind}", segment.span, help=help)
    raise _unknown(segment, segments[:index], module, scope, "module or type" if rest else what, imported)


def _target(cx: Context, binding: Binding | None, span: Span) -> Definition | Namespace | External | None:
    if binding is None:
        return None
    flaws = lookup.flaws_at(binding, span)
    if errors := [flaw for flaw in flaws if flaw.level == "error"]:
        raise CompileError(errors[0])
    cx.warnings.update(dict.fromkeys(flaws))
    return binding.target


def _refuse_outer_local(segment: syntax.Segment, found: Definition, space: Space, scope: Scope) -> None:
    """Refuses a name that an outer function's local shadows.

    A nested function cannot use such a local, nor the item behind it.
    """
    name = segment.name
    for block in takewhile(lambda outer: outer is not outer.module, scope.namespace.outward()):
        if lookup.declares(block, name, space):
            return
        if name in block.outer_locals and scope.home.is_within(block) and found.item.keyword != "fn":
            message = f"`{name}` belongs to the outer function, which a nested item cannot see"
            label = Label(found.item.name_token.span, f"it hides this `{name}`")
            help = "pass it as an argument, or name the item by its path"
            raise error(Code.UNKNOWN_NAME, message, segment.span, secondary=[label], help=help)


def _takes_no_arguments(cx: Context, segment: syntax.Segment) -> None:
    if segment.arguments:
        message = f"`{segment.name}` takes no generic arguments, so these are ignored"
        cx.warnings[warning(Code.RUST_REFUSES, message, segment.arguments[0].span)] = None


def _unknown(
    segment: syntax.Segment,
    before: Sequence[syntax.Segment],
    module: Namespace | None,
    scope: Scope,
    what: str,
    imported: Sequence[str],
) -> CompileError:
    name, place = segment.name, "::".join(earlier.name for earlier in before)
    if name in ("i128", "u128", "char", "Vec", "String", "Box", "Default"):
        return error(Code.UNSUPPORTED, f"`{name}` is not supported in kernels", segment.span)
    if name in MARKERS and what == "type":
        help = "a marker goes round a kernel's own `T::Pointer<..>` or `Tile<..>` parameter, and nowhere else"
    elif module:
        help = did_you_mean(name, [known for known in module.names() if known != name])
    elif before or len(imported) > 1:
        help = "only this file and its `mod name;` files are read"
    elif name in TRITON_MEMBERS:
        help = f"did you mean `T::{name}`?"
    else:
        help = did_you_mean(name, [known for known in names_in_scope(scope, what) if known != name])
    message = f"cannot find {what} `{name}` in {f'`{place}`' if place else 'this scope'}"
    unread = [each for each in lookup.around(scope.namespace) if each.failure and not place]
    notes = [f"`{each.name}::*` brings nothing: {each.failure[0].message}" for each in unread]
    return error(Code.UNKNOWN_NAME, message, segment.span, notes=notes, help=help)


def names_in_scope(scope: Scope, what: str) -> list[str]:
    """The names to suggest for a misspelt one."""
    variables = [name for outer in scope.outward() for name in outer.variables] * (what == "value")
    items = [name for namespace in lookup.around(scope.namespace) for name in namespace.names()]
    return [*PRELUDE, *items, *scope.generics, *variables]


def _applied(cx: Context, meaning: Meaning, segment: syntax.Segment, scope: Scope, what: str) -> Meaning:
    if isinstance(meaning, Definition):
        if meaning.item.keyword in ("enum", "trait"):
            message = f"{meaning.item.keyword}s of your own are not supported in kernels"
            raise error(Code.UNSUPPORTED, message, segment.span, help="use structs and integer consts")
        if meaning.item.keyword == "type":
            return _aliased(cx, meaning, segment, scope, inferred=what != "type")
        if meaning.item.keyword == "fn":
            return meaning
        if meaning.item.keyword == "struct":
            meaning = Ty("struct", struct=meaning)
    if isinstance(meaning, Ty) and meaning.struct:
        arguments = generic_arguments(cx, meaning.struct, segment, scope, inferred=what != "type")
        return meaning._replace(arguments=tuple(map(as_type, arguments)))
    if isinstance(meaning, Intrinsic):
        return with_generics(cx, meaning, segment, scope)
    if not isinstance(meaning, Ty):
        if isinstance(meaning, Definition | ConstArgument):
            _takes_no_arguments(cx, segment)
        return meaning
    if meaning == Ty("Option") and not segment.arguments:
        return Ty("Option", (ANY,))
    arity = 0 if meaning.arguments else _TYPE_ARITY.get(meaning.name, 0)
    require_count(segment.name, "generic argument", arity, len(segment.arguments), segment.span)
    if not arity:
        return meaning
    inner = resolve_type(cx, segment.arguments[0], scope)
    holds_it = inner.dtype or inner == ANY or inner.name.startswith("?")
    if not (holds_it or meaning.name == "Option" or (meaning.name, inner.name) == ("Tensor", "Pointer")):
        raise error(
            Code.TYPE_MISMATCH, f"a `{meaning.name}` cannot hold `{inner}`", segment.arguments[0].span
        )
    return Ty(meaning.name, (inner,))


def with_generics(cx: Context, callee: Intrinsic, segment: syntax.Segment, scope: Scope) -> Intrinsic:
    # The last generic of `load` and `store` is the length of `boundary_check`, which adds nothing.
    written = segment.arguments[:1] if callee.builtin.name in ("load", "store") else segment.arguments
    if not written:
        return callee
    expected = len(callee.builtin.generics) - bool(callee.owner)
    require_count(callee.builtin.name, "generic argument", expected, len(written), segment.span)
    return replace(callee, generics=tuple((resolve_type(cx, node, scope), node.span) for node in written))


def require_count(callee: str, noun: str, expected: int, found: int, span: Span, *notes: str) -> None:
    if found != expected:
        given = f"{found} {'was' if found == 1 else 'were'} given"
        message = f"`{callee}` takes {expected} {noun}{'s' * (expected != 1)}, but {given}"
        raise error(Code.ARGUMENT_COUNT, message, span, notes=notes)


def generic_arguments(
    cx: Context,
    definition: Definition,
    segment: syntax.Segment,
    scope: Scope,
    *,
    inferred: bool,
    of_impl: Sequence[Ty | ConstArgument] = (),
) -> list[Ty | ConstArgument]:
    """The generic arguments, with defaults for those left out.

    If they can be `inferred`, writing none gives `_` for each.
    """
    every, written = header_of(definition.item).generics, segment.arguments
    generics = every[len(of_impl) :]
    if inferred and not written:
        return [*of_impl, *[ANY] * len(generics)]
    if len(written) > len(generics) or not all(generic.default for generic in generics[len(written) :]):
        require_count(segment.name, "generic argument", len(generics), len(written), segment.span)
    own = Scope(definition.namespace, {each.name: given for each, given in zip(every, of_impl, strict=False)})
    for index, generic in enumerate(generics):
        if generic.name in own.generics:
            raise error(
                Code.DUPLICATE_NAME,
                f"`{segment.name}` has two parameters named `{generic.name}`",
                generic.span,
            )
        if index < len(written):
            own.generics[generic.name] = _generic_argument(cx, generic, written[index], scope, own)
        elif generic.default:
            with cx.calling(definition.item, segment.span):
                own.generics[generic.name] = _generic_argument(cx, generic, generic.default, own, own)
    return list(own.generics.values())


def _generic_argument(
    cx: Context, generic: syntax.Generic, node: syntax.Node, scope: Scope, own: Scope
) -> Ty | ConstArgument:
    if isinstance(node, syntax.Path) and (node.name == "_" or scope.generics.get(node.name) == ANY):
        return ANY
    if generic.const_type:
        return const_argument(cx, node, resolve_type(cx, generic.const_type, own), scope)
    return resolve_type(cx, node, scope)


def const_argument(cx: Context, node: syntax.Node, type_: Ty, scope: Scope) -> ConstArgument:
    if not type_.dtype or isinstance(node, syntax.Repeat):
        raise error(Code.TYPE_MISMATCH, "a const generic must be an integer or a `bool`", node.span)
    value = conform(cx, cx.evaluate(node, scope), type_, node.span)
    return ConstArgument(constant_of_value(value, "a const argument", node.span), type_.dtype)


def _aliased(cx: Context, alias: Definition, segment: syntax.Segment, scope: Scope, *, inferred: bool) -> Ty:
    arguments, header = generic_arguments(cx, alias, segment, scope, inferred=inferred), header_of(alias.item)
    assert header.result
    inner = Scope(alias.namespace, {g.name: each for g, each in zip(header.generics, arguments, strict=True)})
    with cx.calling(alias.item, segment.span):
        return resolve_type(cx, header.result, inner)


def misplaced_borrow(span: Span) -> CompileError:
    message = "a mutable reference can only be a parameter of a helper or a method, and an argument for one"
    return error(Code.UNSUPPORTED, message, span, help="use the variable itself")


def resolve_type(cx: Context, node: syntax.Node, scope: Scope) -> Ty:
    cx.count(node.span)
    if isinstance(node, syntax.Tuple):
        return Ty("tuple", tuple([resolve_type(cx, element, scope) for element in node.elements]))
    if isinstance(node, syntax.Repeat):
        return Ty("array", (resolve_type(cx, node.element, scope),))
    if isinstance(node, syntax.Borrow):
        raise misplaced_borrow(node.span)
    if isinstance(node, syntax.RawPointer):
        return Ty("Pointer", (resolve_type(cx, node.pointee, scope),))
    meaning = resolve(cx, node, scope, "type") if isinstance(node, syntax.Path) else None
    if not isinstance(meaning, Ty) or meaning.name == "consts":
        raise error(Code.TYPE_MISMATCH, "expected a type, found a value", node.span)
    return meaning
