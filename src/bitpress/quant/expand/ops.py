"""Plans and starts expansions. The tensors have been checked against their format before."""

from collections.abc import Sequence
from functools import lru_cache, partial
from math import gcd, prod
from typing import NamedTuple

import torch

from bitpress._core import backend, kinds, launch
from bitpress._core.checks import FLOATS
from bitpress._core.lazy import load
from bitpress._core.threads import spread
from bitpress._core.walk import plan_walk
from bitpress.quant import tiles
from bitpress.quant.expand.job import NO_GLOBAL, Addresses, Sizes, Variant
from bitpress.quant.format import ELEMENTS, ROUNDINGS, SCALES, Format

_MOST_TABLED = 512  # scales of the rows that a program takes side by side
_CPU_GRAIN = 1 << 18  # values that are worth a thread


class Layout(NamedTuple):
    """All that a plan needs to know of a quantized tensor."""

    format: Format
    shape: torch.Size
    stored: tuple[int, int]  # the rows, and the bytes of each, that hold a matrix's codes
    scale_dtype: torch.dtype
    global_scales: int  # none, one, or one for each matrix
    has_zero_points: bool
    has_group_index: bool
    has_column_scales: bool


class Launch(NamedTuple):
    grid: tuple[int, int]  # tiles down and across
    programs: tuple[int]
    constants: tuple[int, ...]


class Plan(NamedTuple):
    matrices: int
    sizes: Sizes
    variant: Variant
    extent: int  # of the output, in bytes
    aligned: Launch
    unaligned: Launch


def _launch(matrices: int, sizes: Sizes, variant: Variant, unit: int, depth: int, turned: bool) -> Launch:
    across = 8 if turned else tiles.lanes_across(sizes.columns // unit, 8)
    table = -(-sizes.scale_columns // across) * across
    fits = variant.scale % kinds.WIDTHS == 16 and tiles.LANES // across * table <= _MOST_TABLED
    table, depth = (table, 8) if variant.has_group_index and fits and not turned else (0, depth)
    grid = -(-sizes.rows // (tiles.LANES // across * depth)), -(-sizes.columns // (across * unit))
    return Launch(grid, (matrices * prod(grid),), (*map(int, variant), unit, depth, across, turned, table))


def _matrix_step(shape: Sequence[int], strides: Sequence[int]) -> int:
    steps = plan_walk(shape[:-2], strides[:-2]).steps
    if len(steps) > 1:
        raise ValueError(f"out must have its matrices evenly spaced, got strides {tuple(strides)}")
    return steps[0] if prod(shape[:-2]) > 1 else 0


@lru_cache(4096)
def plan(layout: Layout, dtype: torch.dtype, strides: tuple[int, ...]) -> Plan:
    """For an output of this dtype and these strides."""
    format, shape, matrices = layout.format, layout.shape, prod(layout.shape[:-2])
    walk, order = plan_walk(shape, strides), slice(None, None, -1 if format.transposed else 1)
    if walk.overlaps:
        raise ValueError(f"out has elements that may share memory (strides {strides})")
    (rows, columns), (row_step, column_step) = shape[-2:][order], strides[-2:][order]
    grid, matrix_step = format.grid(rows, columns), _matrix_step(shape, strides)
    sizes = Sizes(
        *(rows, columns, prod(layout.stored), layout.stored[1], prod(grid), grid[1]),
        *(int(layout.global_scales > 1), matrix_step, row_step, column_step),
    )
    variant = Variant(
        *(ELEMENTS[format.element], SCALES[layout.scale_dtype], FLOATS[dtype], *format.block),
        *(format.high_first, format.tiled_scales),
        ROUNDINGS.index(format.rounding) + 1 if layout.global_scales else NO_GLOBAL,
        *(format.global_divides, layout.has_zero_points, layout.has_group_index, layout.has_column_scales),
    )
    unit, turned = 16 // dtype.itemsize, column_step != 1
    along = gcd(columns, format.block[1], layout.stored[1] * 8 // format.bits)
    between = gcd(matrix_step, *((rows, column_step) if turned else (row_step,)))
    aligned = single = _launch(matrices, sizes, variant, 1, 8, False)
    if 1 in (row_step, column_step) and gcd(along, between) % unit == 0:
        wide = unit if layout.has_group_index else gcd(along, 32)
        aligned = _launch(matrices, sizes, variant, *((wide, unit) if turned else (unit, 2)), turned)
    return Plan(matrices, sizes, variant, walk.extent * dtype.itemsize, aligned, single)


def run(plan: Plan, device: torch.device, addresses: tuple[int, ...], owners: object) -> None:
    """`addresses` are those of `Addresses`. `owners` keep them valid if the caller is interrupted."""
    if not plan.extent:
        return
    if backend.uses_triton(device):
        grid, programs, constants = (
            plan.unaligned if (addresses[0] | addresses[1] | addresses[4]) % 16 else plan.aligned
        )
        kernel, arguments = load("bitpress.quant.expand.kernels").EXPAND, (addresses, tuple(plan.sizes), grid)
        launch.launch(device.index, (kernel,), programs, arguments, constants)
    else:
        cpu = load("bitpress.quant.expand.cpu")
        work = partial(cpu.expand, Addresses(*addresses), plan.sizes, plan.variant)
        bands = plan.matrices * -(-plan.sizes.rows // cpu.BAND)
        spread(work, bands, -(-_CPU_GRAIN // (cpu.BAND * plan.sizes.columns)), owners)
