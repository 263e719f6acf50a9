"""Expansion, quantization and fused LZ4, beside a copy and the peers."""

from functools import partial

import lz4.block
import torch

from benchmarks import harness, peers, samples
from benchmarks.harness import copies_to_rotate, same_bits
from bitpress import quant
from bitpress.quant import Format, QuantizedTensor

LARGE, SQUARE, UNTUNED, SMALL = (28672, 8192), (4096, 4096), (11520, 2880), (576, 1536)
FORMATS = ["nvfp4", "mxfp4", "fp8", "int8", "int4"]
DIALECTS = [
    "nvfp4, FlashInfer",
    "nvfp4, ComfyUI",
    "mxfp4, gpt-oss",
    "fp8, blocks",
    "int4, zero points",
    "int4, g_idx",
]
BLOCK = 16 << 10


def tile(scales):
    rows, columns = scales.shape
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    return (
        padded.view(len(padded) // 128, 4, 32, -1, 4).transpose(1, 3).reshape(padded.shape).view(scales.dtype)
    )


def in_format(w, name):
    """Real codes, under the scales and flags of a dialect."""
    q = quant.quantize(w, name.partition(",")[0])
    match name.partition(", ")[2]:
        case "FlashInfer":
            format = Format("e2m1", (1, 16), tiled_scales=True, global_divides=True, rounding="value")
            return QuantizedTensor(format, q.codes, tile(q.scales), global_scale=q.global_scale)
        case "ComfyUI":
            format = Format("e2m1", (1, 16), high_first=True, tiled_scales=True, rounding="output")
            return QuantizedTensor(format, q.codes, tile(q.scales), global_scale=1 / q.global_scale)
        case "gpt-oss":
            return QuantizedTensor(Format("e2m1", (1, 32), transposed=True), q.codes, q.scales)
        case "blocks":
            scales = q.scales[::128].float().expand(-1, -(-w.shape[1] // 128))
            return QuantizedTensor(Format("e4m3", (128, 128)), q.codes, scales)
        case "zero points" | "g_idx" as kind:
            zeros = torch.randint_like(q.scales, 6, 10, dtype=torch.uint8)
            index = torch.randperm(w.shape[1], device=w.device) // 128 if kind == "g_idx" else None
            return QuantizedTensor(q.format, q.codes, q.scales, zero_points=zeros, group_index=index)
    return q


class Bench:
    def __init__(self, run):
        self.run, self.device = run, run.args.device
        self.real, self.kitchen = samples.load()["weights"].to(self.device), peers.comfy_kitchen(self.device)
        self.copy_speed = run.measure_copy()
        run.add(work="copy", gb_per_s=self.copy_speed / 1e9)

    def time(self, method, calls):
        calls = harness.at_least(calls) if method == "graph" else calls
        return getattr(harness, method if self.device == "cuda" else "host")(calls)

    def weights(self, shape, method):
        count = shape[0] * shape[1]
        copies = 1 if method == "queued" else copies_to_rotate(2 * count)
        return [samples.tiled(self.real, 2 * count, 4099 * k).view(shape) for k in range(copies)]

    def add(self, work, name, shape, method, who, calls, moved):
        seconds = self.time(method, calls)
        case = {"work": work, "format": name, "shape": shape, "method": method, "who": who}
        self.run.add(**case, us=seconds * 1e6, of_copy=moved / seconds / self.copy_speed)

    def expand(self, name, shape, method, dtype=torch.bfloat16):
        label = name + (", to fp32" if dtype == torch.float32 else "")
        if not self.run.wants(f"expand {label} {shape} {method}"):
            return
        qs = [in_format(w, name) for w in self.weights(shape, method)]
        outs = [torch.empty(q.shape, dtype=dtype, device=self.device) for q in qs]
        calls = [
            partial(quant.dequantize_nvfp4, q.codes, q.scales, q.global_scale, out=out)
            if "FlashInfer" in name
            else partial(q.dequantize, out=out)
            for q, out in zip(qs, outs, strict=True)
        ]
        add = partial(self.add, "expand", label, shape, method, moved=qs[0].nbytes + outs[0].nbytes)
        add("bitpress", calls)
        assert same_bits(outs[0].cpu(), qs[0].to("cpu").dequantize(dtype))
        if self.kitchen and "ComfyUI" in name:
            calls = [
                partial(self.kitchen.dequantize_nvfp4, q.codes, q.global_scale, q.scales, dtype) for q in qs
            ]
            torch.testing.assert_close(calls[0]()[:256], outs[0][:256], rtol=0.02, atol=0)
            add("comfy-kitchen", calls)

    def quantize(self, name, shape, method):
        if not self.run.wants(f"quantize {name} {shape} {method}"):
            return
        ws = self.weights(shape, method)
        q, passes = quant.quantize(ws[0], name), 2 if name == "nvfp4" else 1
        assert same_bits(q.codes.cpu(), quant.quantize(ws[0].cpu(), name).codes)
        add = partial(self.add, "quantize", name, shape, method, moved=passes * ws[0].nbytes + q.nbytes)
        add("bitpress", [partial(quant.quantize, w, name) for w in ws])

        def by_peer(w):
            least, most = w.aminmax()
            return self.kitchen.quantize_nvfp4(w, torch.maximum(-least, most).float() / 2688)

        if self.kitchen and name == "nvfp4":
            add("comfy-kitchen", [partial(by_peer, w) for w in ws])

    def lz4(self, zeros, shape, block=BLOCK, level=0):
        if not self.run.wants(f"lz4 {zeros} {shape} {block}"):
            return
        q = quant.quantize(self.weights(shape, "queued")[0].half(), "int4")
        for nibble in (0x0F, 0xF0):
            pruned = torch.rand(q.codes.shape, device=self.device) < zeros
            q.codes.copy_(torch.where(pruned, q.codes & 255 - nibble | 0x88 & nibble, q.codes))
        packed, expected = quant.pack_lz4(q, block_bytes=block, level=level), q.dequantize(torch.float16)
        ratio, out = q.codes.nbytes / sum(map(len, packed.blocks)), torch.zeros_like(expected)

        def add(who, call, timer=lambda calls: self.time("queued", calls)):
            result = call()
            assert same_bits(result, expected)
            case = {
                "work": "lz4",
                "zeros": zeros,
                "shape": shape,
                "block": block,
                "level": level,
                "ratio": ratio,
                "who": who,
            }
            self.run.add(**case, gb_per_s=q.codes.nbytes / timer([call]) / 1e9)

        def after(decode):
            return QuantizedTensor(q.format, decode().view(q.codes.shape), q.scales).dequantize(out=out)

        resident = quant.Lz4Tensor(**packed._asdict(), shape=shape, device=self.device)
        add("Lz4Tensor", partial(resident.dequantize, out=out))
        add(
            "dequantize_lz4()",
            partial(quant.dequantize_lz4, **packed._asdict(), device=self.device),
            harness.host,
        )
        if self.device == "cpu":
            unpack = partial(lz4.block.decompress, uncompressed_size=block)
            joined = lambda: torch.frombuffer(bytearray().join(map(unpack, packed.blocks)), dtype=torch.uint8)  # noqa: E731
            add("lz4, then expansion", partial(after, joined))
        elif peers.nvcomp_library():
            peer = peers.NvcompLz4(packed.blocks, block, q.codes.nbytes)
            second = QuantizedTensor(q.format, peer.restored.view(q.codes.shape), q.scales)
            add("nvCOMP, then expansion", lambda: peer.decode() or second.dequantize(out=out))


def on_gpu(bench):
    for name in FORMATS + DIALECTS:
        bench.expand(name, LARGE, "queued")
    bench.expand("nvfp4", LARGE, "queued", torch.float32)
    for name, shape in [("nvfp4", UNTUNED), ("mxfp4, gpt-oss", UNTUNED), ("int8", (50257, 1001))]:
        bench.expand(name, shape, "graph")
    for shape in (SQUARE, SMALL):
        for method in ("graph", "eager"):
            for name in ["nvfp4", *DIALECTS[:2]]:
                bench.expand(name, shape, method)
    for shape, method in [(LARGE, "queued"), (UNTUNED, "eager"), (SMALL, "eager")]:
        for name in FORMATS if shape != SMALL else FORMATS[:1]:
            bench.quantize(name, shape, method)
    for zeros in (0, 0.5, 0.9):
        bench.lz4(zeros, LARGE)
    bench.lz4(0.5, LARGE, level=3)
    for shape, block in [(LARGE, 4 << 10), (LARGE, 64 << 10), (SQUARE, BLOCK)]:
        bench.lz4(0.9, shape, block)


def on_cpu(bench):
    for name in FORMATS + DIALECTS[1:]:
        bench.expand(name, SQUARE, "queued")
    bench.expand("nvfp4, ComfyUI", SMALL, "queued")
    for name in FORMATS:
        bench.quantize(name, SQUARE, "queued")
    for zeros in (0, 0.5, 0.9):
        bench.lz4(zeros, SQUARE)


if __name__ == "__main__":
    run = harness.Run("quant", __doc__)
    if run.parse().device == "cpu":
        torch.set_num_threads(1)
    torch.manual_seed(0)
    (on_gpu if run.args.device == "cuda" else on_cpu)(Bench(run))
    run.save()
