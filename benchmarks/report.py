"""Writes docs/benchmarks.md and its chart from benchmarks/template.md and the saved results."""

import json
from pathlib import Path
from string import Template

from benchmarks.harness import GIB, KIB, MIB, RESULTS

DOCS = Path(__file__).parent.parent / "docs"


def load(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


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


def codec_table(rows, unit):
    lines, previous = [], None
    for row in rows:
        case = f"{row['data']}, {size_text(row['bytes'])}" + (
            f", {row['method']}" if row["method"] != "queued" else ""
        )
        figures = [row[f"{way}_us"] if unit == "µs" else speed(row, way) for way in ("encode", "decode")]
        lines.append(
            [
                case if case != previous else "",
                row["codec"],
                f"{row['ratio']:.3f}",
                *map(number_text, figures),
            ]
        )
        previous = case
    return markdown(["input", "codec", "ratio", f"encode, {unit}", f"decode, {unit}"], lines, 3)


def setup(results):
    return ", ".join(
        [results["hardware"], *(f"{name} {version}" for name, version in results["versions"].items())]
    )


def page():
    gpu, cpu = load("lossless-cuda"), load("lossless-cpu")
    return Template((Path(__file__).parent / "template.md").read_text("utf-8")).substitute(
        gpu=setup(gpu),
        cpu=setup(cpu),
        gpu_large=codec_table([row for row in gpu["rows"] if row["method"] == "queued"], "GB/s"),
        gpu_small=codec_table([row for row in gpu["rows"] if row["method"] != "queued"], "µs"),
        cpu_table=codec_table(cpu["rows"], "GB/s"),
    )


def draw_chart(path):
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, name, method in zip(
        figure.subplots(1, 2), ("cuda", "cpu"), ("queued", "1 thread"), strict=True
    ):
        results = load(f"lossless-{name}")
        rows = [row for row in results["rows"] if row["data"] == "KV" and row["method"] == method]
        rows = [row for row in rows if row["bytes"] == rows[0]["bytes"]]
        for shift, way, colour in [(-0.2, "encode", "#1f6fb2"), (0.2, "decode", "#e8a33d")]:
            speeds = [speed(row, way) for row in rows]
            bars = axes.barh([i + shift for i in range(len(rows))], speeds, 0.4, label=way, color=colour)
            axes.bar_label(bars, list(map(number_text, speeds)), padding=2, fontsize=8)
        axes.set_yticks(range(len(rows)), [f"{row['codec']} ({row['ratio']:.2f})" for row in rows])
        axes.set(
            title=results["hardware"] + (", 1 thread" if name == "cpu" else ""),
            xlabel="GB/s of bf16 KV cache",
        )
        axes.invert_yaxis()
        axes.margins(x=0.14)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "bitpress"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    (DOCS / "benchmarks.md").write_text(page(), "utf-8")
    draw_chart(DOCS / "benchmarks.svg")
