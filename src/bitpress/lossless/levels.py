"""The compression levels. Their kernels are imported when first run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

from bitpress._core.lazy import load
from bitpress.lossless.dense import layout as dense
from bitpress.lossless.fast import layout as fast
from bitpress.lossless.stream import Layout


@dataclass(frozen=True, eq=False)
class Level:
    name: str
    number: int  # stands for the level in serialised bytes
    plan: Callable[[str, int, tuple[int, ...]], Layout]
    fold_at: int = 0  # the byte of a stream that says how many blocks take rows in turn, if any do

    @cached_property
    def gpu(self) -> ModuleType:
        return load(f"bitpress.lossless.{self.name}.kernels")

    @cached_property
    def cpu(self) -> ModuleType:
        return load(f"bitpress.lossless.{self.name}.cpu")


LEVELS = {
    level.name: level for level in [Level("fast", 1, fast.plan), Level("dense", 2, dense.plan, dense.FOLD_AT)]
}


def find_level(name: str) -> Level:
    if name not in LEVELS:
        raise ValueError(f"level must be {' or '.join(map(repr, LEVELS))}, got {name!r}")
    return LEVELS[name]
