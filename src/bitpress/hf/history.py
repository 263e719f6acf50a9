"""The keys and values of one attention layer: compressed segments, and then a plain tail."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import lru_cache
from itertools import accumulate, chain, islice
from math import gcd
from typing import Any, NamedTuple, Self

import torch

from bitpress._core import backend, launch
from bitpress._core.checks import Facts, facts
from bitpress._core.lazy import load
from bitpress._core.memory import allocator, empty, splitter
from bitpress.hf.segments import Decoder, Segment, plan_move
from bitpress.lossless.backends import Move
from bitpress.lossless.compressed import Compressed
from bitpress.lossless.ops import compress_batch
from bitpress.transfer.arena import Lease
from bitpress.transfer.offload import HostStore

GRAIN = 256  # segments have a multiple of so many tokens
LONGEST = 4096  # which bounds what a crop has to open again
KEPT = 32  # tokens that stay in the tail, for drafts that may be rejected
_TOGETHER = 64 << 20  # bytes of tails that are compressed at once


class _Step(NamedTuple):
    new_tail: Callable[[], torch.Tensor]
    new_result: Callable[[], torch.Tensor]
    move: Move  # of the segments into the result
    append: launch.Start  # fills the tail, and the end of the result
    split: Callable[[torch.Tensor], tuple[torch.Tensor, ...]]  # the result into its parts


# All layers of a step ask for the same plan. It is kept, since a model's step is bound by the host.
@lru_cache(64)
def _plan_step(old: Facts, first: Facts, second: Facts, parts: int, sealed: int, level: str) -> _Step | None:
    """None unless the kernel can append the new tokens."""
    _check_continues(old, first, second, parts)
    (device, dtype, (rows, heads, kept, channels), _), given = old, (old, first, second)
    steps = tuple(stride * dtype.itemsize for *_, strides in given for stride in strides[:3])
    tokens, width = kept + first[2][2], channels * dtype.itemsize
    in_units = gcd(width, *steps) % 16 == 0 and all(strides[3] == 1 for *_, strides in given)
    if not (sealed and backend.uses_triton(device) and in_units and tokens * width < 1 << 34):
        return None
    kernels, sizes = load("bitpress.hf.kernels"), (rows // parts, heads, width // 16, kept, tokens, sealed)
    programs = rows * heads * -(-tokens * width // (16 * kernels.RUN.value))
    start = launch.bind(device.index, (kernels.APPEND,), (programs,), (sizes, steps), ())
    shape = rows, heads, sealed + tokens, channels
    tail, out = allocator((rows, heads, tokens, channels), dtype, device), allocator(shape, dtype, device)
    return _Step(tail, out, plan_move(level, dtype, shape), start, splitter(shape, parts))


def _check_continues(old: Facts, first: Facts, second: Facts, parts: int) -> None:
    device, dtype, (rows, heads, _, channels), _ = old
    wanted = rows // parts, heads, *first[2][2:3], channels
    for own_device, own_dtype, shape, _ in (first, second):
        if (own_device, own_dtype, shape) != (device, dtype, wanted):
            raise ValueError(
                f"{own_dtype} states of shape {tuple(shape)} on {own_device} cannot continue the cache, "
                f"which needs {dtype} states of shape {wanted} on {device}"
            )


class History:
    """Holds tensors of (sequences, heads, tokens, channels) that grow at their end and may shrink at both.

    They are one, or two of the same shape. Those are one of twice the rows, to halve the host's work.
    """

    def __init__(
        self, like: Sequence[torch.Tensor], level: str, store: HostStore | None, longest: int = LONGEST
    ) -> None:
        if like[0].dim() != 4:
            raise ValueError(f"keys and values must have four dimensions, got shape {tuple(like[0].shape)}")
        self._level, self._store, self._longest, self.parts = level, store, longest, len(like)
        batch, heads, _, channels = like[0].shape
        self.tail = like[0].new_empty((self.parts * batch, heads, 0, channels))
        self._rows: list[list[Segment]] = [[] for _ in range(len(self.tail))]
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
    def batch(self) -> int:
        return len(self.tail) // self.parts

    def extend(self, *new: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Adds tokens to each part, and returns all of each."""
        old, first, second = self.tail, new[0], new[-1]
        step = _plan_step(facts(old), facts(first), facts(second), self.parts, self._sealed, self._level)
        if (
            step
            and type(first) is type(second) is torch.Tensor
            and not (first.requires_grad or second.requires_grad)
        ):
            given = old.data_ptr(), first.data_ptr(), second.data_ptr()
            if not (given[0] | given[1] | given[2]) % 16:
                tail, out = step.new_tail(), step.new_result()
                (self._decoder or self._prepared()).decode(out, step.move)
                step.append((*given, tail.data_ptr(), out.data_ptr()))
                self.tail = tail
                return step.split(out)
        rows, heads, kept, channels = old.shape
        tail = old.new_empty((rows, heads, kept + first.shape[2], channels))
        tail[:, :, :kept] = old
        for number, x in enumerate(new):
            tail[number * len(x) : (number + 1) * len(x), :, kept:] = x
        self.tail = tail.detach()
        return self._before(tail).chunk(self.parts)

    def whole(self) -> tuple[torch.Tensor, ...]:
        return (self._before(self.tail) if self._sealed else self.tail.clone()).chunk(self.parts)

    def prefetch(self) -> None:
        if self._sealed and self._store is not None:
            self._prepared().prefetch(self._store._side(self.tail.device, True, 0))

    def _due(self) -> list[torch.Tensor]:
        """The segments that the older tokens of a long tail will make, row by row."""
        count = (self.tail.shape[2] - KEPT) // GRAIN * GRAIN
        tokens = self.tail.narrow(2, 0, count).transpose(1, 2)
        return [part for row in tokens.unbind() for part in row.split(self._longest)]

    def _seal(self, compressed: Sequence[Compressed]) -> None:
        """If the store is full, nothing has changed."""
        new, each, before = [*map(self._keep, compressed)], len(compressed) // len(self.tail), self._sealed
        self._set([row + new[k * each : (k + 1) * each] for k, row in enumerate(self._rows)])
        self.tail = self.tail[:, :, self._sealed - before :].clone()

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
        batch, parts = self.batch, self.tail.unflatten(0, (self.parts, -1))
        self.tail = parts.index_select(1, index.to(self.tail.device)).flatten(0, 1)
        self._set([self._rows[part * batch + row] for part in range(self.parts) for row in rows])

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


def seal(histories: Iterable[History], level: str) -> None:
    """Compresses the older tokens of long tails. Small ones share a launch, and its wait for the GPU."""
    due = [history for history in histories if history.tail.shape[2] >= GRAIN + KEPT and history.tail.numel()]
    each = max(_TOGETHER // max((history.tail.nbytes for history in due), default=1), 1)
    for first in range(0, len(due), each):
        parts = {history: history._due() for history in due[first : first + each]}
        compressed = iter(compress_batch([*chain(*parts.values())], level))
        for history, own in parts.items():
            history._seal([*islice(compressed, len(own))])
