"""Pools tokens into entries."""

import torch

PIECE = 512  # tokens that are pooled at once, few enough to stay in the cache; a multiple of both ratios


def with_bias(tokens: torch.Tensor, ape: torch.Tensor, first: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and gates, in float32, of rows of `kv_score` from position `first` on."""
    values, gates = tokens.chunk(2, 1)
    return values.float(), ape[torch.arange(first, first + len(tokens), device=ape.device) % len(ape)] + gates


def first_needed(entry: int, ratio: int) -> int:
    """The first position that an entry pools. At ratio 4 it is negative for entry 0."""
    return entry * ratio - (4 if ratio == 4 else 0)


def sums(values: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
    """Over the last dimension but one: the largest gate, and the weights and weighted values under it."""
    top = gates.amax(-2, keepdim=True)
    shares = (gates - top.nan_to_num(torch.nan, torch.inf, 0)).exp_()
    return torch.stack([top.squeeze(-2), shares.sum(-2), shares.mul_(values).sum(-2)])


def mean(sums: torch.Tensor) -> torch.Tensor:
    return sums[2] / sums[1]


def pool(values: torch.Tensor, gates: torch.Tensor, entry: int, ratio: int) -> torch.Tensor:
    """Entries from `entry` on. The rows are whole windows, from `first_needed` or 0 on."""
    width = values.shape[1] // 2
    values, gates = values.unflatten(0, (-1, ratio)), gates.unflatten(0, (-1, ratio))
    if ratio == 4:
        if entry == 0:
            values = torch.nn.functional.pad(values, (0, 0, 0, 0, 1, 0))
            gates = torch.nn.functional.pad(gates, (0, 0, 0, 0, 1, 0), value=-torch.inf)
        values, gates = (torch.cat([x[:-1, :, :width], x[1:, :, width:]], 1) for x in (values, gates))
    return mean(sums(values, gates))
