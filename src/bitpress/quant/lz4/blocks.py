"""Checks the arguments that describe LZ4 blocks, and holds them as tables."""

import ctypes
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from bitpress._core.checks import float_kind, resolved
from bitpress._core.errors import CorruptDataError
from bitpress._core.lazy import load
from bitpress._core.memory import Bytes
from bitpress._core.threads import spread
from bitpress.quant.format import MAX_LENGTH
from bitpress.quant.lz4 import job

CPU_KERNELS = "bitpress.quant.lz4.cpu"
MAX_BLOCK_BYTES = 1 << 28  # decoded
_ALIGNMENT = 16  # of blocks on a GPU
_THREAD_BYTES = 1 << 17

Table = NDArray[np.int64]


class Scaling(NamedTuple):
    bits: int
    group: int  # 0 for a scale a block
    scales: torch.Tensor
    zero_points: torch.Tensor | int

    def to(self, device: torch.device) -> "Scaling":
        zeros = self.zero_points
        return self._replace(
            scales=self.scales.to(device), zero_points=zeros if isinstance(zeros, int) else zeros.to(device)
        )


class Blocks:
    """A caller's blocks where they lie in host memory. The table's offsets are addresses."""

    def __init__(self, blocks: Sequence[Any], counts: Any, bits: int) -> None:
        if bits not in (4, 8):
            raise ValueError(f"bits must be 4 or 8, got {bits!r}")
        if isinstance(blocks, bytes | bytearray | memoryview):
            raise TypeError("blocks must be a sequence of LZ4 blocks, got a single one")
        self.bits = bits
        self.views = [block if type(block) is bytes else _as_array(block) for block in blocks]
        numbers = _integers(counts, "counts").cpu().numpy()
        if len(numbers) != len(self.views):
            raise ValueError(f"there are {len(self.views)} blocks but {len(numbers)} counts")
        if ((numbers < 0) | (numbers > MAX_BLOCK_BYTES * 8 // bits)).any():
            raise ValueError(f"counts must be from 0 to {MAX_BLOCK_BYTES * 8 // bits:,}")
        self.table = table = np.empty((len(numbers), job.FIELDS), np.int64)
        table[:, job.OFFSET] = _addresses(self.views)
        table[:, job.LENGTH] = lengths = np.fromiter(map(len, self.views), np.int64)
        table[:, job.COUNT], table[:, job.FIRST] = numbers, numbers.cumsum() - numbers
        sizes = (numbers * bits + 7) // 8
        self.count, self.largest = int(numbers.sum()), int(sizes.max(initial=0))
        # Before any memory is asked for. A GPU relies on the upper bound.
        impossible = (lengths == 0) | (lengths > sizes + sizes // 255 + job.SLACK) | (sizes > 255 * lengths)
        if impossible.any():
            self.refuse(int(impossible.argmax()))

    def spread(self, work: Any, first: int = 0, stop: int | None = None, owners: object = None) -> list[Any]:
        """Calls `work(first, stop)` on threads."""
        stop = len(self.table) if stop is None else stop
        grain = _THREAD_BYTES * len(self.table) // max(self.count * self.bits // 8, 1) + 1
        return spread(lambda a, b: work(first + a, first + b), stop - first, grain, (self, owners))

    def check(self, stop: int | None = None) -> None:
        raise_first(self.spread(partial(load(CPU_KERNELS).check, 0, self.table, self.bits), 0, stop))

    def refuse(self, block: int) -> NoReturn:
        self.check(block + 1)
        raise CorruptDataError(f"LZ4 block {block} is malformed")

    def offsets(self) -> Table:
        """Where each block lies once they are put together, and then their end."""
        padded = self.table[:, job.LENGTH] + -self.table[:, job.LENGTH] % _ALIGNMENT
        return np.concatenate([[0], padded.cumsum()], dtype=np.int64)

    def gather(self, offsets: Table, first: int, stop: int, target: torch.Tensor) -> None:
        """Copies blocks to the start of `target`, as far apart as `offsets` are."""
        start = target.data_ptr() - int(offsets[first])
        self.spread(partial(load(CPU_KERNELS).gather, self.table, offsets, start), first, stop, target)


def raise_first(found: Sequence[tuple[int, int]]) -> None:
    for block, cause in found:
        if cause:
            raise CorruptDataError(f"LZ4 block {block} is malformed: {load(CPU_KERNELS).CAUSES[cause]}")


def checked_scaling(blocks: Blocks, scales: Any, zero_points: Any, group_size: int | None) -> Scaling:
    if group_size is not None and not 0 < operator.index(group_size) <= MAX_LENGTH:
        raise ValueError(f"group_size must be None or from 1 to {MAX_LENGTH:,}, got {group_size}")
    group = operator.index(group_size or 0)
    wanted, each = (-(-blocks.count // group), "groups") if group else (len(blocks.table), "blocks")
    if not isinstance(scales, torch.Tensor):
        scales = torch.tensor(np.asarray(scales), device="cpu")
        scales = scales if scales.dtype == torch.float16 else scales.float()
    scales = resolved(scales, "scales").detach().reshape(-1).contiguous()
    float_kind(scales.dtype, "scales")
    if len(scales) != wanted:
        raise ValueError(f"there are {wanted} {each} but {len(scales)} scales")
    zeros = _integers(0 if zero_points is None else zero_points, "zero_points")
    if ((zeros < -128) | (zeros > 255)).any():
        raise ValueError("zero_points must be from -128 to 255")
    if np.ndim(zero_points) == 0:
        return Scaling(blocks.bits, group, scales, int(zeros))
    if len(zeros) != wanted:
        raise ValueError(f"there are {wanted} {each} but {len(zeros)} zero points")
    return Scaling(blocks.bits, group, scales, zeros.to(torch.int16))


def _integers(x: Any, name: str) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        x = np.asarray(x)
        if x.size and (x.dtype.kind not in "biu" or x.max() >= 1 << 63):
            raise TypeError(f"{name} must be integers that fit int64, got {x.dtype}")
        x = torch.tensor(x.astype(np.int64), device="cpu")
    x = resolved(x, name)
    if x.numel() and (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"{name} must be integers, got {x.dtype}")
    return torch.reshape(x, (-1,)).long()


def _addresses(views: Sequence[bytes | Bytes]) -> Table:
    # ctypes takes the address of a `bytes` without making an array of it.
    pointers: Any = (ctypes.c_char_p * len(views))()
    pointers[:] = [view if isinstance(view, bytes) else view.ctypes.data for view in views]
    return np.frombuffer(pointers, np.int64)


def _as_array(block: Any) -> Bytes:
    if isinstance(block, torch.Tensor):
        if block.dtype != torch.uint8:
            raise TypeError(f"a block must be bytes or a uint8 tensor, got a {block.dtype} tensor")
        block = block.cpu().contiguous().numpy()
    return np.frombuffer(block, np.uint8)
