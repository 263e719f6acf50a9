"""The three ops."""

import torch

from bitpress.kv.geometry import Geometry
from bitpress.kv.reference import entries, exactly, pages, pooling


@exactly
def reduction(tensors: tuple[torch.Tensor, ...], starts: torch.Tensor, batch: int, decode: bool) -> None:
    """`tensors` are the decode op's."""
    kv_score, ape, paged_kv, paged_score, table_kv, table_score, output, kv_lens, cu_seq_lens, cu_kv_comp = (
        tensors
    )
    ratio, pools = len(ape), (paged_kv, paged_score)
    numbers = zip(*(x[:batch].tolist() for x in (starts, kv_lens, cu_seq_lens, cu_kv_comp)), strict=True)
    for b, (start, length, row, out_row) in enumerate(numbers):
        if not (0 <= start < length <= 1 << 30 and 0 <= row <= len(kv_score) - (length - start)):
            continue
        for entry in range(start // ratio, (length - 1) // ratio + 1, pooling.PIECE // ratio):
            first = max(pooling.first_needed(entry, ratio), 0)
            stop = min(entry * ratio + pooling.PIECE, length)
            positions, old = torch.arange(first, stop, device=ape.device), max(start - first, 0)
            found = [
                pages.find(table[b], positions, pool.shape[1], len(pool))
                for table, pool in zip((table_kv, table_score), pools, strict=True)
            ]
            paged, rows = found[0][2] & found[1][2], []
            fresh = pooling.with_bias(
                kv_score[row + first + old - start : row + stop - start], ape, first + old
            )
            for (page, place, _), pool, x in zip(found, pools, fresh, strict=True):
                stored, has = x.to(pool.dtype), paged[old:]
                pool[page[old:][has], place[old:][has]] = stored if has.all() else stored[has]
                kept = x.new_zeros(old, x.shape[1])
                kept[paged[:old]] = pool[page[:old][paged[:old]], place[:old][paged[:old]]].float()
                rows.append(
                    torch.cat([kept, stored.float() if decode else x])[: stop // ratio * ratio - first]
                )
            if stop // ratio > entry:
                whole = paged[: len(rows[0])].view(-1, ratio).all(1)
                if ratio == 4:  # an entry also pools the window before its own
                    whole = torch.cat([whole[:1], whole[1:] & whole[:-1]])
                pooled = pooling.pool(rows[0], rows[1], entry, ratio)
                target = torch.arange(len(pooled), device=ape.device) + (out_row + entry - start // ratio)
                inside = whole[-len(pooled) :] & (target >= 0) & (target < len(output))
                output[target[inside]] = pooled[inside].to(output.dtype)


@exactly
def scatter(
    inputs: tuple[torch.Tensor, ...],
    outputs: tuple[torch.Tensor | None, ...],
    cache: torch.Tensor,
    geometry: Geometry,
    eps: float,
    mix: bool,
) -> None:
    kv_comp, gains, cos_sin, position_ids, num_outputs, cu_kv_comp, start_pos, block_offsets, mask = inputs
    kv_out, quant_output, scale_output = outputs
    batch, count = len(num_outputs), len(kv_comp)
    offsets = cu_kv_comp[: batch + 1].tolist() if batch > 1 else [0, count]
    wanted = mask[:count] & (position_ids[:count] >= 0) & (position_ids[:count] < len(cos_sin))
    found = []
    for b, (real, start) in enumerate(zip(num_outputs.tolist(), start_pos[:batch].tolist(), strict=True)):
        first, stop = max(offsets[b], 0), min(offsets[b] + real, offsets[b + 1], count)
        if first < stop and start >= 0:
            rows = torch.arange(first, stop, device=cache.device)
            page, place, exists = pages.find(
                block_offsets[b], rows + (start - offsets[b]), geometry.rows, geometry.pages
            )
            found.append(torch.stack([rows, page, place])[:, exists & wanted[first:stop]])
    for rows, page, place in torch.cat(found, 1).split(pooling.PIECE, 1) if found else ():
        x = entries.transform(kv_comp[rows], gains, eps, cos_sin[position_ids[rows]], mix)
        encoded = pages.write(cache, geometry, page, place, x)
        if kv_out is not None:
            kv_out[rows] = x.to(kv_out.dtype)
        for copy, part in zip((quant_output, scale_output), encoded, strict=True):
            if copy is not None:
                copy.view(torch.uint8).flatten(1)[rows] = part
