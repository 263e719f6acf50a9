"""Matches the regular expressions in a checkpoint's metadata, on some of which `re` would take for ever."""

import re
from functools import lru_cache
from math import comb, prod
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

_MOST_WAYS, _MOST_STEPS = 1 << 24, 1 << 20  # for `re`, and for a search of our own


def matches(pattern: str, name: str) -> bool:
    try:
        return _prepared(pattern).matches(name)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"the metadata's pattern {pattern!r:.80} cannot be used: {error}") from None


class _Pattern:
    def __init__(self, text: str) -> None:
        self._compiled, self._tree = re.compile(text), _parser.parse(text)
        self._leaves: dict[int, re.Pattern[str]] = {}
        # These overestimate the ways in which `re` can backtrack.
        self._repeats = sum(map(text.count, "*+{"))
        self._forks = prod(1 + part.count("|") for part in re.split("[()]", text)) << text.count("?")
        self._repeats_a_group = re.search(r"\)\s*[*+{#]", text)

    def matches(self, name: str) -> bool:
        if self._repeats_a_group or comb(len(name) + self._repeats, len(name)) * self._forks > _MOST_WAYS:
            return bool(_Search(name, self._leaves).ends(self._tree, {0}))
        return bool(self._compiled.match(name))


_prepared = lru_cache(1024)(_Pattern)


class _Search:
    """Follows all ways through a pattern at once, as a set of positions in the name."""

    def __init__(self, name: str, leaves: dict[int, re.Pattern[str]]) -> None:
        self._name, self._leaves, self._steps = name, leaves, 0

    def ends(self, nodes: Any, starts: set[int]) -> set[int]:
        self._steps += len(starts) + 4
        if self._steps > _MOST_STEPS:
            raise ValueError("it takes too long to match")
        for node in nodes.data:
            if not (starts := self._after(node, nodes.state, starts)):
                break
            self._steps += len(starts)
        return starts

    def _after(self, node: Any, state: Any, starts: set[int]) -> set[int]:
        match node[0].name, node[1]:
            case "LITERAL" | "NOT_LITERAL" | "ANY" | "IN" | "AT" | "FAILURE", _:
                if id(node) not in self._leaves:
                    self._leaves[id(node)] = _compiler.compile(_parser.SubPattern(state, [node]))
                return {
                    found.end() for at in starts if (found := self._leaves[id(node)].match(self._name, at))
                }
            case "SUBPATTERN", (_, 0, 0, body):
                return self.ends(body, starts)
            case "BRANCH", (_, bodies):
                return {end for body in bodies for end in self.ends(body, starts)}
            case "ASSERT" | "ASSERT_NOT" as kind, (direction, body):
                back, wanted = body.getwidth()[0] * (direction < 0), kind == "ASSERT"
                return {at for at in starts if bool(at >= back and self.ends(body, {at - back})) == wanted}
            case "MAX_REPEAT" | "MIN_REPEAT", (least, most, body):
                for _ in range(least):
                    starts = self.ends(body, starts)
                reached = set(starts)
                for _ in range(least, most):
                    if not (starts := self.ends(body, starts) - reached):
                        break
                    reached |= starts
                return reached
        raise ValueError(f"it repeats too much to also have a {node[0].name}")
