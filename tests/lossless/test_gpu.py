"""What only a real GPU shows: races, streams, graphs, memory and 64-bit offsets."""

import pytest
import torch

import bitpress as bp
from tests.helpers import FLOATS, assert_same, buffer_for
from tests.lossless.cases import mixed

# One worker runs them all, because some fill most of the device.
pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]


@pytest.fixture
def free_gibibytes():
    def require(count):
        if torch.cuda.mem_get_info()[0] < count << 30:
            pytest.skip(f"needs {count} GiB of GPU memory")

    yield require
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_both_devices_write_and_read_the_same(level, dtype):
    x = mixed(dtype).repeat(997)
    on_cpu, on_gpu = bp.compress(x, level), x.cuda()
    expected = on_cpu.to_bytes()
    for _ in range(3):
        compressed = bp.compress(on_gpu, level)
        same = compressed.to_bytes() == expected
        assert same
    assert_same(bp.decompress(compressed.to("cpu")), x)
    assert_same(bp.decompress(on_cpu.to("cuda")), x)


@pytest.mark.parametrize("step", [1, 2])
def test_more_than_two_to_the_31_values(level, step, free_gibibytes):
    free_gibibytes(20)
    x = torch.randn((2**31 + 8) * step, dtype=torch.bfloat16, device="cuda")[::step]
    x[-1] = x[-9] = 1e30
    assert torch.equal(bp.decompress(bp.compress(x, level)), x)


def test_runs_past_four_gibibytes(free_gibibytes):
    free_gibibytes(56)
    x = torch.randint(-(2**15), 2**15, (7 * 2**30,), dtype=torch.int16, device="cuda")
    assert torch.equal(bp.decompress(bp.compress(x.view(torch.bfloat16))).view(torch.int16), x)


def test_memory_held_and_scratch(level):
    x = torch.randn(2**27, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    compressed = bp.compress(x, level)
    stats = torch.cuda.memory_stats()
    assert stats["requested_bytes.all.current"] - before == compressed.nbytes
    assert stats["requested_bytes.all.peak"] - before - compressed.nbytes <= 0.35 * x.nbytes


@pytest.fixture(params=["single", "batch"])
def serving(level, request):
    """A tensor, an output, and a step that sends one to the other."""
    x = torch.randn(8, 70_001, dtype=torch.bfloat16, device="cuda")
    out, buffers = torch.zeros_like(x), [buffer_for(x) for _ in x]
    sender, receiver = bp.Batch(x.unbind(), buffers, level), bp.Batch(out.unbind(), buffers, level)

    def step():
        if request.param == "batch":
            sender.compress()
            receiver.decompress()
        else:
            bp.compress_into(x, buffers[0], level)
            bp.decompress_into(buffers[0], out, level)

    step()
    return x, out, step


def test_serving_neither_waits_nor_allocates(serving):
    x, out, step = serving
    x.normal_()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert_same(out, x)


def test_serving_follows_the_current_stream(serving):
    x, out, step = serving
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.normal_()
        step()
        assert_same(out, x)


def test_serving_in_a_cuda_graph(serving):
    x, out, step = serving
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(20):
            x.mul_(-1.5)
            step()
            results.append(torch.eq(out, x).all())
    for _ in range(10):
        x.normal_()
        graph.replay()
        assert all(results)


@pytest.mark.parametrize("captured", [False, True])
def test_decoding_waits_for_copies_and_other_streams(level, captured):
    x = torch.randn(1 << 24, dtype=torch.bfloat16, device="cuda")
    sent, side = buffer_for(x), torch.cuda.Stream()
    bp.compress_into(x, sent, level)
    pinned, buffer, outs = sent.cpu().pin_memory(), torch.empty_like(sent), x.new_zeros(2, len(x))

    def step():
        buffer.zero_().copy_(pinned, non_blocking=True)
        bp.decompress_into(buffer, outs[0], level)
        buffer.zero_()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            buffer.copy_(pinned, non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        bp.decompress_into(buffer, outs[1], level)

    step()
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        outs.zero_()
        graph.replay()
    assert torch.equal(outs, x.expand_as(outs))


def test_a_recorded_stream_keeps_the_memory():
    x, side = torch.randn(1 << 22, dtype=torch.bfloat16, device="cuda"), torch.cuda.Stream()
    compressed = bp.compress(x)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        out = bp.decompress(compressed)
    compressed.record_stream(side)
    del compressed
    bp.compress(x + 1)
    torch.cuda.synchronize()
    assert torch.equal(out, x)


def test_compiled_with_cuda_graphs(level):
    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def step(x):
        buffer, out = (
            x.new_empty(bp.compress_bound(x.numel(), x.dtype), dtype=torch.uint8),
            torch.empty_like(x),
        )
        bp.compress_into(-x, buffer, level)
        bp.decompress_into(buffer, out, level)
        return -out

    for _ in range(4):
        x = torch.randn(100_000, dtype=torch.bfloat16, device="cuda")
        assert_same(step(x), x)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_calls_that_wait_refuse_capture():
    x = torch.ones(9, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="use compress_into"):
        bp.compress(x)


def test_a_new_length_compiles_nothing(level, monkeypatch):
    import triton

    x = torch.randn(1 << 20, dtype=torch.bfloat16, device="cuda")
    bp.decompress(bp.compress(x, level))
    monkeypatch.delattr(triton, "compile")
    for count in (1, 16, 17, 4096, 99_999):
        assert_same(bp.decompress(bp.compress(x[:count], level)), x[:count])


def test_a_remembered_launch_is_not_used_for_another_view():
    x = torch.randn(64, 64, dtype=torch.complex64, device="cuda")
    buffer = buffer_for(x)
    for view in 2 * [x, x.t(), x.conj(), x[:9], x.view(torch.float64), x.view(torch.int64)]:
        bp.compress_into(view, buffer)
        assert_same(bp.decompress(bp.Compressed.from_buffer(buffer, view.shape, view.dtype)), view)
    with pytest.raises(ValueError, match="bytes but needs"):
        bp.compress_into(x, buffer[:512])


def test_devices_must_agree():
    x = torch.ones(9)
    with pytest.raises(ValueError, match="buffer is on cpu"):
        bp.compress_into(x.cuda(), buffer_for(x))
    with pytest.raises(ValueError, match="out must have device"):
        bp.decompress(bp.compress(x), out=x.cuda())
    assert [c.device.type for c in bp.compress_batch([x, x.cuda(), x])] == ["cpu", "cuda", "cpu"]
