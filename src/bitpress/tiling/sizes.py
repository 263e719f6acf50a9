"""Every size that the planner predicts with and the executor cuts by. Integers only, and no torch.

A row is one step along whichever dimension is cut: the height of an image, the frames of a clip, or tokens.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import NamedTuple

from bitpress._core.units import GIB as GIB
from bitpress._core.units import KIB as KIB
from bitpress._core.units import MIB as MIB
from bitpress._core.units import format_bytes, parse_bytes

# For each band, the row before which it stops. A band may be empty.
Stops = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Policy:
    card_percent: int = 85  # of a device's total memory, that weights and an operator may take by default
    margin_percent: int = 3  # added to each prediction, for the allocator's rounding
    most_bands: int = 128
    most_elements: int = 1 << 30  # of a band without its halo, which keeps it clear of 32-bit limits
    most_work_percent: int = 1000  # of the uncut work, that recomputing may lead to
    attention_rows: int = 128  # queries are cut in multiples of this, where so many fit
    in_place_bytes: int = MIB  # from this size on, a band is overwritten by its last reader

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = operator.index(getattr(self, field.name)), field.name != "margin_percent"
            if value < least:
                raise ValueError(f"{field.name} must be at least {least:d}, got {value}")


class BudgetError(ValueError):
    """No plan fits `budget`. `smallest` is the least number of bytes for which there is one."""

    def __init__(self, budget: int, smallest: int) -> None:
        super().__init__(budget, smallest)
        self.budget, self.smallest = budget, smallest

    def __str__(self) -> str:
        least = f"{self.smallest} bytes ({format_bytes(self.smallest)})"
        return f"no plan fits a budget of {format_bytes(self.budget)}; the smallest that fits is {least}"


def parse_budget(budget: int | float | str) -> int:
    return parse_bytes(budget, "budget")


def operator_budget(total_bytes: int, weight_bytes: int, policy: Policy) -> int:
    """From all the memory that a card has, not from what is free."""
    return max(total_bytes * policy.card_percent // 100 - weight_bytes, 0)


def with_margin(peak: int, policy: Policy) -> int:
    return peak + -(-peak * policy.margin_percent // 100)


def _clip(low: int, high: int, rows: int) -> tuple[int, int]:
    low = min(max(low, 0), rows)
    return low, min(max(high, low), rows)


class Window(NamedTuple):
    """How a convolution's output rows read its input. The default reads each row itself."""

    reach: int = 0  # past the first row: dilation * (kernel - 1)
    stride: int = 1
    before: int = 0  # rows of zeros above the input; a negative number crops
    spread: int = 1  # from one input row to the next among zeros, as in a transposed convolution

    def padded_rows(self, count: int) -> int:
        """That `count` output rows read, zeros included."""
        return (count - 1) * self.stride + self.reach + 1

    def reads(self, start: int, stop: int, rows: int) -> tuple[int, int]:
        """The real rows, of `rows`, under a band. There are none if it lies in the padding."""
        first = start * self.stride - self.before
        end = first + self.padded_rows(stop - start)
        return _clip(-(-first // self.spread), -(-end // self.spread), rows)

    def place(self, row: int, start: int) -> int:
        """Of an input row, among the padded rows of the band that begins at `start`."""
        return row * self.spread + self.before - start * self.stride


class Slab(NamedTuple):
    """For an operator that pads or resamples by itself: it runs on rows with a margin, which is then cropped.

    `down` input rows give `up` output rows. At the tensor's edges its own treatment of them is right.
    """

    up: int = 1
    down: int = 1
    margin: int = 0

    def reads(self, start: int, stop: int, rows: int) -> tuple[int, int]:
        first = min(start // self.up * self.down, rows - 1) - self.margin
        return _clip(first // self.down * self.down, -(-stop // self.up) * self.down + self.margin, rows)

    def skipped(self, start: int, first_read: int) -> int:
        """Rows of a slab's result that come before the band."""
        return start - first_read // self.down * self.up


SAME = Window()


def overlap(chain: Sequence[Window | Slab]) -> int:
    """The input rows that two neighbouring bands share through a chain of operators, in space or in time.

    Independent tiles would need so many to be exact. Streaming keeps each operator's own halo instead.
    """
    low = high = 1 << 60  # far from the padding
    for window in reversed(chain):
        low, high = window.reads(low, low + 1, 1 << 200)[0], window.reads(high - 1, high, 1 << 200)[1]
    return max(high - low, 0)


def band_count(rows: int, elements: int, nbytes: int, band_bytes: int, policy: Policy) -> int:
    """For tensors of up to so many rows, elements and bytes."""
    wanted = min(-(-nbytes // band_bytes), policy.most_bands)
    most_rows = max(policy.most_elements * rows // max(elements, 1), 1)
    return min(max(wanted, -(-rows // most_rows), 1), rows)


def band_sizes(largest: int, policy: Policy) -> list[int]:
    """The bytes of a band that a planner tries, in falling order."""
    counts = {base << power for base in (2, 3, 5) for power in range(policy.most_bands.bit_length())}
    return [
        max(-(-largest // n), 1) for n in sorted({1, policy.most_bands} | counts) if n <= policy.most_bands
    ]


@lru_cache(4096)
def split(rows: int, bands: int) -> Stops:
    return tuple(rows * (band + 1) // bands for band in range(bands))


@lru_cache(4096)
def demand(window: Window | Slab, stops: Stops, rows: int) -> tuple[Stops, Stops]:
    """For each band of a reader: the input row it reads up to, and the first that later bands need."""
    needed, kept, start, end = [], [], 0, 0
    for stop in stops:
        end = max(end, window.reads(start, stop, rows)[1]) if stop > start else end
        needed.append(end)
        kept.append(window.reads(stop, stop + 1, rows)[0] if stop < stops[-1] else rows)
        start = stop
    return tuple(needed), tuple(kept)


def overwrites(band_bytes: int, policy: Policy) -> bool:
    return band_bytes >= policy.in_place_bytes


class AttentionCost(NamedTuple):
    """The scratch bytes of a piece. A pair is one head of one batch item; keys are never cut."""

    row: int  # for each query of each pair
    shared_row: int = 0  # for each query, as for a mask that the pairs share
    pair: int = 0

    def of(self, pairs: int, queries: int) -> int:
        return pairs * (self.pair + queries * self.row) + queries * self.shared_row


def attention_piece(
    pairs: int, queries: int, cost: AttentionCost, limit: int, policy: Policy
) -> tuple[int, int]:
    """Pairs and queries, at least one of each: as many queries as fit for one pair, then as many pairs.

    Where the pairs share a mask, all of them go together if that leaves room for enough queries.
    """
    rows = (limit - pairs * cost.pair) // max(pairs * cost.row + cost.shared_row, 1)
    if not cost.shared_row or rows < min(policy.attention_rows, queries):
        rows = (limit - cost.pair) // max(cost.row + cost.shared_row, 1)
    rows = min(max(rows, 1), queries)
    if policy.attention_rows <= rows < queries:
        rows -= rows % policy.attention_rows
    each = max(cost.pair + rows * cost.row, 1)
    return min(max((limit - rows * cost.shared_row) // each, 1), pairs), rows
