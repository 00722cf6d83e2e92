"""Steps through lark's parse table without building a tree, to ask what the parser would accept."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lark.parsers.lalr_analysis import Shift


class Automaton:
    """A copy of a parser's stack of states. lark's own `accepts` would copy the tree for every question."""

    def __init__(self, config: Any, terminals: dict[str, str], stack: list[int]) -> None:
        """`terminals` has lark's name for each kind of token that it names differently."""
        self._config, self._terminals, self._stack = config, terminals, list(stack)

    def copy(self) -> Automaton:
        return Automaton(self._config, self._terminals, self._stack)

    def accepts(self, kind: str) -> bool:
        return self.copy()._shift(kind)

    def opens_fields(self) -> bool:
        """Whether a `{` here is a struct's. As in Rust, one after the head of an `if` or a loop opens its block."""
        return not self.accepts("{") and self.accepts("FIELDS")

    def feed(self, kinds: Iterable[str]) -> int:
        """Feeds tokens to the parser, and returns how many it accepted.

        After a rejected token this automaton cannot be used again.
        """
        count = 0
        for kind in kinds:
            if not self._shift("FIELDS" if kind == "{" and self.opens_fields() else kind):
                break
            count += 1
        return count

    def _shift(self, kind: str) -> bool:
        table, stack, terminal = self._config.states, self._stack, self._terminals.get(kind, kind)
        while terminal in table[stack[-1]]:
            action, target = table[stack[-1]][terminal]
            if action is Shift:
                stack.append(target)
                return True
            del stack[len(stack) - len(target.expansion) :]
            stack.append(table[stack[-1]][target.origin.name][1])
        return kind == "END" and stack[-1] == self._config.end_state
