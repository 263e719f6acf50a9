"""Times the lossless codec beside a plain copy and its peers, and checks every result."""

import re
from functools import partial

import torch

import bitpress as bp
from benchmarks import harness, peers, samples
from benchmarks.harness import GIB, KIB, MIB


def buffer_for(x):
    return x.new_empty(bp.compress_bound(x.numel(), x.dtype), dtype=torch.uint8)


# A contestant is built on a tensor. It has encode(), decode(), and then `nbytes` and `restored`.
class Copy:
    def __init__(self, x):
        middle, self.restored, self.nbytes = x.new_empty(x.shape), torch.zeros_like(x), x.nbytes
        self.encode, self.decode = partial(middle.copy_, x), partial(self.restored.copy_, middle)


class Serving:
    def __init__(self, x, level):
        self.buffers, self.restored = [buffer_for(x)], torch.zeros_like(x)
        self.encode = partial(bp.compress_into, x, self.buffers[0], level)
        self.decode = partial(bp.decompress_into, self.buffers[0], self.restored, level)

    @property
    def nbytes(self):
        return sum(map(bp.compressed_size, self.buffers))


class Batched(Serving):
    """Each row is a tensor of its own."""

    def __init__(self, x, level):
        self.buffers, self.restored = [buffer_for(row) for row in x], torch.zeros_like(x)
        self.encode = bp.Batch(x.unbind(), self.buffers, level).compress
        self.decode = bp.Batch(self.restored.unbind(), self.buffers, level).decompress


class Plain:
    def __init__(self, x, level):
        self.x, self.level = x, level

    def encode(self):
        self.compressed = bp.compress(self.x, self.level)
        self.nbytes = self.compressed.nbytes

    def decode(self):
        self.restored = bp.decompress(self.compressed)


class Serialised(Plain):
    def encode(self):
        self.blob = bp.compress(self.x, self.level).to_bytes()
        self.nbytes = len(self.blob)

    def decode(self):
        self.restored = bp.decompress(bp.Compressed.from_bytes(self.blob, self.x.device))


class PlainBatch:
    def __init__(self, x, level):
        self.rows, self.level = x.unbind(), level

    def encode(self):
        self.compressed = bp.compress_batch(self.rows, self.level)

    def decode(self):
        self.results = bp.decompress_batch(self.compressed)

    nbytes = property(lambda self: sum(c.nbytes for c in self.compressed))
    restored = property(lambda self: torch.stack(self.results))


def contestants(device):
    found = {"copy": Copy}
    for name, kind in [
        ("serving", Serving),
        ("compress()", Plain),
        ("bytes", Serialised),
        ("Batch", Batched),
        ("compress_batch()", PlainBatch),
    ]:
        found |= {f"{level}, {name}": partial(kind, level=level) for level in ("fast", "dense")}
    if device == "cuda" and peers.nvcomp_library():
        found["nvCOMP, fastest"] = partial(peers.NvcompAns, setting=peers.NvcompAns.FASTEST)
        found["nvCOMP, densest"] = partial(peers.NvcompAns, setting=peers.NvcompAns.DENSEST)
    if device == "cpu" and peers.has_zipnn():
        found["ZipNN"] = peers.ZipNn
    return dict(sorted(found.items(), key=lambda item: not item[0].startswith(("copy", "fast"))))


