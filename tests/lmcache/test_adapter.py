"""The plug-in under LMCache's own storage manager, which gets nothing but its command line."""

import json
import os
import select
import time
from contextlib import closing, contextmanager

import pytest
import torch

from tests.helpers import assert_same

os.environ["LMCACHE_TRACK_USAGE"] = "false"
api = pytest.importorskip("lmcache.v1.distributed.api")
config = pytest.importorskip("lmcache.v1.distributed.config")
storage = pytest.importorskip("lmcache.v1.distributed.storage_manager")

LAYOUT = api.MemoryLayoutDesc(
    [torch.Size([2, 4, 256, 192]), torch.Size([3, 256])], [torch.bfloat16, torch.uint8]
)


def key(number, model="org/model"):
    return api.ObjectKey(chunk_hash=bytes([number]) * 8, model_name=model, kv_rank=0)


def chunk(number):
    random = torch.Generator().manual_seed(number)
    return [
        torch.randn(LAYOUT.shapes[0], generator=random).bfloat16(),
        torch.full((3, 256), number, dtype=torch.uint8),
    ]


@contextmanager
def server(folder, parameters=(), **more):
    adapter = {"type": "plugin", "module_path": "bitpress.lmcache", "class_name": "CompressedAdapter", **more}
    adapter["adapter_params"] = {"base_path": str(folder), **dict(parameters)}
    line = [
        "--l1-size-gb=0.03",
        "--no-l1-use-lazy",
        "--eviction-policy=LRU",
        "--l2-adapter",
        json.dumps(adapter),
    ]
    with closing(storage.StorageManager(config.parse_args(line))) as manager:
        yield manager


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def files(folder):
    return sorted(folder.glob("*.bp"))


def store(manager, folder, keys):
    count, objects = len(files(folder)) + len(keys), manager.reserve_write(keys, LAYOUT)
    for own, memory in objects.items():
        for n, x in enumerate(chunk(own.chunk_hash[0])):
            memory.get_tensor(n).copy_(x)
    manager.finish_write(keys, storage.l1_owners_of(objects))
    until(lambda: len(files(folder)) == count)


def is_hit(manager, own, layout=LAYOUT):
    """A hit must have the right bits."""
    handle = manager.submit_prefetch_task(api.PrefetchTaskSpec([api.GroupedObjectKeys([own], 0, layout)]))
    assert manager.wait_prefetch_status(handle, 120)
    result = manager.query_prefetch_status(handle)
    if result.l2_hit_count:
        with manager.read_prefetched_results([own], result.l1_owners) as (memory,):
            for n, x in enumerate(chunk(own.chunk_hash[0])):
                assert_same(memory.get_tensor(n), x)
    return result.l2_hit_count == 1


def test_chunks_are_small_and_survive_a_restart(tmp_path):
    folder, keys = tmp_path / "new" / "chunks", [key(1), key(2), key(1, "../../Org/Model" * 30)]
    with server(folder) as manager:
        store(manager, folder, keys)
    assert [path.stat().st_size < 0.69 * chunk(1)[0].nbytes for path in tmp_path.rglob("*.bp")] == [True] * 3
    assert folder.stat().st_mode & 0o077 == 0
    with server(folder) as manager:
        assert [is_hit(manager, own) for own in [*keys, key(3)]] == [True, True, True, False]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data, other: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data, other: data[: len(data) // 2],
        lambda data, other: b"",
        lambda data, other: other,
    ],
    ids=["values", "index", "short", "empty", "another chunk"],
)
def test_a_damaged_chunk_is_a_miss_and_can_be_stored_again(tmp_path, damage):
    with server(tmp_path) as manager:
        store(manager, tmp_path, [key(1)])
        (first,) = files(tmp_path)
        store(manager, tmp_path, [key(2)])
    (second,) = set(files(tmp_path)) - {first}
    first.write_bytes(damage(first.read_bytes(), second.read_bytes()))
    with server(tmp_path) as manager:
        assert not is_hit(manager, key(1))
        assert is_hit(manager, key(2))
        store(manager, tmp_path, [key(1)])
    with server(tmp_path) as manager:
        assert is_hit(manager, key(1))


def test_a_chunk_in_another_dtype_is_a_miss(tmp_path):
    with server(tmp_path) as manager:
        store(manager, tmp_path, [key(1)])
    with server(tmp_path) as manager:
        assert not is_hit(manager, key(1), api.MemoryLayoutDesc(LAYOUT.shapes, [torch.float16, torch.uint8]))


def test_eviction_counts_the_files_from_before_a_restart(tmp_path):
    with server(tmp_path) as manager:
        store(manager, tmp_path, [key(n) for n in range(9)])
    for path in files(tmp_path)[:4]:
        path.write_bytes(path.read_bytes()[:-1])
    with server(tmp_path, {"capacity": "2MB"}, eviction={"eviction_policy": "LRU"}):
        until(lambda: sum(path.stat().st_size for path in files(tmp_path)) < 2e6)
    assert files(tmp_path)


def test_a_store_that_fails_is_reported(tmp_path):
    from bitpress.lmcache import CompressedAdapter

    with (
        server(tmp_path) as manager,
        closing(CompressedAdapter({"base_path": str(tmp_path / "gone")})) as adapter,
    ):
        (tmp_path / "gone").rmdir()
        task = adapter.submit_store_task([key(1)], [*manager.reserve_write([key(1)], LAYOUT).values()])
        assert select.select([adapter.get_store_event_fd()], [], [], 120)[0]
        assert not adapter.pop_completed_store_tasks()[task].is_successful()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"base_path": ""}, "needs base_path"),
        ({"levle": 1}, "levle"),
        ({"workers": 0}, "workers"),
        ({"level": "x"}, "level"),
    ],
)
def test_bad_parameters(tmp_path, parameters, message):
    from bitpress.lmcache import CompressedAdapter

    with pytest.raises(ValueError, match=message):
        CompressedAdapter({"base_path": str(tmp_path)} | parameters)
