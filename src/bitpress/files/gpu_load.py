"""Loads pieces to a GPU compressed. Threads read and check, a side stream copies, the current one decodes."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

import torch

from bitpress._core.memory import CPU
from bitpress._core.threads import map_ahead
from bitpress.files import pieces
from bitpress.files.archive import Archive, Place
from bitpress.files.index import PIECE_BYTES

Load = tuple[Place, torch.Tensor]
_IN_FLIGHT = 16  # bundles; bounds the memory when the GPU is busy with other work


def _bundles(loads: Sequence[Load]) -> Iterator[list[Load]]:
    """Small pieces travel together."""
    bundle: list[Load] = []
    size = 0
    for load in loads:
        if size + load[0].piece.stored > PIECE_BYTES:
            yield bundle
            bundle, size = [], 0
        bundle.append(load)
        size += load[0].piece.stored
    if bundle:
        yield bundle


def load_to_gpu(archive: Archive, loads: Sequence[Load], device: torch.device) -> None:
    """Fills each load's flat bytes, in the order of the current stream."""

    def read(bundle: list[Load]) -> tuple[list[Load], list[int], torch.Tensor]:
        edges = list(accumulate((place.piece.stored for place, _ in bundle), initial=0))
        with torch.cuda.device(device):  # torch hands pinned memory out again once its copy has ended
            pinned = torch.empty(edges[-1], dtype=torch.uint8, device=CPU, pin_memory=True)
        host = pinned.numpy()
        for k, (place, _) in enumerate(bundle):
            archive.read(place, host[edges[k] : edges[k + 1]])
        return bundle, edges, pinned

    current, side = torch.cuda.current_stream(device), _side_stream(device)
    decoded: deque[torch.cuda.Event] = deque()
    with map_ahead(read, _bundles(loads)) as results:
        for bundle, edges, pinned in results:
            with torch.cuda.stream(side):
                stored = pinned.to(device, non_blocking=True)
            current.wait_stream(side)
            stored.record_stream(current)
            for k, (place, out) in enumerate(bundle):
                pieces.decode(place.piece, place.part.tensor, stored[edges[k] : edges[k + 1]], out)
            decoded.append(current.record_event())
            if len(decoded) > _IN_FLIGHT:
                decoded.popleft().synchronize()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, because torch keeps a pool of memory for each stream."""
    return torch.cuda.Stream(device)
