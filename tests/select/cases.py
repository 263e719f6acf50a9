"""Scores that are hard to select from, and the answer by a stable sort."""

import torch

import bitpress as bp
from tests.helpers import assert_same, random_bits

INF, NAN = float("inf"), float("nan")


def _sprinkled(shape, values, share):
    choices = torch.tensor(values)[torch.randint(len(values), shape)]
    return torch.where(torch.rand(shape) < share, choices, torch.randn(shape))


SCORES = {
    "normal": torch.randn,
    "nearly equal": lambda shape: 1 + torch.rand(shape) * 0.245,
    "a few ulps apart": lambda shape: 1 + torch.randint(40, shape) * 2.0**-23,
    "constant": lambda shape: torch.full(shape, -3.0),
    "ascending": lambda shape: torch.randn(shape).sort().values,
    "descending": lambda shape: torch.randn(shape).sort(descending=True).values,
    "zeros of both signs": lambda shape: _sprinkled(shape, [0.0, -0.0, 1e-45, -1e-45], 0.999),
    "infinite": lambda shape: _sprinkled(shape, [INF, -INF], 0.7),
    "masked": lambda shape: _sprinkled(shape, [-INF], 0.995),
    "mostly NaN": lambda shape: _sprinkled(shape, [NAN, -NAN], 0.98),
    "any bits": lambda shape: random_bits(torch.Size(shape).numel(), torch.float32).view(shape),
}


def best_first(x, dim=-1, largest=True):
    """Indices. torch's sort on the CPU has NaN above all, and -0 equal to 0."""
    return x.detach().cpu().double().sort(dim=dim, descending=largest, stable=True).indices


def check_topk(x, k, dim=-1, largest=True, sorted=True):
    before, expected = x.clone(), best_first(x, dim, largest).narrow(dim, 0, k)
    values, indices = bp.topk(x, k, dim, largest, sorted)
    assert values.is_contiguous()
    assert indices.is_contiguous()
    assert_same(*((indices, expected) if sorted else (indices.sort(dim).values, expected.sort(dim).values)))
    integers = torch.int32 if x.itemsize == 4 else torch.int16
    assert_same(values, x.view(integers).gather(dim, indices).view(x.dtype))
    assert_same(x, before)


def expected_indices(x, k, lengths=None):
    """Sorted, so that padding comes first."""
    expected = torch.full((len(x), k), -1, dtype=torch.int32)
    for row, length in enumerate([x.shape[1]] * len(x) if lengths is None else lengths.tolist()):
        best = best_first(x[row, : max(length, 0)])[:k]
        expected[row, : len(best)] = best
    return expected.sort().values


def check_indices(x, k, lengths=None):
    assert_same(bp.topk_indices(x, k, lengths).sort().values, expected_indices(x, k, lengths))
