"""Checks one call's arguments against a kernel's signature."""

# Annotations here are not postponed: NamedTuple would compile each one, which slows every start.
import functools
import math
import numbers
import operator
import struct
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from ..ir import expr
from ..ir.dtypes import DTYPES, FLOAT_DTYPES
from ..ir.errors import LaunchError
from ..ir.lists import length_of, member_name, sharing_of, summaries
from ..ir.optional import presence_of
from ..ir.plans import GRID_LIMITS, Grid
from ..ir.signature import Bindings, Signature
from .arrays import CPU, Array, describe_all
from .lists import Items, checked_list, joint_bits, packed, read_members, shared_among
from .names import python_names, respelled

SOURCE_GRID = object()
"""Stands for the grid of a call that gives none."""
LAUNCH_KEYWORDS = ("num_warps", "num_stages", "stream")
WARP_COUNTS = (1, 2, 4, 8, 16, 32)
MAX_STAGES = 16
_MAX_SIGNATURES = 1024
_Result = TypeVar("_Result")

Settings = Mapping[str, bool | int | str]
"""Values for some of a kernel's dtype parameters and consts, `num_warps` and `num_stages`, by their keywords."""
OWN_TILES = "own tiles"
"""A setting that only tuning chooses, when the source's tiles beat the compiler's schedule.

Its space keeps it from being a keyword.
"""


class Config(NamedTuple):
    """The settings that identify an instance. None leaves a choice to the compiler."""

    bindings: tuple[tuple[str, bool | int | str], ...]
    num_warps: int | None = None
    num_stages: int | None = None
    keeps_tiles: bool = False

    def __str__(self) -> str:
        settings = [*self.bindings, ("num_warps", self.num_warps), ("num_stages", self.num_stages)]
        return ", ".join(f"{name}={value}" for name, value in settings if value is not None) or "no consts"


class Call(NamedTuple):
    """A call whose arguments fit the signature."""

    config: Config
    grid: Grid
    arrays: dict[str, Array]
    scalars: dict[str, bool | int | float]
    dtypes: dict[str, str]
    """The dtype of every parameter, with dtype parameters resolved."""
    device: int
    stream: int | None
    lists: Mapping[str, Items] = MappingProxyType({})
    """The items of each list parameter. The lists' summaries are among the arrays and the scalars."""

    @property
    def reaches_below(self) -> bool:
        """Whether an array has a negative stride."""
        return any(array.before for array in self.arrays.values())

    def leaves(self, sms: int) -> dict[expr.Expr, int]:
        """The values of the leaves that guards, grids and sizes are written in."""
        leaves = {expr.grid(axis): size for axis, size in enumerate(self.grid)} | {expr.SM_COUNT: sms}
        leaves |= {expr.arg(name): value for name, value in self.scalars.items() if isinstance(value, int)}
        for name, array in self.arrays.items():
            leaves |= {expr.address(name): array.address, expr.extent(name): array.extent}
            leaves[expr.before(name)] = array.before
        return leaves


class Request(NamedTuple):
    """Checked arguments, for which tuning may still have settings to choose."""

    signature: Signature
    named: Mapping[str, Any]
    grid: Any
    """The grid as the caller gave it. None stands for the one in the source."""
    fixed: Settings
    arrays: dict[str, Array]
    scalars: dict[str, bool | int | float]
    dtypes: dict[str, str]
    device: int
    stream: int | None
    lists: Mapping[str, Items] = MappingProxyType({})

    def call(self, chosen: Settings) -> Call:
        signature, grid = self.signature, self.grid
        config = config_of(signature, {**chosen, **self.fixed})
        if grid is None:
            grid = _source_grid(signature, self.scalars | dict(config.bindings))
        elif callable(grid):
            passed = {name: value for name, value in self.named.items() if name not in LAUNCH_KEYWORDS}
            grid = grid(passed | const_keywords(signature, config))
        given = self.arrays, self.scalars, self.dtypes, self.device, self.stream, self.lists
        return Call(config, checked_grid(grid), *given)

    def key(self, keywords: Collection[str]) -> tuple[int, ...]:
        """The tuning key: the values of those keywords that are parameters."""
        return tuple(int(self.scalars[name]) for name in params_among(self.signature, keywords))

    def values_of(self, names: Collection[str]) -> dict[str, int]:
        """The values of those integer parameters and fixed consts, by their keywords."""
        known = {**self.named, **self.fixed}
        return {name: int(known[name]) for name in names if name in known}


