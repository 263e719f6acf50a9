"""Chooses each node's axis, and groups the nodes into stages.

A sweep is a stage that computes its nodes together, band by band. It ends where something needs all of
a tensor, such as a norm's statistics. Stages of nodes that run whole lie between the sweeps.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from bitpress.tiling.graph import Node, Read, Ref, Source
from bitpress.tiling.nodes.convolution import Convolution
from bitpress.tiling.nodes.norms import Affine, Pixelwise
from bitpress.tiling.views import BandView, band_view

_SMALL_SHARE = 256  # a tensor under this part of the largest is not cut for its own sake


class Edge(NamedTuple):
    ref: Ref
    read: Read | None  # None if the reader needs all of it
    view: BandView | None  # None unless the node's own bands can serve the reader


class Stage(NamedTuple):
    nodes: list[Node]
    is_sweep: bool
    finished: list[Node]  # from this stage or before, that no later one reads

    def last_reads(self) -> dict[Node, list[Node]]:
        """For each node, the finished ones that it is the last to read."""
        readers, found = {ref.node: node for node in self.nodes for ref in node.inputs}, defaultdict(list)
        for source in self.finished:
            found[readers[source]].append(source)
        return found


def _can_cut(node: Node, axis: int | None) -> bool:
    return (
        axis is not None
        and 0 <= axis < len(node.extent)
        and node.extent[axis] > 1
        and any(node.reads(axis) or ())
    )


def _joins(ref: Ref, axis: int | None, read: Read | None) -> BandView | None:
    view = None if axis is None or read is None or ref.node.accumulates else band_view(ref, axis)
    return view if view and read and view.dim == read.dim else None


def _follow_inputs(node: Node) -> int | None:
    for number, ref in enumerate(node.inputs):
        view = None if ref.node.axis is None or ref.node.accumulates else band_view(ref, ref.node.axis)
        axis = view and view.dim + len(node.extent) - len(ref.shape)
        if (
            axis is not None
            and _can_cut(node, axis)
            and _joins(ref, ref.node.axis, (node.reads(axis) or ())[number])
        ):
            return axis
    return None


def _choose_axes(nodes: Sequence[Node], preferred: int | None) -> None:
    nodes = [node for node in nodes if not node.is_constant]
    for node in nodes:
        wanted = node.preferred_axis if preferred is None or node.preferred_axis is None else preferred
        node.axis = wanted if _can_cut(node, wanted) else _follow_inputs(node)
    for node in reversed(nodes):
        for ref, read in zip(
            node.inputs, () if node.axis is None else node.reads(node.axis) or (), strict=False
        ):
            source = ref.node
            if source.axis is None and not source.is_constant:
                axes = (axis for axis in range(len(source.extent)) if _can_cut(source, axis))
                source.axis = next((axis for axis in axes if _joins(ref, axis, read)), None)
    least = max((node.spec.nbytes for node in nodes), default=0) // _SMALL_SHARE
    for node in nodes:
        if node.axis is None:
            node.axis = _follow_inputs(node)
        if node.axis is None and max(ref.nbytes for ref in (node.ref, *node.inputs)) >= least:
            axes = (axis for axis in range(len(node.extent)) if _can_cut(node, axis))
            node.axis = max(axes, key=node.extent.__getitem__, default=None)


def _spare_copies(nodes: Sequence[Node], whole: Collection[Node]) -> None:
    """Tells a norm if its bands are sure to come dense, aligned and with the channels last."""
    ready: set[Node] = set()
    for node in nodes:
        fed = [ref.node in ready and ref.is_plain for ref in node.inputs]
        if isinstance(node, Pixelwise):
            node.copies = not (fed[0] and node.axis == 2)
        shape = node.extent
        simple = (
            len(shape) == 4
            and shape[0] == 1
            and node.axis == 2
            and min(shape[1:]) > 1
            and shape[1] * shape[3] % 8 == 0
        )
        makes = isinstance(node, Affine) or (isinstance(node, Convolution) and node.source[1] > 1)
        if simple and node not in whole and (makes or (node.name == "add" and all(fed))):
            ready.add(node)


class Flow:
    """`preferred` replaces the height as the axis of convolutions and resampling."""

    def __init__(self, nodes: list[Node], results: list[Ref], preferred: int | None = None) -> None:
        _choose_axes(nodes, preferred)
        self.results, self.nodes = results, [node for node in nodes if not isinstance(node, Source)]
        self.sources = [node for node in nodes if isinstance(node, Source)]
        self.edges: dict[Node, list[Edge]] = {}
        self.whole = {ref.node for ref in results} | {
            node for node in nodes if node.axis is None or node.accumulates
        }
        # Stages count back from the end, odd for sweeps. Each node is in the last that serves its readers.
        self.depth: dict[Node, int] = defaultdict(int)
        for node in reversed(self.nodes):
            depth = self.depth[node] = self.depth[node] + (self.depth[node] + (node.axis is not None)) % 2
            reads = [None] * len(node.inputs) if node.axis is None else node.reads(node.axis) or ()
            self.edges[node] = [
                Edge(ref, read, _joins(ref, ref.node.axis, read))
                for ref, read in zip(node.inputs, reads, strict=True)
            ]
            for ref, _, view in self.edges[node]:
                waits = view is None and (node.axis is not None or ref.node.axis is not None)
                self.depth[ref.node] = max(self.depth[ref.node], depth + waits)
                if view is None:
                    self.whole.add(ref.node)
        # Kept from one sweep to a later one, in bands that go as they are read. These can be recomputed.
        self.carried = {
            edge.ref.node
            for node in self.nodes
            for edge in self.edges[node]
            if self.depth[edge.ref.node] != self.depth[node]
        } - self.whole
        _spare_copies(self.nodes, self.whole)
        self.position = {node: number for number, node in enumerate(self.nodes)}
        self._by_depth: dict[int, list[Node]] = defaultdict(list)
        for node in self.nodes:
            self._by_depth[self.depth[node]].append(node)

    def stages(self, recomputed: Collection[Node]) -> list[Stage]:
        stages, seen = [], {ref.node for ref in self.results} | set(self.sources)
        kept = self.whole | self.carried.difference(recomputed)
        for depth in sorted(self._by_depth):
            # A node that is not kept belongs to the stages that need it, and to no other.
            members = [node for node in self._by_depth[depth] if node in kept and node in seen]
            inside = set(members)
            for node in members:
                for ref in node.inputs:
                    if (
                        ref.node not in inside
                        and (ref.node not in kept or self.depth[ref.node] == depth)
                        and ref.node in self.position
                    ):
                        inside.add(ref.node)
                        members.append(ref.node)
            read = dict.fromkeys(ref.node for node in members for ref in node.inputs)
            finished = [node for node in read if node not in seen or node not in kept]
            seen.update(read)
            if members:
                stages.append(
                    Stage(sorted(members, key=self.position.__getitem__), bool(depth % 2), finished)
                )
        return stages[::-1]
