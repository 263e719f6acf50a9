"""The README's chart: each job beside the best peer in the saved results."""

import re

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.harness import GIB, MIB, load


def find(name, **wanted):
    """The first row with these values. Text is a pattern."""
    return next(
        row
        for row in load(name)["rows"]
        if all(
            re.search(value, row.get(key, "")) if isinstance(value, str) else row.get(key) == value
            for key, value in wanted.items()
        )
    )


def of_rows(name, column, key, ours, theirs, **wanted):
    """Our row's figure over the peer's, where `key` tells them apart."""
    return find(name, **wanted, **{key: ours})[column] / find(name, **wanted, **{key: theirs})[column]


def of_columns(name, first, second, **wanted):
    row = find(name, **wanted)
    return row[first] / row[second]


def gains():
    """What is compared, and how many times as fast bitpress is."""

    def codec(way, ours, theirs="nvCOMP, fastest", device="cuda", **wanted):
        return 1 / of_rows(f"lossless-{device}", f"{way}_us", "codec", ours, theirs, data="^KV$", **wanted)

    def linear(peer, format, shape, count, device="cuda"):
        return of_columns(f"linear-{device}", peer, "linear", format=format, shape=shape, count=count)

    def offload(size):
        return of_rows("caches-cuda", "offload", "level", "dense", "pinned", input=f"^{size} MiB$")

    def tiled(work):
        return 1 / of_rows("tiling-cuda", "ms", "who", "fit", "uncut", work=work)

    square, small = [8192, 8192], {"bytes": MIB, "method": "graph"}
    return {
        "encode 1 GiB | nvCOMP": codec("encode", "fast, serving", bytes=GIB),
        "decode 1 GiB | nvCOMP": codec("decode", "fast, serving", bytes=GIB),
        "decode 1 MiB | nvCOMP": codec("decode", "fast, serving", **small),
        "decode 1 MiB, dense level | nvCOMP": codec("decode", "dense, serving", **small),
        "CPU: encode, dense level | ZipNN": codec("encode", "dense, compress", "ZipNN", "cpu"),
        "CPU: decode, dense level | ZipNN": codec("decode", "dense, compress", "ZipNN", "cpu"),
        "load 4 GiB | safetensors": 1
        / of_rows("files-cuda", "decode_us", "codec", "dense", "safetensors", data="64 MiB"),
        "quantize to NVFP4 | comfy-kitchen": 1
        / of_rows("quant-cuda", "us", "who", "bitpress", "comfy", work="quantize", format="nvfp4"),
        "INT4 linear, 1 row | torch": linear("torch", "int4", square, 1),
        "INT4 linear, 16 rows | GemLite": linear("gemlite", "int4", square, 16),
        "CPU: INT4 linear, 1 row | torch": linear("torch", "int4", [4096, 4096], 1, "cpu"),
        "lossless linear, 1 row | cuBLAS": linear("dense", "lossless", square, 1),
        "lossless linear, 16 rows of 3,584 | cuBLAS": linear("dense", "lossless", [18944, 3584], 16),
        "8B model on INT4, in a graph | bf16": of_rows("models-cuda", "plain", "format", "int4", "^bf16"),
        "8B model on INT4, eager | bf16": of_rows("models-cuda", "eager", "format", "int4", "^bf16"),
        "top 512 of 4096 x 16384 | torch": of_columns(
            "topk-cuda", "torch_sorted", "sorted", shape=[4096, 16384]
        ),
        "sparse attention step, batch 64 | torch.compile": of_columns(
            "kv-cuda", "plain", "whole", sequences=64, work="attention"
        ),
        "SD decoder in half the memory | uncut": tiled("SD decoder, 2048"),
        "conv2d in half the memory | cuDNN": tiled("conv2d"),
        "offload 256 MiB | pinned copy": offload(256),
        "offload 1 MiB | pinned copy": offload(1),
        "send 256 MiB at 625 MB/s | gloo": of_columns("links-cuda", "fast", "plain", rate=625e6),
        "send 64 KiB | gloo": of_columns("links-cuda", "fast", "plain", bytes=MIB // 16),
        "CompressedCache, 32K tokens | DynamicCache": of_rows(
            "caches-cuda", "speed", "cache", "Compressed", "Dynamic"
        ),
    }


def draw(path):
    names, figures = zip(*sorted(gains().items(), key=lambda item: item[1]), strict=True)
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    axes, colours = figure.subplots(), ["#1f6fb2" if gain >= 1 else "#d9742b" for gain in figures]
    labels = [name.replace(" |", ", against") for name in names]
    bars = axes.barh(labels, [gain - 1 for gain in figures], left=1, color=colours)
    axes.bar_label(bars, [f"{gain:.2g}" for gain in figures], padding=3, fontsize=9)
    axes.set(xscale="log", xlim=(0.1, 12), xlabel="times the peer's speed, on an H100 unless marked")
    axes.set_xticks(ticks := (0.125, 0.25, 0.5, 1, 2, 4, 8), map(str, ticks))
    axes.minorticks_off()
    axes.margins(y=0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bitpress"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
