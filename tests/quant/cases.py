"""Quantized tensors of every kind, filled with random bits."""

import torch

from bitpress.quant import Format, QuantizedTensor

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu

# A format, its scales' dtype, and its optional parts.
KINDS = {
    "modelopt": (Format("e2m1", (1, 16)), E4M3, "global"),
    "modelopt-awq": (Format("e2m1", (1, 16)), E4M3, "global columns"),
    "nvfp4": (Format("e2m1", (1, 16), global_divides=True), E4M3, "global"),
    "flashinfer": (Format("e2m1", (1, 16), False, True, True, "value"), E4M3, "global"),
    "comfyui": (Format("e2m1", (1, 16), True, True, rounding="output"), E4M3, "global"),
    "mxfp4": (Format("e2m1", (1, 32)), E8M0, ""),
    "gpt-oss": (Format("e2m1", (1, 32), transposed=True), E8M0, ""),
    "fp8-tensor": (Format("e4m3", (0, 0)), torch.float32, ""),
    "fp8-row": (Format("e4m3", (1, 0)), torch.bfloat16, ""),
    "fp8-block": (Format("e4m3", (128, 128)), torch.float32, ""),
    "e5m2-block": (Format("e5m2", (3, 24)), E8M0, ""),
    "int8": (Format("int8", (1, 0)), torch.float16, "zeros"),
    "uint8": (Format("uint8", (1, 32)), torch.bfloat16, ""),
    "int4": (Format("uint4", (1, 128)), torch.float16, "zeros"),
    "int4-odd-group": (Format("uint4", (1, 7)), torch.float32, ""),
    "int4-indexed": (Format("uint4", (1, 32)), torch.float16, "zeros index"),
}


def random_tensor(kind, shape, device, any_scales=True):
    """`shape` is that of the stored matrices. With `any_scales`, scales too have all bit patterns."""
    format, dtype, parts = KINDS[kind]
    *stack, rows, columns = shape
    grid = (*stack, *format.grid(rows, columns))

    def noise(*shape):
        return torch.randint(0, 256, shape, dtype=torch.uint8, device=device)

    scales = (torch.rand(grid, device=device) + 0.01).to(dtype)
    if any_scales:
        wild = noise(scales.nbytes).view(dtype).view(grid) if scales.numel() else scales
        scales = torch.where(noise(*grid) < 128, wild.float(), scales.float()).to(dtype)
    extra = {}
    if "global" in parts:
        extra["global_scale"] = torch.rand(stack, device=device) * 3 + 0.001
    if "zeros" in parts:
        zeros = noise(*grid)
        extra["zero_points"] = (
            zeros.view(torch.int8) if format.element == "int8" else zeros >> 8 - format.bits
        )
    if "index" in parts:
        extra["group_index"] = torch.randperm(columns, device=device) // format.block[1]
    if "columns" in parts:
        extra["column_scales"] = torch.randn(columns, device=device).bfloat16()
    result = (*stack, columns, rows) if format.transposed else shape
    return QuantizedTensor(
        format, noise(*stack, rows, format.row_bytes(columns)), scales, shape=result, **extra
    )
