"""Quantized weights, and products with small weights."""

from functools import partial

import lz4.block
import torch
from torch.nn import functional

import bitpress as bp
from benchmarks.linear import shrink
from benchmarks.sweep.cases import CAPTURED, COMPILED, Case, copy_of, family, odd_shape, real
from bitpress import quant

BF16, FP16 = torch.bfloat16, torch.float16


@family((7_000, 3_100_000, 310_000_000, 3_100_000_000), (7_000, 4_100_000, 41_000_000))
def quantized(device, size):
    for format, columns in [("nvfp4", 1600), ("mxfp4", 1600), ("fp8", 1600), ("int8", 1283), ("int4", 1283)]:
        w = real("GPT-2", FP16, odd_shape(size, FP16, columns), device)
        name, q = f"{format}, fp16 rows of {columns}", quant.quantize(w, format)
        yield Case("quantize", name, partial(quant.quantize, w, format), "copy", w.clone)
        ways = COMPILED if format == "nvfp4" else CAPTURED
        yield Case("dequantize", name, partial(q.dequantize, FP16), "copy", w.clone, ways, 0.3)
    rows = len(w) + -len(w) % 128
    codes = torch.randint(256, (len(w), 640), dtype=torch.uint8, device=device)
    scales = torch.randint(64, (rows * 80,), dtype=torch.uint8, device=device)
    expand = partial(quant.dequantize_nvfp4, codes, scales, torch.ones((), device=device), FP16)
    yield Case("dequantize_nvfp4", "fp16 rows of 1280", expand, "copy", expand().clone, COMPILED)


@family((7_000, 31_000_000, 310_000_000), (7_000, 4_100_000, 41_000_000))
def lz4_blocks(device, size):
    w = real("Whisper", FP16, odd_shape(size, FP16, 1152), device)
    q = quant.quantize(w * (torch.rand(w.shape, device=device) < 0.13), "int4")
    codes, packed = q.codes.cpu().numpy().tobytes(), quant.pack_lz4(q)._asdict()
    block, name = lz4.block.compress(codes), "Whisper INT4, 87% zeros"
    yield Case("pack_lz4", name, partial(quant.pack_lz4, q), "lz4", partial(lz4.block.compress, codes))

    def inflate_and_expand():
        found = torch.frombuffer(lz4.block.decompress(block, return_bytearray=True), dtype=torch.uint8)
        return quant.QuantizedTensor(q.format, found.to(device).view_as(q.codes), q.scales).dequantize(FP16)

    streamed = partial(quant.dequantize_lz4, **packed, device=device)
    yield Case("dequantize_lz4", name, streamed, "lz4, dequantize", inflate_and_expand, error=0)
    resident = quant.Lz4Tensor(**packed, shape=w.shape, device=device)
    expand = partial(q.dequantize, FP16)
    yield Case("Lz4Tensor.dequantize", name, resident.dequantize, "dequantize", expand, COMPILED, 0)


@family((41, 1_300, 13_000), (41, 410, 4_100), "rows")
def fragments(device, rows):
    w, name = real("T5", BF16, (rows, 509), device), "T5, rank 24"
    encode = partial(quant.encode_fragments, w, rank=24, fragments=3)
    yield Case("encode_fragments", name, encode, "svd", lambda: torch.linalg.svd(w.float(), False))
    parts, product = encode(), partial(torch.matmul, w[:, :24].float(), w[:24].float())
    yield Case("decode_fragments", name, partial(quant.decode_fragments, parts), "matmul", product)
    yield Case("fragments_error", name, partial(quant.fragments_error, parts), "matmul", product)
    blob = parts[0].to_bytes()
    floor = copy_of(torch.empty(len(blob), dtype=torch.uint8, device=device))
    yield Case("Fragment.to_bytes", name, parts[0].to_bytes, "copy", lambda: floor().cpu().numpy().tobytes())
    floor = partial(torch.frombuffer, bytearray(blob), dtype=torch.uint8)
    yield Case(
        "Fragment.from_bytes", name, partial(quant.Fragment.from_bytes, blob), "copy", lambda: floor().clone()
    )


def products(device, name, shape, counts, formats):
    dtype = FP16 if device == "cuda" else torch.float32
    w = real("GPT-2", dtype, shape, device)
    for format in formats:
        small = shrink(w, format)
        for count in counts:
            x = torch.randn(count, shape[1], dtype=dtype, device=device)
            ways = COMPILED if (count, name, format) == (1, "GPT-2 XL", "int4") else CAPTURED
            yield Case(
                "linear, lossless" if format == "lossless" else "linear, quantized",
                f"{name}, {format}, {count} of x",
                *(partial(bp.linear, x, small), "dense", partial(functional.linear, x, w), ways, 0.3),
            )


@family((61, 6_400, 64_000), (61, 1_600, 16_000), "rows")
def linear(device, rows):
    yield from products(
        device, "GPT-2 XL", (rows, 1600), (1, 5, 23, 300), ("lossless", "int4", "nvfp4", "fp8")
    )


@family((5_186, 51_865), (519, 5_186), "rows")
def odd_linear(device, rows):
    for columns in (1280, 1283):
        yield from products(
            device, f"{columns} columns", (rows, columns), (1, 13), ("lossless", "int4", "int8")
        )
