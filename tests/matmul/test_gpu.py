import pytest
import torch

import bitpress as bp
from bitpress.lossless.container import Parts
from bitpress.lossless.rows import decompress_rows
from tests.helpers import assert_same
from tests.matmul.cases import FORMATS, assert_product, shrink

pytestmark = pytest.mark.gpu


def real_sized(format, shape, dtype=torch.bfloat16):
    w = torch.randn(shape, device="cuda").mul_(torch.rand(shape[0], 1, device="cuda") * 0.05).to(dtype)
    weight = shrink(w, format)
    return weight, w if format == "lossless" else weight.dequantize(torch.float32)


@pytest.mark.parametrize("format", ["lossless", "int4", "nvfp4", "fp8"])
@pytest.mark.parametrize(
    "shape",
    [(8192, 8192), (4096, 14336), (50257, 768), (1000, 11008), (3001, 4128), (4736, 3584), (1531, 96)],
    ids=str,
)
def test_layers_of_real_sizes(format, shape, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False)
    weight, dense = real_sized(format, shape)
    bias = torch.randn(shape[0], device="cuda").bfloat16()
    for count in (1, 13, 31, 70, 700):
        x = torch.randn(count, shape[1], device="cuda").bfloat16()
        assert_product(got := bp.linear(x, weight, bias), x, dense, bias)
        assert all(torch.equal(bp.linear(x, weight, bias), got) for _ in range(5))


@pytest.mark.parametrize("format", FORMATS)
def test_few_rows_take_no_memory_but_their_result(format):
    weight, _ = real_sized(format, (2048, 4096), torch.float16)
    x = torch.randn(16, 4096, device="cuda").half()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert bp.linear(x, weight).nbytes == torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("format", ["lossless", "int4"])
@pytest.mark.parametrize("count", [2, 300])
def test_a_chain_in_a_cuda_graph_sees_new_inputs(format, count):
    layers = [real_sized(format, (1024, 1024))[0] for _ in range(6)]
    x = torch.zeros(count, 1024, device="cuda").bfloat16()

    def chain(wait=lambda: None):
        y = x
        for weight in layers:
            y = bp.linear(y, weight)
            wait()
        return y

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = chain()
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert_same(out, chain(torch.cuda.synchronize))


@pytest.mark.parametrize("format", ["lossless", "int8"])
def test_a_weight_of_more_than_two_billion_values(format):
    w = torch.randn(4100, 8192, device="cuda").bfloat16().repeat(65, 1)
    w[-8:].neg_()
    weight, x = shrink(w, format), torch.randn(2, 8192, device="cuda").bfloat16()
    assert_product(
        bp.linear(x, weight)[:, -64:],
        x,
        w[-64:] if format == "lossless" else shrink(w[-64:], format).dequantize(torch.float32),
    )
    if format == "lossless":
        assert_same(decompress_rows(weight, torch.tensor([len(w) - 1], device="cuda")), w[-1:])


def test_a_damaged_stream_gives_no_finite_result():
    weight, _ = real_sized("lossless", (64, 4096))
    cut = bp.Compressed(Parts(*weight._parts[:4], weight._parts.runs[:0]))
    assert not bp.linear(torch.ones(1, 4096, device="cuda").bfloat16(), cut).isfinite().any()
