"""Plans and runs quantizations."""

from functools import lru_cache, partial
from math import frexp, prod

import torch

from bitpress._core import backend
from bitpress._core.checks import resolved
from bitpress._core.graphs import outside_graphs, refuse_capture
from bitpress._core.lazy import load
from bitpress._core.memory import empty
from bitpress._core.threads import spread
from bitpress.quant import tiles
from bitpress.quant.encode.job import UNIT, Addresses, Sizes, Variant
from bitpress.quant.format import ELEMENTS, MAX_LENGTH, SCALES, Format, float_kind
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
_MOST_HELD = 4  # units of a row that a lane keeps in registers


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
    layout, scale_dtype, sizes, variant = _plan(format, group_size, w.dtype, w.shape)
    w, stack, device = w.detach().contiguous(), w.shape[:-2], w.device
    codes = empty((*stack, sizes.rows, sizes.code_row_step), torch.uint8, device)
    scales = empty((*stack, sizes.rows, sizes.scale_columns), scale_dtype, device)
    global_scale = torch.empty(stack, dtype=torch.float32, device=device) if layout.global_divides else None
    peaks = torch.zeros(1 + (stack.numel() if layout.global_divides else 0), dtype=torch.int32, device=device)
    parts = (w, codes, scales, global_scale, peaks)
    if w.numel():
        addresses = Addresses(*(0 if part is None else part.data_ptr() for part in parts))
        (_on_gpu if backend.uses_triton(device) else _on_cpu)(parts, addresses, sizes, variant)
    else:
        scales.view(torch.uint8).zero_()
        global_scale = None
    q = QuantizedTensor(layout, codes, scales, shape=w.shape, global_scale=global_scale)
    if peaks.tolist()[0]:
        raise ValueError("w holds NaN or infinite values, which cannot be quantized")
    return q


@lru_cache(1024)
def _plan(
    name: str, group_size: int | None, dtype: torch.dtype, shape: torch.Size
) -> tuple[Format, torch.dtype, Sizes, Variant]:
    if name not in PRESETS:
        raise ValueError(f"format must be one of {list(PRESETS)}, got {name!r}")
    source, (format, scale_dtype) = float_kind(dtype, "w"), PRESETS[name]
    if len(shape) < 2 or max(shape[-2:]) > MAX_LENGTH:
        raise ValueError(f"w must be matrices of up to {MAX_LENGTH:,} rows and columns, got {tuple(shape)}")
    if group_size is not None:
        allowed = format.block[1:] if scale_dtype else GROUP_SIZES
        if group_size not in allowed:
            raise ValueError(f"group_size for {name} must be one of {list(allowed)}, got {group_size!r}")
        format = Format(format.element, (1, int(group_size)), global_divides=format.global_divides)
    rows, columns = shape[-2:]
    sizes = Sizes(rows, columns, format.row_bytes(columns), format.grid(rows, columns)[1], _largest(name, dtype))
    scale_dtype = scale_dtype or dtype
    return format, scale_dtype, sizes, Variant(source, ELEMENTS[format.element], SCALES[scale_dtype], format.block[1])


def _largest(name: str, dtype: torch.dtype) -> int:
    top = torch.finfo(dtype).max
    if name == "mxfp4":
        return 127 + frexp(top / 6)[1] - 1
    scale = torch.tensor(top / {"int4": 8, "int8": 128}.get(name, 512), dtype=dtype, device="cpu")
    return int(scale.view(torch.int32 if dtype.itemsize == 4 else torch.int16))


def _on_gpu(parts: tuple[torch.Tensor | None, ...], at: Addresses, sizes: Sizes, variant: Variant) -> None:
    w, kernels = parts[0], load("bitpress.quant.encode.kernels")
    assert w is not None
    launch = partial(load("bitpress._core.launch").launch, w.device.index)
    matrices, count, group = prod(w.shape[:-2]), sizes.rows * sizes.columns, variant.group
    if at.global_scales:
        each, aligned = -(-count // tiles.PEAK_TILE), not (at.weights % 16 or count % UNIT)
        arguments = (at.weights, at.peaks), (count, each)
        launch((kernels.PEAK,), (matrices * each,), arguments, (variant.source, aligned))
    if group and sizes.columns % group == 0 and count <= MAX_LENGTH:  # as one row, which leaves no lane idle
        sizes = Sizes(1, count, sizes.rows * sizes.code_row_step, count // group, sizes.largest_scale)
    units = -(-sizes.columns // UNIT)
    if group:
        across, held = tiles.lanes_across(units, 16), 1
    else:
        across = next((lanes for lanes in (8, 32) if units <= lanes * _MOST_HELD), tiles.LANES)
        held = min(-(-units // across), _MOST_HELD)
    grid = -(-sizes.rows // (tiles.LANES // across)), -(-units // across) if group else 1
    constants = (*variant, across, held, not (at.weights % 16 or sizes.columns % UNIT))
    launch((kernels.ENCODE,), (matrices * prod(grid),), (tuple(at), tuple(sizes), grid), constants)


def _on_cpu(parts: tuple[torch.Tensor | None, ...], at: Addresses, sizes: Sizes, variant: Variant) -> None:
    w, cpu, peaks = parts[0], load("bitpress.quant.encode.cpu"), parts[-1]
    assert w is not None
    assert peaks is not None
    count = sizes.rows * sizes.columns
    for matrix in range(len(peaks) - 1):
        start = at.weights + matrix * count * w.itemsize
        found = spread(partial(cpu.find_peak, start, variant.source), count, 8 * _CPU_GRAIN, parts)
        peaks[1 + matrix] = max(found)
    lines = w.numel() // sizes.columns
    spread(partial(cpu.encode, at, sizes, variant), lines, -(-_CPU_GRAIN // sizes.columns), parts)
