"""LMCache's interface for second-level storage: tasks are submitted, signalled and then collected."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from lmcache.lmcache_native import Bitmap
from lmcache.logging import init_logger
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags, ObjectKey
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.key_codec import decode_storage_key, encode_storage_key
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.platform import create_event_notifier

from bitpress._core.errors import CorruptDataError
from bitpress._core.units import parse_bytes
from bitpress.lmcache.folder import ChunkFolder
from bitpress.lossless.levels import find_level

_DEFAULTS: dict[str, Any] = {"level": "dense", "capacity": 0, "workers": 4}
_log = init_logger(__name__)


class _Tasks:
    """Tasks of one kind. Each kind has threads of its own, so that stores do not hold up loads."""

    def __init__(self, workers: int) -> None:
        self.signal, self._threads = create_event_notifier(), ThreadPoolExecutor(workers, "bitpress-lmcache")
        self._results: dict[int, Any] = {}

    def submit(self, number: int, work: Callable[[], Any]) -> int:
        def run() -> None:
            self._results[number] = work()
            self.signal.notify()

        self._threads.submit(run)
        return number

    def pop(self, number: int) -> Any:
        return self._results.pop(number, None)

    def pop_all(self) -> dict[int, Any]:
        return {number: self._results.pop(number) for number in list(self._results)}

    def close(self) -> None:
        self._threads.shutdown()
        self.signal.close()


def _tensors(chunk: Any) -> list[torch.Tensor]:
    tensors = [chunk.get_tensor(n) for n in range(len(chunk.get_shapes()))]
    # A serializer ahead of this adapter leaves fewer bytes than the layout has.
    return tensors if sum(x.nbytes for x in tensors) == chunk.get_size() else [chunk.tensor]


class CompressedAdapter(L2AdapterInterface):  # type: ignore[misc]
    """Keeps chunks in files, compressed without loss. docs/lmcache.md lists its `adapter_params`."""

    def __init__(self, parameters: dict[str, Any], **_: Any) -> None:
        given = _DEFAULTS | parameters
        if unknown := given.keys() - {"base_path", *_DEFAULTS}:
            raise ValueError(f"adapter_params takes base_path, {', '.join(_DEFAULTS)}; got {sorted(unknown)}")
        if not (isinstance(path := given.get("base_path"), str) and path):
            raise ValueError(f"adapter_params needs base_path, the folder for the chunks; got {path!r}")
        if type(workers := given["workers"]) is not int or workers < 1:
            raise ValueError(f"workers must be a positive integer, got {workers!r}")
        capacity = parse_bytes(given["capacity"], "capacity")
        super().__init__(capacity)
        self._folder = ChunkFolder(Path(path).expanduser().absolute(), find_level(given["level"]).name)
        self._stores, self._lookups, self._loads = _Tasks(workers), _Tasks(1), _Tasks(workers)
        self._numbers, self._lock = itertools.count(), threading.RLock()
        self._sizes: dict[ObjectKey, int] = {}  # of the files that eviction knows of
        for key, size in self._folder.contents() if capacity else ():
            self._count(decode_storage_key(key), size)

    def register_listener(self, listener: Any) -> None:
        """Eviction also learns of the files from before a restart."""
        with self._lock:
            super().register_listener(listener)
            for key, size in self._sizes.items():
                listener.on_l2_keys_stored([key], [size])

    def get_store_event_fd(self) -> int:
        return int(self._stores.signal.fileno())

    def get_lookup_and_lock_event_fd(self) -> int:
        return int(self._lookups.signal.fileno())

    def get_load_event_fd(self) -> int:
        return int(self._loads.signal.fileno())

    def submit_store_task(self, keys: list[ObjectKey], objects: list[Any]) -> int:
        def store() -> L2StoreResult:
            sizes = self._each("store", self._store, keys, objects)
            return L2StoreResult(None not in sizes, sum(filter(None, sizes)))

        return self._stores.submit(next(self._numbers), store)

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return self._stores.pop_all()

    def submit_lookup_and_lock_task(self, keys: list[ObjectKey], group_layout_descs: Any = None) -> int:
        return self._lookups.submit(
            next(self._numbers), lambda: _bitmap(self._each("look up", self._has, keys))
        )

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.pop(task_id)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        """Nothing is locked: a chunk that is evicted after its lookup is a miss."""

    def submit_load_task(self, keys: list[ObjectKey], objects: list[Any]) -> int:
        return self._loads.submit(
            next(self._numbers), lambda: _bitmap(self._each("load", self._load, keys, objects))
        )

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.pop(task_id)

    def delete(self, keys: list[ObjectKey]) -> None:
        self._each("delete", self._delete, keys)

    def get_memory_tags(self) -> MemoryTags:
        return MemoryTags(
            MemorySegment.STORAGE, MemoryResidency.REMOTE if self._shared else MemoryResidency.LOCAL
        )

    def report_status(self) -> dict[str, Any]:
        path = self._folder.path
        return {"is_healthy": path.is_dir(), "type": type(self).__name__, "base_path": str(path)}

    def close(self) -> None:
        for tasks in (self._stores, self._lookups, self._loads):
            tasks.close()

    def _each(self, verb: str, work: Callable[..., Any], *lists: Sequence[Any]) -> list[Any]:
        """A failure gives None, since LMCache waits for every task to end."""
        results = []
        for arguments in zip(*lists, strict=False):
            try:
                results.append(work(*arguments))
            except Exception:
                _log.exception("bitpress could not %s %s", verb, self._file(arguments[0]))
                results.append(None)
        return results

    def _file(self, key: ObjectKey) -> Path:
        return self._folder.file(encode_storage_key(key))

    def _has(self, key: ObjectKey) -> bool:
        return self._file(key).is_file()

    def _count(self, key: ObjectKey, size: int) -> None:
        with self._lock:
            if key not in self._sizes:
                self._sizes[key] = size
                self._notify_keys_stored([key], [size])

    def _store(self, key: ObjectKey, chunk: Any) -> int:
        if self._has(key):
            return 0
        size = self._folder.write(encode_storage_key(key), _tensors(chunk))
        self._count(key, size)
        return size

    def _load(self, key: ObjectKey, chunk: Any) -> bool:
        try:
            self._folder.read(encode_storage_key(key), _tensors(chunk))
            self._count(key, self._file(key).stat().st_size)  # another server may have stored it
        except FileNotFoundError:
            self._forget(key)
            return False
        except CorruptDataError as error:
            _log.warning("bitpress removes %s, so that it can be stored anew: %s", self._file(key), error)
            self._delete(key)
            return False
        self._notify_keys_accessed([key])
        return True

    def _delete(self, key: ObjectKey) -> None:
        self._file(key).unlink(missing_ok=True)
        self._forget(key)

    def _forget(self, key: ObjectKey) -> None:
        with self._lock:
            if key in self._sizes:
                self._notify_keys_deleted([key], [self._sizes.pop(key)])


def _bitmap(flags: list[Any]) -> Bitmap:
    bitmap = Bitmap(len(flags))
    for place in itertools.compress(itertools.count(), flags):
        bitmap.set(place)
    return bitmap
