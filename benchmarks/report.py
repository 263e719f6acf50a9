"""Writes docs/benchmarks.md and its chart from the saved results."""

from pathlib import Path
from statistics import geometric_mean
from string import Template

from benchmarks import chart
from benchmarks.harness import GIB, KIB, MIB, load
from benchmarks.sweep import summary

DOCS = Path(__file__).parent.parent / "docs"


def size_text(nbytes):
    unit, name = next(
        (unit, name) for unit, name in [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")] if nbytes >= unit
    )
    return f"{nbytes / unit:.3g} {name}"


def number_text(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"


def speed(row, way):
    return row["bytes"] / row[f"{way}_us"] / 1e3


def markdown(head, lines, numbers):
    rule = ["---"] * (len(head) - numbers) + ["---:"] * numbers
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [head, rule, *lines])


def codec_table(rows, unit, ways=("encode", "decode")):
    lines, previous = [], None
    for row in rows:
        case = f"{row['data']}, {size_text(row['bytes'])}" + (
            f", {row['method']}" if row["method"] != "queued" else ""
        )
        figures = [row[f"{way}_us"] if unit == "µs" else speed(row, way) for way in ways]
        lines.append(
            [
                case if case != previous else "",
                row["codec"],
                f"{row['ratio']:.3f}",
                *map(number_text, figures),
            ]
        )
        previous = case
    return markdown(["input", "codec", "ratio", *(f"{way}, {unit}" for way in ways)], lines, 1 + len(ways))


def command_table(rows):
    lines = [
        [
            size_text(row["bytes"]),
            f"`{row['command']}`",
            number_text(row["seconds"]),
            f"{row['peak_mb']:,.0f}",
        ]
        for row in rows
    ]
    return markdown(["file", "command", "seconds", "peak memory, MB"], lines, 2)


def quant_table(rows):
    def place(row):
        method = "" if row["method"] == "queued" else f", {row['method']}"
        return "{} x {}".format(*row["shape"]) + method

    lines = [
        [row["work"], row["format"], place(row), row["who"], number_text(row["us"]), f"{row['of_copy']:.0%}"]
        for row in rows
        if "us" in row
    ]
    return markdown(["work", "format", "shape", "by", "µs", "of copy"], lines, 2)


def lz4_table(rows):
    cases, rows = {}, [row for row in rows if row["work"] == "lz4"]
    for row in rows:
        blocks = size_text(row["block"]) + (f", level {row['level']}" if row["level"] else "")
        case = "{} x {}".format(*row["shape"]), blocks, f"{row['zeros']:.0%}", f"{row['ratio']:.3f}"
        cases.setdefault(case, []).append(number_text(row["gb_per_s"]))
    ways = list(dict.fromkeys(row["who"] for row in rows))
    lines = [[*case, *speeds] for case, speeds in cases.items()]
    return markdown(["shape", "blocks", "zeros", "ratio", *ways], lines, 2 + len(ways))


def topk_table(rows):
    ways = ["indices", "torch_unsorted", "sorted", "torch_sorted"]
    lines = [
        [
            "{} x {}, {}".format(*row["shape"], row["k"]),
            row["data"],
            row["method"],
            *(number_text(row[way]) for way in ways),
        ]
        for row in sorted(rows, key=lambda row: row["method"] == "eager")
    ]
    return markdown(
        ["rows x columns, k", "scores", "timer", "indices", "torch's", "`topk`, sorted", "torch's"], lines, 4
    )


def compressor_table(rows):
    def cell(row, way, column=None):
        baseline = None if column is None else row["baseline"][column]
        return number_text(row[way]) + (f" ({baseline})" if baseline else "")

    lines = [
        [
            f"{row['work']}, {row['tokens']:,} tokens in {row['sequences']:,}",
            f"{row['ratio']}, {row['width']}",
            row["method"],
            *(
                cell(row, "pool", 0),
                f"{row['of_copy']:.0%}",
                cell(row, "with_scatter", 1),
                cell(row, "compressor"),
            ),
        ]
        for row in rows
        if "pool" in row
    ]
    return markdown(
        ["work, sequences", "R, D", "timer", "pooling", "of copy", "with scatter", "`Compressor`"], lines, 4
    )


def attention_table(rows):
    lines = [
        [
            f"{row['sequences']} x {row['each']:,}, {row['context']:,}",
            row["keys"],
            row["method"],
            *(number_text(row[way]) for way in ("scores", "topk", "attention", "whole")),
            f"{row['of_copy']:.0%}",
            number_text(row["plain"]) if "plain" in row else "",
        ]
        for row in rows
        if row["work"] == "attention"
    ]
    head = [
        "sequences x tokens, context",
        "keys",
        "timer",
        "scores",
        "top-k",
        "attention",
        "all",
        "of copy",
        "PyTorch",
    ]
    return markdown(head, lines, 6)


def compressor_gain(rows):
    gains = [row["baseline"][1] / row["compressor"] for row in rows if row.get("baseline", [None])[0]]
    return (
        f"{geometric_mean(gains):.1f} times as fast as a geometric mean, and {min(gains):.1f} times at worst"
    )


def tiling_table(rows):
    def cell(row, name, pattern):
        return pattern.format(row[name]) if name in row else ""

    lines = [
        [
            row["work"] if row["who"] == "uncut" else "",
            row["who"],
            *(number_text(row[name]) for name in ("ms", "peak_mib")),
            *(cell(row, name, "{:,.0f}") for name in ("predicted_mib", "first_mib", "predicted_first_mib")),
            cell(row, "extra_work", "{:.0%}"),
            *(cell(row, "error", "{:.1%}"), cell(row, "plan_s", "{:.2f}")),
        ]
        for row in rows
    ]
    peaks = ["peak, MiB", "predicted", "first call", "predicted"]
    return markdown(["work", "by", "ms", *peaks, "extra work", "error", "planning, s"], lines, 8)


def linear_table(rows):
    ways = ["expanded", "dense", "gemlite", "torch"]
    lines = [
        [
            *(row["format"], "{} x {}".format(*row["shape"]), row["method"], f"{row['count']:,}"),
            *(number_text(row["linear"]), f"{row['of_copy']:.0%}"),
            *(number_text(row[way]) if way in row else "" for way in ways),
        ]
        for row in rows
    ]
    head = [
        "format",
        "weight",
        "timer",
        "rows",
        "`linear`",
        "of copy",
        "expanded",
        "dense",
        "GemLite",
        "torch",
    ]
    return markdown(head, lines, 7)


def model_tables(rows):
    def table(work, head, cells):
        lines = [[row["format"], *cells(row)] for row in rows if row["work"] == work]
        return markdown(["format", *head], lines, len(head))

    def numbers(*names):
        return lambda row: [number_text(row[name]) for name in names]

    def perplexities(row):
        pairs = [row.get(way) for way in ("all", "layers")]
        return [
            cell for pair in pairs for cell in ([f"{pair[0]:.0f}", f"{pair[1]:.2f}"] if pair else ["", ""])
        ]

    return {
        "decode_table": table(
            "decode",
            ["weights, MiB", "graph", "graph, compiled", "eager"],
            numbers("mib", "plain", "compiled", "eager"),
        ),
        "load_table": table("load", ["final", "peak", "largest tensor"], numbers("mib", "peak", "largest")),
        "perplexity_table": table(
            "perplexity", ["MiB", "perplexity", "layers only, MiB", "perplexity"], perplexities
        ),
    }


def cache_tables(rows):
    def table(work, labels, numbers):
        """`numbers` has a heading and a function of the row for each column."""
        lines = [
            [*(row[name] for name in labels), *(cell(row) for _, cell in numbers)]
            for row in rows
            if row["work"] == work
        ]
        return markdown([*labels, *(head for head, _ in numbers)], lines, len(numbers))

    def rate(name):
        return lambda row: number_text(row[name] / 1e9)

    def share(way):
        return lambda row: f"{row[f'pages_{way}'] / row[f'whole_{way}']:.0%}"

    ratio = "ratio", lambda row: f"{row['ratio']:.3f}"
    coding = [
        column
        for way in ("encode", "decode")
        for column in [(way, rate(f"pages_{way}")), ("of contiguous", share(way))]
    ]
    eager = [("eager", rate("eager")), ("gathered first", rate("gathered"))]
    steps = [
        ("tokens a second", lambda row: number_text(row["speed"])),
        ("peak, MiB", lambda row: number_text(row["mib"])),
        ("same tokens", lambda row: "yes" if row["same"] else "no"),
    ]
    files = [("size", lambda row: f"{row['size']:.1%}"), ("store", rate("store")), ("load", rate("load"))]
    return {
        "pages_table": table("pages", ["pool", "dtype", "level"], [ratio, *coding, *eager]),
        "offload_table": table(
            "offload", ["input", "level"], [ratio, ("offload", rate("offload")), ("reload", rate("reload"))]
        ),
        "generate_table": table("generate", ["input", "cache"], steps),
        "lmcache_table": table("lmcache", ["adapter"], files),
    }


def link_tables(results):
    def gain(row, level):
        return f"{row[level] / row['plain'] / row[f'{level}_ratio']:.0%}" if row["rate"] else ""

    links, limits = [], []
    for place, rows in results.items():
        over = [row for row in rows if row["work"] == "link"]
        links += [
            [
                *(place, row["backend"], row["operation"], size_text(row["bytes"])),
                f"{row['rate'] / 1e6:,.0f}" if row["rate"] else "none",
                *(number_text(row[who] / 1e6) for who in ("plain", "fast", "dense")),
                *(gain(row, level) for level in ("fast", "dense")),
            ]
            for row in over
        ]
        for row in rows:
            if row["work"] == "ends":
                best = max(some[row["level"]] for some in over)
                limits.append(
                    [
                        place,
                        row["level"],
                        *(number_text(n / 1e9) for n in (row["sender"], row["receiver"], best)),
                    ]
                )
    head = [
        "tensors",
        "back end",
        "call",
        "size",
        "limit",
        "torch",
        "fast",
        "dense",
        "of fast's ratio",
        "of dense's",
    ]
    return {
        "link_table": markdown(head, links, 6),
        "ends_table": markdown(
            ["tensors", "level", "sender alone", "receiver alone", "over loopback"], limits, 3
        ),
    }


def setup(results):
    return ", ".join(
        [results["hardware"], *(f"{name} {version}" for name, version in results["versions"].items())]
    )


def page():
    gpu, cpu = load("lossless-cuda"), load("lossless-cpu")
    files, quant_gpu, quant_cpu = load("files-cpu")["rows"], load("quant-cuda"), load("quant-cpu")
    kv_gpu, kv_cpu = load("kv-cuda"), load("kv-cpu")
    return Template((Path(__file__).parent / "template.md").read_text("utf-8")).substitute(
        gpu=setup(gpu),
        cpu=setup(cpu),
        gpu_large=codec_table([row for row in gpu["rows"] if row["method"] == "queued"], "GB/s"),
        gpu_small=codec_table([row for row in gpu["rows"] if row["method"] != "queued"], "µs"),
        files_cpu=codec_table([row for row in files if "codec" in row], "GB/s"),
        files_gpu=codec_table(load("files-cuda")["rows"], "GB/s", ("decode",)),
        commands=command_table([row for row in files if "command" in row]),
        quant_gpu=setup(quant_gpu),
        quant_cpu=setup(quant_cpu),
        quant_copy=number_text(quant_gpu["rows"][0]["gb_per_s"]),
        quant_gpu_table=quant_table(quant_gpu["rows"]),
        quant_cpu_table=quant_table(quant_cpu["rows"]),
        lz4_gpu_table=lz4_table(quant_gpu["rows"]),
        lz4_cpu_table=lz4_table(quant_cpu["rows"]),
        topk_gpu=setup(load("topk-cuda")),
        topk_table=topk_table(load("topk-cuda")["rows"]),
        kv_gpu=setup(kv_gpu),
        kv_cpu=setup(kv_cpu),
        compressor_gain=compressor_gain(kv_gpu["rows"]),
        compressor_table=compressor_table(kv_gpu["rows"] + kv_cpu["rows"]),
        attention_table=attention_table(kv_gpu["rows"] + kv_cpu["rows"]),
        tiling_gpu=setup(load("tiling-cuda")),
        tiling_table=tiling_table(load("tiling-cuda")["rows"]),
        linear_gpu=setup(load("linear-cuda")),
        linear_cpu=setup(load("linear-cpu")),
        linear_table=linear_table(load("linear-cuda")["rows"] + load("linear-cpu")["rows"]),
        **model_tables(load("models-cuda")["rows"] + load("models-cpu")["rows"]),
        link_cpu=load("links-cpu")["hardware"],
        lmcache_cpu=load("caches-cpu")["hardware"],
        **cache_tables(load("caches-cuda")["rows"] + load("caches-cpu")["rows"]),
        **link_tables({"CPU": load("links-cpu")["rows"], "GPU": load("links-cuda")["rows"]}),
        sweep_gpu=setup(load("sweep-cuda")),
        sweep_cpu=setup(load("sweep-cpu")),
        sweep_table=markdown(summary.HEAD, summary.lines(number_text), 6),
        cpu_table=codec_table(cpu["rows"], "GB/s"),
    )


if __name__ == "__main__":
    (DOCS / "benchmarks.md").write_text(page(), "utf-8")
    chart.draw(DOCS / "benchmarks.svg")
