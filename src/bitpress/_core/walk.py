"""Turns strides into a walk: the rule by which a kernel finds item i of a tensor in memory.

    offset(i) = i * stride + sum(i // span * jump for span, jump in outer dimensions)

Neighbouring dimensions that continue each other are merged, so a contiguous tensor has none.

A walk over scattered pages has an even length. Its outermost span is a page, whose jump leads back to offset
0, and it ends with the number of the last page. It starts from a list of the pages' addresses.
"""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple


class Walk(NamedTuple):
    steps: tuple[int, ...]  # stride, then span and jump of each outer dimension; all in items
    extent: int  # items from the first to one past the last
    vector: int  # 1, 2, 4 or 8: so many items from a multiple of it lie side by side, at such a multiple
    overlaps: bool  # two items may share an address


def plan_walk(shape: Sequence[int], strides: Sequence[int], items_per_value: int = 1) -> Walk:
    """The row-major walk over a tensor whose values each consist of `items_per_value` items."""
    if 0 in shape:
        return Walk((1,), 0, 8, False)
    dims = [(size, stride * items_per_value) for size, stride in zip(shape, strides, strict=True)]
    dims = [dim for dim in [(items_per_value, 1), *reversed(dims)] if dim[0] > 1]

    steps = [dims[0][1] if dims else 1]
    span, continuation = 1, steps[0]
    for size, stride in dims:
        if stride != continuation:
            steps += [span, stride - continuation]
        span, continuation = span * size, stride * size

    extent, overlaps = 1, False
    for size, stride in sorted(dims, key=lambda dim: dim[1]):
        overlaps |= stride < extent
        extent += (size - 1) * stride
    return Walk(tuple(steps), extent, gcd(8, *steps[1:]) if steps[0] == 1 else 1, overlaps)
