"""Carries frames over a process group, a round at a time. In a round, each sender has one frame."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import Any, cast

import torch
import torch.distributed as dist

from bitpress._core.checks import usable_device
from bitpress._core.errors import CorruptDataError
from bitpress._core.memory import CPU, empty
from bitpress.transfer.frames import seal
from bitpress.transfer.messages import Reader, Writer

# Added to the caller's tag, so that the caller's own messages never land in a frame.
TAGS = 0x42500000
MOST_TAG = 1 << 20

_PATIENCE = 0.9  # of the group's timeout, at which NCCL's watchdog would end the process

Round = tuple[Any, Sequence[torch.Tensor]]  # torch's work, and the frames that it brings
Start = Callable[[Any, list[int]], Round]  # takes any frame to send, and the sizes of those to come


class Link:
    """A group as its frames see it: on the GPU if it has NCCL, and else on the CPU."""

    def __init__(self, group: dist.ProcessGroup | None, data: torch.device = CPU) -> None:
        """`data` is where the tensors are, or are to be."""
        if not dist.is_initialized():
            raise RuntimeError("call torch.distributed.init_process_group() before a transfer")
        if dist.get_rank(group) < 0:
            raise ValueError("this process is no member of the group")
        self.group: Any = group or dist.group.WORLD
        self.ranks, self.rank = dist.get_process_group_ranks(self.group), dist.get_rank()
        backends = dist.get_backend_config(self.group)
        if "cuda:nccl" not in backends and "cpu:gloo" not in backends:
            raise ValueError(f"the group's back end must be gloo or nccl, got {backends!r}")
        self.device = CPU
        if "cuda:nccl" in backends:
            self.device = cast(Any, self.group).bound_device_id or usable_device(
                "cuda" if data == CPU else data
            )
        self._backend = cast(Any, self.group)._get_backend(self.device)
        self._timeout = self._backend.options._timeout

    def check_rank(self, rank: int, name: str, may_be_own: bool = False) -> None:
        if type(rank) is not int or rank not in self.ranks or (rank == self.rank and not may_be_own):
            other = "" if may_be_own else f" other than {self.rank}"
            raise ValueError(f"{name} must be one of the group's ranks {self.ranks}{other}, got {rank!r}")

    def between_two(self, peer: int, tag: int) -> Start:
        def start(frame: Any, sizes: list[int]) -> Round:
            if not sizes:
                return dist.isend(frame, peer, self.group, TAGS + tag), ()
            frame = empty(sizes[0], torch.uint8, self.device)
            return dist.irecv(frame, peer, self.group, TAGS + tag), [frame]

        return start

    def from_one(self, source: int) -> Start:
        self.check_rank(source, "src", may_be_own=True)

        def start(frame: Any, sizes: list[int]) -> Round:
            coming = [empty(size, torch.uint8, self.device) for size in sizes]
            return dist.broadcast(coming[0] if coming else frame, source, self.group, async_op=True), coming

        return start

    def among_all(self, frame: Any, sizes: list[int]) -> Round:
        """Frames are padded to the round's longest."""
        *coming, own = empty((len(sizes) + 1, max(sizes)), torch.uint8, self.device)
        length = 0 if frame is None else len(frame)
        own[length:].zero_()
        if length:
            own[:length].copy_(frame)
        work = dist.all_gather(coming, own, self.group, async_op=True)
        return work, [memory[:size] for memory, size in zip(coming, sizes, strict=True)]

    def exchange(
        self, start: Start, writer: Writer | None, readers: Mapping[int, Reader], is_new: bool
    ) -> None:
        """Sends the writer's message, and gives each reader that of its rank."""
        frames: Iterator[torch.Tensor] = iter(()) if writer is None else seal(writer.frames(), self.device)
        rounds: deque[tuple[Any, Sequence[torch.Tensor], float]] = deque()
        started, rank, ready = 0, self.rank, deque(islice(frames, 1))

        def keep_under_way(count: int) -> None:
            nonlocal started
            while len(rounds) < count:
                frame, sizes = (
                    ready.popleft() if ready else None,
                    [reader.size_of(started) for reader in readers.values()],
                )
                if frame is None and not any(sizes):
                    return
                connects = is_new and not started and self.device != CPU
                begin = partial(start, frame, sizes)
                rounds.append((*(self._connect(begin) if connects else begin()), time.monotonic()))
                started += 1
                ready.extend(islice(frames, 1))

        try:
            keep_under_way(1)
            while rounds:
                work, came, begun = rounds.popleft()
                self._wait(work, begun)
                opened = []
                for (rank, reader), frame in zip(readers.items(), came, strict=True):
                    opened += [(rank, frame, reader.open(frame))] if len(frame) else []
                keep_under_way(2)
                for rank, frame, places in opened:
                    readers[rank].take(frame, places)
            for rank in readers:
                readers[rank].finish()
        except CorruptDataError as error:
            raise CorruptDataError(f"the message from rank {rank} is damaged: {error}") from None

    def _connect(self, begin: Callable[[], Round]) -> Round:
        """NCCL connects in its first call, and would wait for a dead peer for ever."""
        stream, started = torch.cuda.current_stream(self.device), Future[Round]()

        def attempt() -> None:
            try:
                torch.cuda.set_stream(stream)
                started.set_result(begin())
            except BaseException as error:
                started.set_exception(error)

        threading.Thread(target=attempt, name="bitpress-connect", daemon=True).start()
        try:
            return started.result(self._timeout.total_seconds())
        except TimeoutError:
            raise dist.DistBackendError(f"a peer did not connect within {self._timeout}") from None

    def _wait(self, work: Any, begun: float) -> None:
        if self.device == CPU:
            work.wait(self._timeout)
            return
        # NCCL's own wait holds up the stream, and not the host.
        while not work.is_completed():
            waited = time.monotonic() - begun
            if waited > _PATIENCE * self._timeout.total_seconds():
                self._backend.abort()
                raise dist.DistBackendError(
                    f"no answer from a peer in {waited:.0f} s, so the group was aborted"
                )
            time.sleep(0 if waited < 0.005 else min(waited / 200, 0.01))
        work.wait()