def config_of(signature: Signature, settings: Settings) -> Config:
    """The instance that the settings pick. Whatever they leave out takes the source's default."""
    keys, spelled = _dtype_keys(signature), spellings(signature)
    bindings = {
        generic.name: settings.get(keys[generic.name], generic.default) for generic in signature.dtypes
    }
    for const in signature.consts:
        if (value := settings.get(spelled[const.name], const.default)) is not None:
            bindings[const.name] = value
    if missing := [const.name for const in signature.consts if const.name not in bindings]:
        raise LaunchError(
            f"`{signature.name}` needs a value for {', '.join(missing)}: pass consts by keyword"
        )
    return Config(
        tuple(bindings.items()),
        int(settings.get("num_warps", 0)) or signature.num_warps,
        int(settings.get("num_stages", 0)) or signature.num_stages,
        bool(settings.get(OWN_TILES)),
    )


def without_own_tiles(settings: Settings) -> Bindings:
    return {name: value for name, value in settings.items() if name != OWN_TILES}


def const_keywords(signature: Signature, config: Config) -> dict[str, bool | int | str]:
    spelled, bindings = spellings(signature), dict(config.bindings)
    return {spelled[const.name]: bindings[const.name] for const in signature.consts}


def _per_signature(compute: Callable[[Signature], _Result]) -> Callable[[Signature], _Result]:
    """Caches a function of a signature by identity, since a launch asks many times and a signature is slow to hash."""
    known: dict[int, tuple[_Result, Signature]] = {}

    @functools.wraps(compute)
    def remembered(signature: Signature) -> _Result:
        if (found := known.get(id(signature))) is None:
            if len(known) >= _MAX_SIGNATURES:
                known.clear()
            found = known[id(signature)] = compute(signature), signature
        return found[0]

    return remembered


@_per_signature
def spellings(signature: Signature) -> dict[str, str]:
    """The keyword that Python callers use for each parameter and const."""
    names = [param.name for param in signature.params] + [const.name for const in signature.consts]
    # Python matches a call's keywords by identity first, which is several times as quick.
    return {name: sys.intern(keyword) for name, keyword in python_names(names, LAUNCH_KEYWORDS).items()}


@_per_signature
def _dtype_keys(signature: Signature) -> dict[str, str]:
    """Each dtype parameter's key among the settings.

    It is the parameter's name, unless a keyword already has that name.
    """
    keywords = {*spellings(signature).values(), *LAUNCH_KEYWORDS}
    return {name: f"type {name}" if name in keywords else name for name, _ in signature.dtypes}


def given_name(param: str, signature: Signature) -> str:
    """The variable that holds an argument, as the caller gave it, in generated code."""
    return f"given{[each.name for each in signature.params].index(param)}"


def params_among(signature: Signature, keywords: Collection[str]) -> list[str]:
    return [param.name for param in signature.params if spellings(signature)[param.name] in keywords]


