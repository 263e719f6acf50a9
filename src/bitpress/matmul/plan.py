"""Chooses how the fused kernels share out a product, and whether they beat expanding.

Times are in microseconds, as measured on an H100. Quantized weights are always fused for FEW rows of x.
"""

from collections.abc import Callable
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

FEW, MOST = 16, 192
_SMALL = 1 << 22  # lossless weights, below which even FEW rows of x may be expanded


class Launch(NamedTuple):
    kernel: str
    programs: int
    sizes: tuple[int, ...]  # see job.py; rows of the weight that they leave out are the caller's
    numbers: tuple[int, ...]  # what the kernel takes after its weight's addresses
    constants: tuple[int, ...]
    room: int  # bytes of shared memory


class Shape(NamedTuple):
    """A program of the kernel for quantized weights, which explains these."""

    x_rows: int
    tiles: int
    parts: int
    warps: int
    early: bool = False
    stages: int = 0
    registers: int = 128

    @property
    def height(self) -> int:
        return 8 * self.tiles * self.warps // self.parts

    def programs(self, rows: int, count: int) -> int:
        return -(-rows // self.height) * -(-count // self.x_rows)


# For 4-bit codes alone. Each takes over half of the shared memory, or a launch that starts early would put
# two programs on some processors and none on others.
_NARROW = Shape(16, 8, 8, 8, early=True, stages=3, registers=255), Shape(16, 4, 8, 8, early=True, stages=4)
_WIDE = Shape(16, 8, 4, 4, early=True, registers=255)  # for 8-bit codes alone
# For so many rows of x: the first shape that gives each processor so many programs. Tall programs read x
# less often, and wide ones keep more loads in flight where rows are few.
_LADDERS = {
    2: [
        (6, Shape(8, 2, 8, 8, registers=64)),
        (1.4, Shape(8, 4, 8, 8, early=True)),
        (1.4, Shape(8, 2, 16, 16, registers=64)),
        (0, Shape(8, 2, 16, 16, early=True)),
    ],
    8: [
        (1.005, Shape(8, 4, 4, 8, early=True, stages=3)),
        (1.005, Shape(8, 4, 8, 8, early=True)),
        (0.7, Shape(8, 4, 16, 16, early=True)),
        (0, Shape(8, 2, 16, 16, early=True)),
    ],
    FEW: [
        (3, _WIDE),
        (1.5, Shape(16, 4, 2, 8, early=True, stages=3)),
        (1.005, Shape(16, 4, 4, 8, early=True, stages=3)),
        (0.505, _NARROW[0]),
        (1.005, Shape(16, 4, 8, 8)),
        (0.505, _NARROW[1]),
        (0.7, Shape(16, 4, 16, 16)),
        (0, Shape(16, 2, 16, 16)),
    ],
}
# For more rows: the programs that a processor runs at once, and their time for 1,024 columns of 4 bits.
_WAVES = {
    Shape(32, 4, 2, 8, early=True, stages=3): (2, 9.1),
    Shape(32, 4, 4, 8, early=True, stages=4): (1, 2.9),
    Shape(32, 8, 4, 4, registers=255): (2, 5.3),
    Shape(32, 8, 8, 8, registers=255): (1, 3.7),
    Shape(32, 4, 8, 8, registers=255): (1, 1.9),
    Shape(16, 4, 16, 16): (1, 1.25),
    Shape(16, 2, 16, 16): (1, 0.9),
}


def expanding_time(weights: int) -> float:
    """With the product that follows, at least."""
    return 4 + 1.3e-6 * weights


def _runs_on(machine: Hardware, dtype: torch.dtype, count: int) -> bool:
    """Without tensor cores, the kernels' portable branches are for Triton's interpreter alone."""
    return count <= MOST and dtype is not torch.float32 and (machine.capability > 0 or machine is INTERPRETER)


def choose_shape(
    rows: int, columns: int, count: int, effort: float, processors: int, suits: Callable[[Shape], bool]
) -> Shape | None:
    """`effort` is the time to decode a weight, where that of a 4-bit one in a pair is 1."""
    if count <= FEW:
        ladder = next(ladder for most, ladder in _LADDERS.items() if count <= most)
        tall = (shape for each, shape in ladder if shape.programs(rows, count) >= each * processors)
        return next((shape for shape in tall if suits(shape)), ladder[-1][1]._replace(tiles=1))
    times: dict[Shape | None, float] = {None: expanding_time(rows * columns)}
    for shape, (together, time) in _WAVES.items():
        if suits(shape):
            waves = -(-shape.programs(rows, count) // (together * processors))
            times[shape] = waves * (2 + time * effort * columns / 1024)
    return min(times, key=times.__getitem__)


def _room(machine: Hardware) -> int:
    """The shared memory that a program may have beside Triton's own."""
    return (machine.shared_bytes or 227 << 10) - 1024


def _shared_memory(shape: Shape, layout: Layout, alignment: int) -> tuple[int, int, int]:
    """The bytes of a row's scales in a stage, or 0 if they are not staged; of a stage; and of all."""
    format, width = layout.format, layout.scale_dtype.itemsize
    step, scale_step = 512 * shape.parts // format.bits, 0  # columns
    plain = format.block[0] == 1 and not (format.tiled_scales or layout.has_zero_points)
    if shape.stages and plain and format.block[1] and step % format.block[1] == 0:
        scale_step = step // format.block[1] * width
        scale_step *= gcd(scale_step, format.grid(*layout.shape)[1] * width, alignment) == 4
    stage = 2 * step * shape.x_rows + 64 * shape.parts * shape.height
    stage += scale_step and max(scale_step * shape.height, 128 * shape.warps)
    slots = shape.tiles * job.slot_bytes(shape.x_rows, shape.warps)
    return scale_step, stage, max(slots, stage * shape.stages)


def for_quantized(
    layout: Layout, alignment: int, dtype: torch.dtype, count: int, machine: Hardware
) -> Launch | None:
    """`alignment` is that of the scales' address, up to 4, or 0 unless the codes' is 16."""
    format, (rows, columns) = layout.format, layout.shape
    in_octets = not (layout.has_group_index or format.transposed or format.block[1] % 8)
    if not (in_octets and _runs_on(machine, dtype, count)):
        return None
    element, scale, kind = ELEMENTS[format.element], SCALES[layout.scale_dtype], FLOATS[dtype]
    unit = 128 // format.bits
    groups = unit // gcd(unit, format.block[1])
    aligned = alignment > 1 and columns % unit == 0 and layout.stored[1] % 16 == 0
    paired = format.bits == 4 and (
        scale in (kinds.E4M3, kinds.E8M0) if element == kinds.E2M1 else scale == kind
    )

    def suits(shape: Shape) -> bool:
        fits = _shared_memory(shape, layout, alignment)[2] <= _room(machine)
        return fits and shape.height <= rows and shape not in ((_WIDE,) if format.bits == 4 else _NARROW)

    if aligned:
        effort = 1 if paired else 1.2 if format.bits == 8 else 1.6
        effort += 0.2 * (element == kinds.E2M1 or layout.has_zero_points)
        shape = choose_shape(rows, columns, count, effort, machine.processors, suits)
    else:
        shape = Shape(8 if count <= 8 else 16, 1, 8, 8) if count <= FEW else None
    if shape is None:
        return None
    scale_step, stage, room = _shared_memory(shape, layout, alignment)
    constants = (
        *(element, scale, kind, *format.block, format.high_first, format.tiled_scales),
        *(layout.global_scales > 0, format.global_divides, layout.has_zero_points),
        *(paired, groups, aligned, scale_step, stage, room, *shape),
    )
    sizes = count, columns, rows, columns, rows, -(-count // shape.x_rows)
    numbers = layout.stored[1], format.grid(rows, columns)[1]
    return Launch("quantized", shape.programs(rows, count), sizes, numbers, tuple(map(int, constants)), room)


def for_lossless(
    level: str, own: torch.dtype, shape: torch.Size, dtype: torch.dtype, count: int, machine: Hardware
) -> Launch | None:
    blocks, columns = shape.numel() // BLOCK, shape[1]
    rows, period = blocks * BLOCK // columns, BLOCK // gcd(BLOCK, columns)
    x_rows = 2 if count <= 2 else 8 if count <= 8 else 16
    fits = rows and columns % 32 == 0 and columns <= 1 << 22  # the kernel counts rows' columns in 32 bits
    if not (fits and _runs_on(machine, dtype, count)) or (level, own) != ("fast", dtype):
        return None
    room = _room(machine) - job.PATCHES
    slot, batches = job.slot_bytes(x_rows, job.WARPS), -(-count // x_rows)
    stages = 2 if room >= 2 * job.STAGE + 4 * slot else 1
    folded = job.FOLDED * (period == 1 and x_rows == 16)
    spare, slot = (slot, folded) if folded else (0, slot)
    slots = (room - stages * job.STAGE - spare) // slot

    def estimate(span: int, tiles: int) -> tuple[float, int, int, int]:
        programs = batches * (period // span) * -(-rows // (8 * tiles * period))
        phases = -(-(span * columns + BLOCK - gcd(span * columns, BLOCK)) // BLOCK)
        steps = 1 + phases * (tiles + 0.5 + min(count, x_rows) / 20)  # a phase first loads x
        return 2.3 * steps * -(-programs // machine.processors), programs, span, tiles

    spans = [span for span in (1, 2, 4, 8) if span <= period]
    time, programs, span, tiles = min(
        estimate(span, tiles) for span in spans for tiles in range(1, (slots - (period > 1)) // span + 1)
    )
    if (count > FEW or shape.numel() < _SMALL) and time > 1.25 * expanding_time(shape.numel()):
        return None
    room = stages * job.STAGE + job.PATCHES + slots * slot + spare
    records = plan_layout(find_level(level), dtype, shape).fields[RECORDS_AT - TAG] - HEAD
    return Launch(
        "lossless",
        programs,
        (count, columns, rows, columns, shape[0], batches),
        (records, blocks - 1, period, span, tiles),
        (FLOATS[dtype], int(period == 1), x_rows, slot, stages, room),
        room,
    )
