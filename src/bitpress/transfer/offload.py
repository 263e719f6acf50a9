"""Parks tensors in host memory, in compressed form.

Chunks take turns on two side streams for each direction, so that one is coded while the other is on the link.
Copy engines move all that can be foreseen: they are faster than a kernel, and hold up none of the model's.
"""

import threading
import weakref
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from bitpress._core import backend, launch
from bitpress._core.checks import Device, usable_device
from bitpress._core.graphs import outside_graphs, refuse_capture
from bitpress._core.lazy import load
from bitpress._core.memory import empty
from bitpress._core.units import MIB, parse_bytes
from bitpress.lossless import backends
from bitpress.lossless.buffers import read_size
from bitpress.lossless.jobs import make_job, plan_for, plan_output
from bitpress.lossless.levels import find_level
from bitpress.lossless.pages import Index, Values, check_like, mark_written, part, readable
from bitpress.transfer.arena import Arena, Lease, Reading, rounded
from bitpress.transfer.chunks import cut

_CHUNK = 32 * MIB
_SMALL = 2 * MIB  # up to which a change of streams takes longer than the link
_SHIPPERS = 8  # programs that copy what only the GPU knows the size of


class Parked:
    """A tensor in a `HostStore`. Its memory is the store's again once this is dropped or freed."""

    def __init__(self, x: Values, level: str, chunks: list[tuple[Index, Lease]]) -> None:
        self.shape, self.dtype, self.device, self.level = x.shape, x.dtype, x.device, level
        self._chunks: list[tuple[Index, Lease]] | None = chunks

    @property
    def nbytes(self) -> int:
        """The compressed size. Waits until the tensor has arrived."""
        return sum(lease.size() for _, lease in self._held())

    def is_completed(self) -> bool:
        """Whether the tensor has arrived in host memory."""
        return all(lease.is_written() for _, lease in self._held())

    def free(self) -> None:
        self._chunks = None

    def __repr__(self) -> str:
        return f"Parked(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __deepcopy__(self, _: object) -> Self:
        return copy(self)

    def _held(self) -> list[tuple[Index, Lease]]:
        if self._chunks is None:
            raise ValueError("this parked tensor has been freed")
        return self._chunks


class Prefetch(NamedTuple):
    """A tensor on its way back."""

    out: Any
    events: list[torch.cuda.Event]

    def is_completed(self) -> bool:
        return all(event.query() for event in self.events)

    def wait(self) -> torch.Tensor:
        """The tensor, ready in the order of the current stream. The host does not wait."""
        for event in self.events:
            torch.cuda.current_stream(self.out.device).wait_event(event)
        return self.out  # type: ignore[no-any-return]


def on_stream(stream: torch.cuda.Stream | None) -> AbstractContextManager[Any]:
    return nullcontext() if stream is None else torch.cuda.stream(stream)


def _ship(staged: torch.Tensor, guess: int, lease: Lease) -> None:
    """Copies a stream whose size the host does not know: `guess` bytes, and then any that are left."""
    known = guess - guess % 16 if backend.uses_triton(staged.device) else read_size(staged)
    for offset, memory in lease.parts():
        if (sure := min(max(known - offset, 0), len(memory))) > 0:
            memory[:sure].copy_(staged[offset : offset + sure], non_blocking=True)
        if sure < len(memory) and backend.uses_triton(staged.device):
            job = staged.data_ptr(), memory.data_ptr() + sure, offset + sure, offset + len(memory)
            kernel = load("bitpress.transfer.kernels").SHIP
            launch.launch(staged.device.index, (kernel,), (_SHIPPERS,), (job,), ())


def _learn(shares: dict[torch.dtype, float], dtype: torch.dtype, most: int, size: int) -> None:
    shares[dtype] = size / most


