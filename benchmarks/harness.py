"""Timers and result files that every benchmark shares.

A timer takes calls that do the same work on different memory, and returns the median seconds of
one. Going round several keeps small inputs out of the cache. `eager` and `host` run a call's `prepare`
attribute, if it has one, untimed before it.
"""

import argparse
import json
import platform
import re
import statistics
import time
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

RESULTS = Path(__file__).parent / "results"
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def load(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def copies_to_rotate(nbytes):
    """How many inputs of this size outgrow a last-level cache, up to 100."""
    return max(1, min(100, 200 * MIB // nbytes))


def prepare(call):
    getattr(call, "prepare", lambda: None)()


def _events(calls, rounds, wait):
    for call in calls:
        prepare(call)
        call()
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(max(rounds, len(calls)))]
    torch.cuda.synchronize()
    for i, (start, stop) in enumerate(pairs):
        if wait:
            prepare(calls[i % len(calls)])
            torch.cuda.synchronize()
        start.record()
        calls[i % len(calls)]()
        stop.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(stop) for start, stop in pairs) / 1e3


def queued(calls):
    """Eager calls one after another, so that launching overlaps the work before it."""
    return _events(calls, 30, wait=False)


def eager(calls):
    """Each eager call on an idle device, launch cost included."""
    return _events(calls, 200, wait=True)


def graph(calls):
    """Replays of one CUDA graph that holds all the calls."""
    for call in calls:
        call()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        for call in calls:
            call()
    return _events([captured.replay], 20, wait=False) / len(calls)


def at_least(calls, count=60):
    """The calls repeated, so that the start of their graph does not count."""
    return calls * -(-count // len(calls))


def host(calls, rounds=7, warm=True):
    """Wall time on the CPU."""
    times = []
    for call in calls * (warm + -(-rounds // len(calls))):
        prepare(call)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm * len(calls) :])


def same_bits(a, b):
    a, b = (x.contiguous().view(-1).view(torch.uint8) for x in (a, b))
    return torch.equal(a, b)


def _processor():
    info = Path("/proc/cpuinfo")
    name = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return f"{name[1] if name else platform.processor()} ({torch.backends.cpu.get_cpu_capability()})"


def _versions():
    found = {}
    for package in ("torch", "triton", "numba", "zipnn", "lz4", "comfy-kitchen", "diffusers", "gemlite"):
        try:
            found[package] = version(package).partition("+")[0]
        except PackageNotFoundError:
            continue
    return found


class Run:
    """One benchmark's command line and results."""

    def __init__(self, family, description):
        self.family, self.rows = family, []
        self.parser = argparse.ArgumentParser(description=description)
        best = "cuda" if torch.cuda.is_available() else "cpu"
        self.parser.add_argument("--device", choices=["cpu", "cuda"], default=best)
        self.parser.add_argument(
            "--only", default="", help="run cases that match this pattern, and save nothing"
        )
        self.parser.add_argument("--out", type=Path, default=RESULTS, help="folder for the JSON file")

    def parse(self):
        self.args = self.parser.parse_args()
        return self.args

    def measure_copy(self):
        """Bytes read and written in a second."""
        on_gpu = self.args.device == "cuda"
        x = torch.ones(GIB if on_gpu else 256 * MIB, dtype=torch.uint8, device=self.args.device)
        self.copy_speed = 2 * x.nbytes / (queued if on_gpu else host)([partial(torch.zeros_like(x).copy_, x)])
        return self.copy_speed

    def wants(self, case):
        return re.search(self.args.only, case) is not None

    def add(self, **row):
        row = {
            key: float(f"{value:.5g}") if isinstance(value, float) else value for key, value in row.items()
        }
        print(*row.values(), sep=" | ", flush=True)
        self.rows.append(row)

    def save(self):
        if self.args.only:
            return
        hardware = torch.cuda.get_device_name() if self.args.device == "cuda" else _processor()
        head = json.dumps({"hardware": hardware, "versions": _versions()})[:-1]
        rows = ",\n".join(map(json.dumps, self.rows))
        self.args.out.mkdir(parents=True, exist_ok=True)
        (self.args.out / f"{self.family}-{self.args.device}.json").write_text(
            f'{head}, "rows": [\n{rows}\n]}}\n'
        )
