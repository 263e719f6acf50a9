"""`topk_indices`, the top-k for indexers."""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch

from bitpress._core import backend
from bitpress._core.checks import FLOATS, Facts, checked_facts, float_kind
from bitpress._core.graphs import is_observed, register
from bitpress._core.launch import Start
from bitpress._core.lazy import load
from bitpress._core.memory import allocator
from bitpress.select import job, launch, reference

_INTEGERS = (torch.int32, torch.int64)


class _Call(NamedTuple):
    new_indices: Callable[[], torch.Tensor]
    rows: int
    copies_scores: bool  # whose rows must first be laid out one after another
    copies_table: bool
    start: Start | None  # of the Triton kernels
    cpu_sizes: tuple[int, ...]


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
    if torch.compiler.is_compiling():
        _check(k, page_size, *_facts(scores, lengths, page_table))
    else:
        scores = scores.resolve_neg() if isinstance(scores, torch.Tensor) and scores.is_neg() else scores
        call = _plan(operator.index(k), page_size, *_facts(scores, lengths, page_table))
        if not is_observed():
            return _fill(call, scores, lengths, page_table, page_size, call.new_indices())
    out = scores.new_empty((*scores.shape[:-1], k), dtype=torch.int32)
    _indices_op(scores.detach(), lengths, page_table, page_size, out)
    return out


def _facts(
    scores: torch.Tensor, lengths: torch.Tensor | None, page_table: torch.Tensor | None
) -> tuple[Facts, Facts | None, Facts | None]:
    return (
        checked_facts(scores, "scores"),
        None if lengths is None else checked_facts(lengths, "lengths"),
        None if page_table is None else checked_facts(page_table, "page_table"),
    )


def _check(k: int, page_size: int | None, scores: Facts, lengths: Facts | None, table: Facts | None) -> None:
    device, dtype, shape, _ = scores
    float_kind(dtype, "scores")
    if k < 0 or not shape or shape[-1] >= 1 << 31:
        raise ValueError(f"k must not be negative and scores must be rows under 2^31: {k} and {shape}")
    for name, facts in (("lengths", lengths), ("page_table", table)):
        if facts is not None and facts[1] not in _INTEGERS:
            raise TypeError(f"{name} must be torch.int32 or torch.int64, got {facts[1]}")
        if facts is not None and facts[0] != device:
            raise ValueError(f"{name} is on {facts[0]}, but scores are on {device}")
    if lengths is not None and lengths[2] != shape[:-1]:
        raise ValueError(
            f"lengths must have shape {tuple(shape[:-1])}, one for each row, got {tuple(lengths[2])}"
        )
    if (table is None) != (page_size is None):
        raise ValueError("page_table and page_size must be given together")
    if table is not None and page_size is not None:
        pages = table[2]
        covers = len(pages) and 0 < page_size < 1 << 31 and pages[-1] * page_size >= shape[-1]
        if not covers or pages[:-1] != shape[:-1]:
            raise ValueError(
                f"page_table must have pages of a positive size for all columns of {tuple(shape)},"
                f" got shape {tuple(pages)} and page_size {page_size}"
            )


@lru_cache(4096, typed=True)
def _plan(k: int, page_size: int | None, scores: Facts, lengths: Facts | None, table: Facts | None) -> _Call:
    _check(k, page_size, scores, lengths, table)
    device, dtype, shape, strides = scores
    rows, step = launch.find_rows(shape, strides, len(shape) - 1)
    pages, start = (0, 0, 0), None
    page_step = 0 if table is None else launch.find_rows(*table[2:], len(shape) - 1)[1]
    if table is not None and page_size is not None:
        pages = table[1].itemsize, operator.index(page_size), table[2][-1] if page_step is None else page_step
    sizes = shape[-1], shape[-1] if step is None else step, k
    length_bytes = 0 if lengths is None else lengths[1].itemsize
    if backend.uses_triton(device) and rows and k:
        start = launch.prepare(device, dtype, rows, *sizes, True, job.INDICES, 1, length_bytes, pages)
    cpu_sizes = () if backend.uses_triton(device) else (FLOATS[dtype], *sizes, length_bytes, *pages)
    new_indices = allocator((*shape[:-1], k), torch.int32, device)
    return _Call(new_indices, rows, step is None, page_step is None, start, cpu_sizes)


def _fill(
    call: _Call,
    scores: torch.Tensor,
    lengths: torch.Tensor | None,
    page_table: torch.Tensor | None,
    page_size: int | None,
    out: torch.Tensor,
) -> torch.Tensor:
    _, rows, copies_scores, copies_table, start, cpu_sizes = call
    scores = scores.contiguous() if copies_scores else scores
    lengths = None if lengths is None else lengths.contiguous()
    page_table = page_table.contiguous() if page_table is not None and copies_table else page_table
    at = 0 if lengths is None else lengths.data_ptr(), 0 if page_table is None else page_table.data_ptr()
    if start:
        start((scores.data_ptr(), *at, out.data_ptr(), 0, 0))
    elif cpu_sizes:
        owners = scores, lengths, page_table, out
        load("bitpress.select.cpu").select((scores.data_ptr(), *at, out.data_ptr()), rows, cpu_sizes, owners)
    elif out.numel():
        lengths = None if lengths is None else lengths.view(rows)
        page_table = None if page_table is None else page_table.reshape(rows, page_table.shape[-1])
        scores = scores.detach().reshape(rows, scores.shape[-1])
        reference.topk_indices(scores, lengths, page_table, page_size or 0, out.view(rows, -1))
    return out


def _indices_into(
    scores: torch.Tensor,
    lengths: torch.Tensor | None,
    page_table: torch.Tensor | None,
    page_size: int | None,
    out: torch.Tensor,
) -> None:
    call = _plan(out.shape[-1], page_size, *_facts(scores, lengths, page_table))
    _fill(call, scores, lengths, page_table, page_size, out)


_indices_op = register(
    "topk_indices_into(Tensor scores, Tensor? lengths, Tensor? page_table, SymInt? page_size,"
    " Tensor(a!) out) -> ()",
    _indices_into,
)
