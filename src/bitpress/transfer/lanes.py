"""Keeps the transfers that share a way in order, also where a thread carries them out."""

import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextlib import ExitStack
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

Run = Callable[[bool], None]  # is told whether it is its lane's first


class Work:
    """A transfer under way."""

    def __init__(self, done: Future[None], finish: Callable[[], Any]) -> None:
        self._done, self._finish = done, finish

    def is_completed(self) -> bool:
        return self._done.done()

    def wait(self, timeout: timedelta | None = None) -> Any:
        """Waits for the end, and returns what was received, if anything. Raises what went wrong.

        After a `TimeoutError` from `timeout`, the transfer goes on and can be waited for again.
        """
        self._done.result(None if timeout is None else timeout.total_seconds())
        return self._finish()


class Lane:
    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._lock, self._is_busy, self._is_new, self._failure = threading.Lock(), False, True, ""
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def run(self, run: Run, devices: set[torch.device]) -> None:
        """In this thread, unless earlier transfers are under way."""
        with self._lock:
            was_busy, self._is_busy = self._is_busy, True
        if was_busy:
            return self.start(run, devices).result()
        try:
            self._carry_out(run)
        finally:
            with self._lock:
                self._is_busy = False
                self._wake()

    def start(self, run: Run, devices: set[torch.device]) -> Future[None]:
        done, inference = Future[None](), torch.is_inference_mode_enabled()
        ready = {own: torch.cuda.current_stream(own).record_event() for own in devices if own.type == "cuda"}

        def task() -> None:
            try:
                with torch.inference_mode(inference), ExitStack() as streams:
                    for device, event in ready.items():
                        if device not in self._streams:  # NCCL's own streams are of the other priority
                            self._streams[device] = torch.cuda.Stream(device, priority=-1)
                        self._streams[device].wait_event(event)
                        streams.enter_context(torch.cuda.stream(self._streams[device]))
                    self._carry_out(run)
                    for device in ready:
                        self._streams[device].synchronize()
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        with self._lock:
            self._waiting.append(task)
            self._wake()
        return done

    def _wake(self) -> None:
        if self._waiting and not self._is_busy:
            self._is_busy = True
            threading.Thread(target=self._work, name="bitpress-transfer", daemon=True).start()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._is_busy = False
                    return
            self._waiting.popleft()()

    def _carry_out(self, run: Run) -> None:
        if self._failure:
            raise dist.DistError(
                f"an earlier transfer left this group out of step; make a new group: {self._failure}"
            )
        is_new, self._is_new = self._is_new, False
        try:
            run(is_new)
        except BaseException as error:
            self._failure = repr(error)
            raise


_lanes: WeakKeyDictionary[Any, dict[Hashable, Lane]] = WeakKeyDictionary()


def find_lane(group: Any, way: Hashable) -> Lane:
    lanes = _lanes.setdefault(group, {})
    return lanes.get(way) or lanes.setdefault(way, Lane())
