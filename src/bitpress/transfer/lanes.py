"""Keeps the transfers that share a way in order, also where threads carry them out."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

Finish = Callable[[], Any]  # makes the result, in the thread that asks for it

# For each group and way, the end of its last transfer: None, or what went wrong as text.
_lanes: WeakKeyDictionary[Any, dict[Hashable, Future[str | None]]] = WeakKeyDictionary()
_lock = threading.Lock()


def take_turn(group: Any, way: Hashable, run: Callable[[], None]) -> Callable[[], None]:
    """A call that waits for the way's earlier transfers, and then runs."""
    done: Future[str | None] = Future()
    with _lock:
        lanes = _lanes.setdefault(group, {})
        before, lanes[way] = lanes.get(way), done

    def in_turn() -> None:
        failure = None
        try:
            if before is not None and (failure := before.result()):
                raise dist.DistError(
                    f"an earlier transfer left this group out of step; make a new group: {failure}"
                )
            run()
        except BaseException as error:
            failure = failure or repr(error)
            raise
        finally:
            done.set_result(failure)

    return in_turn


class Work:
    """A transfer that a thread carries out, on a stream of its own if a GPU has a part in it."""

    def __init__(self, run: Callable[[], None], finish: Finish, devices: set[torch.device]) -> None:
        self._finish, self._done = finish, Future[None]()
        streams = [torch.cuda.Stream(device) for device in devices if device.type == "cuda"]
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        inference = torch.is_inference_mode_enabled()

        def carry_out() -> None:
            try:
                for stream in streams:
                    torch.cuda.set_stream(stream)
                with torch.inference_mode(inference):
                    run()
                for stream in streams:
                    stream.synchronize()
            except BaseException as error:
                self._done.set_exception(error)
            else:
                self._done.set_result(None)

        threading.Thread(target=carry_out, name="bitpress-transfer").start()

    def is_completed(self) -> bool:
        return self._done.done()

    def wait(self) -> Any:
        """Waits for the end, and returns what was received, if anything. Raises what went wrong."""
        self._done.result()
        return self._finish()
