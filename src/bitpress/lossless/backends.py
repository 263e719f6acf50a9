"""Runs jobs: with Triton on a GPU, with Numba on the CPU."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bitpress._core import backend, launch
from bitpress._core.errors import CorruptDataError
from bitpress._core.threads import spread
from bitpress.lossless.jobs import Job
from bitpress.lossless.stream import RUNS, SINGLE, STREAM, TABLE, VALUES, WORKSPACE


class Move(NamedTuple):
    """Lets a table of contiguous jobs decode into new memory each time, by one walk for all.

    A job's values go to `values + its VALUES + its WORKSPACE * row_step`, and `streams` is added to its
    stream's addresses. Each call gives `values` and `streams`.
    """

    row_step: int
    walk: tuple[int, ...]
    constants: tuple[int, ...]  # a variant, and then MOVED


class Table:
    """Jobs of one level, device and variant, which run together."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self.level, self.device, self.variant = jobs[0].plan.level, jobs[0].device, jobs[0].variant
        self.rows = np.array([job.fields + job.plan.walk.steps for job in jobs], np.int64)
        # For each step, the number of each job's first program, and then the number of programs.
        counts = np.array([job.plan.layout.steps for job in jobs], np.int64)
        self.starts = np.zeros((counts.shape[1], len(jobs) + 1), np.int64)
        counts.T.cumsum(1, out=self.starts[:, 1:])


class CpuTable(Table):
    def encode(self) -> None:
        for step, starts in enumerate(self.starts):
            self._spread(self.level.cpu.encode, self.rows, starts, range(starts[-1]), step)

    def decode(self) -> None:
        for job in self.jobs:
            if ctypes.c_int64.from_address(job.fields[STREAM] + 8).value != job.plan.layout.tag:
                raise CorruptDataError(f"the buffer does not hold {self._describe(job)}")
        self._decode(self.rows)

    def decode_around(self, wanted: range) -> None:
        """At least these bytes of the values of its one job, whose tag has been checked."""
        layout, at = self.jobs[0].plan.layout, self.level.fold_at
        stored = (
            at and layout.fixed > at and ctypes.c_uint8.from_address(self.jobs[0].fields[STREAM] + at).value
        )
        fold = max(stored, 1)
        first, last = (byte // (fold * layout.block) * fold for byte in (wanted[0], wanted[-1]))
        self._decode(self.rows, range(layout.steps[-1])[first : last + fold + 1])  # the remainder is last

    def decode_moved(self, move: Move, values: int, streams: int) -> None:
        rows = np.hstack([self.rows[:, :-1], np.tile(move.walk, (len(self.rows), 1))])
        rows[:, VALUES] += values + rows[:, WORKSPACE] * move.row_step
        rows[:, [STREAM, RUNS]] += streams
        self._decode(rows)

    def _decode(self, rows: NDArray[np.int64], programs: range | None = None) -> None:
        starts = self.starts[-1]
        damaged = max(self._spread(self.level.cpu.decode, rows, starts, programs or range(starts[-1])))
        if damaged >= 0:
            raise CorruptDataError(
                f"the stream of {self._describe(self.jobs[damaged])} is cut short or damaged"
            )

    def _spread(
        self, kernel: Any, rows: NDArray[np.int64], starts: NDArray[np.int64], programs: range, *step: int
    ) -> list[int]:
        def work(first: int, stop: int) -> Any:
            # Through `self`, threads keep the tensors alive even if the caller is interrupted.
            return kernel(
                rows, starts, programs.start + first, programs.start + stop, *step, *self.variant[:-2]
            )

        return spread(work, len(programs), self.level.cpu.GRAIN)

    def _describe(self, job: Job) -> str:
        x = job.owners[0]
        return f"a {x.dtype} tensor of {x.shape.numel()} values at level {self.level.name!r}"


class GpuTable(Table):
    def __init__(self, jobs: Sequence[Job], blocking: bool) -> None:
        super().__init__(jobs)
        parts = [self.rows.ravel()]
        for starts in self.starts:  # for each program: its job's row << 32 | its number within the job
            bases = (np.arange(len(jobs)) << 32) - starts[:-1]
            parts.append(np.repeat(bases, np.diff(starts)) + np.arange(starts[-1]))
        self.memory = torch.from_numpy(np.concatenate(parts)).to(self.device, non_blocking=not blocking)
        table, *lists = accumulate((part.nbytes for part in parts[:-1]), initial=self.memory.data_ptr())
        self.steps = [(len(part), ((table, at), (0,))) for part, at in zip(parts[1:], lists, strict=True)]

    def encode(self) -> None:
        self._launch(self.level.gpu.ENCODE, self.steps)

    def decode(self) -> None:
        self._launch(self.level.gpu.DECODE, self.steps[-1:])

    def decode_moved(self, move: Move, values: int, streams: int) -> None:
        """On the stream on which the table was made."""
        programs, (addresses, _) = self.steps[-1]
        arguments = (*addresses, values, move.row_step, streams), move.walk
        launch.launch(self.device.index, self.level.gpu.DECODE, (programs,), arguments, move.constants)

    def _launch(self, kernels: Sequence[Any], steps: Sequence[tuple[int, Any]]) -> None:
        for kernel, (programs, arguments) in zip(kernels, steps, strict=True):
            launch.launch(self.device.index, [kernel], [programs], arguments, (*self.variant, TABLE))
        if self.memory.is_cuda:
            self.memory.record_stream(torch.cuda.current_stream(self.device))


def make_tables(jobs: Sequence[Job], blocking: bool = False) -> list[CpuTable | GpuTable]:
    """Groups jobs into the fewest launches. With `blocking`, the tables are ready for any stream."""
    groups = defaultdict(list)
    for job in jobs:
        groups[job.plan.level, job.device, job.variant].append(job)
    return [
        GpuTable(group, blocking) if backend.uses_triton(device) else CpuTable(group)
        for (_, device, _), group in groups.items()
    ]


def encoder(job: Job) -> Callable[[], None]:
    """A call that encodes. For a GPU it holds addresses only, and none of the job's tensors."""
    if not backend.uses_triton(job.device):
        return CpuTable([job]).encode
    return _single_launch(job, job.plan.level.gpu.ENCODE, job.plan.layout.steps)


def encode_all(jobs: Sequence[Job]) -> None:
    for encode in [encoder(jobs[0])] if len(jobs) == 1 else [table.encode for table in make_tables(jobs)]:
        encode()


def decoder(job: Job) -> Callable[[], None]:
    if not backend.uses_triton(job.device):
        return CpuTable([job]).decode
    return _single_launch(job, job.plan.level.gpu.DECODE, job.plan.layout.steps[-1:])


def decode_all(jobs: Sequence[Job]) -> None:
    for decode in [decoder(jobs[0])] if len(jobs) == 1 else [table.decode for table in make_tables(jobs)]:
        decode()


def _single_launch(job: Job, kernels: Sequence[Any], grids: Sequence[int]) -> Callable[[], None]:
    plan, fields, variant, device, _ = job
    return partial(launch.launch, device.index, kernels, grids, (fields, plan.walk.steps), (*variant, SINGLE))
