"""Applies a traced view to a band, whose strides differ from the whole tensor's."""

from functools import lru_cache
from operator import mul
from typing import NamedTuple

import torch

from bitpress.tiling.graph import Ints, Ref, dense


class BandView(NamedTuple):
    dim: int  # of the view, along which the rows run
    shape: Ints
    steps: tuple[tuple[int, int], ...]  # each dimension as a multiple of one of the base's
    starts: Ints
    order: Ints | None  # strides, if dimensions are merged and the band must first be laid out like these
    is_plain: bool = False

    def of(self, band: torch.Tensor, axis: int) -> torch.Tensor:
        if self.is_plain:
            return band
        if self.order and band.stride() != (wanted := dense(tuple(band.shape), self.order)):
            band = band.new_empty_strided(band.shape, wanted).copy_(band)
        strides, shape = band.stride(), list(self.shape)
        shape[self.dim] = band.shape[axis]
        offset = band.storage_offset() + sum(map(mul, self.starts, strides))
        return band.as_strided(shape, [strides[dim] * times for dim, times in self.steps], offset)


def band_view(ref: Ref, axis: int) -> BandView | None:
    """None unless one dimension of the view is all of the node's `axis`."""
    return _band_view(*ref.node.spec[:2], *ref[1:], axis)


@lru_cache(1 << 14)
def _band_view(
    base: Ints, base_strides: Ints, shape: Ints, strides: Ints, offset: int, axis: int
) -> BandView | None:
    if (shape, strides, offset) == (base, base_strides, 0):
        return BandView(axis, shape, (), (), None, True)
    outer_first = sorted(
        (dim for dim in range(len(base)) if base[dim] > 1), key=lambda dim: -base_strides[dim]
    )
    starts = [0] * len(base)
    for dim in outer_first:
        starts[dim], offset = divmod(offset, base_strides[dim])
    steps, last = [], list(starts)
    for size, stride in zip(shape, strides, strict=True):
        within = next((dim for dim in outer_first if base_strides[dim] <= stride and size > 1), None)
        if within is not None and stride % base_strides[within]:
            return None
        steps.append((0, 0) if within is None else (within, stride // base_strides[within]))
        last[steps[-1][0]] += (size - 1) * steps[-1][1]
    along = [v for v, (dim, times) in enumerate(steps) if dim == axis and times]
    within_row = sum(last[dim] * base_strides[dim] for dim in outer_first[outer_first.index(axis) + 1 :])
    if len(along) != 1 or starts[axis] or within_row >= base_strides[axis] or 0 in shape:
        return None
    if (shape[along[0]], steps[along[0]][1]) != (base[axis], 1):
        return None
    merges = any(end >= size for end, size in zip(last, base, strict=True))
    return BandView(along[0], shape, tuple(steps), tuple(starts), base_strides if merges else None)
