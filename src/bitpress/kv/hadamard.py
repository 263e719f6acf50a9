"""`hadamard`, for the queries of keys that were given the transform."""

import torch


def hadamard(x: torch.Tensor) -> torch.Tensor:
    """The orthogonal Hadamard transform of the last dimension, a power of two, computed in float32.

    Queries need it where the indexer's keys were given it.
    """
    width = x.shape[-1]
    if width & (width - 1) or not width or not x.is_floating_point():
        raise ValueError(
            f"x must be floats in rows of a power of two, got {x.dtype} of shape {tuple(x.shape)}"
        )
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    for stage in range(width.bit_length() - 1):
        low, high = y.unflatten(-1, (width >> stage + 1, 2, 1 << stage)).unbind(-2)
        y = torch.stack([low + high, low - high], -2).flatten(-3)
    return y.mul(width**-0.5).to(x.dtype)
