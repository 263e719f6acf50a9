import pytest
import torch

from bitpress.quant import (
    Format,
    Lz4Tensor,
    QuantizedTensor,
    dequantize_lz4,
    dequantize_nvfp4,
    pack_lz4,
    quantize,
)
from tests.helpers import FLOATS, assert_same, random_bits
from tests.quant import spec
from tests.quant.cases import KINDS, random_tensor

pytestmark = pytest.mark.gpu
FORMATS = ["nvfp4", "mxfp4", "fp8", "int8", "int4"]


@pytest.mark.parametrize("shape", [(3, 520, 2048), (1001, 2880), (333, 1003)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_expansion_gives_the_bits_of_the_cpu(kind, shape):
    q = random_tensor(kind, shape, "cuda")
    assert_same(q.dequantize(), q.to("cpu").dequantize())


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_quantization_gives_the_bytes_of_the_cpu(name, dtype):
    sizes = random_bits(2048, dtype).nan_to_num(0, 0, 0).float()[:, None]
    for w in (torch.randn(4096, 4096), (torch.rand(2048, 2880) * 2 - 1) * sizes):
        w = w.to(dtype).view(64, -1, w.shape[1])
        on_gpu, on_cpu = quantize(w.cuda(), name), quantize(w, name)
        assert_same(on_gpu.scales, on_cpu.scales)
        assert_same(on_gpu.codes, on_cpu.codes)


def test_quotients_beside_a_tie_round_as_a_true_division_does():
    peaks = torch.rand(1 << 14, 1) + 1
    ties = (torch.arange(-127, 127) + 0.5) * (peaks / 127.5)
    w = torch.cat([peaks, -peaks, *((ties.view(torch.int32) + k).view(torch.float32) for k in (-1, 0, 1))], 1)
    for size in (1, 2.0**-120, 2.0**120):
        assert_same(quantize((w * size).cuda(), "int8").codes, spec.quantized(w * size, "int8", 0)[0])


@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("name", ["nvfp4", "fp8"])
def test_more_than_2_31_weights(name):
    w = torch.ones(32769, 65536, dtype=torch.bfloat16, device="cuda")
    w[-1].normal_()
    q, last = quantize(w, name), quantize(w[-1:].cpu(), name).dequantize()
    assert_same(q.dequantize(out=w.zero_())[-1:], last)
    assert w[:-1].amin() > 0.5
    del w
    format = Format(q.format.element, q.format.block, global_divides=q.format.global_divides, transposed=True)
    assert_same(
        QuantizedTensor(format, q.codes, q.scales, global_scale=q.global_scale).dequantize()[:, -1], last[0]
    )
    torch.cuda.empty_cache()


@pytest.mark.xdist_group("huge")
def test_more_than_2_31_values_in_lz4_blocks():
    q = quantize(torch.randn(1, 32768) * (torch.rand(32768) < 0.02), "int4")
    (block,), (count,), scales, *_ = pack_lz4(q)
    arguments = [block] * 65537, [count] * 65537, scales.repeat(65537), 8
    assert_same(
        dequantize_lz4(*arguments, group_size=128, device="cuda")[-count:], q.dequantize(torch.half)[0]
    )
    torch.cuda.empty_cache()


def test_cuda_graphs():
    q, tiled = (random_tensor(kind, (256, 512), "cuda") for kind in ("int4", "flashinfer"))
    resident = Lz4Tensor(**pack_lz4(q)._asdict(), shape=q.shape, device="cuda")

    def run():
        flashinfer = [dequantize_nvfp4(tiled.codes, tiled.scales, g) for g in (tiled.global_scale, 3.0)]
        return [q.dequantize(), resident.dequantize(), *flashinfer]

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
        with pytest.raises(RuntimeError, match="cannot be captured"):
            quantize(captured[0], "int4")
    for changed in (q.codes, tiled.codes, tiled.global_scale):
        changed.add_(1)
    graph.replay()
    for got, expected in zip(captured, run(), strict=True):
        assert_same(got, expected)


def test_expansion_needs_little_memory_beside_its_output():
    q = quantize(torch.randn(8192, 8192, device="cuda").half(), "int4")
    packed = pack_lz4(q)._asdict()
    resident = Lz4Tensor(**packed, device="cuda")
    for call in (q.dequantize, resident.dequantize, lambda: dequantize_lz4(**packed, device="cuda")):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        size = call().nbytes
        assert torch.cuda.max_memory_allocated() - before < 1.1 * size


def test_parts_on_two_devices_are_refused():
    q = random_tensor("int4", (4, 128), "cuda")
    with pytest.raises(ValueError, match="scales is on cpu"):
        QuantizedTensor(q.format, q.codes, q.scales.cpu())
    with pytest.raises(ValueError, match="on cuda:0, got"):
        q.dequantize(out=torch.empty(4, 128))
