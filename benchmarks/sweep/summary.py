"""The sweep's saved results with one line for each call and device, worst first."""

from collections import defaultdict
from statistics import median

from benchmarks.harness import MIB, load


def ratio(row):
    return row["us"] / row["other_us"]


def growth(rows):
    """The most that time and memory grow from an input's usual size to ten times that. Under a MiB is one."""
    sizes = defaultdict(list)
    for row in rows:
        if row["peak"] is not None:
            sizes[row["input"]].append(row)
    pairs = [pair for pair in sizes.values() if len(pair) == 2]
    if not pairs:
        return "", ""
    time = max(large["us"] / usual["us"] for usual, large in pairs)
    memory = max(max(large["peak"], MIB) / max(usual["peak"], MIB) for usual, large in pairs)
    return f"{time:.1f}", f"{memory:.1f}"


def lines(text):
    """`text` writes a number."""
    calls = defaultdict(list)
    for device, name in [("cuda", "GPU"), ("cpu", "CPU")]:
        for row in load(f"sweep-{device}")["rows"]:
            calls[row["call"], name].append(row)
    for (call, device), rows in sorted(calls.items(), key=lambda item: -max(map(ratio, item[1]))):
        worst = max(rows, key=ratio)
        size = worst["unit"] and f"{worst['size']:,} {worst['unit']}"
        if worst["unit"] == "B":
            size = f"{worst['size'] / 1e6:,.1f} MB" if worst["size"] > 1e6 else f"{worst['size'] // 1000} KB"
        case = ", ".join(filter(None, [worst["input"], size, worst["way"]]))
        figures = worst["us"], ratio(worst), median(map(ratio, rows)), min(map(ratio, rows))
        yield [
            f"`{call}`" if " " not in call else call,
            device,
            case,
            worst["against"],
            *map(text, figures),
            *growth(rows),
        ]


HEAD = ["call", "on", "worst case", "beside", "µs", "worst", "median", "best", "time at 10x", "memory at 10x"]
