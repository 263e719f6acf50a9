"""Spreads CPU kernels over torch's thread count.

Numba's own thread pools are unsafe either after a fork or from several Python threads. Plain
threads that call kernels without the GIL are safe in both.
"""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")

_pool: ThreadPoolExecutor


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), "bitpress")


_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)


def spread(work: Callable[[int, int], T], total: int, grain: int) -> list[T]:
    """Calls `work(start, stop)` on parts of `range(total)`, one a thread and none under `grain`."""
    parts = min(torch.get_num_threads(), total // grain)
    if parts <= 1:
        return [work(0, total)]
    edges = [total * part // parts for part in range(parts + 1)]
    futures: list[Future[T]] = []
    try:
        for part in range(parts - 1):
            futures.append(_pool.submit(work, edges[part], edges[part + 1]))
    except RuntimeError as error:
        # Pools close when the main thread ends, though other threads and exit handlers run on.
        if "shutdown" not in str(error):
            raise
    last = work(edges[len(futures)], total)
    return [future.result() for future in futures] + [last]
