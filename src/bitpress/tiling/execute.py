"""Runs a plan. peak.py predicts what this allocates, so the two change together."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from bitpress.tiling.copies import copy
from bitpress.tiling.flow import Edge, Stage
from bitpress.tiling.graph import Cut, Node, dense, same_layout
from bitpress.tiling.planner import Program
from bitpress.tiling.schedule import Step


class _Bands:
    """The rows of a tensor that are still needed, in the pieces they were made in."""

    def __init__(self, axis: int) -> None:
        self.halo_stop = 0  # of the piece that was last moved to the halo's place
        self.axis, self.pieces = axis, list[tuple[int, int, torch.Tensor]]()

    def between(self, low: int, high: int) -> list[torch.Tensor]:
        return [
            x
            if low <= start and stop <= high
            else x.narrow(self.axis, max(low - start, 0), min(stop, high) - max(start, low))
            for start, stop, x in self.pieces
            if max(start, low) < min(stop, high)
        ]

    def release(self, row: int, halo: torch.Tensor | None) -> None:
        """Frees all rows before this one. `halo` is memory for the rest of the piece that this splits."""
        while self.pieces and self.pieces[0][1] <= row:
            del self.pieces[0]
        if self.pieces and self.pieces[0][0] < row:
            start, stop, x = self.pieces[0]
            rest = x.narrow(self.axis, row - start, stop - row)
            if halo is None:
                rest = rest.clone()
            elif stop != self.halo_stop:
                rest = halo.as_strided(rest.shape, dense(rest.shape, rest.stride())).copy_(rest)
                self.halo_stop = stop
            self.pieces[0] = row, stop, rest


def _places_for_halos(steps: Sequence[Step]) -> dict[Node, torch.Tensor]:
    by_device, places = defaultdict(list), dict[Node, torch.Tensor]()
    for release in (release for step in steps for release in step.releases if release.halo_rows):
        by_device[release.source.spec.device].append(release)
    for device, releases in by_device.items():
        sizes = [release.halo_bytes for release in releases]
        parts = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split(sizes)
        places |= {
            source: part.view(source.spec.dtype) for (source, *_), part in zip(releases, parts, strict=True)
        }
    return places


class _Run:
    def __init__(self, program: Program, leaves: Sequence[Any]) -> None:
        self.flow, self.settings = program.flow, (program.band_bytes, program.policy)
        self.whole: dict[Node, torch.Tensor] = {
            node: (leaves[node.value] if isinstance(node.value, int) else node.value).detach()
            for node in self.flow.sources
        }
        self.bands: dict[Node, _Bands] = {}

    def _read(self, edge: Edge, cut: Cut, in_pieces: bool) -> Any:
        ref, read, view = edge
        low, high = read.window.reads(cut.start, cut.stop, ref.shape[read.dim]) if read else (0, 0)
        if ref.node in self.flow.whole:
            x = ref.of(self.whole[ref.node])
            x = x.narrow(read.dim, low, high - low) if read else x
            return [x] if in_pieces else x
        assert view is not None
        if low == high:  # a convolution's band that lies in the padding
            return []
        bands = self.bands[ref.node]
        pieces = bands.between(low, high)
        if in_pieces:
            return [view.of(piece, bands.axis) for piece in pieces]
        return view.of(pieces[0] if len(pieces) == 1 else torch.cat(pieces, bands.axis), bands.axis)

    def _compute(self, node: Node, cut: Cut) -> torch.Tensor:
        inputs = [
            self._read(edge, cut, number < node.parts) for number, edge in enumerate(self.flow.edges[node])
        ]
        if node in self.flow.whole and node not in self.whole and (node.axis is not None or node.accumulates):
            self.whole[node] = node.spec.empty().zero_() if node.accumulates else node.spec.empty()
        return node.run([*inputs, self.whole[node]] if node.accumulates else inputs, cut)

    def _band(self, step: Step, start: int, stop: int) -> None:
        node, axis = step.node, step.node.axis or 0
        result = self._compute(node, Cut(start, stop, *self.settings, step.overwrites))
        if node not in self.flow.whole:
            if node not in self.bands:
                self.bands[node] = _Bands(axis)
            self.bands[node].pieces.append((start, stop, result))
        elif not node.accumulates:
            copy(self.whole[node].narrow(axis, start, stop - start), result)

    def sweep(self, stage: Stage, steps: list[Step]) -> None:
        halos = _places_for_halos(steps)
        for band in range(len(steps[0].stops)):
            for step in steps:
                start, stop = step.stops[band - 1] if band else 0, step.stops[band]
                if stop > start:
                    self._band(step, start, stop)
                for source, kept, _ in step.releases:
                    if source in self.bands:
                        self.bands[source].release(kept[band], halos.get(source))
        for node in stage.finished:
            self.whole.pop(node, None)
            self.bands.pop(node, None)

    def _whole(self, node: Node) -> torch.Tensor:
        x = self._compute(node, Cut(0, 0, *self.settings))
        as_traced = same_layout(x.shape, x.stride(), node.spec.strides)
        return x if as_traced and not (x.is_conj() or x.is_neg()) else copy(node.spec.empty(), x)

    def each_whole(self, stage: Stage) -> None:
        last_read = stage.last_reads()
        for node in stage.nodes:
            self.whole[node] = self._whole(node)
            for source in last_read.get(node, ()):
                del self.whole[source]


def execute(program: Program, leaves: Sequence[Any]) -> Any:
    # Autocast's conversions are part of the trace.
    with torch.no_grad(), torch._C._DisableAutocast():
        run = _Run(program, leaves)
        for stage, steps in program.stages:
            if stage.is_sweep:
                run.sweep(stage, steps)
            else:
                run.each_whole(stage)
        return program.template.fill([ref.of(run.whole[ref.node]) for ref in program.flow.results])
