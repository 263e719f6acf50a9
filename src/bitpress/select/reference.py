"""`topk_indices` in plain PyTorch: for sizes that a GPU's kernels do not serve."""

import torch

_CHUNK = 1 << 22  # scores at a time


def topk_indices(
    scores: torch.Tensor,
    lengths: torch.Tensor | None,
    page_table: torch.Tensor | None,
    page_size: int,
    out: torch.Tensor,
) -> None:
    """All have a row for each row of `scores`."""
    columns, wanted = scores.shape[1], min(out.shape[1], scores.shape[1])
    out[:, wanted:] = -1
    step, position = max(_CHUNK // max(columns, 1), 1), torch.arange(columns, device=scores.device)
    for first in range(0, len(scores) * bool(wanted), step):
        rows = slice(first, first + step)
        x = scores[rows].float()
        bits = x.view(torch.int32)
        order = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).masked_fill_(x.isnan(), 0x7FFFFFFF)
        if lengths is not None:
            order.masked_fill_(position >= lengths[rows, None], -0x7FFFFFFF)
        # No two keys of a row are equal, and of equal scores the first is the greater.
        index = order.long().bitwise_left_shift_(32).sub_(position).topk(wanted, sorted=False).indices
        found = None if lengths is None else index < lengths[rows, None]
        if page_table is not None:
            page = page_table[rows].gather(1, index // page_size)
            index = page * page_size + index % page_size
            found = page >= 0 if found is None else found & (page >= 0)
        out[rows, :wanted] = index if found is None else index.where(found, -1)
