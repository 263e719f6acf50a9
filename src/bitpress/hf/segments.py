"""The compressed part of a cache layer.

A segment is some tokens of one sequence, as (tokens, heads, channels). It is encoded once and never changes,
so beams and copies share it. One launch decodes all segments straight into the tensor that attention reads.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch

from bitpress._core.memory import empty
from bitpress.lossless import backends
from bitpress.lossless.compressed import Compressed
from bitpress.lossless.jobs import Job, plan_strided
from bitpress.lossless.stream import MOVED
from bitpress.transfer.arena import Lease, Reading, rounded
from bitpress.transfer.offload import on_stream


@dataclass(frozen=True, eq=False)
class Segment:
    tokens: int
    held: Compressed | Lease
    nbytes: int


@lru_cache(64)
def plan_move(level: str, dtype: torch.dtype, shape: tuple[int, ...]) -> backends.Move:
    _, heads, tokens, channels = shape
    plan = plan_strided(level, dtype, (2, heads, channels), (channels, tokens * channels, 1))
    row_step = heads * tokens * channels * dtype.itemsize
    return backends.Move(row_step, plan.walk.steps, (*plan.variants[not row_step % plan.alignment], MOVED))


class Decoder:
    """Decodes rows of segments to (rows, heads, any number of tokens, channels)."""

    def __init__(self, rows: list[list[Segment]], like: torch.Tensor, level: str) -> None:
        self._level, self._device, self._staged = level, like.device, list[tuple[torch.Tensor, Any, Any]]()
        _, heads, _, channels = like.shape
        places: dict[Lease, int] = {}  # where each goes in the staging buffer
        size, jobs = 0, []
        for number, row in enumerate(rows):
            for segment, first in zip(row, accumulate((s.tokens for s in row), initial=0), strict=False):
                tokens, held, nbytes = segment.tokens, segment.held, segment.nbytes
                plan = plan_strided(
                    level, like.dtype, (tokens, heads, channels), (heads * channels, channels, 1)
                )
                if isinstance(held, Compressed):
                    stream = held._parts.fixed.data_ptr(), held._parts.runs.data_ptr()
                else:
                    if held not in places:
                        places[held], size = size, size + rounded(nbytes)
                    stream = places[held], places[held] + plan.layout.fixed
                place = first * channels * like.element_size(), *stream, nbytes - plan.layout.fixed, number
                jobs.append(
                    Job(plan, place + plan.layout.fields, plan.variants[0], like.device, (like, held))
                )
        (self._table,), self._reading = backends.make_tables(jobs), Reading([*places])

    def __del__(self) -> None:
        for staged, side, _ in self._staged:  # of a prefetch that nothing will wait for
            if side is not None:
                staged.record_stream(side)

    def prefetch(self, side: torch.cuda.Stream | None) -> None:
        """Starts to bring parked segments to the device, on the `side` stream if there is one."""
        if self._reading.size and not self._staged:
            staged = empty(self._reading.size, torch.uint8, self._device)
            if side is not None:
                side.wait_stream(torch.cuda.current_stream(self._device))
            with on_stream(side):
                self._reading.copy_to(staged)
            self._staged.append((staged, side, None if side is None else side.record_event()))

    def decode(self, out: torch.Tensor, move: backends.Move | None = None) -> None:
        streams = 0
        if self._reading.size:
            self.prefetch(None)
            staged, _, arrived = self._staged.pop()
            if arrived is not None:
                torch.cuda.current_stream(self._device).wait_event(arrived)
            streams = staged.data_ptr()
        self._table.decode_moved(
            move or plan_move(self._level, out.dtype, out.shape), out.data_ptr(), streams
        )
