"""The signature of a derived kernel: the forward kernel's, and then a gradient for each output and each input."""

from collections.abc import Iterable, Sequence

from . import expr
from .optional import is_about_presence
from .signature import Derivation, Param, Signature, python_name

NO_PROGRAMS = expr.any_of(*(expr.equal(expr.grid(axis), 0) for axis in range(3)))
"""The whole guard of the variant for an empty grid. No other variant may be given such a launch."""


class CannotDerive(ValueError):
    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name
        """The input or output that is at fault, if one is."""


def runs_without_programs(derivation: Derivation | None) -> bool:
    """Whether it has gradients to zero on an empty grid, or one to pass on from a buffer that is updated in place."""
    return derivation is not None and (
        derivation.overwrite or not dict(derivation.inputs).keys().isdisjoint(dict(derivation.outputs))
    )


def is_about_work(fact: expr.Expr) -> bool:
    """Whether it only says what there is to do: which pointers and gradients are given, or that the grid is empty."""
    match fact:
        case ("==", ("extent", str(name)), 0) | ("<=", 1, ("extent", str(name))):
            return name.startswith("grad_")
    return fact == NO_PROGRAMS or is_about_presence(fact)


def buffers_assumed(guards: Iterable[Iterable[expr.Expr]]) -> list[str]:
    """The buffers that some guard requires to have been passed."""
    facts = {fact for guard in guards for fact in guard}
    leaves = ((fact, leaf) for fact in facts for leaf in expr.leaves_of(fact) if leaf[0] == "extent")
    return sorted(leaf[1] for fact, leaf in leaves if fact == expr.at_most(1, leaf))


def derived_name(forward: str) -> str:
    return f"{forward}_vjp"


def derived_signature(
    forward: Signature, inputs: Sequence[str], outputs: Sequence[str], overwrite: bool
) -> Signature:
    """Raises CannotDerive."""
    if forward.derivation:
        raise CannotDerive(f"`{forward.name}` is a derived kernel, and second derivatives are not supported")
    taken = {each[0] for each in (*forward.params, *forward.consts, *forward.dtypes)}
    gradients: dict[str, list[tuple[Param, str]]] = {"input": [], "output": []}
    for role, names in (("input", inputs), ("output", outputs)):
        if not names:
            raise CannotDerive(f"a derived kernel needs at least one {role}")
        for name in names:
            param = _float_buffer(forward, role, name)
            if any(param is earlier for earlier, _ in gradients[role]):
                raise CannotDerive(f"the {role} `{name}` is named twice", name)
            # A buffer that is updated in place has two gradients, one as an input and one as an output.
            gradient = f"grad_{param.name}" + "_out" * (role == "output" and name in inputs)
            while gradient in taken:
                gradient += "_"
            taken.add(gradient)
            gradients[role].append((param, gradient))
    to, of = (tuple((param.name, gradient) for param, gradient in gradients[role]) for role in gradients)
    added = (
        Param(gradient, param.dtype, True) for param, gradient in gradients["output"] + gradients["input"]
    )
    return forward._replace(
        name=derived_name(forward.name),
        params=(*forward.params, *added),
        doc=f"The backward pass of `{forward.name}`. It {'sets' if overwrite else 'adds to'} "
        + ", ".join(f"`{gradient}`" for _, gradient in to)
        + ".",
        derivation=Derivation(forward.name, to, of, overwrite),
    )


def _float_buffer(forward: Signature, role: str, name: str) -> Param:
    param = next((each for each in forward.params if name in (each.name, python_name(each.name))), None)
    if param is None:
        buffers = ", ".join(f"`{each.name}`" for each in forward.params if each.is_pointer)
        raise CannotDerive(f"`{forward.name}` has no parameter `{name}`: its buffers are {buffers}", name)
    allowed = next((each.allowed for each in forward.dtypes if each.name == param.dtype), (param.dtype,))
    if param.is_list:
        raise CannotDerive(
            f"the {role} `{name}` is a list, and only a single buffer can have a gradient", name
        )
    if not param.is_pointer:
        raise CannotDerive(f"the {role} `{name}` is a scalar: pass it in a buffer to get its gradient", name)
    if not any("f" in dtype for dtype in allowed):
        raise CannotDerive(f"the {role} `{name}` does not hold floats, so it has no gradient", name)
    return param
