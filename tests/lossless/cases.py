"""Values that take a block through each of its modes."""

import torch

from tests.helpers import random_bits


def _with_outlier(count, dtype):
    x = torch.zeros(count, dtype=dtype)
    x[-1] = 1000
    return x


def _specials(count, dtype):
    info = torch.finfo(dtype)
    odd = torch.tensor(
        [float("nan"), float("inf"), -float("inf"), -0.0, info.max, info.tiny / 4], dtype=dtype
    )
    return torch.where(
        torch.rand(count) < 0.004, odd[torch.randint(len(odd), (count,))], torch.randn(count).to(dtype)
    )


def _near_the_limit(count, dtype):
    """About as many escapes as a run may hold."""
    share = 0.27 if dtype == torch.float16 else 0.63
    wild = torch.rand(count) < share
    return torch.where(wild, random_bits(count, dtype), torch.randn(count).to(dtype))


VALUES = {
    "normal": lambda count, dtype: torch.randn(count).to(dtype),
    "zeros": lambda count, dtype: torch.zeros(count, dtype=dtype),
    "repeated": lambda count, dtype: torch.full((count,), -3.3, dtype=dtype),
    "zeros and an outlier": _with_outlier,
    "huge": lambda count, dtype: (torch.randn(count) * (2**13 if dtype == torch.float16 else 2**20)).to(
        dtype
    ),
    "subnormal": lambda count, dtype: (torch.randn(count) * torch.finfo(dtype).tiny).to(dtype),
    "half zeros": lambda count, dtype: torch.randn(count).relu().to(dtype),
    "specials": _specials,
    "near the limit": _near_the_limit,
    "random bits": random_bits,
}


def mixed(dtype, tail=64 * 5 + 37):
    """A block in each mode, then a short block and a remainder."""
    parts = [VALUES[kind](4096, dtype) for kind in ("normal", "half zeros", "random bits")]
    return torch.cat([*parts, VALUES["specials"](tail, dtype)])
