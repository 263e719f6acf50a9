"""Plans and runs quantizations."""

import ctypes
from dataclasses import replace
from functools import lru_cache, partial
from math import frexp
from typing import NamedTuple

import torch

from bitpress._core import backend, kinds, launch
from bitpress._core.checks import float_kind, resolved
from bitpress._core.flag import Flag
from bitpress._core.graphs import outside_graphs, refuse_capture
from bitpress._core.lazy import load
from bitpress._core.memory import empty
from bitpress._core.threads import spread
from bitpress.quant import tiles
from bitpress.quant.encode.job import UNIT, Addresses, Sizes, Variant
from bitpress.quant.expand.ops import Layout
from bitpress.quant.format import ELEMENTS, MAX_LENGTH, SCALES, Format
from bitpress.quant.tensor import QuantizedTensor

# Each format, and the dtype of its scales unless that is the weights' own.
PRESETS = {
    "nvfp4": (Format("e2m1", (1, 16), global_divides=True), torch.float8_e4m3fn),
    "mxfp4": (Format("e2m1", (1, 32)), torch.float8_e8m0fnu),
    "fp8": (Format("e4m3", (1, 0)), None),
    "int8": (Format("uint8", (1, 0)), None),
    "int4": (Format("uint4", (1, 128)), None),
}
GROUP_SIZES = (0, 16, 32, 64, 128, 256)
_CPU_GRAIN = 1 << 17  # values that are worth a thread
# Units that a lane keeps in registers: where rows have groups, and at most where they have one scale.
_GROUPS_HELD, _MOST_HELD = 2, 4


class Plan(NamedTuple):
    layout: Layout
    codes: tuple[int, ...]
    scales: tuple[int, ...]
    matrices: int
    sizes: Sizes
    variant: Variant
    tiled_sizes: tuple[int, ...]  # the rest is for a GPU
    grid: tuple[int, int]
    tile: tuple[int, int]


@outside_graphs
def quantize(w: torch.Tensor, format: str, *, group_size: int | None = None) -> QuantizedTensor:
    """Rounds bf16, fp16 or fp32 matrices, (..., rows, columns), to the nearest values of a format.

    | format | a scale for | scales |
    | "nvfp4" | 16 columns | E4M3, and a float32 divisor for each matrix |
    | "mxfp4" | 32 columns | E8M0 |
    | "fp8" (E4M3), "int8" | a row | in the dtype of `w` |
    | "int4" | 128 columns | in the dtype of `w` |

    For the last three, `group_size` may be 16, 32, 64, 128, 256, or 0 for a row. A row's last group
    may be short. The CPU and every GPU give the same bytes. Raises ValueError if a weight is NaN or
    infinite, and waits for the GPU to learn that.
    """
    w = resolved(w, "w")
    refuse_capture(w, "quantize()", "it waits to learn whether all weights are finite")
    plan, device = _plan(format, group_size, w.dtype, w.shape), w.device
    w, on_gpu = w.contiguous(), backend.uses_triton(device)
    codes = empty(plan.codes, torch.uint8, device)
    scales = empty(plan.scales, plan.layout.scale_dtype, device)
    global_scale = peaks = None
    if plan.layout.global_scales:
        global_scale = torch.empty(w.shape[:-2], dtype=torch.float32, device=device)
        peaks = torch.zeros(plan.layout.global_scales, dtype=torch.int32, device=device)
    parts = (w, codes, scales, global_scale, peaks)
    with Flag(device) as refusal:
        at = Addresses._make([*(0 if part is None else part.data_ptr() for part in parts), refusal.address])
        if not w.numel():
            scales.view(torch.uint8).zero_()
        elif on_gpu:
            _on_gpu(plan, at, device)
        else:
            _on_cpu(plan, at, (parts, refusal))
        q = QuantizedTensor._of(plan.layout, (codes, scales, None, None, None, global_scale))
    if refusal.raised:
        raise ValueError("w holds NaN or infinite values, which cannot be quantized")
    return q


