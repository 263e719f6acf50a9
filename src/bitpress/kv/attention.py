"""`sparse_attention` over a sliding window and compressed entries."""

import operator
from functools import lru_cache
from typing import Any

import torch

from bitpress._core import backend, kinds
from bitpress._core.checks import FLOATS, check_tensor, facts
from bitpress._core.graphs import needs_operator, register
from bitpress._core.integers import power_of_two
from bitpress._core.lazy import load
from bitpress._core.memory import allocator
from bitpress.kv.arguments import ANY, INT32, Plan, address, bind, check_sequences, dense, expect, in_rows
from bitpress.kv.cache import PagedCache, check_cache
from bitpress.kv.geometry import check_paged

Tensor = torch.Tensor
_WIDTH, _MOST_SPLITS = 512, 32


def sparse_attention(
    q: Tensor,
    sinks: Tensor,
    positions: Tensor,
    window: PagedCache,
    window_table: Tensor,
    entries: PagedCache | None = None,
    entry_table: Tensor | None = None,
    *,
    indices: Tensor | None = None,
    lengths: Tensor | None = None,
    sequences: Tensor | None = None,
    window_size: int = 128,
    scale: float = _WIDTH**-0.5,
) -> Tensor:
    """Attention of `q`, (tokens, heads, 512), in which every row is both key and value for all heads.

    Token t sees the last `window_size` rows of `window` up to `positions[t]`, and of `entries` those that
    `indices[t]` names, or without `indices` the first `lengths[t]`. Each head's sink is one more logit, with
    no value. Rows without a page and indices of -1 are left out, and a token at a negative position gives
    zeros. `sequences` is as for `index_scores`. The result is like `q`. Never waits for the device.
    """
    check_cache(window, "window", _WIDTH)
    if not torch.compiler.is_compiling():
        check_tensor(q, "q")
    if not (entries is None) == (entry_table is None) == (indices is None and lengths is None):
        raise ValueError("entries, entry_table, and indices or lengths must be given together")
    data, layout, page_rows = None, window.layout, window.tokens_per_block
    if entries is not None:
        check_cache(entries, "entries", _WIDTH)
        data, layout, page_rows = entries.data, entries.layout, entries.tokens_per_block
    out = q.new_empty(q.shape)
    tensors = positions, sequences, window.data, window_table, data, entry_table, indices, lengths, out
    settings = window.layout, window.tokens_per_block, layout, page_rows, window_size, scale
    if needs_operator():
        _attention_op(q.detach(), sinks.detach(), *tensors, *settings)
    else:
        _attention_into(q, sinks, *tensors, *settings)
    return out


def _attention_into(
    q: Tensor,
    sinks: Tensor,
    positions: Tensor,
    sequences: Tensor | None,
    window: Tensor,
    window_table: Tensor,
    entries: Tensor | None,
    entry_table: Tensor | None,
    indices: Tensor | None,
    lengths: Tensor | None,
    out: Tensor,
    window_layout: int,
    window_rows: int,
    entry_layout: int,
    entry_rows: int,
    window_size: int,
    scale: float,
) -> None:
    q, sinks, positions = dense(q, "q"), dense(sinks, "sinks", 2), dense(positions, "positions", 4)
    sequences = None if sequences is None else dense(sequences, "sequences", 4)
    window_table = in_rows(window_table, "window_table", 4)
    entry_table = None if entry_table is None else in_rows(entry_table, "entry_table", 4)
    indices = None if indices is None else dense(indices, "indices", 4)
    lengths = None if lengths is None else dense(lengths, "lengths", 4)
    tensors = q, sinks, positions, sequences, window, window_table, entries, entry_table, indices, lengths
    window_size, scale = operator.index(window_size), float(scale)
    known = tuple(None if x is None else facts(x) for x in tensors)
    start, sizes = _plan(known, window_layout, window_rows, entry_layout, entry_rows, window_size, scale)
    if start:
        start((*map(address, tensors), out.data_ptr()))
    elif len(q):
        load("bitpress.kv.cpu.attention").attention(tensors, out, sizes)


