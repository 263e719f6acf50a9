"""Predicts the peak of a plan by following what the executor allocates and frees."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from bitpress.tiling.flow import Stage
from bitpress.tiling.graph import Cut, Node
from bitpress.tiling.schedule import Sizer, Step, band_ends, rows_of
from bitpress.tiling.sizes import MIB, Slab, Stops, Window

Rows = NDArray[np.int64]  # a number for each band


@lru_cache(4096)
def _counts(stops: Stops) -> Rows:
    return np.array([stop - start for start, stop in pairwise((0, *stops))], np.int64)


@lru_cache(4096)
def _read(window: Window | Slab, stops: Stops, made: Stops, rows: int) -> tuple[Rows, Rows]:
    """The rows that each band reads, and the same where they lie in several bands as they were `made`."""
    spans = [
        window.reads(start, stop, rows) if stop > start else (0, 0) for start, stop in pairwise((0, *stops))
    ]
    counts = np.array([high - low for low, high in spans], np.int64)
    return counts, counts * [bisect_right(made, low) < bisect_left(made, high) for low, high in spans]


@lru_cache(4096)
def _trimmed(kept: Stops, made: Stops) -> Rows:
    """The rows that are copied so that the rest of their band can be freed."""
    rests = zip(band_ends(kept, made), pairwise((0, *kept)), strict=True)
    return np.array([(end - row) * (row > before) for end, (before, row) in rests], np.int64)


def _rounding(node: Node, nbytes: int) -> int:
    """CUDA's allocator hands out up to a MiB more than is asked for, where that is over a MiB."""
    return MIB if node.spec.device.type == "cuda" and nbytes > MIB else 0


def _whole_bytes(node: Node) -> int:
    return node.spec.nbytes + _rounding(node, node.spec.nbytes)


def _with_rounding(node: Node, stops: Stops, each: int) -> int:
    """A row's bytes. Small bands share the allocator's segments, and few of them are rounded."""
    rows = max(-(-stops[-1] // len(stops)), 1)
    return each + min(_rounding(node, each * rows) // rows, each // 16)


class _Ledger:
    """Bytes for each step and band, collected as products so that NumPy is called once."""

    def __init__(self) -> None:
        self.entries: list[tuple[int, Rows, int]] = []

    def add(self, step: int, rows: Rows, each: int) -> None:
        if each:
            self.entries.append((step, rows, each))

    def table(self, steps: int, bands: int) -> Rows:
        table = np.zeros((steps, bands), np.int64)
        if self.entries:
            places, rows, each = zip(*self.entries, strict=True)
            firsts = np.flatnonzero(np.diff(places, prepend=-1))
            table[np.array(places)[firsts]] = np.add.reduceat(
                np.array(rows) * np.array(each)[:, None], firsts
            )
        return table.T


def _sweep(sizer: Sizer, steps: Sequence[Step], made: dict[Node, Stops]) -> tuple[int, int]:
    """The most bytes above those at its start, and how many more it holds at its end."""
    flow, bands, halos = sizer.flow, len(steps[0].stops), 0
    taken, freed, scratch, trimming = _Ledger(), _Ledger(), _Ledger(), _Ledger()
    first_band, always = _counts((1,) * bands), _counts(tuple(range(1, bands + 1)))
    for at, (node, stops, overwrites, releases) in enumerate(steps):
        counts, each, made[node] = _counts(stops), sizer.row_bytes[node], stops
        stays = node in flow.whole
        taken.add(
            at, *((first_band, _whole_bytes(node)) if stays else (counts, _with_rounding(node, stops, each)))
        )
        scratch.add(at, counts, sizer.scratch[node][0] + each * (stays - overwrites))
        scratch.add(at, always, sizer.scratch[node][1])
        for number, (ref, read, view) in enumerate(flow.edges[node]):
            if read and view and ref.node not in flow.whole:
                rows, joined = _read(read.window, stops, made[ref.node], rows_of(ref.node))
                scratch.add(at, joined, sizer.row_bytes[ref.node] * (number >= node.parts))
                scratch.add(at, rows, sizer.row_bytes[ref.node] * (view.order is not None))
        for release in releases:
            source, kept = release[:2]
            taken_each = _with_rounding(source, made[source], sizer.row_bytes[source])
            if release.halo_rows:
                freed.add(at, _counts(band_ends(kept, made[source])), taken_each)
                halos += release.halo_bytes
            else:
                freed.add(at, _counts(kept), taken_each)
                trimming.add(at, _trimmed(kept, made[source]), sizer.row_bytes[source])
    gained, lost, extra, copied = (
        x.table(len(steps), bands).ravel() for x in (taken, freed, scratch, trimming)
    )
    held = np.cumsum(gained - lost)
    return halos + int((held + lost + np.maximum(extra, copied)).max()), int(held[-1])


def predict(sizer: Sizer, stages: Sequence[Stage], band_bytes: int) -> list[int]:
    """Each stage's peak, before any margin."""
    peaks, held, made = [], 0, dict[Node, Stops]()
    for stage in stages:
        if stage.is_sweep:
            most, more = _sweep(sizer, sizer.steps(stage, sizer.band_count(stage, band_bytes)), made)
            peaks.append(held + most)
            held += more - sum(_whole_bytes(node) for node in stage.finished if node in sizer.flow.whole)
            continue
        most, last_read = 0, stage.last_reads()
        for node in stage.nodes:
            held += _whole_bytes(node)
            scratch = node.scratch(None, Cut(0, 0, band_bytes, sizer.policy))[1]
            most = max(most, held + max(scratch, node.spec.nbytes * node.may_differ_in_layout()))
            held -= sum(_whole_bytes(source) for source in last_read.get(node, ()))
        peaks.append(most)
    return peaks
