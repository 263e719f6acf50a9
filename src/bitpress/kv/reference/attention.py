"""The indexer's scores and sparse attention."""

from collections.abc import Iterator

import torch

from bitpress.kv.geometry import Geometry
from bitpress.kv.reference import exactly, pages

Paged = tuple[torch.Tensor, Geometry, torch.Tensor]  # data, its geometry, and the block table

_KEYS, _TOKENS = 2048, 16  # that are scored, or attend, at once


def _by_sequence(
    sequences: torch.Tensor | None, tokens: int, table: torch.Tensor
) -> Iterator[tuple[int, torch.Tensor]]:
    if sequences is None:
        sequences = torch.arange(tokens, device=table.device) // (tokens // len(table))
    for b in sequences.unique().tolist():
        if 0 <= b < len(table):
            yield b, (sequences == b).nonzero().flatten()


@exactly
def scores(
    q: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    sequences: torch.Tensor | None,
    keys: Paged,
    scale: float,
    out: torch.Tensor,
) -> None:
    out.fill_(-torch.inf)
    for b, tokens in _by_sequence(sequences, len(q), keys[2]):
        stop = min(int(lengths[tokens].max()), out.shape[1])
        for first in range(0, stop, _KEYS):
            entries = torch.arange(first, min(first + _KEYS, stop), device=q.device)
            rows, exists = pages.read(keys[0], keys[1], keys[2][b], entries)
            for some in tokens[lengths[tokens] > first].split(_TOKENS):
                dots = (q[some].float() @ rows.T).relu_()
                out[some[:, None], entries[exists]] = ((weights[some, None].float() * scale) @ dots)[:, 0]


def _gather(cache: Paged, b: int, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's rows, of which each is decoded once, and which of them exist."""
    distinct, back = rows.unique(return_inverse=True)
    found, exists = pages.read(cache[0], cache[1], cache[2][b], distinct)
    table = torch.nn.functional.pad(found, (0, 0, 1, 0))
    return torch.nn.functional.embedding((exists.cumsum(0) * exists)[back], table), exists[back]


@exactly
def attention(
    q: torch.Tensor,
    sinks: torch.Tensor,
    positions: torch.Tensor,
    choice: tuple[torch.Tensor | None, ...],
    caches: tuple[Paged, Paged | None],
    window_size: int,
    scale: float,
    out: torch.Tensor,
) -> None:
    (sequences, indices, lengths), (window, entries) = choice, caches
    out.zero_()
    for b, tokens in _by_sequence(sequences, len(q), window[2]):
        for some in tokens[positions[tokens] >= 0].split(_TOKENS):
            if not len(some):
                continue
            behind = torch.arange(min(window_size, int(positions[some].max()) + 1), device=q.device)
            parts = [_gather(window, b, positions[some, None] - behind)]
            if entries is not None:
                visible = entries[2].shape[1] * entries[1].rows
                visible = visible if lengths is None else max(min(visible, int(lengths[some].max())), 0)
                chosen = torch.arange(visible, device=q.device)[None] if indices is None else indices[some]
                chosen = chosen if lengths is None else torch.where(chosen < lengths[some, None], chosen, -1)
                parts.append(_gather(entries, b, chosen))
            rows, exists = (torch.cat(both, 1) for both in zip(*parts, strict=True))
            logits = (q[some].float() @ rows.mT * scale).masked_fill(~exists[:, None], -torch.inf)
            logits = torch.cat([logits, sinks.float().expand(len(some), -1)[..., None]], -1)
            shares = logits.softmax(-1)[..., :-1].masked_fill(~exists[:, None], 0)
            out[some] = (shares @ rows).to(out.dtype)
