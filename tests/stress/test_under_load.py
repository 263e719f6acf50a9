"""Every family from several threads and streams at once, and many round trips in flat memory."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import bitpress as bp
from benchmarks import kv as compressor_cases
from benchmarks import kv_attention
from tests.helpers import assert_same


def through_a_buffer(x, level):
    buffer = torch.empty(bp.compress_bound(x.numel(), x.dtype), dtype=torch.uint8, device=x.device)
    bp.compress_into(x, buffer, level)
    bp.decompress_into(buffer, out := torch.empty_like(x), level)
    return out


def through_bytes(x, level):
    return bp.decompress(bp.Compressed.from_bytes(bp.compress(x, level).to_bytes(), x.device))


def through_a_batch(x, level):
    return torch.cat(bp.decompress_batch(bp.compress_batch(x.chunk(3), level)))


def jobs(device, store, shared_weight):
    """Calls on inputs of their own, but for the store and one weight."""
    rows = 1536 if device.type == "cuda" else 24
    w, x = torch.randn(rows, 4096, device=device).bfloat16(), torch.randn(5, 4096, device=device).bfloat16()
    lz4 = bp.quant.pack_lz4(bp.quant.quantize(w * (w > 1), "int4"))._asdict()
    resident, pool = bp.quant.Lz4Tensor(**lz4, shape=w.shape, device=device), bp.PagedPool([w, -w])
    step = kv_attention.Step(1, 1, 8 * rows, "fp8_scaled", device)
    case = compressor_cases.Case("prefill", (rows, 9), 4, 128, device)
    compressor, append = case.compressor()
    image, kernel = w.view(1, 16, -1, 128), w[:16, :144].reshape(16, 16, 3, 3)
    return [
        *(
            lambda trip=trip, level=level: trip(w, level)
            for trip in (through_a_buffer, through_bytes, through_a_batch)
            for level in ("fast", "dense")
        ),
        lambda: bp.decompress(bp.compress(pool[[7, 2, 11]])),
        lambda: store.reload(store.offload(w)),
        lambda: bp.quant.quantize(w, "nvfp4").dequantize(),
        resident.dequantize,
        lambda: bp.linear(x, bp.compress(w)),
        lambda: bp.linear(x, shared_weight),
        lambda: bp.topk(w.view(2, -1), 300).values,
        lambda: bp.topk_indices(w, 100).sort().values,
        lambda: step.attention(step.topk().sort().values),
        lambda: step.scores()[:, : 2 * rows],
        lambda: (compressor.free(case.slots), append(), case.cache.data.clone())[-1],
        lambda: bp.tiling.conv2d(image, kernel, padding=1, budget=2 * w.nbytes + (1 << 20)),
    ]


def test_threads_and_streams_get_what_one_alone_gets(place):
    threads, rounds = (8, 25) if place.type == "cuda" else (3, 2)
    store = bp.transfer.HostStore("1GiB")
    weight = bp.quant.quantize(torch.randn(512, 4096, device=place).bfloat16(), "int4")
    work = [[(job, job()) for job in jobs(place, store, weight)] for _ in range(threads)]
    start = threading.Barrier(threads)

    def run(number):
        stream = torch.cuda.Stream() if place.type == "cuda" else None
        if stream:
            stream.wait_stream(torch.cuda.default_stream())
        start.wait()
        with torch.cuda.stream(stream) if stream else nullcontext():
            order = work[number][number:] + work[number][:number]
            same = [
                (job().view(torch.uint8) == expected.view(torch.uint8)).all()  # without waiting
                for job, expected in order * rounds
            ]
            return [(at + number) % len(order) for at, equal in enumerate(same) if not equal]

    with ThreadPoolExecutor(threads) as pool:
        assert list(pool.map(run, range(threads))) == [[]] * threads
    assert store.used == 0


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's count of resident pages")
def test_ten_thousand_round_trips_leave_memory_flat(place, tmp_path):
    store, values = bp.transfer.HostStore("8MiB"), torch.randn(60_000, device=place).bfloat16()

    def through_a_file(x, level):
        bp.save_file({"x": x}, tmp_path / "x.bp", level=level)
        return bp.load_file(tmp_path / "x.bp", place)["x"]

    trips = [through_a_buffer, through_bytes, through_a_batch, lambda x, _: store.reload(store.offload(x))]

    def in_use_after(count):
        for number in range(count):
            x = values[: 24 * (1 + number * 7 % 2500)]
            trip = through_a_file if number % 101 == 0 else trips[number // 2 % 4]
            assert_same(trip(x, ("fast", "dense")[number % 2]), x)
        gc.collect()
        held = [store.used, len(list(Path("/proc/self/fd").iterdir()))]
        if place.type == "cuda":
            held += [torch.cuda.memory_allocated(), torch.cuda.memory_reserved() >> 26]
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096, held

    before = in_use_after(5_000 if place.type == "cuda" else 2_500)  # which fills the caches of plans
    after = in_use_after(10_000)
    assert after[0] - before[0] < 8 << 20
    assert after[1] == before[1]