@lru_cache(1024)
def _plan(name: str, group_size: int | None, dtype: torch.dtype, shape: torch.Size) -> Plan:
    if name not in PRESETS:
        raise ValueError(f"format must be one of {list(PRESETS)}, got {name!r}")
    source, (format, scale_dtype) = float_kind(dtype, "w"), PRESETS[name]
    if len(shape) < 2 or max(shape[-2:]) > MAX_LENGTH:
        raise ValueError(f"w must be matrices of up to {MAX_LENGTH:,} rows and columns, got {tuple(shape)}")
    if group_size is not None:
        allowed = format.block[1:] if scale_dtype else GROUP_SIZES
        if group_size not in allowed:
            raise ValueError(f"group_size for {name} must be one of {list(allowed)}, got {group_size!r}")
        format = replace(format, block=(1, int(group_size)))
    (rows, columns), matrices = shape[-2:], shape[:-2].numel()
    row_bytes, groups = format.row_bytes(columns), format.grid(rows, columns)[1]
    global_scales = matrices if format.global_divides and shape.numel() else 0
    layout = Layout(
        format, shape, (rows, row_bytes), scale_dtype or dtype, global_scales, False, False, False
    )
    sizes = Sizes(rows, columns, row_bytes, groups, _largest(name, dtype))
    variant = Variant(source, ELEMENTS[format.element], SCALES[layout.scale_dtype], format.block[1])
    codes, scales = (*shape[:-1], row_bytes), (*shape[:-1], groups)
    return Plan(layout, codes, scales, matrices, sizes, variant, *_tile(sizes, variant.group))


def _tile(sizes: Sizes, group: int) -> tuple[tuple[int, ...], tuple[int, int], tuple[int, int]]:
    count = sizes.rows * sizes.columns
    if group and sizes.columns % group == 0 and count <= MAX_LENGTH:  # as one row, which leaves no lane idle
        sizes = Sizes(1, count, sizes.rows * sizes.code_row_step, count // group, sizes.largest_scale)
    units = max(-(-sizes.columns // UNIT), 1)
    if group:
        across, held = tiles.lanes_across(-(-units // _GROUPS_HELD), 16), _GROUPS_HELD
    else:
        across = next((lanes for lanes in (8, 32) if units <= lanes * _MOST_HELD), tiles.LANES)
        held = min(-(-units // across), _MOST_HELD)
    grid = -(-sizes.rows // (tiles.LANES // across)), -(-units // (across * held)) if group else 1
    return tuple(sizes), grid, (across, held)


def _largest(name: str, dtype: torch.dtype) -> int:
    top = torch.finfo(dtype).max
    if name == "mxfp4":
        return 127 + frexp(top / 6)[1] - 1
    scale = torch.tensor(top / {"int4": 8, "int8": 128}.get(name, 512), dtype=dtype, device="cpu")
    return int(scale.view(torch.int32 if dtype.itemsize == 4 else torch.int16))


def _on_gpu(plan: Plan, at: Addresses, device: torch.device) -> None:
    kernels = load("bitpress.quant.encode.kernels")
    if at.peaks:
        count = plan.sizes.rows * plan.sizes.columns
        each = -(-count // tiles.PEAK_TILE)
        kind = plan.variant.source, not (at.weights % 16 or count % UNIT)
        arguments = (at.weights, at.peaks), (count, each)
        launch.launch(device.index, (kernels.PEAK,), (plan.matrices * each,), arguments, kind)
    constants = (*plan.variant, *plan.tile, not (at.weights % 16 or plan.sizes.columns % UNIT))
    programs = plan.matrices * plan.grid[0] * plan.grid[1]
    launch.launch(
        device.index, (kernels.ENCODE,), (programs,), (tuple(at), plan.tiled_sizes, plan.grid), constants
    )


def _on_cpu(plan: Plan, at: Addresses, owners: object) -> None:
    cpu, (rows, columns, *_), source = load("bitpress.quant.encode.cpu"), plan.sizes, plan.variant.source
    for matrix in range(plan.layout.global_scales):
        start = at.weights + matrix * rows * columns * (source % kinds.WIDTHS // 8)
        found = spread(partial(cpu.find_peak, start, source), rows * columns, 8 * _CPU_GRAIN, owners)
        ctypes.c_int32.from_address(at.peaks + 4 * matrix).value = max(found)
    work = partial(cpu.encode, at, plan.sizes, plan.variant)
    spread(work, plan.matrices * rows, -(-_CPU_GRAIN // columns), owners)