def _tiles(tokens: int, heads: int, rows: int, wide: bool, machine: backend.Hardware) -> tuple[int, ...]:
    """Splits, and a program's heads, rows at a time and lanes. Tuned on an H100."""
    if wide or machine.shared_bytes < 160 << 10:
        band, keys, lanes = (16, 16, 256) if wide else (16, 32, 128)
    elif tokens * heads <= 128 or heads <= 16:
        band, keys, lanes = 16, 64, 256
    else:
        band, keys, lanes = 64 if heads > 32 and machine.capability >= 90 else 32, 64, 256
    splits = min(machine.processors // max(tokens * -(-heads // band), 1), -(-rows // keys), _MOST_SPLITS)
    return max(splits, 1), band, keys, lanes


@lru_cache(1024)
def _plan(
    tensors: tuple[Any, ...],
    window_layout: int,
    window_rows: int,
    entry_layout: int,
    entry_rows: int,
    window_size: int,
    scale: float,
) -> Plan:
    q, sinks, positions, sequences, window, window_table, entries, entry_table, indices, lengths = tensors
    device = q[0]
    expect(q, "q", device, (ANY, ANY, _WIDTH))
    tokens, heads, _ = q[2]
    if not 0 <= window_size <= 1 << 30:
        raise ValueError(f"window_size must be from 0 to 2^30, got {window_size}")
    expect(sinks, "sinks", device, (heads,))
    expect(positions, "positions", device, (tokens,), INT32)
    near = check_paged(
        window, window_table, ("window", "window_table"), device, window_layout, _WIDTH, window_rows
    )
    batch, far, chosen = window_table[2][0], None, 0
    check_sequences(sequences, device, tokens, batch)
    if entries:
        far = check_paged(
            entries, entry_table, ("entries", "entry_table"), device, entry_layout, _WIDTH, entry_rows
        )
        expect(entry_table, "entry_table", device, (batch, ANY), INT32)
        chosen = min(entry_table[2][1] * entry_rows, 1 << 30)
    if indices:
        expect(indices, "indices", device, (tokens, ANY), INT32)
        chosen = indices[2][1]
    if lengths:
        expect(lengths, "lengths", device, (tokens,), INT32)
    if not backend.uses_triton(device):
        paged = near.cpu_sizes(window_table), far.cpu_sizes(entry_table) if far else (0,) * 9
        return None, ((tokens, heads, batch, window_size, chosen, kinds.float_bits(scale)), *paged)

    machine = backend.hardware(device)
    wide = kinds.F32 in (FLOATS[q[1]], window_layout, entry_layout) or not machine.shared_bytes
    splits, band, *tile = _tiles(tokens, heads, window_size + chosen, wide, machine)
    sizes = tokens, heads, batch, window_size, chosen, splits, kinds.float_bits(scale)
    caches = near.sizes(window_table), far.sizes(entry_table) if far else (0,) * 4
    layouts = window_layout, window_rows, entry_layout, entry_rows, min(near.align, far.align if far else 16)
    constants = FLOATS[q[1]], FLOATS[sinks[1]], *layouts, bool(indices), splits > 1, band, *tile
    programs = tokens * -(-heads // band) * splits
    attend = bind(device, "attention.ATTENTION", programs, (sizes, *caches), constants)
    if splits == 1:
        return lambda addresses: attend((*addresses, 0)), ()
    join = bind(device, "attention.JOIN", tokens * heads, ((splits,),), (FLOATS[q[1]], power_of_two(splits)))
    new_scratch = allocator((tokens, heads, splits, _WIDTH * q[1].itemsize + 32), torch.uint8, device)

    def start(addresses: tuple[int, ...]) -> None:
        scratch = new_scratch()
        attend((*addresses, scratch.data_ptr()))
        join((addresses[-1], scratch.data_ptr()))

    return start, ()


_attention_op = register(
    "sparse_attention_into(Tensor q, Tensor sinks, Tensor positions, Tensor? sequences, Tensor window,"
    " Tensor window_table, Tensor? entries, Tensor? entry_table, Tensor? indices, Tensor? lengths,"
    " Tensor(a!) out, SymInt window_layout, SymInt window_rows, SymInt entry_layout, SymInt entry_rows,"
    " SymInt window_size, float scale) -> ()",
    _attention_into,
)
