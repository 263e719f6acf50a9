import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bitpress as bp
from bitpress.transfer import HostFullError, HostStore, arena, offload
from bitpress.transfer.chunks import cut
from tests.helpers import assert_same, random_bits


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(offload, "_CHUNK", 20_000)
    monkeypatch.setattr(offload, "_SMALL", 5_000)
    monkeypatch.setattr(arena, "_SLAB", 8192)


@given(st.lists(st.integers(0, 20), max_size=4), st.integers(4, 900))
def test_chunks_cover_a_tensor_once_and_in_order(shape, most):
    x = torch.arange(torch.Size(shape).numel(), dtype=torch.int32).view(shape)
    chunks = list(cut(x.shape, x.dtype, most))
    assert [n for index, _ in chunks for n in x[index].flatten().tolist()] == x.flatten().tolist()
    assert all(0 < size == x[index].nbytes <= most for index, size in chunks)


@given(st.lists(st.integers(-5, 3000), max_size=40))
def test_the_arena_is_full_only_at_its_limit_and_never_lends_twice(steps):
    memory, leases = arena.Arena(7 * 1024), []
    for mark, size in enumerate(steps):
        if size <= 0:
            del leases[-size : 1 - size]
        elif sum(arena.rounded(len(data)) for _, data in leases) + arena.rounded(size) > 7 * 1024:
            with pytest.raises(HostFullError):
                memory.take(size)
        else:
            leases.append((memory.take(size), torch.full((size,), mark, dtype=torch.uint8)))
            leases[-1][0].write(leases[-1][1])
    assert all(
        torch.equal(torch.cat([x for _, x in lease.parts()])[: len(data)], data) for lease, data in leases
    )
    assert sum(map(len, memory.slabs)) <= 7 * 1024


@pytest.mark.usefixtures("small_chunks")
def test_the_kernel_ships_a_stream_across_extents(triton_device):
    store, x = HostStore("1MiB", "fast"), random_bits(12_000, torch.bfloat16).to(triton_device)
    x[10_000:] = torch.randn(2000)
    for some in (x, x[10_000:], x[:3000]):  # the size is guessed too low, too high and too low
        assert_same(store.reload(store.offload(some)), some)


@pytest.mark.usefixtures("small_chunks")
def test_any_tensor_comes_back(place, level):
    store, base = HostStore("1MiB", level), torch.randn(3, 50, 301, device=place)
    tensors = [
        base,
        base.bfloat16().permute(2, 0, 1),
        base[0, 0, 0],
        base[:, :0],
        base > 0,
        base.half()[..., 1:],
    ]
    for x, parked in [(x, store.offload(x)) for x in tensors]:
        assert (parked.shape, parked.dtype, parked.device) == (x.shape, x.dtype, x.device)
        assert_same(store.reload(parked), x)
        assert_same(store.prefetch(parked, device="cpu").wait(), x)
        out = x.new_zeros((*x.shape, 2))
        store.reload(parked, out[..., 1])
        assert_same(out, torch.stack([torch.zeros_like(x), x], -1))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("tokens", [4, 40, 160])
def test_pages_are_parked_and_come_back_to_other_pages(place, tokens):
    layers = [torch.randn(2, 9, tokens, 128, device=place).bfloat16() for _ in range(3)]
    pool, store, expected = bp.PagedPool(layers, 1), HostStore("4MiB"), torch.stack(layers)[:, :, [7, 2, 3]]
    parked = store.offload(pool[[7, 2, 3]])
    for x in layers:
        x.zero_()
    store.reload(parked, pool[[0, 8, 4]])
    assert_same(torch.stack(layers)[:, :, [0, 8, 4]], expected)
    assert not torch.stack(layers)[:, :, [1, 2, 3, 5, 6, 7]].any()


def test_it_holds_the_compressed_size_up_to_its_limit(place, level):
    x = torch.randn(100_000, device=place).bfloat16()
    size = bp.compress(x, level).nbytes
    store = HostStore(3 * arena.rounded(size), level)
    parked = [store.offload(x) for _ in range(3)]
    assert (parked[0].nbytes, store.used) == (size, store.limit)
    assert parked[2].is_completed()
    with pytest.raises(HostFullError, match=r"full: .* of its limit"):
        store.offload(x)
    twin = copy.deepcopy(parked[1])
    parked[1].free()
    del parked[0]
    assert store.used == store.limit // 3 * 2
    assert_same(store.reload(store.offload(-x)), -x)
    assert_same(store.reload(twin), x)
    with pytest.raises(ValueError, match="freed"):
        store.reload(parked[0])


@pytest.mark.usefixtures("small_chunks")
def test_a_refused_tensor_leaves_nothing_behind(place):
    store = HostStore(100_000)
    with pytest.raises(HostFullError) as kept:
        store.offload(torch.randn(100_000, device=place))
    assert kept.traceback
    assert store.used == 0


def test_threads_and_inference_mode_share_a_store(place):
    store = HostStore("3MiB")

    def work(number):
        with torch.inference_mode(number % 2 == 0):
            x = torch.randn(50_000 + 999 * number, device=place).half()
            assert_same(store.reload(store.offload(x)), x)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(24)))
    assert store.used == 0


@pytest.mark.gpu
def test_nothing_waits_for_a_busy_gpu_and_its_memory_is_bounded(level):
    x, store = torch.randn(96 << 20, device="cuda").bfloat16(), HostStore("1GiB", level)
    expected = x.clone()
    store.reload(first := store.offload(x))
    for cycles in (1, 1 << 33):  # the first round pins memory and loads kernels, which may wait
        parked = coming = None
        x.copy_(expected)
        assert store.used < 0.72 * x.nbytes
        torch.cuda._sleep(cycles)
        parked, coming = store.offload(x), store.prefetch(first)
        x.zero_()
    assert not parked.is_completed()
    assert not coming.is_completed()
    assert torch.equal(coming.wait(), expected)
    assert torch.equal(store.reload(parked), expected)
    assert all(slab.is_pinned() for slab in store._arena.slabs)

    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    parked = HostStore("1GiB", level, staging="40MiB").offload(expected)
    assert torch.cuda.memory_reserved() - before < 80 << 20
    assert torch.equal(store.reload(parked), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store, x: HostStore("much"), "limit must be a number and a unit"),
        (lambda store, x: HostStore(1, "best"), "level must be"),
        (lambda store, x: store.offload([x]), "x must be a torch.Tensor"),
        (lambda store, x: store.reload(x), "what offload"),
        (lambda store, x: store.reload(store.offload(x), x[1:]), "out must have shape"),
        (lambda store, x: store.reload(store.offload(x), x[:1].expand(4)), "share memory"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(HostStore("1MiB"), torch.ones(4))