def inputs(device):
    """Makers of test data. Each takes a size in bytes, and a number that selects other values."""
    real = {name: x.to(device) for name, x in samples.load().items()}
    heads = real["kv"]

    def flat(x):
        rows = x.reshape(-1, 16 * KIB)
        return lambda size, number: samples.tiled(rows, size, number * 37).view(-1)

    precise = heads.float() * 1.0123456  # fills the mantissa bits that bf16 lacks
    groups = real["weights"].float().view(-1, 128)
    unit = groups / groups.abs().amax(1, keepdim=True)
    nibbles = (unit * 7.5 + 8).round().clamp(0, 15).to(torch.uint8)
    generator = torch.Generator().manual_seed(0)
    kept = (torch.rand(heads.shape, generator=generator) < 0.5).to(device)
    noise = torch.randint(-(2**15), 2**15, heads.shape, dtype=torch.int16, generator=generator).to(device)
    return {
        "KV": flat(heads),
        "weights": flat(real["weights"]),
        "KV as fp16": flat(precise.half()),
        "KV as fp32": flat(precise),
        "weights as FP8": flat((unit * 448).to(torch.float8_e4m3fn).view(torch.uint8)),
        "weights as INT8": flat((unit * 127).round().to(torch.int8)),
        "weights as INT4": flat(nibbles[:, ::2] | nibbles[:, 1::2] << 4),
        "KV, half zeros": flat(heads * kept),
        "random bits": flat(noise.view(torch.bfloat16)),
        "KV, odd length and address": lambda size, number: flat(heads)(size, number)[1:-36],
        "KV, heads and tokens swapped": lambda size, number: samples.tiled(heads, size, number).transpose(
            1, 2
        ),
        "KV in 32 KiB tensors": lambda size, number: flat(heads)(size, number).view(-1, 16 * KIB),
    }


def gpu_cases():
    """Data, size, timer, and a pattern for the contestants' names."""
    yield "KV", GIB, harness.queued, r"copy|serving|compress\(|nvCOMP"
    for data in ("weights", "KV as fp16", "KV as fp32", "KV, half zeros", "random bits"):
        yield data, GIB, harness.queued, "serving|nvCOMP, densest"
    for data in ("weights as FP8", "weights as INT8", "weights as INT4"):
        yield data, GIB, harness.queued, "dense, serving|nvCOMP, densest"
    for data in ("KV, odd length and address", "KV, heads and tokens swapped"):
        yield data, 300 * MIB, harness.queued, "copy|serving"
    for size in (16 * MIB, MIB, 64 * KIB):
        yield "KV", size, harness.graph, "copy|serving|nvCOMP"
    yield "KV in 32 KiB tensors", 32 * MIB, harness.graph, "Batch"
    yield "KV", MIB, harness.eager, r"copy|serving|compress\(|fast, bytes|nvCOMP"
    yield "KV in 32 KiB tensors", 32 * MIB, harness.eager, "fast, (Batch|compress_batch)"


def cpu_cases():
    plain = r"compress\(|ZipNN"
    yield "KV", 256 * MIB, harness.host, f"copy|serving|bytes|{plain}"
    for data in ("weights", "KV as fp32"):
        yield data, 256 * MIB, harness.host, plain
    yield "KV", MIB, harness.host, plain
    yield "KV, heads and tokens swapped", 48 * MIB, harness.host, "copy|serving"


def main():
    run = harness.Run("lossless", __doc__)
    device = run.parse().device
    makers, entrants = inputs(device), contestants(device)
    for threads in sorted({1, torch.get_num_threads()}) if device == "cpu" else [None]:
        if threads:
            torch.set_num_threads(threads)
        for data, size, timer, wanted in cpu_cases() if threads else gpu_cases():
            method = f"{threads} thread{'s' * (threads > 1)}" if threads else timer.__name__
            names = [n for n in entrants if re.search(wanted, n) and run.wants(f"{data} {size} {method} {n}")]
            tensors = [makers[data](size, i) for i in range(harness.copies_to_rotate(size) if names else 0)]
            for name in names:
                built = [entrants[name](x) for x in tensors]
                encode, decode = timer([b.encode for b in built]), timer([b.decode for b in built])
                if not all(harness.same_bits(b.restored, x) for b, x in zip(built, tensors, strict=True)):
                    raise SystemExit(f"{name} returned wrong bits for {data}")
                ratio = sum(x.nbytes for x in tensors) / sum(b.nbytes for b in built)
                run.add(
                    data=data,
                    bytes=tensors[0].nbytes,
                    method=method,
                    codec=name,
                    ratio=ratio,
                    encode_us=encode * 1e6,
                    decode_us=decode * 1e6,
                )
                del built
    run.save()


if __name__ == "__main__":
    main()
