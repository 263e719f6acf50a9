"""Transfers between two processes over a loopback link that the kernel paces, beside torch's own."""

import contextlib
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import bitpress as bp
from benchmarks import harness, samples
from benchmarks.harness import MIB
from bitpress.transfer import frames, messages

SO_MAX_PACING_RATE = 47  # Linux
LEVELS = ("fast", "dense")


def pace(rate):
    """Limits each TCP socket of this process to so many bytes a second, or not at all."""
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if str(descriptor.readlink()).startswith("socket"):
                with socket.socket(fileno=os.dup(int(descriptor.name))) as own:
                    own.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, int(rate or -1))


def until_both_are_done(call, rounds=3):
    times = []
    for _ in range(rounds + 1):
        dist.barrier()
        start = time.perf_counter()
        result = call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]), result


def send_a_cache(rank, x):
    """Of one layer, whose keys and values are the halves of `x`."""
    from transformers import GPT2Config

    config = GPT2Config(n_layer=1)
    cache = bp.hf.CompressedCache(config)
    cache.update(*x.view(2, 1, 1, -1, 64), 0)

    def call(level):
        got = cache.recv(0, config, x.device) if rank else cache.send(1, level=level) or cache
        return torch.cat(got.layers[0].states())

    return call


def calls(operation, rank, x):
    """torch's, and ours for a level. gloo takes a GPU's tensors through pinned memory."""
    out, staged = torch.empty_like(x), x.is_cuda and dist.get_backend() == "gloo"
    host = torch.empty_like(x, device="cpu", pin_memory=True) if staged else None

    def plain_send():
        if rank == 0:
            dist.send(host.copy_(x) if staged else x, 1)
        else:
            dist.recv(host if staged else out, 0)
            out.copy_(host) if staged else None

    def send(level):
        return bp.transfer.recv(0, out=out) if rank else bp.transfer.send(x, 1, level=level) or x

    def isend(level):
        work = bp.transfer.irecv(0, out=out) if rank else bp.transfer.isend(x, 1, level=level)
        work.wait()
        return out if rank else x

    if operation == "cache":
        return plain_send, send_a_cache(rank, x)
    return {
        "send": (plain_send, send),
        "isend": (plain_send, isend),
        "broadcast": (
            partial(dist.broadcast, out if rank else x, 0),
            lambda level: bp.transfer.broadcast(out if rank else x, 0, level=level),
        ),
        "all_gather": (
            partial(dist.all_gather, [out, torch.empty_like(x)], x),
            lambda level: bp.transfer.all_gather(x, level=level)[1 - rank],
        ),
    }[operation]


def one_rank(rank, backend, device, cases, folder, results):
    # NCCL lets two ranks share a GPU if it takes them for other hosts.
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_HOSTID=str(rank), NCCL_IB_DISABLE="1"
    )
    os.environ["NCCL_MAX_NCHANNELS"] = "1"  # one socket, so that its limit is the link's
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder}/meeting", world_size=2, rank=rank)
    kv = samples.load()["kv"].to(device)
    for operation, rate, size in cases:
        x = samples.tiled(kv.flatten(0, 1), size)
        plain, ours = calls(operation, rank, x)
        calls(operation, rank, x[:1])[0]()  # opens the sockets
        pace(rate)
        seconds = until_both_are_done(plain)[0]
        row = {
            "backend": backend,
            "operation": operation,
            "rate": rate,
            "bytes": x.nbytes,
            "plain": x.nbytes / seconds,
        }
        for level in LEVELS:
            seconds, got = until_both_are_done(partial(ours, level))
            assert harness.same_bits(got, x)
            row |= {level: x.nbytes / seconds, f"{level}_ratio": bp.compress(x, level).ratio}
        if rank == 0:
            results.put(row)
    dist.destroy_process_group()


def over_a_link(device, backend, cases):
    context = multiprocessing.get_context("spawn")
    results = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(one_rank, (backend, device, cases, folder, results), 2)
    while not results.empty():
        yield results.get()


def without_a_link(run, x, level):
    """How fast each end is by itself. A faster link than the slower end gains nothing."""
    wait, out, sent = torch.cuda.synchronize if x.is_cuda else lambda: None, torch.empty_like(x), []

    def sealed():
        return frames.seal(messages.Writer(x, level).frames(), x.device)

    def receive():
        reader = messages.Reader(out, x.device)
        for frame in sent:
            reader.take(frame, reader.open(frame))
        wait()

    receive.prepare = lambda: (sent.clear(), sent.extend(sealed()), wait())
    seconds = harness.host([lambda: (sum(map(len, sealed())), wait())]), harness.host([receive])
    assert harness.same_bits(out, x)
    run.add(work="ends", level=level, sender=x.nbytes / seconds[0], receiver=x.nbytes / seconds[1])


if __name__ == "__main__":
    run = harness.Run("links", __doc__)
    on_gpu = run.parse().device == "cuda"
    torch.set_num_threads(1)
    for level in LEVELS:
        without_a_link(run, samples.tiled(samples.load()["kv"].to(run.args.device), 256 * MIB), level)
    if on_gpu:
        cases = [
            ("send", rate, size)
            for rate, size in [(250e6, 256 * MIB), (625e6, 256 * MIB), (0, 256 * MIB), (0, MIB // 16)]
        ]
        rows = [row for backend in ("gloo", "nccl") for row in over_a_link("cuda", backend, cases)]
    else:
        paced = [(operation, 125e6, 128 * MIB) for operation in ("send", "broadcast", "all_gather")]
        others = [
            ("send", rate, size * MIB) for rate, size in [(125e6, 8), (625e6, 256), (1250e6, 256), (0, 256)]
        ]
        rows = over_a_link("cpu", "gloo", [*paced, *others, ("send", 0, MIB // 16)])
    for row in rows:
        run.add(work="link", **row)
    run.save()
