"""Reads and edits TTGIR as text, since Triton's bindings can show no layout and change no operand."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

VALUE = re.compile(r"%[\w$.-]+(?:#\d+)?")
_ALIAS = re.compile(r"(#\w+) = (.*)")
_HEAD = re.compile(r'\s*(?:(?P<results>%[^=]*) = )?"?(?P<name>[\w.]+)"?(?P<rest>.*)')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_TENSOR = re.compile(r"tensor<((?:\d+x)+)(\w+), ")
_BRACKETS = re.compile("[<>]")


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    element: str
    layout: str

    def __str__(self) -> str:
        return f"tensor<{''.join(f'{size}x' for size in self.shape)}{self.element}, {self.layout}>"


def tensors_in(text: str) -> list[Tensor]:
    """The types of tensors of numbers, in order."""
    found = []
    for match in _TENSOR.finditer(text):
        depth = 1
        for bracket in _BRACKETS.finditer(text, match.end()):
            depth += 1 if bracket[0] == "<" else -1
            if not depth:
                shape = tuple(map(int, match[1][:-1].split("x")))
                found.append(Tensor(shape, match[2], text[match.end() : bracket.start()]))
                break
    return found


@dataclass(eq=False)
class Op:
    name: str
    results: list[str]
    rest: str
    """The op's first line after its name, less any strings."""
    first: int
    last: int
    """The numbers of its first and last lines."""
    parent: Op | None
    regions: list[list[Op]] = field(default_factory=list)

    @property
    def values(self) -> list[str]:
        """The op's operands, and for a loop the names that it gives its own values."""
        return VALUE.findall(self.rest)

    def number(self, attribute: str) -> int:
        return int(re.findall(rf"\b{attribute} = (\d+)", self.rest)[0])

    def walk(self) -> Iterator[Op]:
        yield self
        for region in self.regions:
            for op in region:
                yield from op.walk()


class Module:
    """A TTGIR module as lines of text.

    An edit changes a line in place, or appends to it, so that line numbers stay valid.
    """

    def __init__(self, text: str) -> None:
        self.lines = text.split("\n")
        self.aliases: dict[str, str] = {}
        self.root = inside = Op("", [], "", 0, len(self.lines), None, [[]])
        for number, line in enumerate(self.lines):
            opens = line.endswith("{")
            if alias := _ALIAS.fullmatch(line):
                self.aliases[alias[1]] = alias[2]
            elif line.lstrip().startswith("}"):
                if opens:
                    inside.regions.append([])
                else:
                    inside.last, inside = number, inside.parent or inside
            elif head := _HEAD.match(line):
                rest = _STRING.sub("", head["rest"])
                op = Op(head["name"], _results(head["results"] or ""), rest, number, number, inside)
                inside.regions[-1].append(op)
                if opens:
                    op.regions.append([])
                    inside = op

    def __str__(self) -> str:
        return "\n".join(self.lines)

    @property
    def num_warps(self) -> int:
        (module,) = self.root.regions[0]
        return int(re.findall(r'"ttg.num-warps" = (\d+)', self.lines[module.first])[0])

    def having(self, *names: str) -> list[Op]:
        return [op for op in self.root.walk() if op.name in names]

    def spelled_out(self, layout: str) -> str:
        return re.sub(r"#\w+\b(?!\.)", lambda alias: self.spelled_out(self.aliases[alias[0]]), layout)

    def location(self, op: Op) -> str:
        return self.lines[op.last][self.lines[op.last].rindex(" loc(") :]

    def after(self, op: Op) -> list[Op]:
        """The ops that may use its results. Another region may have values of the same names."""
        assert op.parent is not None
        region = next(region for region in op.parent.regions if op in region)
        return [inner for later in region[region.index(op) + 1 :] for inner in later.walk()]

    def rename_after(self, op: Op, names: dict[str, str]) -> None:
        """Changes the uses of an op's results."""
        end = max((later.last for later in self.after(op)), default=op.last)
        either = re.compile(f"{_STRING.pattern}|{VALUE.pattern}")
        for number in range(op.last + 1, end + 1):
            self.lines[number] = either.sub(lambda old: names.get(old[0], old[0]), self.lines[number])


def _results(text: str) -> list[str]:
    names = []
    for name, count in re.findall(r"(%[\w$.]+)(?::(\d+))?", text):
        names += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    return names
