"""Spreads CPU kernels over torch's thread count.

Numba's own thread pools are unsafe either after a fork or from several Python threads. Plain
threads that call kernels without the GIL are safe in both.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

import torch

S = TypeVar("S")
T = TypeVar("T")

_MOST_MAPPING = 24  # threads; with what each holds, this bounds the memory of a map
_state = threading.local()

_pool: ThreadPoolExecutor


def _start_pool() -> None:
    global _pool
    _pool = ThreadPoolExecutor(os.cpu_count(), "bitpress", lambda: setattr(_state, "in_pool", True))


_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)


def _threads() -> int:
    # A pool thread that waited for the pool could wait for ever.
    return 1 if hasattr(_state, "in_pool") else torch.get_num_threads()


def _submit(work: Callable[..., T], *arguments: object) -> Future[T]:
    try:
        return _pool.submit(work, *arguments)
    except RuntimeError as error:
        # Pools close when the main thread ends, though other threads and exit handlers run on.
        if "shutdown" not in str(error):
            raise
    done: Future[T] = Future()
    done.set_result(work(*arguments))
    return done


def spread(work: Callable[[int, int], T], total: int, grain: int, owners: object = None) -> list[T]:
    """Calls `work(start, stop)` on parts of `range(total)`, one a thread and none under `grain`.

    The threads hold `owners`, so that the memory they work on outlives a caller that is interrupted.
    """
    parts = min(_threads(), total // grain)
    if parts <= 1:
        return [work(0, total)]
    edges = [total * part // parts for part in range(parts + 1)]
    futures = [_submit(lambda k, _: work(edges[k], edges[k + 1]), part, owners) for part in range(parts - 1)]
    last = work(edges[-2], total)
    return [future.result() for future in futures] + [last]


@contextmanager
def map_ahead(work: Callable[[S], T], items: Iterable[S]) -> Iterator[Iterator[T]]:
    """`map` on torch's thread count, a few items ahead. No work goes on after the block has ended."""
    threads, pending = min(_threads(), _MOST_MAPPING), deque[Future[T]]()
    turns = threading.Semaphore(threads)

    def take_turn(item: S) -> T:
        with turns:
            return work(item)

    def results() -> Iterator[T]:
        for item in items:
            pending.append(_submit(take_turn, item))
            if len(pending) > 3 * threads:  # so that one slow item does not leave the others idle
                yield pending[0].result()
                pending.popleft()
        while pending:
            yield pending[0].result()
            pending.popleft()

    alone = threads == 1 or (isinstance(items, list) and len(items) == 1)
    try:
        yield map(work, items) if alone else results()
    finally:
        wait(pending)
