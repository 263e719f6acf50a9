"""Matches the regular expressions in a checkpoint's metadata, on some of which `re` would take for ever."""

import re
from functools import lru_cache
from math import comb
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

_MOST_STEPS = 1 << 18


def matches(pattern: str, name: str) -> bool:
    try:
        compiled = _quick_form(pattern, len(name))
        return bool(compiled.match(name) if compiled else _Search(name).ends(_parser.parse(pattern), {0}))
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"the metadata's pattern {pattern!r:.80} cannot be used: {error}") from None


@lru_cache(4096)
def _quick_form(pattern: str, length: int) -> re.Pattern[str] | None:
    """None unless `re` has few ways to backtrack in a name of this length."""
    compiled, repeats, forks = re.compile(pattern), *(sum(map(pattern.count, s)) for s in ("*+{", "?|"))
    repeats_a_group = re.search(r"\)\s*[*+{#]", pattern)
    return None if repeats_a_group or comb(length + repeats, repeats) << forks > _MOST_STEPS else compiled


class _Search:
    """Follows all ways through a pattern at once, as a set of positions in the name."""

    def __init__(self, name: str) -> None:
        self._name, self._steps = name, 0
        self._leaves: dict[int, re.Pattern[str]] = {}

    def ends(self, nodes: Any, starts: set[int]) -> set[int]:
        self._steps += (len(nodes) + 1) * (len(starts) + 1)
        if self._steps > _MOST_STEPS:
            raise ValueError("it takes too long to match")
        for node in nodes:
            starts = starts and self._after(node, nodes.state, starts)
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
