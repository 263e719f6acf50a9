"""Chooses how the fused kernels share out a product, and whether they beat expanding. Tuned on an H100."""

from math import gcd
from typing import NamedTuple

import torch

from bitpress._core import kinds
from bitpress._core.backend import INTERPRETER, Hardware
from bitpress._core.checks import FLOATS
from bitpress.lossless.fast.layout import BLOCK, RECORDS_AT
from bitpress.lossless.jobs import plan_layout
from bitpress.lossless.levels import find_level
from bitpress.lossless.stream import HEAD, TAG
from bitpress.matmul import job
from bitpress.quant.expand.ops import Layout
from bitpress.quant.format import ELEMENTS, SCALES

TUNE = {}


class Launch(NamedTuple):
    kernel: str
    programs: int
    sizes: tuple[int, ...]  # see job.py; rows of the weight that they leave out are the caller's
    numbers: tuple[int, ...]  # what the kernel takes after its weight's addresses
    constants: tuple[int, ...]
    room: int  # bytes of shared memory


def _runs_on(machine: Hardware, dtype: torch.dtype) -> bool:
    """Without tensor cores, the kernels' portable branches are for Triton's interpreter alone."""
    return dtype is not torch.float32 and (machine.capability > 0 or machine is INTERPRETER)


def for_quantized(
    layout: Layout, aligned: bool, dtype: torch.dtype, count: int, machine: Hardware
) -> Launch | None:
    format, (rows, columns) = layout.format, layout.shape
    if not _runs_on(machine, dtype) or layout.has_group_index or format.transposed or format.block[1] % 8:
        return None
    if count > TUNE.get("most", 128):
        return None
    element, scale, kind = ELEMENTS[format.element], SCALES[layout.scale_dtype], FLOATS[dtype]
    unit = 128 // format.bits
    aligned = aligned and columns % unit == 0 and layout.stored[1] % 16 == 0
    exact = scale in (kinds.E4M3, kinds.E8M0) if element == kinds.E2M1 else scale == kind
    paired = format.bits == 4 and exact
    x_rows = 8 if count <= 8 else 16 if count <= 16 else 32
    x_rows, tiles, warps, ahead, early, regs = TUNE.get("q", (x_rows, 2 if rows >= 16 else 1, 4, 2, 1, 128))
    batches = -(-count // x_rows)
    constants = (
        *(element, scale, kind, *format.block, format.high_first, format.tiled_scales),
        *(layout.global_scales > 0, format.global_divides, layout.has_zero_points),
        *(paired, unit // gcd(unit, format.block[1]), aligned, ahead, early, regs, x_rows, tiles, warps),
    )
    numbers = layout.stored[1], format.grid(rows, columns)[1]
    return Launch(
        "quantized",
        -(-rows // (8 * tiles)) * batches,
        (count, columns, rows, columns, rows, batches),
        numbers,
        tuple(map(int, constants)),
        tiles * job.slot_bytes(x_rows, warps),
    )


def for_lossless(
    level: str, own: torch.dtype, shape: torch.Size, dtype: torch.dtype, count: int, machine: Hardware
) -> Launch | None:
    blocks, columns = shape.numel() // BLOCK, shape[1]
    rows, period, x_rows = blocks * BLOCK // columns, BLOCK // gcd(BLOCK, columns), 8 if count <= 8 else 16
    if not _runs_on(machine, dtype) or (level, own) != ("fast", dtype) or columns % 32 or not rows:
        return None
    if count > TUNE.get("most", 32):
        return None
    room, slot, batches = (
        (machine.shared_bytes or 227 << 10) - 1024 - job.PATCHES,
        job.slot_bytes(x_rows, job.WARPS),
        -(-count // x_rows),
    )
    stages = 2 if room >= 2 * job.STAGE + 4 * slot else 1
    slots = (room - stages * job.STAGE) // slot

    def estimate(span: int, tiles: int) -> tuple[float, int, int, int]:
        """The time, in steps of one tile."""
        programs = batches * (period // span) * -(-rows // (8 * tiles * period))
        phases = span * columns / BLOCK + (span < period)
        return (
            -(-programs // machine.processors) * (1 + phases * (tiles + count / batches / 32)),
            programs,
            span,
            tiles,
        )

    spans = [span for span in (1, 2, 4, 8) if span <= period]
    _, programs, span, tiles = min(
        estimate(span, tiles) for span in spans for tiles in range(1, (slots - (period > 1)) // span + 1)
    )
    if "l" in TUNE:
        _, programs, span, tiles = estimate(*TUNE["l"])
    constants = FLOATS[dtype], int(period == 1), TUNE.get("ahead", 3), x_rows, slots, stages
    return Launch(
        "lossless",
        programs,
        (count, columns, rows, columns, shape[0], batches),
        (
            plan_layout(find_level(level), dtype, shape).fields[RECORDS_AT - TAG] - HEAD,
            blocks - 1,
            period,
            span,
            tiles,
        ),
        constants,
        stages * job.STAGE + job.PATCHES + slots * slot,
    )
