"""Compression that allocates its results."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch.autograd.graph import increment_version

from bitpress._core.checks import check_output, resolved
from bitpress._core.graphs import outside_graphs, refuse_capture
from bitpress._core.memory import clone_bytes, clone_each, empty
from bitpress.lossless import backends
from bitpress.lossless.buffers import read_size
from bitpress.lossless.compressed import Compressed
from bitpress.lossless.container import Parts
from bitpress.lossless.jobs import Job, make_job, plan_for, plan_output
from bitpress.lossless.levels import find_level


@outside_graphs
def compress(x: torch.Tensor, level: str = "fast") -> Compressed:
    """Compresses a tensor of any dtype, shape and strides without loss, on its own device.

    On a GPU this waits for the result's size; `compress_into` does not wait.
    """
    x = resolved(x, "x")
    refuse_capture(x, "compress()", "use compress_into()")
    plan, device = plan_for(x, level), x.device
    fixed, scratch = (
        empty(plan.layout.fixed, torch.uint8, device),
        empty(plan.layout.spare, torch.uint8, device),
    )
    backends.encoder(make_job(plan, x, fixed, scratch))()
    used = read_size(fixed) - plan.layout.fixed if plan.layout.spare else 0
    return Compressed(Parts(level, x.dtype, x.shape, fixed, clone_bytes(scratch[:used], device)))


@outside_graphs
def decompress(compressed: Compressed, out: torch.Tensor | None = None) -> torch.Tensor:
    """The tensor's exact bits, on the device of `compressed`. Does not wait for a GPU.

    The result is contiguous, or is `out`, which may have any strides.
    """
    job = _decode_job(compressed, out, "compressed")
    backends.decoder(job)()
    if out is not None:
        increment_version(out)
    return job.owners[0]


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
    for table in backends.make_tables(jobs):
        table.decode()
    return [job.owners[0] for job in jobs]


def _compress_together(tensors: list[torch.Tensor], level: str) -> list[Compressed]:
    refuse_capture(tensors[0], "compress_batch()", "use Batch")
    device, plans = tensors[0].device, [plan_for(x, level) for x in tensors]
    spares = [plan.layout.spare for plan in plans]
    fixed = [empty(plan.layout.fixed, torch.uint8, device) for plan in plans]
    scratch = empty(sum(spares), torch.uint8, device).split(spares)
    for table in backends.make_tables(list(map(make_job, plans, tensors, fixed, scratch))):
        table.encode()
    if device.type == "cpu":
        sizes = list(map(read_size, fixed))
    else:
        sizes = torch.cat([part[:8] for part in fixed]).view(torch.int64).tolist()
    runs = clone_each(
        [room[: size - part.numel()] for room, size, part in zip(scratch, sizes, fixed, strict=True)]
    )
    return [
        Compressed(Parts(level, x.dtype, x.shape, *stream))
        for x, *stream in zip(tensors, fixed, runs, strict=True)
    ]


def _decode_job(compressed: Compressed, out: torch.Tensor | None, name: str) -> Job:
    if not isinstance(compressed, Compressed):
        raise TypeError(f"{name} must be a Compressed, got {type(compressed).__name__}")
    level, dtype, shape, fixed, runs = compressed._parts
    if out is None:
        out = empty(shape, dtype, fixed.device)
    else:
        check_output(out, "out")
        for what, got, wanted in [
            ("dtype", out.dtype, dtype),
            ("shape", out.shape, shape),
            ("device", out.device, fixed.device),
        ]:
            if got != wanted:
                raise ValueError(f"out must have {what} {wanted}, got {got}")
    return make_job(plan_output(out, level, "out"), out, fixed, runs)
