"""`index_scores`, the indexer's score for every key that a token can see."""

from functools import lru_cache

import torch

from bitpress._core import backend, kinds
from bitpress._core.checks import FLOATS, Facts, check_tensor, facts
from bitpress._core.graphs import needs_operator, register
from bitpress._core.integers import power_of_two
from bitpress._core.lazy import load
from bitpress.kv import job
from bitpress.kv.arguments import ANY, INT32, Plan, address, bind, check_sequences, dense, expect, in_rows
from bitpress.kv.cache import PagedCache, check_cache
from bitpress.kv.geometry import check_paged

Tensor = torch.Tensor
_WIDTH, _MOST_HEADS = 128, 128
_PROGRAMS_EACH = 8  # on a processor. Tuned on an H100


def index_scores(
    q: Tensor,
    weights: Tensor,
    keys: PagedCache,
    block_table: Tensor,
    lengths: Tensor,
    *,
    sequences: Tensor | None = None,
    columns: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """`scale * sum(weights[t, h] * relu(q[t, h] @ key[e]) for h)`, as float32 of shape (tokens, columns).

    `q` is (tokens, heads, 128) and `weights` (tokens, heads). Token t sees `lengths[t]` keys, through row
    `sequences[t]` of `block_table`; without `sequences`, the rows have equal shares of the tokens. Columns
    from `lengths[t]` on are undefined, so give the same `lengths` to `topk_indices`. A key without a page
    scores minus infinity. `columns` defaults to all that the table covers, and `scale` to
    `(heads * 128) ** -0.5`. Never waits for the device.
    """
    check_cache(keys, "keys", _WIDTH)
    if not torch.compiler.is_compiling():
        check_tensor(q, "q")
        check_tensor(block_table, "block_table")
    if q.dim() != 3 or block_table.dim() != 2:
        raise ValueError(f"q must have 3 dimensions and block_table 2, got {q.dim()} and {block_table.dim()}")
    columns = block_table.shape[1] * keys.tokens_per_block if columns is None else columns
    if not 0 <= columns <= 1 << 30:
        raise ValueError(f"columns must be from 0 to 2^30, got {columns}")
    out = q.new_empty((q.shape[0], columns), dtype=torch.float32)
    arguments = lengths, sequences, keys.data, block_table, out, keys.layout, keys.tokens_per_block, scale
    if needs_operator():
        _scores_op(q.detach(), weights.detach(), *arguments)
    else:
        _scores_into(q, weights, *arguments)
    return out


def _scores_into(
    q: Tensor,
    weights: Tensor,
    lengths: Tensor,
    sequences: Tensor | None,
    keys: Tensor,
    table: Tensor,
    out: Tensor,
    layout: int,
    page_rows: int,
    scale: float | None,
) -> None:
    q, weights, lengths = dense(q, "q"), dense(weights, "weights", 2), dense(lengths, "lengths", 4)
    sequences = None if sequences is None else dense(sequences, "sequences", 4)
    table = in_rows(table, "block_table", 4)
    scale = max(q.shape[1] * _WIDTH, 1) ** -0.5 if scale is None else float(scale)
    known = *map(facts, (q, weights, lengths, keys, table)), None if sequences is None else facts(sequences)
    start, sizes = _plan(*known, layout, page_rows, out.shape[1], scale)
    tensors = q, weights, lengths, sequences, keys, table, out
    if start:
        start(tuple(map(address, tensors)))
    elif len(q):
        load("bitpress.kv.cpu.attention").scores(tensors, *sizes, scale)


@lru_cache(1024)
def _plan(
    q: Facts,
    weights: Facts,
    lengths: Facts,
    keys: Facts,
    table: Facts,
    sequences: Facts | None,
    layout: int,
    page_rows: int,
    columns: int,
    scale: float,
) -> Plan:
    device, (tokens, heads, _) = q[0], q[2]
    expect(q, "q", device, (ANY, ANY, _WIDTH))
    if not 0 < heads <= _MOST_HEADS:
        raise ValueError(f"q must have 1 to {_MOST_HEADS} heads, got {heads}")
    expect(weights, "weights", device, (tokens, heads))
    expect(lengths, "lengths", device, (tokens,), INT32)
    geometry = check_paged(keys, table, ("keys", "block_table"), device, layout, _WIDTH, page_rows)
    check_sequences(sequences, device, tokens, table[2][0])
    if not backend.uses_triton(device):
        return None, (geometry.cpu_sizes(table),)

    machine = backend.hardware(device)
    in_e4m3 = (
        machine.capability >= 89 and q[1] != torch.float32 and layout in (job.FP8, job.FP8_SCALED, job.MXFP4)
    )
    tile = 128 if in_e4m3 and heads <= 64 else 16 if q[1] == torch.float32 and machine.capability else 64
    wanted = -(-_PROGRAMS_EACH * machine.processors // max(tokens, 1))  # programs for a token
    span = max(-(-columns // (max(wanted, 1) * tile)), 1) * tile
    sizes = tokens, heads, table[2][0], columns, span, kinds.float_bits(scale)
    padded = max(power_of_two(heads), 16)
    constants = FLOATS[q[1]], FLOATS[weights[1]], layout, page_rows, geometry.align, padded, in_e4m3, tile
    programs = tokens * -(-columns // span)
    return bind(device, "scores.SCORES", programs, (sizes, geometry.sizes(table)), constants), ()


_scores_op = register(
    "index_scores_into(Tensor q, Tensor weights, Tensor lengths, Tensor? sequences, Tensor keys,"
    " Tensor block_table, Tensor(a!) out, SymInt layout, SymInt tokens_per_block, float? scale) -> ()",
    _scores_into,
)
