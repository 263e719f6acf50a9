"""Operators of `torch.nn.functional` that allocate at most `budget`, their result included."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from bitpress.tiling.fitted import DEFAULT, Budget, Planner
from bitpress.tiling.sizes import Policy, parse_budget

__all__ = ["conv2d", "conv3d", "group_norm", "rms_norm", "scaled_dot_product_attention", "upsample_conv2d"]

Tensor = torch.Tensor
Sizes = int | Sequence[int]


def _upsample_conv2d(x: Tensor, scale_factor: Any, mode: str, *convolution: Any) -> Tensor:
    return functional.conv2d(functional.interpolate(x, scale_factor=scale_factor, mode=mode), *convolution)


# The dimensions that are tried, in order: rows or frames first, and the batch last.
_CONV2D, _CONV3D = Planner(functional.conv2d, (2, 3, 0)), Planner(functional.conv3d, (2, 3, 4, 0))
_UPSAMPLE = Planner(_upsample_conv2d, (2, 3, 0))
_ATTENTION = Planner(functional.scaled_dot_product_attention)
_RMS_NORM, _GROUP_NORM = Planner(functional.rms_norm), Planner(functional.group_norm)


def _run(planner: Planner, budget: Budget, policy: Policy, *args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = planner.run(args, kwargs, None if budget is None else parse_budget(budget), policy)
    return result


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    budget: Budget = None,
    policy: Policy = DEFAULT,
) -> Tensor:
    """In bands of rows; or of columns or the batch, if only those fit."""
    return _run(_CONV2D, budget, policy, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    budget: Budget = None,
    policy: Policy = DEFAULT,
) -> Tensor:
    """In chunks of frames; or along another dimension, if only that fits."""
    return _run(_CONV3D, budget, policy, input, weight, bias, stride, padding, dilation, groups)


def upsample_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    scale_factor: float | Sequence[float] = 2,
    mode: str = "nearest",
    budget: Budget = None,
    policy: Policy = DEFAULT,
) -> Tensor:
    """`conv2d` of `interpolate(input, scale_factor=, mode=)`. For a whole factor, in bands of both."""
    return _run(
        _UPSAMPLE, budget, policy, input, scale_factor, mode, weight, bias, stride, padding, dilation, groups
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    budget: Budget = None,
    policy: Policy = DEFAULT,
) -> Tensor:
    """In pieces of heads and queries, each with all its keys."""
    given = query, key, value, attn_mask, dropout_p, is_causal
    return _run(_ATTENTION, budget, policy, *given, scale=scale, enable_gqa=enable_gqa)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    budget: Budget = None,
    policy: Policy = DEFAULT,
) -> Tensor:
    """In bands along the longest dimension that is not normalised."""
    return _run(_RMS_NORM, budget, policy, input, tuple(normalized_shape), weight, eps)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    budget: Budget = None,
    policy: Policy = DEFAULT,
) -> Tensor:
    """In two passes over bands: one for the statistics of the whole tensor, and one to apply them."""
    return _run(_GROUP_NORM, budget, policy, input, num_groups, weight, bias, eps)
