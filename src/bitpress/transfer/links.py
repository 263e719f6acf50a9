"""Carries frames over a process group, a round at a time. In a round, each sender has one frame."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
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

Round = tuple[Any, Sequence[torch.Tensor]]  # torch's work, and the frames that it brings
Start = Callable[[Any, list[int]], Round]  # takes any frame to send, and the sizes of those to come


class Link:
    """A group as its frames see it: on the GPU if it has NCCL, and else on the CPU."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError("call torch.distributed.init_process_group() before a transfer")
        if dist.get_rank(group) < 0:
            raise ValueError("this process is no member of the group")
        self.group: Any = group or dist.group.WORLD
        self.ranks, self.rank = dist.get_process_group_ranks(self.group), dist.get_rank()
        backends = dist.get_backend_config(self.group)
        if "cuda:nccl" not in backends and "cpu:gloo" not in backends:
            raise ValueError(f"the group's back end must be gloo or nccl, got {backends!r}")
        self.device = usable_device("cuda") if "cuda:nccl" in backends else CPU
        self._backend = cast(Any, self.group)._get_backend(self.device)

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

    def exchange(self, start: Start, writer: Writer | None, readers: Mapping[int, Reader]) -> None:
        """Sends the writer's message, and gives each reader that of its rank."""
        frames: Iterator[torch.Tensor] = iter(()) if writer is None else seal(writer.frames(), self.device)
        rounds: deque[Round] = deque()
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
                rounds.append(start(frame, sizes))
                started += 1
                ready.extend(islice(frames, 1))

        try:
            keep_under_way(1)
            while rounds:
                work, came = rounds.popleft()
                self._wait(work)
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

    def _wait(self, work: Any) -> None:
        timeout = self._backend.options._timeout
        if self.device == CPU:
            work.wait(timeout)
            return
        # NCCL's own wait holds up the stream, not the host, and at the timeout its watchdog ends the process.
        begun, patience = time.monotonic(), 0.9 * timeout.total_seconds()
        while not work.is_completed():
            waited = time.monotonic() - begun
            if waited > patience:
                self._backend.abort()
                raise dist.DistBackendError(
                    f"no answer from the peer in {patience:g} s, so the group was aborted"
                )
            time.sleep(0 if waited < 0.005 else min(waited / 50, 0.01))
        work.wait()
