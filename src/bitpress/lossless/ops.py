"""Compression that allocates its results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch

from bitpress._core.checks import resolved
from bitpress._core.graphs import outside_graphs, refuse_capture
from bitpress._core.memory import empty
from bitpress.lossless import backends
from bitpress.lossless.buffers import read_size, read_sizes
from bitpress.lossless.compressed import Compressed
from bitpress.lossless.container import Parts
from bitpress.lossless.jobs import Job, Plan, make_job, plan_for, plan_output
from bitpress.lossless.levels import find_level
from bitpress.lossless.pages import Values, check_like, mark_written, readable

_SMALL_SCRATCH = 32 << 20


@outside_graphs
def compress(x: Values, level: str = "fast") -> Compressed:
    """Compresses a tensor of any dtype, shape and strides, or `Pages`, without loss, on its own device.

    On a GPU this waits for the result's size; `compress_into` does not wait.
    """
    x = readable(x, "x")
    refuse_capture(x, "compress()", "use compress_into()")
    plan, device = plan_for(x, level), x.device
    layout = plan.layout
    if not x.is_cuda or _measures_first([plan]):
        return _compress_together([x], level)[0]
    # The same in fewer steps, for which a GPU would wait.
    fixed = empty(layout.fixed, torch.uint8, device)
    scratch = empty(layout.spare + layout.workspace, torch.uint8, device)
    backends.encoder(make_job(plan, x, fixed, scratch, scratch.data_ptr() + layout.spare))()
    used = read_size(fixed) - layout.fixed if layout.spare else 0
    return Compressed(Parts(level, x.dtype, x.shape, fixed, scratch[:used].clone()))


@outside_graphs
def decompress(compressed: Compressed, out: Values | None = None) -> torch.Tensor:
    """The tensor's exact bits, on the device of `compressed`. Does not wait for a GPU.

    The result is contiguous, or is `out`, which may have any strides or be `Pages`.
    """
    job = _decode_job(compressed, out, "compressed")
    backends.decoder(job)()
    if out is not None:
        mark_written(out)
    return job.owners[0]  # type: ignore[no-any-return]


@outside_graphs
def compress_batch(tensors: Iterable[torch.Tensor], level: str = "fast") -> list[Compressed]:
    """`compress` for many tensors, with one launch for each kind of tensor and one wait."""
    find_level(level)
    inputs = [resolved(x, f"tensors[{i}]") for i, x in enumerate(tensors)]
    numbers = defaultdict(list)
    for i, x in enumerate(inputs):
        numbers[x.device].append(i)
    results: dict[int, Compressed] = {}
    for group in numbers.values():
        results.update(zip(group, _compress_together([inputs[i] for i in group], level), strict=True))
    return [results[i] for i in range(len(inputs))]


@outside_graphs
def decompress_batch(batch: Iterable[Compressed]) -> list[torch.Tensor]:
    """`decompress` for many tensors, with one launch for each kind of tensor."""
    jobs = [_decode_job(compressed, None, f"batch[{i}]") for i, compressed in enumerate(batch)]
    for x in {job.device: job.owners[0] for job in jobs}.values():
        refuse_capture(x, "decompress_batch()", "use Batch")
    backends.decode_all(jobs)
    return [job.owners[0] for job in jobs]


def _measures_first(plans: list[Plan]) -> bool:
    """Whether room for the worst case would be so large that a pass to find the sizes is better."""
    spare = sum(plan.layout.spare for plan in plans)
    return spare > _SMALL_SCRATCH and 2 * spare > sum(plan.layout.fixed for plan in plans)


def _compress_together(tensors: Sequence[Values], level: str) -> list[Compressed]:
    refuse_capture(tensors[0], "compress_batch()", "use Batch")
    device, plans = tensors[0].device, [plan_for(x, level) for x in tensors]
    fixed = [empty(plan.layout.fixed, torch.uint8, device) for plan in plans]
    workspace = empty(sum(plan.layout.workspace for plan in plans), torch.uint8, device)

    def encode(rooms: Sequence[torch.Tensor]) -> list[int]:
        """Returns the bytes that each tensor's runs need, whether or not they had room."""
        workspaces = accumulate((plan.layout.workspace for plan in plans), initial=workspace.data_ptr())
        jobs = list(map(make_job, plans, tensors, fixed, rooms, workspaces))
        backends.encode_all([job._replace(owners=(*job.owners, workspace)) for job in jobs])
        return [size - plan.layout.fixed for size, plan in zip(read_sizes(fixed), plans, strict=True)]

    spares = [plan.layout.spare for plan in plans]
    if device.type == "cpu":  # where memory that was never touched is free, and can be given back
        rooms = [np.empty(spare, np.uint8) for spare in spares]
        for room, size in zip(rooms, encode(list(map(torch.from_numpy, rooms))), strict=True):
            room.resize(size, refcheck=False)
        runs = list(map(torch.from_numpy, rooms))
    elif _measures_first(plans):
        needed = encode([workspace[:0]] * len(plans))
        runs = [empty(size, torch.uint8, device) for size in needed]
        if encode(runs) != needed:
            raise RuntimeError("a tensor changed while it was being compressed")
    else:
        scratch = empty(sum(spares), torch.uint8, device).split(spares)
        used = [room[:size] for room, size in zip(scratch, encode(scratch), strict=True)]
        runs = list(map(torch.empty_like, used))
        torch._foreach_copy_(runs, used)
    return [
        Compressed(Parts(level, x.dtype, x.shape, *stream))
        for x, *stream in zip(tensors, fixed, runs, strict=True)
    ]


def _decode_job(compressed: Compressed, out: Values | None, name: str) -> Job:
    if not isinstance(compressed, Compressed):
        raise TypeError(f"{name} must be a Compressed, got {type(compressed).__name__}")
    level, dtype, shape, fixed, runs = compressed._parts
    if out is None:
        out = empty(shape, dtype, fixed.device)
    else:
        check_like(out, dtype, shape, fixed.device)
    return make_job(plan_output(out, level, "out"), out, fixed, runs)
