"""`topk`, the stand-in for torch's."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from bitpress._core import backend
from bitpress._core.checks import FLOATS
from bitpress._core.graphs import is_observed, register
from bitpress._core.launch import Start
from bitpress._core.memory import allocator
from bitpress.select import job, launch, plan

_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _Call(NamedTuple):
    new_values: Callable[[], torch.Tensor]
    new_indices: Callable[[], torch.Tensor]
    copies: bool  # the rows must first be laid out one after another
    start: Start


def topk(
    x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, **out: Any
) -> Any:
    """`torch.topk`, with its results, errors and gradient. Never waits for the device.

    bf16, fp16 and fp32 on a GPU take bitpress's kernels if k is at most 4,096; all else goes to torch.
    In those kernels, of equal scores the one with the lower index is chosen first and sorted first.
    NaN is above everything, and -0 equals 0.
    """
    plain = type(x) in _PLAIN and type(dim) is int and type(largest) is type(sorted) is bool and not out
    if not (plain and isinstance(k, int | torch.SymInt) and type(k) is not bool):
        return torch.topk(x, k, dim, largest, sorted, **out)
    if torch.compiler.is_compiling():
        return _topk_in_graph(x, k, dim, largest, sorted)
    call = None if is_observed() else _plan_call(x, k, dim, largest, sorted)
    if call is None:
        return torch.topk(x, k, dim, largest, sorted)
    differentiates = x.requires_grad or forward_ad._current_level >= 0
    return torch.return_types.topk((_Select.apply if differentiates else _select)(x, call, dim))


def _select(x: torch.Tensor, call: _Call, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    values, indices = call.new_values(), call.new_indices()
    _run(call, x, dim, values, indices)
    return values, indices


class _Select(torch.autograd.Function):
    """Like torch's, it keeps the indices and not the input."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, call: _Call, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
        values, indices = _select(x, call, dim)
        context.mark_non_differentiable(indices)
        context.save_for_backward(indices)
        context.save_for_forward(indices)
        context.shape, context.dim = x.shape, dim
        return values, indices

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        zeros = gradients[0].new_zeros(context.shape)
        return zeros.scatter(context.dim, context.saved_tensors[0], gradients[0]), None, None

    @staticmethod
    def jvp(context: Any, *tangents: torch.Tensor) -> tuple[torch.Tensor, None]:
        return tangents[0].gather(context.dim, context.saved_tensors[0]), None


def _plan_call(x: torch.Tensor, k: int, dim: int, largest: bool, sorted: bool) -> _Call | None:
    device = x.device
    if not backend.uses_triton(device) or x.is_neg():
        return None
    try:
        x.data_ptr()
        return _plan(device, x.dtype, x.shape, x.stride(), k, dim, largest, sorted)
    except RuntimeError:  # sparse or nested
        return None


@lru_cache(4096)
def _plan(
    device: torch.device,
    dtype: torch.dtype,
    shape: torch.Size,
    strides: tuple[int, ...],
    k: int,
    dim: int,
    largest: bool,
    sorted: bool,
) -> _Call | None:
    if not (_serves(device, dtype, shape, k, dim) and shape.numel()):
        return None
    dim %= len(shape)
    columns, (rows, row_step) = shape[dim], launch.find_rows(shape, strides, dim)
    result, inner = job.SORTED if sorted and k > 1 else job.UNSORTED, shape[dim + 1 :].numel()
    step = columns if row_step is None else row_step
    start = launch.prepare(device, dtype, rows, columns, step, k, largest, result, inner)
    out = (*shape[:dim], k, *shape[dim + 1 :])
    return start and _Call(
        allocator(out, dtype, device), allocator(out, torch.int64, device), row_step is None, start
    )


def _serves(device: torch.device, dtype: torch.dtype, shape: torch.Size, k: int, dim: int) -> bool:
    known = backend.uses_triton(device) and device.type in ("cuda", "cpu") and dtype in FLOATS
    return known and -len(shape) <= dim < len(shape) and 0 < k <= shape[dim] and k <= plan.MAX_K


def _run(call: _Call, x: torch.Tensor, dim: int, values: torch.Tensor, indices: torch.Tensor) -> None:
    rows = x.detach().movedim(dim, -1).contiguous() if call.copies else x
    call.start((rows.data_ptr(), 0, 0, indices.data_ptr(), values.data_ptr(), 0))


def _topk_in_graph(x: torch.Tensor, k: int, dim: int, largest: bool, sorted: bool) -> Any:
    if not _serves(x.device, x.dtype, x.shape, k, dim):
        return torch.topk(x, k, dim, largest, sorted)
    shape = list(x.shape)
    shape[dim] = k
    values, indices = x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)
    _topk_op(x.detach(), dim, largest, sorted, values, indices)
    return torch.return_types.topk((x.gather(dim, indices) if x.requires_grad else values, indices))


def _topk_into(
    x: torch.Tensor, dim: int, largest: bool, sorted: bool, values: torch.Tensor, indices: torch.Tensor
) -> None:
    call = _plan_call(x, indices.shape[dim], dim, largest, sorted)
    if call and values.is_contiguous() and indices.is_contiguous():
        _run(call, x, dim, values, indices)
    else:
        torch.topk(x, indices.shape[dim], dim, largest, sorted, out=(values, indices))


_topk_op = register(
    "topk_into(Tensor x, int dim, bool largest, bool sorted, Tensor(a!) values, Tensor(b!) indices) -> ()",
    _topk_into,
)