class HostStore:
    """Pinned host memory of up to `limit` bytes, or text such as "8GiB", that holds compressed tensors.

    `staging` is the most GPU memory that holds chunks on their way to the host. Safe from several threads.
    """

    def __init__(self, limit: int | str, level: str = "dense", staging: int | str = "512MiB") -> None:
        self.limit, self.level = parse_bytes(limit, "limit"), find_level(level).name
        self._staging, self._arena = parse_bytes(staging, "staging"), Arena(self.limit)
        self._sides: dict[tuple[torch.device, bool], list[torch.cuda.Stream]] = {}
        self._staged: deque[tuple[int, torch.cuda.Event]] = deque()  # bytes, and when they have left
        self._shares: dict[torch.dtype, float] = {}  # of the worst case, that the last chunk took
        self._lock = threading.Lock()
        weakref.finalize(self, self._arena.finish).atexit = False

    @property
    def used(self) -> int:
        """The bytes that it holds. Waits for the transfers under way."""
        self._arena.tidy(wait=True)
        return self._arena.used

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> str:
        raise TypeError("a HostStore cannot be pickled; a CompressedCache has save() and load()")

    @outside_graphs
    def offload(self, x: Values) -> Parked:
        """Compresses a tensor or `Pages` on the current stream, and sends it to the host on another.

        `x` may be changed or dropped as soon as this returns. It waits only while more than `staging` bytes
        are under way, or the store is nearly full. Raises `HostFullError` if the compressed size is too much.
        """
        x = readable(x, "x")
        refuse_capture(x, "offload()", "call it outside the capture")
        chunks: list[tuple[Index, Lease]] = []
        try:
            for number, (index, _) in enumerate(cut(x.shape, x.dtype, _CHUNK)):
                side = self._side(x.device, False, number) if x.nbytes > _SMALL else None
                chunks.append((index, self._offload(part(x, index), side)))
        except BaseException:
            chunks.clear()  # or the traceback would keep their memory
            raise
        self._arena.tidy()  # while the link is busy
        return Parked(x, self.level, chunks)

    @outside_graphs
    def reload(
        self, parked: Parked, out: Values | None = None, *, device: Device | None = None
    ) -> torch.Tensor:
        """The tensor's exact bits, ready in the order of the current stream. `parked` stays as it is.

        The result is `out`, which may be strided or be `Pages`, or is new, on `device` or its own.
        """
        return self._bring(parked, out, device, False).wait()

    @outside_graphs
    def prefetch(
        self, parked: Parked, out: Values | None = None, *, device: Device | None = None
    ) -> Prefetch:
        """Starts a `reload` beside the current stream's later work. Leave `out` alone until `wait`."""
        return self._bring(parked, out, device, True)

    def _bring(self, parked: Parked, out: Values | None, device: Device | None, beside: bool) -> Prefetch:
        if not isinstance(parked, Parked):
            raise TypeError(f"parked must be what offload() returned, got {type(parked).__name__}")
        chunks, wanted = parked._held(), None if device is None else usable_device(device)
        if out is None:
            out = empty(parked.shape, parked.dtype, wanted or parked.device)
        check_like(out, parked.dtype, parked.shape, wanted)
        plan_output(out, parked.level, "out")
        refuse_capture(out, "reload()", "call it outside the capture")
        overlaps = beside or len(chunks) > 1
        sides = [self._side(out.device, True, n) if overlaps else None for n in range(min(len(chunks), 2))]
        for side in filter(None, sides):
            side.wait_stream(torch.cuda.current_stream(out.device))
        for number, (index, lease) in enumerate(chunks):
            with on_stream(sides[number % 2]):
                staged = empty(rounded(lease.size()), torch.uint8, out.device)
                Reading([lease]).copy_to(staged)
                piece = part(out, index)
                backends.decoder(make_job(plan_for(piece, parked.level), piece, staged))()
                del staged
        for side in filter(None, sides):
            out.record_stream(side)
        mark_written(out)
        return Prefetch(out, [side.record_event() for side in filter(None, sides)])

    def _side(self, device: torch.device, back: bool, number: int) -> torch.cuda.Stream | None:
        if device.type != "cuda":
            return None
        if (device, back) not in self._sides:
            self._sides[device, back] = [torch.cuda.Stream(device, priority=-1) for _ in range(2)]
        return self._sides[device, back][number % 2]

    def _offload(self, x: Values, side: torch.cuda.Stream | None) -> Lease:
        plan = plan_for(x, self.level)
        layout, most = plan.layout, rounded(plan.layout.fixed + plan.layout.spare)
        with self._lock:
            while self._staged and (
                self._staged[0][1].query() or sum(size for size, _ in self._staged) + most > self._staging
            ):
                self._staged.popleft()[1].synchronize()
            staged = empty(rounded(layout.bound), torch.uint8, x.device)
            backends.encoder(make_job(plan, x, staged))()
            # Room for the worst case is taken, and the rest returned, so that nothing waits for the size.
            lease = self._arena.take(most if self._arena.has_room(most) else rounded(read_size(staged)))
            if side is not None:
                side.wait_stream(torch.cuda.current_stream(x.device))
                staged.record_stream(side)
            guess = max(layout.fixed, int(self._shares.get(x.dtype, 0) * most))
            with on_stream(side):
                _ship(staged, 0 if x.is_cuda and side is None else guess, lease)
                lease.end_writing(x.device, partial(_learn, self._shares, x.dtype, most))
            if side is not None and lease._written is not None:
                self._staged.append((most, lease._written))
        return lease
