"""What a Compressor keeps for each slot, none of which grows with the sequence.

- marks: the length; the floor, below which no rollback can go; which side of the sums is current; and a
  count of the tasks that have finished, which is 0 between launches.
- ring: the last `draft_tokens + 7` rows of `kv_score`, position p in row `p % len(ring)`. At ratio 4 that
  is all that an open window needs.
- sums, at ratio 128: the open window's tokens up to the floor, rounded down to 8, as each channel's largest
  gate, sum of weights and sum of weighted values. There are two sides, of which a step writes the other.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from bitpress._core.checks import Device
from bitpress.kv import job


@dataclass(frozen=True)
class Snapshot:
    """A copy of one sequence's state. The entries in its cache pages are not part of it."""

    marks: torch.Tensor
    ring: torch.Tensor
    sums: torch.Tensor

    @property
    def length(self) -> int:
        """In tokens. Waits for the device."""
        return int(self.marks[job.LENGTH])

    def to(self, device: Device) -> Self:
        return replace(
            self, marks=self.marks.to(device), ring=self.ring.to(device), sums=self.sums.to(device)
        )


class State(NamedTuple):
    rings: torch.Tensor
    sums: torch.Tensor
    marks: torch.Tensor

    @classmethod
    def zeros(
        cls, slots: int, ratio: int, width: int, drafts: int, dtype: torch.dtype, device: torch.device
    ) -> Self:
        with torch.inference_mode(False):  # so that it can be updated outside that mode too
            rows, columns = drafts + job.FOLD - 1, (4 if ratio == 4 else 2) * width
            return cls(
                torch.zeros((slots, rows, columns), dtype=dtype, device=device),
                torch.zeros((slots, 2, 3, 0 if ratio == 4 else width), dtype=torch.float32, device=device),
                torch.zeros((slots, job.MARKS), dtype=torch.int64, device=device),
            )

    def save(self, slot: int) -> Snapshot:
        """With zeros for whatever the sequence no longer needs, which may stem from another one."""
        marks, ring, sums = self.marks[slot].clone(), self.rings[slot], self.sums[slot]
        length, floor, side, _ = marks
        position = length - 1 - (length - 1 - torch.arange(len(ring), device=ring.device)) % len(ring)
        needed = (position >= 0) & (position > floor - job.FOLD)
        current = (torch.arange(2, device=ring.device) == side) & (floor % 128 >= job.FOLD)
        return Snapshot(marks, ring.where(needed[:, None], 0), sums.where(current[:, None, None], 0))

    def load(self, slot: int, snapshot: Snapshot) -> None:
        if not isinstance(snapshot, Snapshot):
            raise TypeError(f"snapshot must be a Snapshot, got {type(snapshot).__name__}")
        pairs = list(zip(self, (snapshot.ring, snapshot.sums, snapshot.marks), strict=True))
        if any((own.shape[1:], own.dtype) != (saved.shape, saved.dtype) for own, saved in pairs):
            raise ValueError(
                "the snapshot is from a Compressor of another ratio, head size, dtype or draft_tokens"
            )
        for own, saved in pairs:
            own[slot] = saved
