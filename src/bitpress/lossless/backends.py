"""Runs jobs: with Triton on a GPU, with Numba on the CPU."""

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bitpress._core.errors import CorruptDataError
from bitpress._core.threads import spread
from bitpress.lossless.jobs import Job
from bitpress.lossless.stream import STREAM

# The fewest programs that repay waking another thread.
_GRAIN = 128


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda"


class Table:
    """Jobs of one level, device and variant, which run together."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self.level, self.device, self.variant = jobs[0].plan.level, jobs[0].device, jobs[0].variant
        self.rows = np.array([job.fields + job.plan.walk.steps for job in jobs], np.int64)
        self.starts = np.array([0] + [job.plan.layout.programs for job in jobs], np.int64).cumsum()
        self.programs = int(self.starts[-1])


class CpuTable(Table):
    def encode(self) -> None:
        self.level.cpu.start(self.rows)
        self._spread(self.level.cpu.encode)

    def decode(self) -> None:
        for job in self.jobs:
            if ctypes.c_int64.from_address(job.fields[STREAM] + 8).value != job.plan.layout.tag:
                raise CorruptDataError(f"the buffer does not hold {self._describe(job)}")
        damaged = max(self._spread(self.level.cpu.decode))
        if damaged >= 0:
            raise CorruptDataError(
                f"the stream of {self._describe(self.jobs[damaged])} is cut short or damaged"
            )

    def _spread(self, kernel: Any) -> list[int]:
        # Through `self`, threads keep the tensors alive even if the caller is interrupted.
        return spread(
            lambda a, b: kernel(self.rows, self.starts, a, b, *self.variant[:-2]), self.programs, _GRAIN
        )

    def _describe(self, job: Job) -> str:
        x = job.owners[0]
        return f"a {x.dtype} tensor of {x.numel()} values at level {self.level.name!r}"


class GpuTable(Table):
    def __init__(self, jobs: Sequence[Job], blocking: bool) -> None:
        super().__init__(jobs)
        # For each program: its job's row << 32 | its number within the job.
        bases = (np.arange(len(jobs)) << 32) - self.starts[:-1]
        work = np.repeat(bases, np.diff(self.starts)) + np.arange(self.programs)
        both = torch.from_numpy(np.concatenate([self.rows.ravel(), work]))
        self.memory = both.to(self.device, non_blocking=not blocking)
        self.addresses = (self.memory.data_ptr(), self.memory.data_ptr() + self.rows.nbytes)

    def encode(self) -> None:
        self._launch(self.level.gpu.start, len(self.jobs), (self.addresses,), (self.variant[-1], True))
        self._launch(self.level.gpu.encode, self.programs, (self.addresses, (0,)), (*self.variant, True))

    def decode(self) -> None:
        self._launch(self.level.gpu.decode, self.programs, (self.addresses, (0,)), (*self.variant, True))

    def _launch(self, kernel: Any, programs: int, arguments: Any, constants: tuple[int, ...]) -> None:
        kernel.launch(self.device.index, programs, arguments, constants)
        if self.memory.is_cuda:
            self.memory.record_stream(torch.cuda.current_stream(self.device))


def make_tables(jobs: Sequence[Job], blocking: bool = False) -> list[CpuTable | GpuTable]:
    """Groups jobs into the fewest launches. With `blocking`, the tables are ready for any stream."""
    groups = defaultdict(list)
    for job in jobs:
        groups[job.plan.level, job.device, job.variant].append(job)
    return [
        GpuTable(group, blocking) if uses_triton(device) else CpuTable(group)
        for (_, device, _), group in groups.items()
    ]


def encode(job: Job) -> None:
    plan, fields, variant, device, _ = job
    if uses_triton(device):
        kernels = plan.level.gpu
        kernels.start.launch(device.index, 1, (fields,), (0, False))
        kernels.encode.launch(
            device.index, plan.layout.programs, (fields, plan.walk.steps), (*variant, False)
        )
    else:
        CpuTable([job]).encode()


def decode(job: Job) -> None:
    plan, fields, variant, device, _ = job
    if uses_triton(device):
        plan.level.gpu.decode.launch(
            device.index, plan.layout.programs, (fields, plan.walk.steps), (*variant, False)
        )
    else:
        CpuTable([job]).decode()
