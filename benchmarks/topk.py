"""Top-k beside `torch.topk`."""

from functools import cache, partial

import torch

import bitpress as bp
from benchmarks import harness, samples

# Rows, columns and k.
MAIN = [
    (1, 131072, 50),
    (64, 131072, 50),
    (4, 8192, 512),
    (64, 32768, 512),
    (4, 262144, 1024),
    (64, 262144, 1024),
    (4096, 16384, 512),
    (256, 131072, 2048),
    (16384, 256, 8),
]
OTHERS = [
    (1, 8, 2),
    (1, 256, 8),
    (2, 2000, 40),
    (1, 1 << 20, 4096),
    (7, 50257, 1),
    (100, 151936, 20),
    (1000, 1500, 700),
    (8192, 1000, 64),
    (32, 4096, 4096),
]


@cache
def real_logits():
    return samples.load()["logits"].cuda()


def scores(data, rows, columns):
    if data == "logits":
        return samples.tiled(real_logits(), 2 * rows * columns, int(torch.randint(64, ())))
    x = torch.randn(rows, columns, device="cuda")
    if data == "ascending":
        return x.sort().values
    return x.fill_(1) if data == "constant" else x.bfloat16() if data == "bf16" else x


def measure(run, data, rows, columns, k, methods):
    if not run.wants(f"{data} {rows} {columns} {k}"):
        return
    x = scores(data, rows, columns)
    assert torch.equal(bp.topk(x, k).values, x.topk(k).values)
    assert torch.equal(
        x.gather(1, bp.topk_indices(x, k).long()).sort(descending=True).values, x.topk(k).values
    )
    xs = [scores(data, rows, columns) for _ in range(harness.copies_to_rotate(x.nbytes))]
    ways = {
        "indices": bp.topk_indices,
        "torch_unsorted": partial(torch.topk, sorted=False),
        "sorted": bp.topk,
        "torch_sorted": torch.topk,
    }
    for method in methods:
        calls = {way: [partial(select, x, k) for x in xs] for way, select in ways.items()}
        times = {
            way: 1e6 * getattr(harness, method)(harness.at_least(some, 20)) for way, some in calls.items()
        }
        run.add(data=data, shape=(rows, columns), k=k, method=method, **times)


if __name__ == "__main__":
    run = harness.Run("topk", __doc__)
    if run.parse().device != "cuda":
        raise SystemExit("on the CPU, top-k is torch's")
    torch.manual_seed(0)
    for sizes in MAIN + OTHERS:
        measure(run, "normal", *sizes, ["graph", "eager"])
    for sizes in [(1, 49152, 50), (64, 49152, 50)]:
        measure(run, "logits", *sizes, ["graph", "eager"])
    for data in ("ascending", "constant", "bf16"):
        for sizes in (MAIN[4], MAIN[6], MAIN[8]):
            measure(run, data, *sizes, ["graph"])
    run.save()
