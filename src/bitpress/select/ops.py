"""`topk` and `topk_indices`."""

import operator
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from bitpress._core import backend
from bitpress._core.checks import FLOATS, check_tensor, float_kind, resolved
from bitpress._core.graphs import is_observed, needs_operator, register
from bitpress._core.walk import plan_walk
from bitpress.select import job, launch, plan, reference

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_INTEGERS = (torch.int32, torch.int64)


class _Call(NamedTuple):
    shape: tuple[int, ...]  # of the results
    copies: bool  # the rows must first be laid out one after another
    start: launch.Start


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
    values, indices = x.new_empty(call.shape), x.new_empty(call.shape, dtype=torch.int64)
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
    columns, (rows, row_step) = shape[dim], _rows(shape, strides, dim)
    result, inner = job.SORTED if sorted and k > 1 else job.UNSORTED, shape[dim + 1 :].numel()
    step = columns if row_step is None else row_step
    start = launch.prepare(device, dtype, rows, columns, step, k, largest, result, inner)
    return start and _Call((*shape[:dim], k, *shape[dim + 1 :]), row_step is None, start)


def _serves(device: torch.device, dtype: torch.dtype, shape: torch.Size, k: int, dim: int) -> bool:
    known = backend.uses_triton(device) and device.type in ("cuda", "cpu") and dtype in FLOATS
    return known and -len(shape) <= dim < len(shape) and 0 < k <= shape[dim] and k <= plan.MAX_K


def _rows(shape: torch.Size, strides: tuple[int, ...], dim: int) -> tuple[int, int | None]:
    """How many there are, and the step between them, or None if they are not evenly spaced runs."""
    others = [pair for d, pair in enumerate(zip(shape, strides, strict=True)) if d != dim]
    walk = plan_walk([size for size, _ in others], [stride for _, stride in others])
    even = len(walk.steps) == 1 and (strides[dim] == 1 or shape[dim] <= 1)
    return prod(size for size, _ in others), walk.steps[0] if even else None


def _run(call: _Call, x: torch.Tensor, dim: int, values: torch.Tensor, indices: torch.Tensor) -> None:
    rows = x.detach().movedim(dim, -1).contiguous() if call.copies else x
    call.start(rows.data_ptr(), 0, 0, indices.data_ptr(), values.data_ptr())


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


def topk_indices(
    scores: torch.Tensor,
    k: int,
    lengths: torch.Tensor | None = None,
    *,
    page_table: torch.Tensor | None = None,
    page_size: int | None = None,
) -> torch.Tensor:
    """The int32 indices of each row's k largest scores, in no order. Never waits for the device.

    `scores` is bf16, fp16 or fp32, of shape (..., columns). With `lengths`, integers of shape (...) on
    the same device, only that many scores of a row count. Slots that are left hold -1. Of equal scores
    the lower index is chosen, so the set is the same on every run; NaN is above everything.

    With `page_table`, integers of shape (..., pages), index i becomes
    `page_table[i // page_size] * page_size + i % page_size`, or -1 for a negative page.
    """
    if not torch.compiler.is_compiling():
        scores, k = resolved(scores, "scores"), operator.index(k)
    float_kind(scores.dtype, "scores")
    if k < 0 or not scores.dim() or scores.shape[-1] >= 1 << 31:
        raise ValueError(f"k must not be negative and scores must be rows under 2^31: {k} and {scores.shape}")
    rows = scores.shape[:-1]
    if lengths is not None:
        _check_integers(lengths, "lengths", scores, rows)
    if (page_table is None) != (page_size is None):
        raise ValueError("page_table and page_size must be given together")
    if page_table is not None and page_size is not None:
        _check_integers(page_table, "page_table", scores, None)
        covers = (
            page_table.dim()
            and 0 < page_size < 1 << 31
            and page_table.shape[-1] * page_size >= scores.shape[-1]
        )
        if not covers or page_table.shape[:-1] != rows:
            raise ValueError(
                f"page_table must have pages of a positive size for all columns of {tuple(scores.shape)},"
                f" got shape {tuple(page_table.shape)} and page_size {page_size}"
            )
    out = scores.new_empty((*rows, k), dtype=torch.int32)
    if needs_operator():
        _indices_op(scores.detach(), lengths, page_table, page_size or 0, out)
    else:
        _indices_into(scores, lengths, page_table, page_size or 0, out)
    return out


def _check_integers(x: torch.Tensor, name: str, scores: torch.Tensor, shape: torch.Size | None) -> None:
    if not torch.compiler.is_compiling():
        check_tensor(x, name)
    if x.dtype not in _INTEGERS:
        raise TypeError(f"{name} must be torch.int32 or torch.int64, got {x.dtype}")
    if x.device != scores.device:
        raise ValueError(f"{name} is on {x.device}, but scores are on {scores.device}")
    if shape is not None and x.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, one for each row, got {tuple(x.shape)}")


_last_rows = lru_cache(4096)(lambda shape, strides: _rows(shape, strides, len(shape) - 1))


def _indices_into(
    scores: torch.Tensor,
    lengths: torch.Tensor | None,
    page_table: torch.Tensor | None,
    page_size: int,
    out: torch.Tensor,
) -> None:
    (rows, step), columns, k = _last_rows(scores.shape, scores.stride()), scores.shape[-1], out.shape[-1]
    if not (rows and k):
        return
    if step is None:
        scores, step = scores.contiguous(), columns
    lengths, pages = None if lengths is None else lengths.contiguous(), (0, 0, 0)
    if page_table is not None:
        page_step = _last_rows(page_table.shape, page_table.stride())[1]
        if page_step is None:
            page_table, page_step = page_table.contiguous(), page_table.shape[-1]
        pages = page_table.itemsize, operator.index(page_size), page_step
    device, start = scores.device, None
    if backend.uses_triton(device):
        length_bytes = 0 if lengths is None else lengths.itemsize
        start = launch.prepare(
            device, scores.dtype, rows, columns, step, k, True, job.INDICES, 1, length_bytes, pages
        )
    if start:
        at = 0 if lengths is None else lengths.data_ptr(), 0 if page_table is None else page_table.data_ptr()
        start(scores.data_ptr(), *at, out.data_ptr(), 0)
    else:
        lengths = None if lengths is None else lengths.view(rows)
        page_table = None if page_table is None else page_table.reshape(rows, page_table.shape[-1])
        reference.topk_indices(
            scores.detach().reshape(rows, columns), lengths, page_table, page_size, out.view(rows, k)
        )


_topk_op = register(
    "topk_into(Tensor x, int dim, bool largest, bool sorted, Tensor(a!) values, Tensor(b!) indices) -> ()",
    _topk_into,
)
_indices_op = register(
    "topk_indices_into(Tensor scores, Tensor? lengths, Tensor? page_table, SymInt page_size,"
    " Tensor(a!) out) -> ()",
    _indices_into,
)
