"""Statements of generated kernels."""

import itertools
from dataclasses import dataclass, field

from tests.fuzz.expressions import Expr


class Jumped(Exception):
    def __init__(self, keyword, label):
        self.keyword, self.label = keyword, label


def run_block(body, machine):
    for statement in body:
        machine.tick()
        statement.run(machine)


def block_lines(body):
    return ["    " + line for statement in body for line in statement.lines()]


@dataclass(eq=False)
class Simple:
    """`let`, an assignment, or an expression run for its effect."""

    prefix: str
    name: str
    value: Expr
    blocks = ()

    def lines(self):
        return [f"{self.prefix}{self.value};"]

    def run(self, machine):
        machine.variables[self.name] = self.value.evaluate(machine)


@dataclass(eq=False)
class Jump:
    keyword: str
    label: str = ""
    blocks = ()

    def lines(self):
        return [f"{self.keyword} {self.label}".strip() + ";"]

    def run(self, machine):
        raise Jumped(self.keyword, self.label)


@dataclass(eq=False)
class If:
    condition: Expr
    blocks: tuple = field(default_factory=lambda: ([], []))

    def lines(self):
        then, otherwise = map(block_lines, self.blocks)
        return [f"if {self.condition} {{", *then, *(["} else {", *otherwise] if otherwise else []), "}"]

    def run(self, machine):
        run_block(self.blocks[0 if self.condition.evaluate(machine) else 1], machine)


@dataclass(eq=False, kw_only=True)
class Loop:
    label: str = ""
    attributes: tuple = ()
    blocks: tuple = field(default_factory=lambda: ([],))

    def header(self):
        return "loop"

    def iterations(self, machine):
        return itertools.count()

    def lines(self):
        head = f"{self.label and self.label + ': '}{self.header()} {{"
        return [*(f"#[{each}]" for each in self.attributes), head, *block_lines(self.blocks[0]), "}"]

    def run(self, machine):
        depth = machine.depth
        for _ in self.iterations(machine):
            machine.tick()
            machine.depth = depth + 1
            machine.deepest = max(machine.deepest, machine.depth)
            try:
                run_block(self.blocks[0], machine)
            except Jumped as jump:
                if jump.keyword == "return" or jump.label not in ("", self.label):
                    raise
                if jump.keyword == "break":
                    break
        machine.depth = depth


@dataclass(eq=False)
class While(Loop):
    condition: Expr

    def header(self):
        return f"while {self.condition}"

    def iterations(self, machine):
        while self.condition.evaluate(machine):
            yield


@dataclass(eq=False)
class For(Loop):
    index: str
    start: Expr
    end: Expr
    inclusive: bool = False
    adapters: tuple = ()
    """Applied in order: "rev", or a step."""

    def header(self):
        span = f"{self.start}..{'=' * self.inclusive}{self.end}"
        calls = "".join(".rev()" if step == "rev" else f".step_by({step})" for step in self.adapters)
        return f"for {self.index} in " + (f"({span}){calls}" if calls else span)

    def iterations(self, machine):
        indices = range(self.start.evaluate(machine), self.end.evaluate(machine) + self.inclusive)
        for step in self.adapters:
            indices = indices[:: -1 if step == "rev" else step]
        for index in indices:
            machine.variables[self.index] = index
            yield


def walk(body, ancestors=()):
    """Each statement, with the block that holds it and the statements around it."""
    for statement in body:
        yield statement, body, ancestors
        for block in statement.blocks:
            yield from walk(block, (*ancestors, statement))
