"""KV caches: paged pools, host offload and `CompressedCache` on a GPU, and LMCache's files on the CPU."""

import json
import os
import statistics
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

import bitpress as bp
from benchmarks import harness, samples
from benchmarks.harness import MIB

LAYERS = 32
# A layer's shape in memory, the order in which the engine sees it, page_dim and page_size.
POOLS = {
    "vLLM, 32 KiB": ((2, -1, 16, 8, 128), (0, 1, 2, 3, 4), 1, 1),
    "vLLM, heads first, 64 KiB": ((-1, 2, 8, 16, 128), (0, 1, 3, 2, 4), 0, 1),
    "vLLM, MLA, 18 KiB": ((-1, 16, 576), (0, 1, 2), 0, 1),
    "SGLang, 2 KiB": ((-1, 8, 128), (0, 1, 2), 0, 1),
}


def real_kv(nbytes, dtype=torch.bfloat16):
    """Flat, with each layer's keys or values in an engine's order: tokens, heads, channels."""
    kv = samples.load()["kv"].cuda().view(-1, 3, 512, 64).transpose(1, 2)
    return (
        samples.tiled(kv, nbytes * 2 // dtype.itemsize + kv[0].nbytes)
        .flatten()
        .to(dtype)[: nbytes // dtype.itemsize]
    )


def scattered(name, nbytes, dtype=torch.bfloat16):
    """A pool, the real pages in a random half of it, and the other half."""
    shape, order, dim, size = POOLS[name]
    each = -torch.Size(shape).numel()
    count = nbytes // (LAYERS * each * dtype.itemsize)
    x = real_kv(LAYERS * count * each * dtype.itemsize, dtype).view(LAYERS, *shape)
    x = x.permute(0, *(1 + k for k in order))
    twice = [2 * count if n < 0 else n for n in shape]
    layers = [torch.zeros(twice, dtype=dtype, device="cuda").permute(order) for _ in range(LAYERS)]
    pool, tables = bp.PagedPool(layers, dim, size), torch.randperm(2 * count).split(count)
    bp.decompress(bp.compress(x), pool[tables[0]])
    return x.contiguous(), layers, pool, tables


def pages(run, name, dtype, level):
    x, layers, pool, tables = scattered(name, 256 * MIB, dtype)
    buffer = torch.empty(bp.compress_bound(x.numel(), dtype), dtype=torch.uint8, device="cuda")
    speeds, index, dim = {}, tables[0].cuda(), POOLS[name][2]
    for way, (source, target) in {
        "whole": (x, x.clone()),
        "pages": (pool[tables[0]], pool[tables[1]]),
    }.items():
        speeds[f"{way}_encode"] = x.nbytes / harness.graph(
            [partial(bp.compress_into, source, buffer, level)] * 5
        )
        speeds[f"{way}_decode"] = x.nbytes / harness.graph(
            [partial(bp.decompress_into, buffer, target, level)] * 5
        )
    assert harness.same_bits(bp.decompress(bp.compress(target)), x)
    speeds["eager"] = x.nbytes / harness.eager([lambda: bp.compress(pool[tables[0]], level)])
    gather = partial(torch.index_select, dim=dim, index=index)
    speeds["gathered"] = x.nbytes / harness.eager(
        [lambda: bp.compress(torch.stack([*map(gather, layers)]), level)]
    )
    kind = str(dtype).removeprefix("torch.")
    run.add(
        work="pages",
        pool=name,
        dtype=kind,
        level=level,
        ratio=x.nbytes / bp.compressed_size(buffer),
        **speeds,
    )


def offload(run, name, x, source=None, target=None):
    """The ways take turns, since the link's speed drifts."""
    out, pinned = torch.empty_like(x), torch.empty(x.shape, dtype=x.dtype, pin_memory=True)
    copies = partial(pinned.copy_, x, non_blocking=True), partial(out.copy_, pinned, non_blocking=True)
    ways = {"pinned copy": (1.0, *copies)}
    for level in ("fast", "dense"):
        store = bp.transfer.HostStore("4GiB", level)
        parked = store.offload(source or x)
        back = partial(store.reload, parked, target or out.zero_())
        assert harness.same_bits(bp.decompress(bp.compress(back())), x)
        ways[level] = x.nbytes / parked.nbytes, partial(store.offload, source or x), back

    def seconds(call):
        return harness.host([lambda: (call(), torch.cuda.synchronize())], 3)

    rounds = [{level: [*map(seconds, calls)] for level, (_, *calls) in ways.items()} for _ in range(5)]
    for level, (ratio, *_) in ways.items():
        there, back = (x.nbytes / statistics.median(some[level][k] for some in rounds) for k in range(2))
        run.add(work="offload", input=name, level=level, ratio=ratio, offload=there, reload=back)


def generation(run, model, batch, tokens, makers, new=128):
    """Each cache takes its turn in each round, since the host's speed drifts."""
    prompt = torch.randint(1, 128_000, (batch, tokens), device="cuda")
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": new, "min_new_tokens": new}
    rows, texts = {name: [] for name in makers}, {name: [] for name in makers}
    for _ in range(3):
        for name, make in makers.items():
            before, cache = torch.cuda.memory_allocated(), make(config=model.config)
            model(prompt[:, :-1], past_key_values=cache, logits_to_keep=1)
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            texts[name].append(
                model.generate(prompt, past_key_values=cache, pad_token_id=0, **options).tolist()
            )
            rows[name].append(
                (
                    batch * new / (time.perf_counter() - start),
                    torch.cuda.memory_stats()["active_bytes.all.peak"] - before,
                )
            )
            del cache
    for name, rounds in rows.items():
        same = all(text == texts["DynamicCache"][0] for text in texts[name])
        speed, peak = map(statistics.median, zip(*rounds, strict=True))
        run.add(
            work="generate", input=f"{batch} x {tokens:,}", cache=name, speed=speed, mib=peak / MIB, same=same
        )
        assert same or "Compressed" not in name


def on_a_gpu(run):
    from transformers import DynamicCache

    from benchmarks.models import random_llama

    for case in [
        *((name, torch.bfloat16, "fast") for name in POOLS),
        ("vLLM, 32 KiB", torch.bfloat16, "dense"),
        ("vLLM, 32 KiB", torch.float16, "fast"),
        ("vLLM, 32 KiB", torch.float8_e4m3fn, "dense"),
    ]:
        if run.wants("pages"):
            pages(run, *case)
    if run.wants("offload"):
        for size in (256, 1500, 16, 1):
            offload(run, f"{size:,} MiB", real_kv(size * MIB).view(-1, 8, 128))
        x, _, pool, tables = scattered("vLLM, 32 KiB", 256 * MIB)
        offload(run, "256 MiB of pages", x, pool[tables[0]], pool[tables[1]])
    if run.wants("generate"):
        # cuDNN's attention builds a kernel for each new length, which would hide the caches' own cost.
        torch.backends.cuda.enable_cudnn_sdp(False)
        model, resident = (
            random_llama(),
            {"DynamicCache": DynamicCache, "CompressedCache": bp.hf.CompressedCache},
        )
        generation(run, model, 1, 32768, resident)
        generation(run, model, 4, 1500, resident, 48)
        offloaded = {
            "DynamicCache": DynamicCache,
            "DynamicCache, offloaded": partial(DynamicCache, offloading=True),
            "CompressedCache, offloaded": partial(
                bp.hf.CompressedCache, offload=bp.transfer.HostStore("4GiB")
            ),
        }
        generation(run, model, 1, 16384, offloaded, 8)


def lmcache(adapter, folder, x, count=40):
    """The stored bytes over the raw ones, and the speed of tasks that are submitted together.

    `x` is two chunks.
    """
    from lmcache.v1.distributed import api, config, storage_manager
    from lmcache.v1.distributed.l2_adapters import create_l2_adapter

    layout, keys = (
        api.MemoryLayoutDesc([x.shape[1:]], [x.dtype]),
        [api.ObjectKey(bytes([n]), "m", 0) for n in range(count)],
    )
    line = ["--l1-size-gb=0.5", "--no-l1-use-lazy", "--eviction-policy=LRU"]
    (settings,) = config.parse_args([*line, "--l2-adapter", json.dumps(adapter)]).l2_adapter_config.adapters
    with (
        closing(storage_manager.StorageManager(config.parse_args(line))) as manager,
        closing(create_l2_adapter(settings)) as files,
    ):
        chunks = list(manager.reserve_write(keys, layout).values())
        for n, chunk in enumerate(chunks):
            chunk.tensor.copy_(x[n % 2])

        def speed(submit, collect, first=0):
            start = time.perf_counter()
            tasks = {submit([key], [chunk]) for key, chunk in zip(keys[first:], chunks[first:], strict=True)}
            while tasks := tasks - set(collect(tasks)):
                time.sleep(0.001)
            return (count - first) * x[0].nbytes / (time.perf_counter() - start)

        store = partial(speed, files.submit_store_task, lambda _: files.pop_completed_store_tasks())
        load = partial(
            speed,
            files.submit_load_task,
            lambda tasks: [n for n in tasks if files.query_load_result(n) is not None],
        )
        store(count - 1), load(count - 1)  # loads the kernels
        stored = store()
        for chunk in chunks:
            chunk.tensor.zero_()
        loaded = load()
        assert all(harness.same_bits(chunk.tensor, x[n % 2]) for n, chunk in enumerate(chunks))
    size = sum(path.stat().st_size for path in Path(folder).iterdir()) / (count * x[0].nbytes)
    name = adapter.get("adapter_params", {}).get("level", "LMCache's fs")
    return {"adapter": name, "size": size, "store": stored, "load": loaded}


def through_lmcache(x, level):
    """With our plug-in, or without a level with LMCache's own files."""
    os.environ["LMCACHE_TRACK_USAGE"] = "false"
    plugin = {"type": "plugin", "module_path": "bitpress.lmcache", "class_name": "CompressedAdapter"}
    with tempfile.TemporaryDirectory() as folder:
        ours = plugin | {"adapter_params": {"base_path": folder, "level": level}}
        return lmcache(ours if level else {"type": "fs", "base_path": folder}, folder, x)


def on_the_cpu(run):
    x = samples.load()["kv"].view(30, 2, 3, 2, 256, 64).permute(3, 1, 0, 4, 2, 5).flatten(4)
    for level in (None, "dense", "fast"):
        run.add(work="lmcache", **through_lmcache(x, level))


if __name__ == "__main__":
    run = harness.Run("caches", __doc__)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    (on_a_gpu if run.parse().device == "cuda" else on_the_cpu)(run)
    run.save()
