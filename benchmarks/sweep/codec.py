"""The lossless codec, with its pages, host memory and files."""

import tempfile
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

import bitpress as bp
from benchmarks import harness, peers
from benchmarks.sweep.cases import CAPTURED, COMPILED, Case, family, odd_shape, real

LEVELS = ("fast", "dense")
BF16 = torch.bfloat16


def buffer_for(x):
    return torch.empty(bp.compress_bound(x.shape.numel(), x.dtype), dtype=torch.uint8, device=x.device)


def coding(x, name, ways):
    """Streams are in row-major order, so the floor of a view is a copy to that order or from it."""
    out, flat = torch.empty_like(x), x.contiguous()
    for level in LEVELS:
        others = partial(x.clone, memory_format=torch.contiguous_format), flat.clone
        others += partial(torch.empty_like(flat).copy_, x), partial(out.copy_, flat)
        against = "copy"
        if level == "dense" and x.is_cpu and x.is_floating_point() and peers.has_zipnn():
            peer = peers.ZipNn(flat)
            peer.encode.prepare()
            peer.encode()
            against, others = "ZipNN", (peer.encode, peer.decode) * 2
        case = partial(Case, input=f"{name}, {level}", against=against)
        c, buffer = bp.compress(x, level), buffer_for(x)
        encode, decode = (
            partial(bp.compress_into, x, buffer, level),
            partial(bp.decompress_into, buffer, out, level),
        )
        encode(), decode()
        assert all(harness.same_bits(got, x) for got in (out, bp.decompress(c)))
        yield case("compress", ours=partial(bp.compress, x, level), other=others[0])
        yield case("decompress", ours=partial(bp.decompress, c), other=others[1], ways=CAPTURED)
        yield case(
            "compress_into", ours=encode, other=others[2], ways=ways if against == "copy" else CAPTURED
        )
        yield case(
            "decompress_into", ours=decode, other=others[3], ways=ways if against == "copy" else CAPTURED
        )


@family((7_000, 3_100_000, 310_000_000, 3_100_000_000), (7_000, 2_100_000, 210_000_000, 2_100_000_000))
def codec(device, size):
    yield from coding(real("T5", BF16, odd_shape(size, BF16), device), "T5 bf16", COMPILED)


