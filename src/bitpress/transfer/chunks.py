"""Cuts a tensor into chunks by its shape alone, so that both ends of a link agree whatever their strides."""

from collections.abc import Iterator
from math import prod

import torch

from bitpress.lossless.pages import Index


def cut(shape: torch.Size, dtype: torch.dtype, most: int) -> Iterator[tuple[Index, int]]:
    """The index and the bytes of each chunk, which has up to `most`. An empty tensor has none."""
    total = prod(shape) * dtype.itemsize
    if total <= most:
        yield from [((), total)] if total else []
        return
    dim, row = 0, total // shape[0]
    while row > most:
        dim += 1
        row //= shape[dim]
    step = most // row
    step -= step % 8 if step > 8 else 0  # keeps every chunk aligned
    for number in range(prod(shape[:dim])):
        outer = [number // prod(shape[k + 1 : dim]) % shape[k] for k in range(dim)]
        for start in range(0, shape[dim], step):
            yield (*outer, slice(start, start + step)), row * min(step, shape[dim] - start)
