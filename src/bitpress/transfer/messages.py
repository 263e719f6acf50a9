"""Turns tensors into frames and back: their description, then their chunks, small ones several to a frame."""

import json
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch

from bitpress._core.errors import CorruptDataError
from bitpress._core.graphs import refuse_capture
from bitpress._core.memory import CPU, copy_bytes, empty
from bitpress._core.units import KIB, MIB
from bitpress.lossless import backends
from bitpress.lossless.buffers import check_holds, read_sizes
from bitpress.lossless.container import DTYPES
from bitpress.lossless.jobs import dtype_name, make_job, plan_for, plan_output
from bitpress.lossless.levels import LEVELS, find_level
from bitpress.lossless.pages import Index, Values, check_like, check_writable, mark_written, part, readable
from bitpress.transfer import frames
from bitpress.transfer.chunks import cut
from bitpress.transfer.frames import Frame, header_bytes, padded

Payload = Values | Sequence[Values]

# The least and the most bytes of a chunk, by the device that encodes. Between them a message has _SHARES
# chunks, since the link waits while the first few are encoded.
CHUNKS, _SHARES = {"cpu": (256 * KIB, 2 * MIB), "cuda": (8 * MIB, 64 * MIB)}, 32
_LEAST_CHUNK, _MOST_TENSORS, _MOST_DIMENSIONS = KIB, 1 << 18, 256


class Description(NamedTuple):
    level: str
    chunk: int
    is_list: bool
    tensors: list[tuple[torch.dtype, torch.Size]]

    def groups(self) -> Iterator[list[tuple[int, Index]]]:
        """For each frame, the tensor and the index of each of its chunks."""
        group: list[tuple[int, Index]] = []
        room = self.chunk
        for number, (dtype, shape) in enumerate(self.tensors):
            for index, size in cut(shape, dtype, self.chunk):
                if size > room or len(group) == frames.MOST_PARTS:
                    yield group
                    group, room = [], self.chunk
                group.append((number, index))
                room -= size
        yield from [group] if group else []

    def to_frame(self) -> Frame:
        tensors = [(dtype_name(dtype), shape) for dtype, shape in self.tensors]
        text = json.dumps([*self[:3], tensors]).encode()
        memory = bytearray(header_bytes(1)) + text.ljust(padded(len(text)), b"\0")
        return Frame(torch.frombuffer(memory, dtype=torch.uint8), [len(text)])


def parse_description(text: bytes) -> Description:
    try:
        level, chunk, is_list, listed = json.loads(text)
        tensors = [(DTYPES[name.encode()], torch.Size(shape)) for name, shape in listed]
        sound = (
            level in LEVELS
            and type(chunk) is int
            and _LEAST_CHUNK <= chunk <= frames.MOST_BYTES
            and (is_list is True or (is_list is False and len(tensors) == 1))
            and len(tensors) <= _MOST_TENSORS
            and all(len(shape) <= _MOST_DIMENSIONS for _, shape in tensors)
            and all(
                min(shape, default=0) >= 0 and prod(filter(None, shape)) < 1 << 58 for _, shape in tensors
            )
        )
    except (ValueError, TypeError, KeyError, AttributeError, RuntimeError, OverflowError):
        sound = False
    if not sound:
        raise CorruptDataError("its description names no tensors that this torch and bitpress have")
    return Description(level, chunk, is_list, tensors)


def _listed(payload: Payload, name: str) -> tuple[bool, list[tuple[Any, str]]]:
    if not isinstance(payload, list | tuple):
        return False, [(payload, name)]
    if len(payload) > _MOST_TENSORS:
        raise ValueError(f"{name} has {len(payload)} tensors, but a message holds up to {_MOST_TENSORS}")
    return True, [(x, f"{name}[{i}]") for i, x in enumerate(payload)]


def _one_device(tensors: Sequence[Values], name: str, default: torch.device) -> torch.device:
    devices = {x.device for x in tensors} or {default}
    if len(devices) > 1:
        raise ValueError(f"the tensors of {name} must be on one device, got {sorted(map(str, devices))}")
    for x in tensors[:1]:
        refuse_capture(x, "a transfer", "call it outside the capture")
    return devices.pop()


