"""Cuts integer weights into LZ4 blocks."""

import operator
from math import gcd
from typing import NamedTuple

import torch

from bitpress._core.checks import FLOATS
from bitpress._core.threads import map_ahead
from bitpress.quant.format import Format, nibbles
from bitpress.quant.lz4.blocks import MAX_BLOCK_BYTES
from bitpress.quant.tensor import QuantizedTensor


class Lz4Blocks(NamedTuple):
    """The arguments of `dequantize_lz4` and `Lz4Tensor`, by name: pass `**packed._asdict()`."""

    blocks: list[bytes]
    counts: list[int]
    scales: torch.Tensor
    zero_points: torch.Tensor | int
    bits: int
    group_size: int


def pack_lz4(q: QuantizedTensor, *, block_bytes: int = 16 << 10, level: int = 0) -> Lz4Blocks:
    """Compresses INT4 or INT8 weights, flattened, into raw LZ4 blocks of `block_bytes` of codes each.

    `level` is 0 for LZ4's fast search, or 1 to 12 for its slower ones, whose blocks are smaller.
    """
    import lz4.block

    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"q must be a QuantizedTensor, got {type(q).__name__}; see quantize()")
    plain = q.format == Format(q.format.element, q.format.block) and q.scales.dtype in FLOATS
    if "int" not in q.format.element or not plain or any(part is not None for part in q._parts()[3:]):
        raise ValueError(
            f"only integer codes with nothing but float scales and zero points can be packed, got {q}"
        )
    if not (0 < operator.index(block_bytes) <= MAX_BLOCK_BYTES and 0 <= operator.index(level) <= 12):
        raise ValueError(
            f"block_bytes must be 1 to {MAX_BLOCK_BYTES:,} and level 0 to 12, got {block_bytes}, {level}"
        )
    q, bits = q.to("cpu"), q.format.bits
    codes, each, total = _flat_codes(q).numpy(), block_bytes * 8 // bits, q.shape.numel()
    search = {"mode": "high_compression", "compression": level} if level else {}

    def compress(start: int) -> list[bytes]:
        starts = range(start, min(start + step, len(codes)), block_bytes)
        return [lz4.block.compress(codes[at : at + block_bytes], store_size=False, **search) for at in starts]

    step = block_bytes * -(-(1 << 20) // block_bytes)  # for a thread at a time
    with map_ahead(compress, range(0, len(codes), step)) as results:
        blocks = [block for some in results for block in some]
    group = gcd(q.shape[-1], q.format.block[1]) or 1
    shift = 128 if q.format.element == "uint8" else 0
    zero_points: torch.Tensor | int = 8 if bits == 4 else 0
    if q.zero_points is not None:
        zero_points = _for_each_group(q, q.zero_points, group).to(torch.int16) - shift
    counts = [min(each, total - first) for first in range(0, total, each)]
    return Lz4Blocks(blocks, counts, _for_each_group(q, q.scales, group), zero_points, bits, group)


def _flat_codes(q: QuantizedTensor) -> torch.Tensor:
    rows, columns = q.shape[-2:]
    codes = q.codes[..., :rows, : q.format.row_bytes(columns)]
    if q.format.bits == 4 and columns % 2:
        flat = nibbles(codes)[..., :columns].flatten()
        flat = torch.nn.functional.pad(flat, (0, len(flat) % 2))
        return flat[::2] | flat[1::2] << 4
    return (codes ^ 128 if q.format.element == "uint8" else codes).flatten().contiguous()


def _for_each_group(q: QuantizedTensor, by_block: torch.Tensor, group: int) -> torch.Tensor:
    """Groups of the flattened tensor cannot be ragged, so they may be smaller than the blocks."""
    for dim, step in ((-2, 1), (-1, group)):
        starts = torch.arange(0, q.shape[dim], step, device="cpu")
        by_block = by_block.index_select(dim, starts // (q.format.block[dim] or max(q.shape[dim], 1)))
    return by_block.flatten()
