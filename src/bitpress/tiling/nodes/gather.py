"""Copies what a convolution's band reads into one buffer, with its padding and the channels last."""

from collections.abc import Sequence
from functools import lru_cache
from math import gcd
from typing import NamedTuple

import torch

from bitpress._core import backend
from bitpress.tiling import launch
from bitpress.tiling.copies import copy
from bitpress.tiling.graph import Ints, dense
from bitpress.tiling.sizes import Window


class _Layout(NamedTuple):
    shape: Ints
    strides: Ints
    zeros: list[tuple[Ints, int]]  # boxes, by their shape and offset
    steps: Ints  # between the input's numbers in the buffer
    offset: int | None  # of the first of them, if any is read
    crops: list[tuple[int, int, int]]  # dimension, start and length


@lru_cache(1024)
def channels_last(shape: Ints) -> Ints:
    return dense(shape, (len(shape), 0, *range(len(shape) - 2, 0, -1)))


def padded_shape(windows: Sequence[Window], channels: int, result: Sequence[int]) -> Ints:
    return (
        result[0],
        channels,
        *(window.padded_rows(size) for window, size in zip(windows, result[2:], strict=True)),
    )


@lru_cache(1 << 14)
def _layout(windows: tuple[Window, ...], source: Ints, result: Ints, axis: int, start: int) -> _Layout:
    shape = padded_shape(windows, source[1], result)
    strides, zeros, crops = channels_last(shape), [], []
    box, steps, offset = list(shape), list(strides), 0
    for dim, window in enumerate(windows, 2):
        first = start if dim == axis else 0
        low, high = window.reads(first, first + result[dim], source[dim])
        if low == high:
            return _Layout(shape, strides, [(shape, 0)], strides, None, [])
        begin, end = window.place(low, first), window.place(high - 1, first) + 1
        for edge, size in ((0, begin), (end, shape[dim] - end)):
            if size:
                zeros.append(((*box[:dim], size, *box[dim + 1 :]), offset + edge * strides[dim]))
        box[dim], steps[dim] = end - begin, strides[dim] * window.spread
        offset += begin * strides[dim]
        if dim != axis and high - low < source[dim]:
            crops.append((dim, low, high - low))
    spreads = any(window.spread > 1 for window in windows)
    return _Layout(shape, strides, [(shape, 0)] if spreads else zeros, tuple(steps), offset, crops)


@lru_cache(4096)
def _has_aligned_pixels(shape: torch.Size, strides: Ints, channels: int, item: int) -> bool:
    """Whether each pixel is all the channels side by side, in units of 16 bytes."""
    steps = [step for dim, step in enumerate(strides) if dim != 1 and shape[dim] > 1]
    return (shape[1], strides[1]) == (channels, 1) and gcd(channels, *steps) * item % 16 == 0


def gather(
    parts: Sequence[Sequence[torch.Tensor]],
    joined: int,
    windows: tuple[Window, ...],
    source: Ints,
    result: Ints,
    axis: int,
    start: int,
    like: torch.Tensor,
) -> torch.Tensor:
    """For a band of shape `result`, from row `start` on, of an input of shape `source`.

    That input is `parts` side by side along dimension `joined`. Each comes as runs of the rows that are read.
    """
    shape, strides, zeros, steps, corner, crops = _layout(windows, source, result, axis, start)
    buffer = like.new_empty_strided(shape, strides)
    placed = []
    if corner is not None:
        for pieces in parts:
            offset = corner
            for piece in pieces:
                for crop in crops:
                    piece = piece.narrow(*crop)
                placed.append((offset, piece))
                offset += piece.shape[axis] * steps[axis]
            corner += piece.shape[joined] * steps[joined]
    if steps == strides and len(placed) + len(zeros) > 1 and backend.uses_triton(like.device):
        # One launch for all, since the host's time for each is what a small band costs.
        item = like.element_size()
        together, rest = list[tuple[int, torch.Tensor]](), list[tuple[int, torch.Tensor]]()
        for offset, x in placed:
            fits = x.dtype is like.dtype and _has_aligned_pixels(x.shape, x.stride(), shape[1], item)
            fits = fits and len(together) < launch.PIECES and not x.data_ptr() % 16 and not x.is_neg()
            (together if fits and not x.is_conj() else rest).append((offset, x))
        if together:
            launch.gather(buffer, together)
            placed, zeros = rest, []
    for box, offset in zeros:
        buffer.as_strided(box, strides, offset).zero_()
    for offset, piece in placed:
        copy(buffer.as_strided(piece.shape, steps, offset), piece)
    return buffer
