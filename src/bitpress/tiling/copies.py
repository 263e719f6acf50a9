"""Copies between bands, which have their channels last, and tensors in other layouts."""

import torch

from bitpress._core import backend
from bitpress._core.checks import FLOATS
from bitpress.tiling import launch

_LEAST_CHANNELS = 8  # below this a tile would be mostly empty


def _suits_the_kernel(target: torch.Tensor, source: torch.Tensor) -> bool:
    return (
        3 <= target.dim() == source.dim() <= 5
        and (target.stride(1) == 1) != (source.stride(1) == 1)
        and backend.uses_triton(target.device)
        and (target.device, target.dtype, target.shape) == (source.device, source.dtype, source.shape)
        and target.dtype in FLOATS
        and target.shape[1] >= _LEAST_CHANNELS
        and 0 < target.numel() // target.shape[1] < 1 << 30
        and not source.is_neg()
    )


def copy(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`target.copy_(source)`, which itself changes a layout far below the memory's speed."""
    if not _suits_the_kernel(target, source):
        return target.copy_(source)
    to_last = target.stride(1) == 1
    launch.turn(*((target, source) if to_last else (source, target)), to_last)
    return target
