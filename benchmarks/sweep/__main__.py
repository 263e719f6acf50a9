"""Times the cases of every family at each of its sizes, then transfers, LMCache and first calls."""

import ctypes
import gc
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks import caches, harness, links
from benchmarks.sweep import attention, codec, commands, models, weights  # noqa: F401
from benchmarks.sweep.cases import FAMILIES, real

PATIENCE = 0.02  # seconds of calls for one figure, which has three at least unless one takes a second
FIRST_CALLS = ["codec", "quantized", "lz4_blocks", "odd_linear", "top_k", "compressor", "sparse_attention"]


def seconds(call, way, device):
    def whole():
        call()
        if device == "cuda":
            torch.cuda.synchronize()

    whole.prepare = partial(harness.prepare, call)
    first = harness.host([whole], 1, warm=device == "cuda")
    if first > 1:
        return first
    if way == "graph":
        return harness.graph([call] * max(1, min(20, int(PATIENCE / 20 / first))))
    return harness.host([whole], max(3, min(99, int(PATIENCE / first))), warm=False)


def compiled(call):
    faster = torch.compile(lambda: call(), dynamic=False)
    faster()
    return faster


def peak_bytes(call, device):
    """Above what was in use before. On the CPU, that is of resident memory."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def check(case):
    harness.prepare(case.other)
    got, expected = case.ours(), case.other()
    if case.error == 0:
        assert harness.same_bits(got, expected), case[:2]
    elif case.error:
        assert (got - expected).norm(dtype=torch.float32) < case.error * expected.norm(dtype=torch.float32), (
            case[:2]
        )


def measure(run, name):
    device, (make, sizes, unit) = run.args.device, FAMILIES[name]
    for size in sizes[device]:
        for case in make(device, size):
            check(case)
            for way in case.ways:
                calls = case.ours, case.other
                if way == "compiled" and size in (sizes[device][0], sizes[device][-2]):
                    torch.compiler.reset()
                    calls = [*map(compiled, calls)]
                elif way == "compiled" or (way, device) == ("graph", "cpu"):
                    continue
                ours, other = (1e6 * seconds(call, way, device) for call in calls)
                peak = (
                    peak_bytes(case.ours, device) if way == "eager" and size in sizes[device][-2:] else None
                )
                facts = {"call": case.call, "input": case.input, "size": size, "unit": unit, "way": way}
                run.add(**facts, us=ours, against=case.against, other_us=other, peak=peak)
        del case, calls
        gc.collect()


def first_calls(run, name):
    """A new process makes each of the family's calls once, with empty compile caches and then again."""
    command = [sys.executable, "-m", __package__, "--device", run.args.device, "--once", name]
    with tempfile.TemporaryDirectory() as folder:
        empty = os.environ | {"TRITON_CACHE_DIR": folder, "NUMBA_CACHE_DIR": folder}
        cold, warm = (float(subprocess.check_output(command, env=empty).split()[-1]) for _ in range(2))
    facts = {"call": "first calls", "input": name, "size": 1, "unit": "", "way": "cold"}
    return facts | {"us": 1e6 * cold, "against": "a warm cache", "other_us": 1e6 * warm, "peak": None}


def once(name, device):
    make, sizes, _ = FAMILIES[name]
    torch.ones(1, device=device)
    start = time.perf_counter()
    for case in make(device, sizes[device][0]):
        case.ours()
    print(time.perf_counter() - start)


def transfers(run):
    sizes = (70_000, 7_000_000, 70_000_000)
    cases = [
        (call, 0, size) for call in ("send", "isend", "broadcast", "all_gather", "cache") for size in sizes
    ]
    for row in links.over_a_link(run.args.device, "gloo", cases):
        call = "CompressedCache.send" if row["operation"] == "cache" else f"transfer.{row['operation']}"
        facts = {"call": call, "input": "gloo on loopback", "size": row["bytes"], "unit": "B", "way": "eager"}
        ours, other = (1e6 * row["bytes"] / row[who] for who in ("fast", "plain"))
        run.add(**facts, us=ours, against="torch", other_us=other, peak=None)


def lmcache(run):
    for tokens in (1, 23, 230):
        x = real("Whisper", torch.float16, (2, 2, 6, tokens, 1280), "cpu")
        ours, theirs = (caches.through_lmcache(x, level) for level in ("dense", None))
        for task in ("store", "load"):
            facts = {
                "call": f"LMCache {task}",
                "input": "fp16",
                "size": x[0].nbytes,
                "unit": "B",
                "way": "eager",
            }
            us, other = (1e6 * x[0].nbytes / who[task] for who in (ours, theirs))
            run.add(**facts, us=us, against="its fs adapter", other_us=other, peak=None)


if __name__ == "__main__":
    run = harness.Run("sweep", __doc__)
    run.parser.add_argument("--once", choices=FAMILIES, help="print the seconds of a family's first calls")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.backends.cuda.enable_cudnn_sdp(False)  # which builds a kernel for each new length
    if run.parse().once:
        once(run.args.once, run.args.device)
        sys.exit()
    for name in filter(run.wants, FAMILIES):
        measure(run, name)
    if run.wants("transfers"):
        transfers(run)
    if run.wants("lmcache") and run.args.device == "cpu":
        lmcache(run)
    if run.wants("first_calls"):
        with ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as pool:
            for row in pool.map(lambda name: first_calls(run, name), FIRST_CALLS):
                run.add(**row)
    run.save()
