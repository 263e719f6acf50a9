"""Runs a function in real processes, which meet on the loopback interface."""

import multiprocessing
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from bitpress.transfer import messages

# The back end, and where the tensors are.
WAYS = ["gloo-cpu", *(pytest.param(way, marks=pytest.mark.gpu) for way in ("gloo-cuda", "nccl-cuda"))]


def _main(function, rank, count, way, folder):
    backend, device = way.split("-")
    # Ranks may share a GPU if NCCL takes them for other hosts. Its watchdog is not to end the process.
    os.environ.update(
        NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", TORCH_NCCL_ASYNC_ERROR_HANDLING="2"
    )
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    messages.CHUNKS.update(cpu=(30_000, 30_000), cuda=(30_000, 30_000))
    dist.init_process_group(backend, f"file://{folder}/meeting", timedelta(seconds=200), count, rank)
    function(rank, torch.device(device))
    os._exit(0)


def run_ranks(function, way, folder, count=2):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["bitpress.transfer", "bitpress.lossless.fast.cpu", "bitpress.lossless.dense.cpu"]
    )
    processes = [context.Process(target=_main, args=(function, n, count, way, folder)) for n in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(240)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * count
