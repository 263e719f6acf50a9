"""The frames in which a message crosses a link. docs/format.md specifies them.

A receiver must know a frame's size to ask for it, so each frame announces the two after it. Two frames are
then always under way, and the link does not rest while one is coded.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, count, islice
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from bitpress._core import backend, launch
from bitpress._core.errors import CorruptDataError
from bitpress._core.lazy import load
from bitpress._core.memory import CPU
from bitpress._core.units import MIB
from bitpress.lossless.stream import LINE, VERSION

MAGIC = int.from_bytes(b"\x89BPW" + bytes([VERSION]), "little")
OPENING = 8 * LINE  # bytes of frame 0
MOST_PARTS, MOST_BYTES = 506, 128 * MIB
_FIELDS = 6  # checksum, magic, number, the next two frames' sizes, parts; then each part's size


class Frame(NamedTuple):
    memory: torch.Tensor  # room for the header, then the parts, each padded with zeros
    sizes: Sequence[int]


def padded(size: int) -> int:
    return size + -size % LINE


def header_bytes(parts: int) -> int:
    return padded(8 * (_FIELDS + parts))


def _add_checksum(frame: torch.Tensor, sign: int) -> None:
    """Both ends of a link keep their frames on the same kind of device, so each kind has its own checksum."""
    if backend.uses_triton(frame.device):
        kernels, job = load("bitpress.transfer.kernels"), (frame.data_ptr(), len(frame), sign)
        programs = -(-len(frame) // kernels.STEP.value)
        launch.launch(frame.device.index, (kernels.CHECKSUM,), (programs,), (job,), ())
    else:
        words = frame.numpy().view("<u8")
        words[0] = (int(words[0]) + sign * xxhash.xxh3_64_intdigest(words[1:].data)) % (1 << 64)


def _moved(memory: torch.Tensor, device: torch.device) -> torch.Tensor:
    if memory.is_cuda and device.type == "cpu":
        return torch.empty_like(memory, device=device, pin_memory=True).copy_(memory)
    return memory.to(device)


def seal(frames: Iterable[Frame], device: torch.device) -> Iterator[torch.Tensor]:
    """The frames with their headers, on the link's device. The first is the opening, if it fits."""
    first, opening = next(frames := iter(frames)), torch.zeros(OPENING, dtype=torch.uint8, device=CPU)
    if len(first.memory) <= OPENING:
        opening[: len(first.memory)] = first.memory
        coming = chain([Frame(opening, first.sizes)], frames)
    else:
        coming = chain([Frame(opening, ()), first], frames)
    ahead = deque(islice(coming, 2))
    for number in count():
        ahead.extend(islice(coming, 1))
        if not ahead:
            return
        memory, sizes = ahead.popleft()
        later = [*(len(frame.memory) for frame in ahead), 0, 0][:2]
        header = np.zeros(header_bytes(len(sizes)) // 8, "<i8")
        header[1 : _FIELDS + len(sizes)] = MAGIC, number, *later, len(sizes), *sizes
        memory = _moved(memory, device)
        memory[: header.nbytes].copy_(torch.from_numpy(header.view(np.uint8)), non_blocking=True)
        _add_checksum(memory, 1)
        yield memory


def open_frame(frame: torch.Tensor, number: int) -> tuple[list[int], list[slice]]:
    """The sizes of the next two frames, and where the parts lie. Waits for the device."""
    _add_checksum(frame, -1)
    words = frame[: header_bytes(MOST_PARTS)].view(torch.int64).tolist()
    error, magic, own_number, *later, parts = words[:_FIELDS]
    if magic != MAGIC:
        newer = magic & 0xFFFFFFFF == MAGIC & 0xFFFFFFFF
        raise CorruptDataError(
            "it is in another version of the format" if newer else "it is no bitpress message"
        )
    if error:
        raise CorruptDataError(f"the checksum of its frame {number} does not match")
    sizes = words[_FIELDS : _FIELDS + max(parts, 0)]
    starts = list(accumulate(map(padded, sizes), initial=header_bytes(parts)))
    if (
        (own_number, len(sizes)) != (number, parts)
        or (starts[-1] != len(frame) if number else starts[-1] > len(frame))
        or min(sizes, default=0) < 0
        or not all(0 <= size <= MOST_BYTES and size % LINE == 0 for size in later)
    ):
        raise CorruptDataError(f"the header of its frame {number} contradicts the frame")
    return later, [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
