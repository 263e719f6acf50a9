"""The two pooling ops, with TensorRT-LLM's arguments."""

import operator
from functools import lru_cache
from typing import Any

import torch

from bitpress._core import backend
from bitpress._core.checks import FLOATS, Facts, facts
from bitpress._core.graphs import needs_operator, register
from bitpress._core.lazy import load
from bitpress.kv.arguments import (
    ANY,
    FP32,
    INT32,
    Plan,
    bind,
    byte_steps,
    check_sizes,
    dense,
    expect,
    in_rows,
    written,
)

Tensor = torch.Tensor


def compressor_prefill_reduction(
    kv_score: Tensor,
    ape: Tensor,
    paged_kv: Tensor,
    paged_score: Tensor,
    block_table_kv: Tensor,
    block_table_score: Tensor,
    output: Tensor,
    kv_lens: Tensor,
    start_pos: Tensor,
    cu_seq_lens: Tensor,
    cu_kv_comp: Tensor,
    batch_size: int,
    page_size: int,
    head_dim: int,
    compress_ratio: int,
    max_outputs: int,
) -> None:
    """Stores tokens `start_pos` to `kv_lens` of each sequence in the pools, and pools the windows they close.

    Sequence b's tokens begin at row `cu_seq_lens[b]` of `kv_score`, and its entries at row `cu_kv_comp[b]`
    of `output`. `max_outputs` is not needed, and has no effect. Never waits for the device.
    """
    tensors = kv_score, ape, paged_kv, paged_score, block_table_kv, block_table_score, output, kv_lens
    sizes = batch_size, page_size, head_dim, compress_ratio, max_outputs
    (_prefill_op if needs_operator() else _prefill)(*tensors, start_pos, cu_seq_lens, cu_kv_comp, *sizes)


def compressor_paged_kv_compress(
    kv_score: Tensor,
    ape: Tensor,
    paged_kv: Tensor,
    paged_score: Tensor,
    block_table_kv: Tensor,
    block_table_score: Tensor,
    output: Tensor,
    kv_lens: Tensor,
    cu_seq_lens: Tensor,
    cu_kv_comp: Tensor,
    batch_size: int,
    page_size: int,
    head_dim: int,
    compress_ratio: int,
    next_n: int,
) -> None:
    """`compressor_prefill_reduction` for the last `next_n` tokens of each sequence.

    Unlike there, new tokens are rounded to the pools' dtype before they are pooled.
    """
    tensors = kv_score, ape, paged_kv, paged_score, block_table_kv, block_table_score, output, kv_lens
    sizes = batch_size, page_size, head_dim, compress_ratio, next_n
    (_decode_op if needs_operator() else _reduce)(*tensors, cu_seq_lens, cu_kv_comp, *sizes)


def _prefill(*arguments: Any) -> None:
    *tensors, start_pos, cu_seq_lens, cu_kv_comp, batch, page, width, ratio, _ = arguments
    rest: Any = cu_seq_lens, cu_kv_comp, batch, page, width, ratio, 0, dense(start_pos, "start_pos", 4)
    _reduce(*tensors, *rest)


def _reduce(
    kv_score: Tensor,
    ape: Tensor,
    paged_kv: Tensor,
    paged_score: Tensor,
    table_kv: Tensor,
    table_score: Tensor,
    output: Tensor,
    kv_lens: Tensor,
    cu_seq_lens: Tensor,
    cu_kv_comp: Tensor,
    batch: int,
    page: int,
    width: int,
    ratio: int,
    next_n: int,
    start_pos: Tensor | None = None,
) -> None:
    """Takes the decode op's arguments, or for prefill a `next_n` of 0 and `start_pos`."""
    tensors = (
        in_rows(kv_score, "kv_score"),
        dense(ape, "ape"),
        written(paged_kv, "paged_kv"),
        written(paged_score, "paged_score"),
        in_rows(table_kv, "block_table_kv", 4),
        in_rows(table_score, "block_table_score", 4),
        written(output, "output"),
        dense(kv_lens, "kv_lens", 4),
        dense(cu_seq_lens, "cu_seq_lens", 4),
        dense(cu_kv_comp, "cu_kv_comp", 4),
        *(() if start_pos is None else (start_pos,)),
    )
    start, sizes = _plan(batch, page, width, ratio, next_n, *map(facts, tensors))
    at = (*map(Tensor.data_ptr, tensors), 0)[:11]
    if start:
        start(at)
    else:
        load("bitpress.kv.cpu.reduction").reduce(at, sizes, tensors)


