"""The rows that each node of a sweep computes and gives up in each band, for planner and executor."""

from bisect import bisect_left
from functools import lru_cache
from math import prod
from typing import NamedTuple

from bitpress.tiling import sizes
from bitpress.tiling.flow import Flow, Stage
from bitpress.tiling.graph import Cut, Node
from bitpress.tiling.sizes import Policy, Stops


class Release(NamedTuple):
    """After each band, the rows of `source` before `kept` are freed, and the rest of their band is copied.

    The copy of a tensor that lives in one sweep goes to its place, of `halo_rows`, in that sweep's one buffer
    for halos. A thousand small tensors would each be rounded up by the allocator.
    """

    source: Node
    kept: Stops
    halo_rows: int

    @property
    def halo_bytes(self) -> int:
        return -(-self.halo_rows * row_bytes(self.source) // 512) * 512


class Step(NamedTuple):
    node: Node
    stops: Stops
    overwrites: bool
    releases: list[Release]  # of the inputs that it is the last to read


@lru_cache(4096)
def band_ends(kept: Stops, made: Stops) -> Stops:
    """For each first row that is kept, the end of the band that it splits, or itself."""
    return tuple(row and made[min(bisect_left(made, row), len(made) - 1)] for row in kept)


@lru_cache(4096)
def _halo_rows(kept: Stops, made: Stops) -> int:
    """0 where bands are so thin that they are their own halos, and a place would mostly lie empty."""
    rests = sorted(end - row for end, row in zip(band_ends(kept, made), kept, strict=True))
    return rests[-1] if rests[-1] == rests[len(rests) // 2] else 0


@lru_cache(4096)
def _later(a: Stops, b: Stops) -> Stops:
    return tuple(map(max, a, b))


@lru_cache(4096)
def _earlier(a: Stops, b: Stops) -> Stops:
    return tuple(map(min, a, b))


def rows_of(node: Node) -> int:
    return node.extent[node.axis or 0]


def row_bytes(node: Node) -> int:
    return 0 if node.accumulates else node.spec.nbytes // rows_of(node)


class Sizer:
    """What does not change from one candidate plan to the next."""

    def __init__(self, flow: Flow, policy: Policy) -> None:
        self.flow, self.policy = flow, policy
        self.scratch = {node: node.scratch(node.axis, Cut(0, 0, 1 << 80, policy)) for node in flow.nodes}
        self.row_bytes = {node: row_bytes(node) for node in flow.nodes if node.axis is not None}
        self.nbytes = {
            node: (each + self.scratch[node][0]) * rows_of(node) for node, each in self.row_bytes.items()
        }
        self.elements = {
            node: max(
                prod(x) for x in (node.extent, *(edge.ref.shape for edge in flow.edges[node] if edge.read))
            )
            for node in self.row_bytes
        }
        self.largest = max((self.nbytes.get(node, self.scratch[node][1]) for node in flow.nodes), default=1)

    def band_count(self, stage: Stage, band_bytes: int) -> int:
        return max(
            sizes.band_count(rows_of(node), self.elements[node], self.nbytes[node], band_bytes, self.policy)
            for node in stage.nodes
        )

    def steps(self, stage: Stage, bands: int) -> list[Step]:
        """Each node is as far ahead of its readers as their halos need."""
        flow, finished, inside = self.flow, set(stage.finished), set(stage.nodes)
        stops: dict[Node, Stops] = {}
        needed_from: dict[Node, Stops] = {}
        readers: dict[Node, list[Node]] = {}
        for node in reversed(stage.nodes):
            rows = rows_of(node)
            own = stops.get(node) or sizes.split(rows, bands)
            stops[node] = own = own if node in finished or own[-1] == rows else (*own[:-1], rows)
            for (source, *_), read, view in flow.edges[node]:
                if read and view:
                    needed, kept = sizes.demand(read.window, own, rows_of(source))
                    if source in inside:
                        stops[source] = _later(stops.get(source, needed), needed)
                    needed_from[source] = _earlier(needed_from.get(source, kept), kept)
                    readers.setdefault(source, []).append(node)
        releases: dict[Node, list[Release]] = {}
        for source, kept in needed_from.items():
            if source in finished and source not in flow.whole:
                kept = _earlier(kept, stops[source]) if source in inside else kept
                halo_rows = _halo_rows(kept, stops[source]) if source in inside else 0
                releases.setdefault(readers[source][0], []).append(Release(source, kept, halo_rows))

        def overwrites(node: Node) -> bool:
            first = node.inputs[0].node
            alone = (
                first in inside and first in finished and first not in flow.whole and readers[first] == [node]
            )
            return alone and sizes.overwrites(node.spec.nbytes // bands, self.policy) and node.can_overwrite()

        return [Step(node, stops[node], overwrites(node), releases.get(node, [])) for node in stage.nodes]