def name_arguments(signature: Signature, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by their keywords. Consts may be missing."""
    spelled = spellings(signature)
    params = [spelled[param.name] for param in signature.params]
    if len(args) > len(params):
        raise LaunchError(
            f"`{signature.name}` takes {len(params)} arguments ({', '.join(params)}), not {len(args)}"
            + ("; consts are passed by keyword" if signature.consts else "")
        )
    named, known = dict(zip(params, args, strict=False)), [*spelled.values(), *LAUNCH_KEYWORDS]
    for written, value in keywords.items():
        keyword = written if written in known else respelled(written, known)
        if keyword in named:
            raise LaunchError(f"`{signature.name}` got `{keyword}` twice")
        if keyword not in known:
            from ..ir.diagnostics import did_you_mean

            hint = did_you_mean(keyword, known) or f"it has {', '.join(known)}"
            raise LaunchError(f"`{signature.name}` has no parameter or const `{keyword}`; {hint}")
        named[keyword] = value
    if missing := [name for name in params if name not in named]:
        raise LaunchError(
            f"`{signature.name}` takes {len(params)} arguments, and is missing {', '.join(missing)}"
        )
    return named


def check_request(
    signature: Signature, grid: Any, named: Mapping[str, Any], tuned: Collection[str]
) -> Request:
    """Checks a call's arguments. `named` comes from `name_arguments`."""
    spelled = spellings(signature)
    stream = stream_handle(named.get("stream"))
    plain = [param for param in signature.params if not param.is_list]
    arrays = describe_all({p.name: named[spelled[p.name]] for p in plain if p.is_pointer}, stream)
    given = {p: checked_list(p.name, named[spelled[p.name]]) for p in signature.params if p.is_list}
    lists: dict[str, Items] = {}
    for param in (param for param in given if param.is_pointer):
        arrays[param.name], lists[param.name] = read_members(param.name, given[param], stream)
    fixed = fixed_settings(signature, {name: array.dtype for name, array in arrays.items()}, named, tuned)
    keys = _dtype_keys(signature)
    dtypes = {p.name: str(fixed[keys[p.dtype]]) if p.dtype in keys else p.dtype for p in signature.params}
    for param in signature.params:
        if not param.is_pointer and DTYPES[dtypes[param.name]].is_fp8:
            raise LaunchError(
                f"`{param.name}` is {dtypes[param.name]}, which a kernel takes through pointers only"
            )
    scalars = {
        param.name: checked_scalar(param.name, dtypes[param.name], named[spelled[param.name]])
        for param in plain
        if not param.is_pointer
    }
    device = _common_device(arrays)
    flags = {presence_of(p.name): named[spelled[p.name]] is not None for p in plain if p.is_optional}
    if given or flags:
        dtypes |= {param.name: param.dtype for param in summaries(signature)}
        scalars |= flags
    if given:
        shared = shared_among(arrays, lists)
        scalars |= {sharing_of(name): name in shared for name in lists}
        scalars |= {length_of(param.name): len(values) for param, values in given.items()}
        for param in (param for param in given if not param.is_pointer):
            scalars[param.name], lists[param.name] = _scalar_list(
                param.name, dtypes[param.name], given[param]
            )
    return Request(signature, named, grid, fixed, arrays, scalars, dtypes, device, stream, lists)


def _scalar_list(name: str, dtype: str, values: Sequence[Any]) -> tuple[int, Items]:
    """A list of scalars, as its summary and its items."""
    type_ = DTYPES[dtype]
    is_ready = (
        type_.is_int
        and {*map(type, values)} == {int}
        and type_.min <= min(values) <= max(values) <= type_.max
    )
    if not is_ready:
        values = [checked_scalar(member_name(name, index), dtype, each) for index, each in enumerate(values)]
    return joint_bits(values) if type_.is_int else 0, Items(tuple(values), packed(dtype, values))


def fixed_settings(
    signature: Signature, pointees: Mapping[str, str | None], named: Mapping[str, Any], tuned: Collection[str]
) -> Settings:
    """The dtypes, the settings that the caller named, and the defaults of the consts that are not tuned."""
    spelled = spellings(signature)
    defaults = {spelled[c.name]: c.default for c in signature.consts if c.default is not None}
    defaults = {name: value for name, value in defaults.items() if name not in tuned}
    return _infer_dtypes(signature, pointees) | defaults | checked_settings(signature, named)


def checked_settings(signature: Signature, named: Mapping[str, Any]) -> Bindings:
    """The consts, `num_warps` and `num_stages` among some keywords."""
    spelled = spellings(signature)
    settings: Bindings = {
        spelled[const.name]: _integer(const.name, const.dtype, named[spelled[const.name]])
        for const in signature.consts
        if spelled[const.name] in named
    }
    for name, allowed in (("num_warps", WARP_COUNTS), ("num_stages", range(1, MAX_STAGES + 1))):
        if named.get(name) is not None:
            value = settings[name] = _integer(name, "i32", named[name])
            if value not in allowed:
                choices = f"from 1 to {MAX_STAGES}" if name == "num_stages" else f"one of {allowed}"
                raise LaunchError(f"`{name}` is {choices}, not {value}")
    return settings


def show_settings(settings: Settings) -> str:
    return ", ".join(f"{name}={value}" for name, value in without_own_tiles(settings).items())


def stream_handle(stream: Any) -> int | None:
    if stream is None or (type(stream) is int and 0 <= stream < 2**64):
        return stream
    for attribute in ("cuda_stream", "ptr"):  # torch's name for it, and CuPy's
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise LaunchError(f"`stream` takes a CUDA stream or its handle, not {stream!r}")


def _infer_dtypes(signature: Signature, pointees: Mapping[str, str | None]) -> Bindings:
    generics = {generic.name: generic for generic in signature.dtypes}
    found: dict[str, tuple[str, str]] = {}
    for param in signature.params:
        dtype = pointees.get(param.name)
        if dtype is None:
            continue
        if param.dtype not in generics:
            if dtype != param.dtype:
                raise LaunchError(f"`{param.name}` points to {param.dtype}, but was given {dtype}")
            continue
        if dtype not in (allowed := generics[param.dtype].allowed):
            raise LaunchError(
                f"`{param.name}` was given {dtype}, but `{param.dtype}` is one of {', '.join(allowed)}"
            )
        expected, witness = found.setdefault(param.dtype, (dtype, param.name))
        if dtype != expected:
            raise LaunchError(
                f"`{param.name}` was given {dtype} and `{witness}` {expected}, but both point to `{param.dtype}`"
            )
    keys = _dtype_keys(signature)
    return {keys[name]: found[name][0] if name in found else each.default for name, each in generics.items()}


def _integer(name: str, dtype: str, value: Any) -> bool | int:
    if type(value) is int and dtype != "bool" and value in DTYPES[dtype].range:
        return value
    is_bool = type(value).__name__ == "bool"  # NumPy's too
    if dtype == "bool" and is_bool:
        return bool(value)
    if dtype == "bool" or is_bool or not isinstance(value, numbers.Integral):
        raise LaunchError(f"`{name}` is {dtype}, but was given {type(value).__name__}")
    if int(value) not in DTYPES[dtype].range:
        raise LaunchError(f"`{name}` is {dtype}, and {value} does not fit")
    return int(value)


def checked_scalar(name: str, dtype: str, value: Any) -> bool | int | float:
    if dtype not in FLOAT_DTYPES:
        return _integer(name, dtype, value)
    if not isinstance(value, float | numbers.Real) and type(value).__name__ != "bfloat16":
        raise LaunchError(f"`{name}` is {dtype}, but was given {type(value).__name__}")
    try:
        number = float(value)
        if dtype == "bf16":
            from ..ir.scalars import round_float

            rounded = round_float(number, DTYPES[dtype])
        else:
            code = "<" + DTYPES[dtype].struct_code
            (rounded,) = struct.unpack(code, struct.pack(code, number))
        if math.isinf(rounded) == math.isinf(number):
            return rounded
    except OverflowError:
        pass
    raise LaunchError(f"`{name}` is {dtype}, and {value} does not fit")


def _source_grid(signature: Signature, values: Mapping[str, Any]) -> list[int]:
    if not signature.grid:
        raise LaunchError(
            f"`{signature.name}` needs a grid: call `{signature.name}[grid](...)`, "
            "or give the kernel `#[launch(grid = [...])]`"
        )
    leaves = {expr.arg(name): value for name, value in values.items()}
    try:
        return [expr.evaluate(size, leaves) for size in signature.grid]
    except expr.Undefined as undefined:
        raise LaunchError(f"the grid of `{signature.name}` is undefined: {undefined}") from None


def checked_grid(grid: Any) -> Grid:
    try:
        sizes = [operator.index(size) for size in (grid if isinstance(grid, tuple | list) else [grid])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3:
        raise LaunchError(f"a grid is one to three integers, not {grid!r}")
    for axis, size, limit in zip("XYZ", sizes, GRID_LIMITS, strict=False):
        if not 0 <= size <= limit:
            raise LaunchError(f"grid axis {axis} has size {size}, outside the limits of 0 and {limit}")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def _common_device(arrays: Mapping[str, Array]) -> int:
    places = {
        array.device: name for name, array in reversed(list(arrays.items())) if array.device is not None
    }
    if len(places) > 1:
        where = [
            f"`{name}` is on {'the CPU' if device == CPU else f'cuda:{device}'}"
            for device, name in places.items()
        ]
        raise LaunchError(f"the tensors are on different devices: {' and '.join(reversed(where))}")
    return next(iter(places), CPU)
