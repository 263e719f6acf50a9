"""The keys or the values of one attention layer: compressed segments, and then a plain tail.

A segment is some tokens of one sequence, as (tokens, heads, channels). It is encoded once and never changes,
so beams and copies share it. One launch decodes all segments straight into the tensor that attention reads.
"""

from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from math import gcd
from typing import Any, Self

import torch

from bitpress._core import backend
from bitpress._core.checks import Facts, facts
from bitpress._core.lazy import load
from bitpress._core.memory import allocator, empty
from bitpress.lossless import backends
from bitpress.lossless.compressed import Compressed
from bitpress.lossless.jobs import Job, plan_strided
from bitpress.lossless.ops import compress_batch
from bitpress.transfer.arena import Lease, Reading, rounded
from bitpress.transfer.offload import HostStore, on_stream

GRAIN = 256  # segments have a multiple of so many tokens
LONGEST = 4096  # which bounds what a crop has to open again
KEPT = 32  # tokens that stay in the tail, for drafts that may be rejected


@dataclass(frozen=True, eq=False)
class Segment:
    tokens: int
    held: Compressed | Lease
    nbytes: int


# All layers of a step ask for the same plans. They are kept, since a model's step is bound by the host.
@lru_cache(64)
def _plan_output(
    level: str, dtype: torch.dtype, shape: torch.Size
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    _, heads, tokens, channels = shape
    plan = plan_strided(level, dtype, (2, heads, channels), (channels, tokens * channels, 1))
    row_step = heads * tokens * channels * dtype.itemsize
    return row_step, plan.walk.steps, plan.variants[not row_step % plan.alignment]


@lru_cache(64)
def _plan_append(old: Facts, new: Facts, sealed: int) -> tuple[Any, Any, backend.Start] | None:
    """How to allocate the next tail and the result, and to fill both in one launch, if the kernel can."""
    device, dtype, (rows, heads, kept, channels), _ = old
    if not backend.uses_triton(device) or (device, dtype, (rows, heads), (channels,)) != (
        *new[:2],
        new[2][:2],
        new[2][3:],
    ):
        return None
    steps = [tuple(stride * dtype.itemsize for stride in x[3][:3]) for x in (old, new)]
    tokens, width = kept + new[2][2], channels * dtype.itemsize
    if gcd(width, *steps[0], *steps[1]) % 16 or (old[3][3], new[3][3]) != (1, 1) or tokens * width >= 1 << 34:
        return None
    kernels, sizes = load("bitpress.hf.kernels"), (heads, width // 16, kept, tokens, sealed)
    programs = rows * heads * -(-tokens * width // (16 * kernels.RUN.value))
    start = load("bitpress._core.launch").bind(
        device.index, (kernels.APPEND,), (programs,), (sizes, *steps), ()
    )
    tail, out = (
        allocator((rows, heads, length, channels), dtype, device) for length in (tokens, sealed + tokens)
    )
    return tail, out, start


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

    def decode(self, out: torch.Tensor) -> None:
        streams = 0
        if self._reading.size:
            self.prefetch(None)
            staged, _, arrived = self._staged.pop()
            if arrived is not None:
                torch.cuda.current_stream(self._device).wait_event(arrived)
            streams = staged.data_ptr()
        row_step, walk, variant = _plan_output(self._level, out.dtype, out.shape)
        self._table.decode_moved(backends.Move(out.data_ptr(), row_step, streams, walk, variant))


class History:
    """Holds a tensor of (sequences, heads, tokens, channels) that grows at its end and may shrink at both."""

    def __init__(
        self, like: torch.Tensor, level: str, store: HostStore | None, longest: int = LONGEST
    ) -> None:
        if like.dim() != 4:
            raise ValueError(f"keys and values must have four dimensions, got shape {tuple(like.shape)}")
        self._level, self._store, self._longest = level, store, longest
        self.tail = like.new_empty((*like.shape[:2], 0, like.shape[3]))
        self._rows: list[list[Segment]] = [[] for _ in range(len(like))]
        self._sealed = 0  # tokens in a row's segments
        self._decoder: Decoder | None = None

    def __len__(self) -> int:
        return self._sealed + self.tail.shape[2]

    def __deepcopy__(self, _: object) -> Self:
        twin = copy(self)  # segments never change
        twin.tail = self.tail.clone()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_decoder": None}  # which holds addresses

    @property
    def nbytes(self) -> int:
        return self.tail.nbytes + sum({id(s): s.nbytes for row in self._rows for s in row}.values())

    @property
    def is_due(self) -> bool:
        return self.tail.shape[2] >= GRAIN + KEPT

    def extend(self, new: torch.Tensor) -> torch.Tensor:
        """Adds tokens, and returns all."""
        tail = self.tail
        is_plain = type(new) is torch.Tensor and not new.requires_grad
        plan = self._sealed and is_plain and _plan_append(facts(tail), facts(new), self._sealed)
        if plan and not ((old_at := tail.data_ptr()) | (new_at := new.data_ptr())) % 16:
            longer, out = plan[0](), plan[1]()
            self._prepared().decode(out)
            plan[2]((old_at, new_at, longer.data_ptr(), out.data_ptr()))
            self.tail = longer
            return out  # type: ignore[no-any-return]
        if new.dtype is not tail.dtype or new.shape[:2] != tail.shape[:2] or new.shape[3:] != tail.shape[3:]:
            raise ValueError(
                f"the cache has {tail.dtype} states of shape {(*tail.shape[:2], len(self), tail.shape[3])}, "
                f"which {new.dtype} states of shape {tuple(new.shape)} cannot continue"
            )
        tail = torch.cat([tail, new], 2)
        self.tail = tail.detach() if tail.requires_grad else tail
        return self._before(tail)

    def whole(self) -> torch.Tensor:
        return self._before(self.tail) if self._sealed else self.tail.clone()

    def prefetch(self) -> None:
        if self._sealed and self._store is not None:
            self._prepared().prefetch(self._store._side(self.tail.device, True, 0))

    def seal(self) -> None:
        """Compresses the older tokens of a long tail. If that fails, nothing has changed."""
        tail = self.tail
        count = (tail.shape[2] - KEPT) // GRAIN * GRAIN
        if self.is_due and tail.numel():
            parts = [
                part.transpose(0, 1) for row in tail[:, :, :count] for part in row.split(self._longest, 1)
            ]
            new, each = [self._keep(c) for c in compress_batch(parts, self._level)], len(parts) // len(tail)
            self._set([row + new[k * each : (k + 1) * each] for k, row in enumerate(self._rows)])
            self.tail = tail[:, :, count:].clone()

    def keep_last(self, count: int) -> None:
        """Drops earlier tokens, as far as that needs no segment to be opened."""
        if count <= self.tail.shape[2]:
            self._set([[] for _ in self._rows])
            spare, self.tail = self.tail.shape[2] - count, self.tail[:, :, self.tail.shape[2] - count :]
            self.tail = self.tail.clone() if spare > KEPT else self.tail
        while self._sealed and len(self) - self._rows[0][0].tokens >= count:
            self._set([row[1:] for row in self._rows])

    def keep_first(self, count: int) -> None:
        if count < self._sealed:
            starts = [0, *accumulate(segment.tokens for segment in self._rows[0])]
            whole = sum(start <= count for start in starts) - 1
            opened = self.tail.new_empty(
                (*self.tail.shape[:2], self._rows[0][whole].tokens, self.tail.shape[3])
            )
            Decoder([row[whole : whole + 1] for row in self._rows], self.tail[:, :, :0], self._level).decode(
                opened
            )
            self._set([row[:whole] for row in self._rows])
            self.tail = opened
        self.tail = self.tail[:, :, : count - self._sealed]

    def select(self, rows: list[int], index: torch.Tensor) -> None:
        """`index` has the `rows` too."""
        self._set([self._rows[row] for row in rows])
        self.tail = self.tail.index_select(0, index.to(self.tail.device))

    def _set(self, rows: list[list[Segment]]) -> None:
        if rows != self._rows:
            self._rows, self._decoder = rows, None
            self._sealed = sum(segment.tokens for row in rows[:1] for segment in row)

    def _keep(self, compressed: Compressed) -> Segment:
        held: Compressed | Lease = compressed
        if self._store is not None:
            held = self._store._arena.take(compressed.nbytes)
            held.write(torch.cat(compressed._parts[3:]))
        return Segment(compressed.shape[0], held, compressed.nbytes)

    def _prepared(self) -> Decoder:
        if self._decoder is None:
            self._decoder = Decoder(
                self._rows, self.tail.new_empty((0, self.tail.shape[1], 0, self.tail.shape[3])), self._level
            )
        return self._decoder

    def _before(self, tail: torch.Tensor) -> torch.Tensor:
        """The segments' tokens and then the tail's."""
        if not self._sealed:
            return tail
        rows, heads, count, channels = tail.shape
        out = empty((rows, heads, self._sealed + count, channels), tail.dtype, tail.device)
        self._prepared().decode(out)
        out.narrow(2, self._sealed, count).copy_(tail)
        return out
