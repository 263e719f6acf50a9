"""The Compressor's step and rollback. state.py describes what they keep."""

from collections import Counter

import torch

from bitpress.kv import job
from bitpress.kv.geometry import Geometry
from bitpress.kv.reference import entries, exactly, pages, pooling


def _merge(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    top = a[:1].maximum(b[:1])
    base = top.nan_to_num(torch.nan, torch.inf, 0)
    return torch.cat([top, a[1:] * (a[:1] - base).exp() + b[1:] * (b[:1] - base).exp()])


class _Sequence:
    """A slot's tokens, kept and new."""

    def __init__(self, tokens: torch.Tensor, ape: torch.Tensor, state: list[torch.Tensor]) -> None:
        self.tokens, self.ape, (self.ring, self.sums, self.marks) = tokens, ape, state
        self.start, self.floor, self.side, _ = self.marks.tolist()
        self.length, self.ratio = self.start + len(tokens), len(ape)

    def _between(self, first: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self.tokens[max(first - self.start, 0) : max(stop - self.start, 0)]
        if first < self.start:
            kept = torch.arange(first, min(stop, self.start), device=rows.device) % len(self.ring)
            rows = torch.cat([self.ring[kept], rows])
        return pooling.with_bias(rows, self.ape, first)

    def _sums_to(self, stop: int) -> torch.Tensor:
        """Of the window that holds position `stop - 1`."""
        first, folded = (stop - 1) // self.ratio * self.ratio, self.floor & -job.FOLD
        sums = pooling.sums(*self._between(max(first, folded), stop))
        return _merge(self.sums[self.side], sums) if folded > first else sums

    def pool(self, entry: int, stop: int) -> torch.Tensor:
        if self.ratio == 4:
            return pooling.pool(*self._between(max(pooling.first_needed(entry, 4), 0), stop * 4), entry, 4)
        return torch.stack([pooling.mean(self._sums_to((e + 1) * self.ratio)) for e in range(entry, stop)])

    def commit(self) -> None:
        floor = max(self.floor, self.length - (len(self.ring) - job.FOLD + 1))
        moves = floor // job.FOLD != self.floor // job.FOLD
        if self.ratio != 4 and moves:
            self.sums[1 - self.side] = self._sums_to(floor & -job.FOLD)
        first = max(self.start, self.length - len(self.ring))
        newest = torch.arange(first, self.length, device=self.ring.device)
        self.ring[newest % len(self.ring)] = self.tokens[first - self.start :]
        self.marks.copy_(self.marks.new_tensor([self.length, floor, self.side ^ moves, 0]))


def _passes(slot: int, count: int, uses: Counter[int], faults: torch.Tensor) -> bool:
    """Whether a row of the batch is to be acted on. Records its fault, if it has one."""
    slots = len(faults) - 1
    twice = job.SLOT_TWICE if slot >= 0 and uses[slot] > 1 else 0
    if fault := job.BAD_SLOT if slot >= slots else job.BAD_COUNT if count < 0 else twice:
        faults[slot if 0 <= slot < slots else slots] = fault
    return slot >= 0 and not fault


@exactly
def step(
    tensors: tuple[torch.Tensor, ...], counts: list[int], geometry: Geometry, eps: float, mix: bool
) -> None:
    kv_score, slots, block_table, ape, gains, cos_sin, rings, sums, marks, faults, cache = tensors
    uses, row, ratio = Counter(slots.tolist()), 0, len(ape)
    for b, (slot, count) in enumerate(zip(slots.tolist(), counts, strict=True)):
        tokens, row = kv_score[row : row + count], row + max(count, 0)
        if (
            not _passes(slot, count if len(tokens) == count else -1, uses, faults)
            or faults[slot]
            or not count
        ):
            continue
        sequence = _Sequence(tokens, ape, [rings[slot], sums[slot], marks[slot]])
        first, stop = sequence.start // ratio, sequence.length // ratio
        if first < stop:
            due = torch.arange(first, stop, device=ape.device)
            page, place, exists = pages.find(block_table[b], due, geometry.rows, geometry.pages)
            too_late = (stop - 1) * ratio >= len(cos_sin)
            if too_late or not exists.all():
                faults[slot] = job.NO_POSITION if too_late else job.NO_PAGE
                continue
            for entry in range(first, stop, pooling.PIECE // ratio):
                some = slice(entry - first, entry - first + pooling.PIECE // ratio)
                x = sequence.pool(entry, entry + len(due[some]))
                x = entries.transform(x, gains, eps, cos_sin[due[some] * ratio], mix)
                pages.write(cache, geometry, page[some], place[some], x)
        sequence.commit()


def rollback(
    slots: torch.Tensor, counts: torch.Tensor | None, marks: torch.Tensor, faults: torch.Tensor
) -> None:
    uses = Counter([] if counts is None else slots.tolist())
    for b, slot in enumerate(slots.tolist()):
        count = 0 if counts is None else int(counts[b])
        if slot < 0 or not _passes(slot, count, uses, faults) or (counts is not None and faults[slot]):
            continue
        length = 0 if counts is None else int(marks[slot, job.LENGTH]) - count
        if not length:
            marks[slot] = 0
        elif length >= marks[slot, job.FLOOR]:
            marks[slot, job.LENGTH] = length
        else:
            faults[slot] = job.TOO_FAR_BACK
