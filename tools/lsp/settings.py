"""The editor's settings, and the values that a kernel's consts get while it is edited."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...ir.diagnostics import did_you_mean
from ...ir.errors import CompileError
from ...ir.signature import Bindings, Signature
from ...ir.targets import CARDS, DEFAULT_ARCH
from ..selection import Define, defined_values, fits


class Settings(NamedTuple):
    consts: tuple[Define, ...] = ()
    """As `-D` would give them."""
    arch: int = DEFAULT_ARCH


def read_settings(given: Any) -> tuple[Settings, list[str]]:
    """Reads the editor's JSON, which may be wrapped in `teenyc`. Gives the valid settings, and a list of problems."""
    given = given.get("teenyc", given) if isinstance(given, dict) else given
    if not isinstance(given, dict):
        return Settings(), ["the settings must be a table"] if given else []
    hints = {name: did_you_mean(name, Settings._fields) for name in given if name not in Settings._fields}
    problems, defines = [f"there is no setting `{name}`: {hint}" for name, hint in hints.items() if hint], []
    consts = given.get("consts") or {}
    if not isinstance(consts, dict):
        problems.append('`consts` must be a table, such as {"BLOCK": 128}')
    for name, value in consts.items() if isinstance(consts, dict) else ():
        try:
            defines.append(Define.parse(name, str(value)))
        except CompileError:
            problems.append(f"`consts.{name}` must be an integer, `true`, `false` or a dtype, not `{value}`")
    cards = {f"sm_{arch}": arch for arch in CARDS}
    arch = str(given.get("arch") or f"sm_{DEFAULT_ARCH}")
    if arch not in cards:
        problems.append(f"`arch` must be one of {', '.join(cards)}, not `{arch}`")
    return Settings(tuple(defines), cards.get(arch, DEFAULT_ARCH)), problems


class Instance(NamedTuple):
    """The instance of a kernel that the editor shows. A const that has no value is left out."""

    bindings: Bindings
    origins: dict[str, str]
    """Where each value comes from, in words."""


def instance_of(signature: Signature, settings: Settings) -> Instance:
    """Each generic takes its value from the first of these that has one."""
    set_by_user = defined_values(signature, settings.consts)
    sources: dict[str, Bindings] = {
        "its default": {const.name: const.default for const in signature.consts if const.default is not None},
        "the first candidate in `#[tune]`": {name: values[0] for name, values in signature.tune},
        "the editor's settings": {
            name: values[0] for name, values in set_by_user.items() if fits(signature, name, values[0])
        },
        "the default for its bound": {param.name: param.default for param in signature.dtypes},
    }
    instance = Instance({}, {})
    for name in (*(param.name for param in signature.dtypes), *(const.name for const in signature.consts)):
        if origin := next((origin for origin, values in sources.items() if name in values), None):
            instance.bindings[name], instance.origins[name] = sources[origin][name], origin
    return instance


def show_bindings(bindings: Bindings) -> str:
    return ", ".join(f"`{name} = {str(value).lower()}`" for name, value in bindings.items())
