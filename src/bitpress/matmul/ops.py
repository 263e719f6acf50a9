"""`linear`, and the operators through which graphs and autograd see a small weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import functional

from bitpress._core import backend
from bitpress._core.checks import FLOATS, float_kind, resolved
from bitpress._core.graphs import needs_operator, register
from bitpress._core.lazy import load
from bitpress.lossless.compressed import Compressed
from bitpress.matmul import fused
from bitpress.matmul.weights import Tensors, Weight, expand, flatten, take_rows, unflatten


def linear(x: torch.Tensor, weight: Weight, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`torch.nn.functional.linear` for a `QuantizedTensor` or a `Compressed` of shape (rows, columns).

    `x` is (..., columns) in bf16, fp16 or fp32, which is also the dtype of the bias, the result and a
    compressed weight. Sums are in float32, and the same on every run. Few rows of `x` are multiplied without
    expanding the weight. Gradients reach `x` and the bias. Does not wait for a GPU.
    """
    if not isinstance(weight, Weight):
        raise TypeError(f"weight must be a QuantizedTensor or a Compressed, got {type(weight).__name__}")
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a torch.Tensor, got {type(x).__name__}")
    if not (bias is None or isinstance(bias, torch.Tensor)):
        raise TypeError(f"bias must be a torch.Tensor or None, got {type(bias).__name__}")
    if torch.is_autocast_enabled(kind := "cuda" if x.is_cuda else "cpu") and x.dtype in FLOATS:
        dtype = torch.get_autocast_dtype(kind)
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    elif isinstance(weight, Compressed) and weight.dtype is not x.dtype:
        raise TypeError(f"x must have the weight's dtype, {weight.dtype}, got {x.dtype}")
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(y).tangent is not None for y in (x, bias) if y is not None
    ):
        raise NotImplementedError(
            "linear has no forward-mode derivative; use backward(), or expand the weight"
        )
    learns = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    if learns or needs_operator():
        _check(x, weight, bias)
        return linear_op(x, bias, *flatten(weight))  # type: ignore[no-any-return]
    return multiply(x, weight, bias)


def _check(x: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> None:
    shape, device = weight.shape, x.device
    float_kind(x.dtype, "x")
    if isinstance(weight, Compressed):
        float_kind(weight.dtype, "weight")
    if len(shape) != 2:
        raise ValueError(f"weight must have shape (rows, columns), got {tuple(shape)}")
    if not x.dim() or x.shape[-1] != shape[1]:
        raise ValueError(f"x must have shape (..., {shape[1]}) like the weight's rows, got {tuple(x.shape)}")
    if weight.device != device:
        raise ValueError(f"x is on {device}, but the weight is on {weight.device}")
    if bias is not None and (
        bias.dtype is not x.dtype or bias.dim() != 1 or bias.shape[0] != shape[0] or bias.device != device
    ):
        got = f"{bias.dtype} of shape {tuple(bias.shape)} on {bias.device}"
        raise ValueError(f"bias must be {x.dtype} of shape ({shape[0]},) on {device}, got {got}")


def multiply(x: torch.Tensor, weight: Weight, bias: torch.Tensor | None) -> torch.Tensor:
    """`linear` itself, unseen by autograd and tracers."""
    x, bias = resolved(x, "x"), None if bias is None else resolved(bias, "bias").contiguous()
    _check(x, weight, bias)
    run = fused.multiply if backend.uses_triton(x.device) else load("bitpress.matmul.on_cpu").multiply
    out = run(x, weight, bias) if x.numel() and weight.shape[0] else None
    return functional.linear(x, expand(weight, x.dtype), bias) if out is None else out


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[2])
    ctx.numbers = inputs[3]


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    tensors, (for_x, for_bias, *_) = list(ctx.saved_tensors), ctx.needs_input_grad
    return (
        grad @ expand_op(tensors, ctx.numbers, grad.dtype) if for_x else None,
        grad.flatten(0, -2).sum(0) if for_bias and grad.dim() > 1 else grad if for_bias else None,
        # torch takes a list with a None in it for one plain argument.
        None if any(part is None for part in tensors) else [None] * len(tensors),
        None,
    )


def _shaped(tensors: Tensors, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return tensors[0].new_empty(shape, dtype=dtype)  # type: ignore[union-attr]


linear_op = register(
    "linear(Tensor x, Tensor? bias, Tensor?[] tensors, SymInt[] numbers) -> Tensor",
    lambda x, bias, *weight: multiply(x, unflatten(*weight), bias).contiguous(),
    fake=lambda x, _bias, _tensors, numbers: x.new_empty((*x.shape[:-1], numbers[-2])),
)
torch.library.register_autograd(linear_op, _backward, setup_context=_save_weight)
expand_op = register(
    "expand_weight(Tensor?[] tensors, SymInt[] numbers, ScalarType dtype) -> Tensor",
    lambda tensors, numbers, dtype: expand(unflatten(tensors, numbers), dtype),
    fake=lambda tensors, numbers, dtype: _shaped(tensors, numbers[-2:], dtype),
)
rows_op = register(
    "weight_rows(Tensor index, Tensor?[] tensors, SymInt[] numbers, ScalarType dtype) -> Tensor",
    lambda index, tensors, numbers, dtype: take_rows(unflatten(tensors, numbers), index, dtype),
    fake=lambda index, tensors, numbers, dtype: _shaped(tensors, (index.shape[0], numbers[-1]), dtype),
)