def _teams(ratio: int, width: int, windows: int, next_n: int) -> tuple[int, int]:
    """A program's teams, and the channels of each, for about so many windows. Tuned on an H100."""
    if ratio == 4:
        return (1, 128) if next_n and width == 512 else (2 if next_n == 1 else 4, 128)
    if windows * width <= 1 << 13:
        return 16, 32
    return 2 if next_n == 1 and windows * width >= 1 << 17 else 4, 128


@lru_cache(1024, typed=True)
def _plan(batch: int, page: int, width: int, ratio: int, next_n: int, *tensors: Facts) -> Plan:
    kv_score, ape, paged_kv, paged_score, table_kv, table_score, output, *lists = tensors
    batch, page, width, ratio, next_n = map(operator.index, (batch, page, width, ratio, next_n))
    device, state = kv_score[0], check_sizes(ratio, width)
    if batch < 0 or not 0 < page <= 1 << 30:
        raise ValueError(
            f"batch_size must not be negative and page_size must be positive: {batch} and {page}"
        )
    decode = len(lists) == 3  # without start_pos
    if decode and not 0 < next_n <= 1 << 30:
        raise ValueError(f"next_n must be positive and at most 2^30, got {next_n}")
    expect(kv_score, "kv_score", device, (ANY, 2 * state))
    expect(ape, "ape", device, (ratio, state), FP32)
    expect(paged_kv, "paged_kv", device, (ANY, page, state))
    expect(paged_score, "paged_score", device, (ANY, page, state), (paged_kv[1],))
    expect(output, "output", device, (ANY, width))
    pools = []
    for name, pool, table in [("kv", paged_kv, table_kv), ("score", paged_score, table_score)]:
        expect(table, f"block_table_{name}", device, (ANY, ANY), INT32, batch)
        page_step, row_step = byte_steps(pool, f"paged_{name}")
        pools.append((min(pool[2][0], 1 << 31), page_step, table[2][1], table[3][0], row_step))
    for name, numbers in zip(("kv_lens", "cu_seq_lens", "cu_kv_comp", "start_pos"), lists, strict=False):
        expect(numbers, name, device, (ANY,), INT32, batch)
    tokens, (output_step,) = kv_score[2][0], byte_steps(output, "output")
    sizes = batch, tokens, kv_score[3][0] * kv_score[1].itemsize, output[2][0], output_step, next_n
    constants = FLOATS[kv_score[1]], FLOATS[paged_kv[1]], FLOATS[output[1]], ratio, width, page
    if not backend.uses_triton(device):
        return None, (sizes + constants, *pools)

    groups, columns = _teams(ratio, width, batch if decode else tokens // ratio, next_n)
    span, ragged = 4 * groups if ratio == 4 else ratio, not decode and batch > 1
    if ragged:
        shares, tasks = span.bit_length() - 1, batch + tokens // span
    else:  # enough for the windows that the tokens touch; at ratio 4 they also feed the next
        shares = (min(next_n or tokens, tokens) + (6 if ratio == 4 else ratio - 2)) // span + 1
        tasks = batch * shares
    variant = *constants, decode, ragged, groups, columns
    programs = tasks * width // columns if batch else 0
    return bind(device, "reduction.REDUCTION", programs, ((*sizes, shares), *pools), variant), ()


_TENSORS = (
    "Tensor kv_score, Tensor ape, Tensor(a!) paged_kv, Tensor(b!) paged_score, Tensor block_table_kv,"
    " Tensor block_table_score, Tensor(c!) output, Tensor kv_lens"
)
_REST = (
    "Tensor cu_seq_lens, Tensor cu_kv_comp, SymInt batch_size, SymInt page_size, SymInt head_dim,"
    " SymInt compress_ratio"
)
_prefill_op = register(
    f"compressor_prefill_reduction({_TENSORS}, Tensor start_pos, {_REST}, SymInt max_outputs) -> ()", _prefill
)
_decode_op = register(f"compressor_paged_kv_compress({_TENSORS}, {_REST}, SymInt next_n) -> ()", _reduce)
