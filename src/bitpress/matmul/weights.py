"""What can be done alike with a quantized and a losslessly compressed matrix."""

from collections.abc import Sequence
from typing import Any

import torch

from bitpress._core.checks import FLOATS
from bitpress.lossless.compressed import Compressed
from bitpress.lossless.container import Parts
from bitpress.lossless.levels import LEVELS
from bitpress.lossless.ops import decompress
from bitpress.lossless.rows import decompress_rows
from bitpress.quant.tensor import QuantizedTensor

Weight = QuantizedTensor | Compressed
Tensors = Sequence[torch.Tensor | None]

LOSSLESS = 0  # the first of a flat form's numbers, where a quantized one has its element's kind
_LEVEL_NAMES = {level.number: name for name, level in LEVELS.items()}
_DTYPES = {kind: dtype for dtype, kind in FLOATS.items()}


def flatten(weight: Weight) -> tuple[list[torch.Tensor | None], list[int]]:
    """As an operator's arguments. The numbers end with the shape."""
    if isinstance(weight, QuantizedTensor):
        return weight._flatten()
    level, dtype, shape, fixed, runs = weight._parts
    return [fixed, runs], [LOSSLESS, LEVELS[level].number, FLOATS[dtype], *shape]


def unflatten(tensors: Sequence[Any], numbers: Sequence[int]) -> Weight:
    if numbers[0] != LOSSLESS:
        return QuantizedTensor._unflatten(tensors, numbers)
    return Compressed(Parts(_LEVEL_NAMES[numbers[1]], _DTYPES[numbers[2]], torch.Size(numbers[3:]), *tensors))


def expand(weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    return weight.dequantize(dtype) if isinstance(weight, QuantizedTensor) else decompress(weight).to(dtype)


def take_rows(weight: Weight, index: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`expand(weight, dtype).index_select(0, index)`, for those rows alone where the format allows."""
    if isinstance(weight, Compressed):
        return decompress_rows(weight, index).to(dtype)
    format = weight.format
    if format.block[0] != 1 or format.tiled_scales or format.transposed:
        return weight.dequantize(dtype).index_select(0, index)
    parts = [
        None if part is None else part.view(torch.uint8).index_select(0, index).view(part.dtype)
        for part in (weight.codes[: weight.shape[0]], weight.scales, weight.zero_points)
    ]
    return weight._with_rows(parts).dequantize(dtype)