@family((7_000, 31_000_000, 310_000_000), (7_000, 4_100_000, 41_000_000))
def other_data(device, size):
    for model, dtype in [("GPT-2", torch.float32), ("Whisper", torch.float16)]:
        name = f"{model} {str(dtype).removeprefix('torch.')}"
        yield from coding(real(model, dtype, odd_shape(size, dtype), device), name, CAPTURED)
    yield from coding(torch.randint(50257, (size // 8,), device=device), "int64 tokens", CAPTURED)


@family((7_000, 31_000_000, 310_000_000), (7_000, 4_100_000, 41_000_000))
def views(device, size):
    x = real("VAE", BF16, odd_shape(size, BF16, 1152), device)
    yield from coding(x.T, "VAE transposed", CAPTURED)
    image = real("VAE", BF16, (*odd_shape(size, BF16, 24 * 37)[:1], 37, 24), device)[None]
    yield from coding(image.permute(0, 3, 1, 2), "VAE channels last", CAPTURED)
    yield from coding(x[:, 1:], "VAE less a column", CAPTURED)


@family((7_000, 31_000_000, 310_000_000), (7_000, 4_100_000, 41_000_000))
def serialised(device, size):
    x = real("T5", BF16, odd_shape(size, BF16), device)
    plain, c, buffer = safetensors.torch.save({"x": x}), bp.compress(x), buffer_for(x)
    save, blob = partial(safetensors.torch.save, {"x": x}), c.to_bytes()
    yield Case("Compressed.to_bytes", "T5 bf16", c.to_bytes, "safetensors", save)
    parse = partial(bp.Compressed.from_bytes, blob, device)
    load = partial(safetensors.torch.load, plain)
    yield Case("Compressed.from_bytes", "T5 bf16", parse, "safetensors", lambda: load()["x"].to(device))
    bp.compress_into(x, buffer)
    trim = partial(bp.Compressed.from_buffer, buffer, x.shape, x.dtype)
    yield Case("Compressed.from_buffer", "T5 bf16", trim, "copy", x.clone)
    yield Case("compressed_size", "T5 bf16", partial(bp.compressed_size, buffer), "item()", buffer[0].item)
    if x.is_cuda:
        yield Case("Compressed.to", "T5 bf16, to the CPU", partial(c.to, "cpu"), "copy", x.cpu)


@family((3, 300, 3000), (3, 300, 3000), "tensors")
def batches(device, count):
    xs = [real("T5", BF16, (1 + n * 7 % 23, 1283), device) for n in range(count)]
    outs, name = [*map(torch.empty_like, xs)], "3 to 59 KB each"
    cs, batch = bp.compress_batch(xs), bp.Batch(xs, [*map(buffer_for, xs)])
    clone, copy = partial(torch._foreach_mul, xs, 1), partial(torch._foreach_copy_, outs, xs)
    yield Case("compress_batch", name, partial(bp.compress_batch, xs), "copy", clone)
    yield Case("decompress_batch", name, partial(bp.decompress_batch, cs), "copy", clone)
    ways = COMPILED if count < 100 else CAPTURED
    yield Case("Batch.compress", name, batch.compress, "copy", copy, ways)
    batch.compress()
    yield Case("Batch.decompress", name, batch.decompress, "copy", copy, ways)


@family((1, 230, 2300), (1, 13, 130), "pages")
def pages(device, count):
    """GPT-2's cache: 12 layers, with pages of 16 tokens of which every second page has only five."""
    pool = real("GPT-2", BF16, (12, 2, 2 * count, 16, 12, 64), device)
    pool[:, :, ::2, 5:] = 0
    paged, table = bp.PagedPool(list(pool), page_dim=1), torch.randperm(2 * count)[:count]
    chosen, index, name = paged[table], table.to(device), "GPT-2, half-empty"
    gather = partial(pool.index_select, 2, index)
    scatter, c, buffer = (
        partial(pool.index_copy_, 2, index, gather()),
        bp.compress(chosen),
        buffer_for(chosen),
    )
    yield Case("compress, Pages", name, lambda: bp.compress(paged[table]), "index_select", gather)
    yield Case("decompress, Pages", name, lambda: bp.decompress(c, paged[table]), "index_copy_", scatter)
    encode, decode = partial(bp.compress_into, chosen, buffer), partial(bp.decompress_into, buffer, chosen)
    yield Case("compress_into, Pages", name, encode, "index_select", gather, CAPTURED)
    encode()
    yield Case("decompress_into, Pages", name, decode, "index_copy_", scatter, CAPTURED)


@family((7_000, 3_100_000, 110_000_000, 1_100_000_000), (7_000, 4_100_000, 41_000_000))
def host_store(device, size):
    x = real("T5", BF16, odd_shape(size, BF16), device)
    host, store = (
        torch.empty_like(x, device="cpu", pin_memory=x.is_cuda),
        bp.transfer.HostStore(4 * size + 99999),
    )
    there = partial(host.copy_, x, non_blocking=True)
    yield Case("HostStore.offload", "T5 bf16", partial(store.offload, x), "copy", there)
    there()
    back = partial(host.to, device, non_blocking=True, copy=True)
    yield Case("HostStore.reload", "T5 bf16", partial(store.reload, store.offload(x)), "copy", back, error=0)


@family((7_000, 41_000_000, 410_000_000), (7_000, 41_000_000, 410_000_000))
def files(device, size):
    """safetensors maps a file on the CPU, so what it loads is cloned."""
    shapes = [odd_shape(size // 9, BF16, 389), (383,)] * (1 if size < 10_000 else 9)
    tensors = {str(n): real("Whisper", BF16, shape, device).clone() for n, shape in enumerate(shapes)}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        ours, plain = Path(folder, "a.bp"), Path(folder, "a.safetensors")
        saves = partial(bp.save_file, tensors, ours), partial(safetensors.torch.save_file, tensors, plain)
        case = partial(Case, input="Whisper bf16", against="safetensors")
        yield case("save_file", ours=saves[0], other=saves[1])
        for save in saves:
            save()

        def load():
            return [x.clone() for x in safetensors.torch.load_file(plain, device).values()]

        def read_rows(open_file):
            with open_file() as file:
                return file.get_slice("0")[:3].clone()

        yield case("load_file", ours=partial(bp.load_file, ours, device), other=load)
        opens = (
            partial(bp.open_file, ours, device=device),
            partial(safetensors.safe_open, plain, "pt", device),
        )
        slices = [partial(read_rows, open_file) for open_file in opens]
        yield case("open_file, 3 rows", ours=slices[0], other=slices[1], error=0)
        read = partial(bp.quant.read_checkpoint, plain, device=device)
        yield case("read_checkpoint", ours=lambda: [*read().values()], other=load)
