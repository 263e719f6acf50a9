"""Where the pages of a cache lie in a tensor."""

from math import gcd
from typing import NamedTuple

import torch

from bitpress._core.checks import Facts
from bitpress.kv import job
from bitpress.kv.arguments import ANY, INT32, check_device, check_width, expect


class Geometry(NamedTuple):
    layout: int
    width: int
    rows: int  # entries on a page
    pages: int
    page_step: int  # in bytes

    @property
    def align(self) -> int:
        """Of each entry's data, in a cache that starts at a multiple of 16 bytes."""
        return gcd(self.page_step, 16)

    def sizes(self, table: Facts) -> tuple[int, int, int, int]:
        """What a kernel's `open_cache` takes."""
        return min(self.pages, 1 << 31), self.page_step, min(table[2][1], 1 << 31), table[3][0]

    def cpu_sizes(self, table: Facts) -> tuple[int, ...]:
        """With what a GPU's kernel has as constants."""
        entry = job.data_bytes(self.layout, self.width), job.scale_bytes(self.layout, self.width)
        return *self.sizes(table), self.layout, self.width, self.rows, *entry


def page_bytes(layout: int, width: int, rows: int) -> tuple[int, int]:
    """Those that a page uses, and the usual step to the next."""
    check_width(width)
    if layout == job.FLASHMLA and width != 512:
        raise ValueError(f"FlashMLA's layout has a head size of 512, got {width}")
    if not 0 < rows <= 1 << 16:
        raise ValueError(f"tokens_per_block must be from 1 to 65,536, got {rows}")
    used = rows * (job.data_bytes(layout, width) + job.scale_bytes(layout, width))
    return used, used + (-used % 576 if layout == job.FLASHMLA else 0)


def check_rotation(layout: int, width: int, rope: int, mix: bool) -> None:
    if rope % 2 or not 0 <= rope <= width:
        raise ValueError(f"the rotary channels must be even in number and at most {width}, got {rope}")
    if layout == job.FLASHMLA and (mix or width - rope != job.FLASHMLA_PLAIN):
        raise ValueError("FlashMLA's layout needs 448 plain and 64 rotary channels and no Hadamard transform")


def measure(data: Facts, name: str, layout: int, width: int, rows: int, by_shape: bool = True) -> Geometry:
    """The first of several dimensions counts pages. A flat tensor has them back to back.

    Without `by_shape`, any contiguous tensor counts as flat.
    """
    used, step = page_bytes(layout, width, rows)
    _, dtype, shape, strides = data
    probe = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    if probe.is_contiguous() and (len(shape) < 2 or not by_shape):
        return Geometry(layout, width, rows, max((probe.nbytes - used) // step + 1, 0), step)
    step = strides[0] * dtype.itemsize
    align = 4 if layout in (job.FP8_SCALED, job.MXFP4) else 16
    page = probe.as_strided(shape[1:], strides[1:])
    if not page.is_contiguous() or page.nbytes < used or (shape[0] > 1 and (step < used or step % align)):
        raise ValueError(
            f"{name} must have pages of {used} contiguous bytes along its first dimension, at multiples of"
            f" {align} bytes; got {dtype} of shape {tuple(shape)} and strides {strides}"
        )
    return Geometry(layout, width, rows, shape[0], step if shape[0] > 1 else used + -used % 16)


def check_paged(
    data: Facts,
    table: Facts,
    names: tuple[str, str],
    device: torch.device,
    layout: int,
    width: int,
    rows: int,
) -> Geometry:
    check_device(data, names[0], device)
    expect(table, names[1], device, (ANY, ANY), INT32)
    return measure(data, names[0], layout, width, rows)
