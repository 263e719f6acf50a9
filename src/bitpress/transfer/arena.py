"""Pinned host memory under a limit.

A lease is any free extents that add up to its size, so that scattered free memory serves as well as whole.
Memory is pinned in slabs as it is needed. Their sizes are powers of two, to which torch would round them.
"""

import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch

from bitpress._core.units import MIB, format_bytes
from bitpress.lossless.buffers import read_size

GRAIN = 256  # bytes
_SLAB = 64 * MIB
_APART = 2 * _SLAB  # slab n has the places from n * _APART on, so that no two touch

Extent = tuple[int, int]  # start and stop


class HostFullError(MemoryError):
    """A `HostStore` has no room for more. Nothing was stored, and what it holds is intact."""


def rounded(size: int) -> int:
    return size + -size % GRAIN


class Lease:
    """Host memory that goes back to its arena when this is dropped and the GPU is done with it."""

    def __init__(self, arena: "Arena", extents: list[Extent], size: int) -> None:
        self._arena, self._extents, self._size = arena, extents, size
        self._on_size: Callable[[int], None] | None = None  # until its size is known
        self._written: torch.cuda.Event | None = None
        self._reads: dict[torch.cuda.Stream, torch.cuda.Event] = {}

    def __del__(self) -> None:
        # No lock here: the collector may run while this thread holds it.
        self._arena.returned.append((self._extents, [*filter(None, [self._written]), *self._reads.values()]))

    def parts(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Each extent's offset in the lease, and its memory."""
        offset = 0
        for start, stop in self._extents:
            at, length = start % _APART, stop - start
            yield offset, self._arena.slabs[start // _APART][at : at + length]
            offset += length

    def end_writing(self, device: torch.device, on_size: Callable[[int], None] | None = None) -> None:
        """Follows the writes on the current stream. With `on_size`, it shrinks to the size in its head."""
        if device.type == "cuda":
            self._written = torch.cuda.current_stream(device).record_event()
        if on_size is not None:
            self._on_size = on_size
            self._arena.untrimmed.append(self)

    def write(self, data: torch.Tensor) -> None:
        for offset, memory in self.parts():
            some = data[offset : offset + len(memory)]
            memory[: len(some)].copy_(some, non_blocking=True)
        self.end_writing(data.device)

    def is_written(self) -> bool:
        return self._written is None or self._written.query()

    def size(self) -> int:
        """Waits until it is written."""
        if self._written is not None:
            self._written.synchronize()
        if self._on_size is not None:
            self._arena.tidy()
        return self._size

    def trim(self) -> list[Extent]:
        """Returns the extents that the stream does not reach."""
        self._size = read_size(next(self.parts())[1])
        left, kept, spare = rounded(self._size), [], []
        for start, stop in self._extents:
            edge = min(start + left, stop)
            kept += [(start, edge)] * (edge > start)
            spare += [(edge, stop)] * (edge < stop)
            left -= edge - start
        if self._on_size is not None:
            self._on_size(self._size)
        self._extents, self._on_size = kept, None
        return spare


class Reading:
    """Leases of a known size, which are copied one after another, each padded to GRAIN."""

    def __init__(self, leases: Sequence[Lease]) -> None:
        self._leases, self._unsure = leases, [lease._written for lease in leases if not lease.is_written()]
        self._sources = [memory for lease in leases for _, memory in lease.parts()]
        self._sizes = [len(memory) for memory in self._sources]
        self.size = sum(self._sizes)

    def copy_to(self, target: torch.Tensor) -> None:
        """On the current stream."""
        stream = torch.cuda.current_stream(target.device) if target.is_cuda else None
        self._unsure = [event for event in self._unsure if event is not None and not event.query()]
        for event in filter(None, self._unsure):
            event.wait(stream) if stream is not None else event.synchronize()
        torch._foreach_copy_(target.split(self._sizes), self._sources, non_blocking=True)
        if stream is not None:
            done = stream.record_event()
            for lease in self._leases:
                lease._reads[stream] = done


class Arena:
    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit - limit % GRAIN, 0
        self.slabs: list[torch.Tensor] = []
        self.lock = threading.Lock()
        self.untrimmed: deque[Lease] = deque()
        self.returned: deque[tuple[list[Extent], list[torch.cuda.Event]]] = deque()
        self._free: list[Extent] = []  # in order
        self._pinned = 0

    def tidy(self, wait: bool = False) -> None:
        """Takes back spare memory, as far as the GPU is done with it unless told to `wait`."""
        with self.lock:
            for _ in range(len(self.untrimmed)):
                lease = self.untrimmed.popleft()
                if wait and lease._written is not None:
                    lease._written.synchronize()
                if lease.is_written():
                    self._give_back(lease.trim())
                else:
                    self.untrimmed.append(lease)
                del lease
            for _ in range(len(self.returned)):
                extents, events = self.returned.popleft()
                for event in events * wait:
                    event.synchronize()
                if all(event.query() for event in events):
                    self._give_back(extents)
                else:
                    self.returned.append((extents, events))

    def finish(self) -> None:
        """Waits for the kernels that write to it, of which torch knows nothing when it frees the slabs."""
        for lease in list(self.untrimmed):
            if lease._written is not None:
                lease._written.synchronize()
        if not self.lock.locked():
            self.tidy()

    def has_room(self, size: int) -> bool:
        if self.used + rounded(size) > self._pinned:
            self.tidy()
        if self.used + rounded(size) > self.limit:
            self.tidy(wait=True)
        return self.used + rounded(size) <= self.limit

    def take(self, size: int) -> Lease:
        left, extents = rounded(size), []
        self.has_room(size)
        with self.lock:
            if self.used + left > self.limit:
                raise HostFullError(
                    f"the host store is full: {format_bytes(self.used)} of its limit of "
                    f"{format_bytes(self.limit)} are in use, and {format_bytes(size)} more are needed"
                )
            while self._pinned < self.used + left:
                self._grow()
            self.used += left
            whole = next((at for at, (start, stop) in enumerate(self._free) if stop - start >= left), None)
            first = last = whole or 0
            while left:
                start, stop = self._free[last]
                extents.append((start, edge := min(stop, start + left)))
                left, last = left - (edge - start), last + 1
                if not left:
                    self._free[first:last] = [(edge, stop)] * (edge < stop)
        return Lease(self, extents, size)

    def _grow(self) -> None:
        size = min(_SLAB, 1 << (self.limit - self._pinned).bit_length() - 1)
        with torch.inference_mode(False):
            slab = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=torch.cuda.is_available())
        self._free.append((len(self.slabs) * _APART, len(self.slabs) * _APART + size))
        self.slabs.append(slab)
        self._pinned += size

    def _give_back(self, extents: list[Extent]) -> None:
        for start, stop in extents:
            self.used -= stop - start
            low = high = bisect_left(self._free, (start, stop))
            if low and self._free[low - 1][1] == start:
                low -= 1
                start = self._free[low][0]
            if high < len(self._free) and self._free[high][0] == stop:
                stop = self._free[high][1]
                high += 1
            self._free[low:high] = [(start, stop)]