class Writer:
    def __init__(self, payload: Payload, level: str) -> None:
        is_list, named = _listed(payload, "x")
        checked = [readable(x, name) for x, name in named]
        self.tensors = [x.detach() if isinstance(x, torch.Tensor) else x for x in checked]
        self.device = _one_device(self.tensors, "x", CPU)
        shapes = [(x.dtype, x.shape) for x in self.tensors]
        if any(len(shape) > _MOST_DIMENSIONS for _, shape in shapes):
            raise ValueError(f"a message holds tensors of up to {_MOST_DIMENSIONS} dimensions")
        least, most = CHUNKS[self.device.type]
        chunk = min(max(sum(x.nbytes for x in self.tensors) // _SHARES, least), most)
        self._description = Description(find_level(level).name, chunk, is_list, shapes)

    def frames(self) -> Iterator[Frame]:
        yield self._description.to_frame()
        for group in self._description.groups():
            yield self._encode([part(self.tensors[number], index) for number, index in group])

    def _encode(self, chunks: list[Values]) -> Frame:
        plans, header = [plan_for(x, self._description.level) for x in chunks], header_bytes(len(chunks))
        bounds = [padded(plan.layout.bound) for plan in plans]
        memory = empty(header + sum(bounds), torch.uint8, self.device)
        rooms = memory[header:].split(bounds)
        backends.encode_all(list(map(make_job, plans, chunks, rooms)))
        sizes = read_sizes(rooms)
        starts = list(accumulate(map(padded, sizes), initial=header))
        if len(chunks) == 1:
            memory[header + sizes[0] : starts[1]].zero_()
            return Frame(memory[: starts[1]], sizes)
        packed = memory.new_zeros(starts[-1])
        targets = [packed[start : start + size] for start, size in zip(starts, sizes, strict=False)]
        sources = [room[:size] for room, size in zip(rooms, sizes, strict=True)]
        torch._foreach_copy_(targets, sources) if packed.is_cuda else list(map(copy_bytes, targets, sources))
        return Frame(packed, sizes)


class Reader:
    """Takes a message's frames in order. It takes even those that it has no room for, to keep in step."""

    def __init__(self, out: Payload | None, device: torch.device) -> None:
        self.out, self.tensors = out, list[Values]()
        if out is not None:
            for x, name in _listed(out, "out")[1]:
                check_writable(x, name)
                plan_output(x, "fast", name)
                self.tensors.append(x.detach() if isinstance(x, torch.Tensor) else x)
        self.device = _one_device(self.tensors, "out", device)
        self._sizes, self._opened = [frames.OPENING], 0
        self._description: Description | None = None
        self._groups: Iterator[list[tuple[int, Index]]] = iter(())
        self._refusal: Exception | None = None

    def size_of(self, number: int) -> int:
        """That of a frame that has been announced, or 0 past the end."""
        return self._sizes[number] if number < len(self._sizes) else 0

    def open(self, frame: torch.Tensor) -> list[slice]:
        number = self._opened
        later, places = frames.open_frame(frame, number)
        if (number and later[0] != self._sizes[-1]) or later[0] == 0 < later[1]:
            raise CorruptDataError(f"its frame {number} contradicts the one before")
        self._sizes[number + 1 :], self._opened = later, number + 1
        return places

    def take(self, frame: torch.Tensor, places: list[slice]) -> None:
        """Decodes the frame that was opened last."""
        if self._opened == 1 and not places:
            return
        if self._description is None:
            self._begin(parse_description(b"".join(frame[at].cpu().numpy().tobytes() for at in places)))
            return
        group = next(self._groups, [])
        if not group or len(group) != len(places):
            raise CorruptDataError("its frames contradict its description")
        if self._refusal is None:
            frame, jobs = frame.to(self.device, non_blocking=self.device.type == "cuda"), []
            for (number, index), at in zip(group, places, strict=True):
                plan = plan_for(chunk := part(self.tensors[number], index), self._description.level)
                check_holds(plan.layout.fixed, frame[at], "one of its chunks")
                jobs.append(make_job(plan, chunk, frame[at]))
            backends.decode_all(jobs)

    def finish(self) -> None:
        if self._description is None or next(self._groups, None):
            raise CorruptDataError("it ends before its last chunk")

    def result(self) -> Any:
        assert self._description is not None
        if self._refusal is not None:
            raise self._refusal
        if self.out is None:
            return self.tensors if self._description.is_list else self.tensors[0]
        for x in self.tensors:
            mark_written(x)
        return self.out

    def _begin(self, description: Description) -> None:
        self._description, self._groups = description, description.groups()
        if self.out is None:
            try:
                self.tensors = [empty(shape, dtype, self.device) for dtype, shape in description.tensors]
            except RuntimeError as error:  # the frames will show if a damaged description is to blame
                self._refusal = error.with_traceback(None)  # which would hold the tensors made so far
            return
        try:
            if len(self.tensors) != len(description.tensors):
                raise ValueError(f"out must have {len(description.tensors)} tensors, got {len(self.tensors)}")
            for x, (dtype, shape) in zip(self.tensors, description.tensors, strict=True):
                check_like(x, dtype, shape)
        except ValueError as error:
            self._refusal = ValueError(f"{error}; the message was dropped, and out is unchanged")
