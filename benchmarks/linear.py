"""`linear` beside cuBLAS, expansion followed by cuBLAS, GemLite and torch's INT4 kernel."""

from functools import partial

import torch
from torch.nn import functional

import bitpress as bp
from benchmarks import harness, peers, samples
from bitpress.matmul.weights import expand

FORMATS = ["int4", "nvfp4", "mxfp4", "fp8", "int8", "lossless"]
MAIN = [(8192, 8192), (28672, 8192)]
OTHERS = [(4096, 4096), (1024, 4096), (4096, 14336), (18944, 3584), (5120, 13824), (50257, 768), (1536, 576)]
MANY = [2, 8, 17, 32, 48, 64, 96, 128, 256, 1024, 8192]


def shrink(w, format):
    return bp.compress(w) if format == "lossless" else bp.quant.quantize(w, format)


def after_expanding(x, weight):
    return functional.linear(x, expand(weight, x.dtype))


def measure(run, real, format, shape, counts, method, with_peers=False):
    if not run.wants(f"{format} {shape} {method}"):
        return
    size = shape[0] * shape[1] * 2
    dense = [samples.tiled(real, size, 64 * k).view(shape) for k in range(harness.copies_to_rotate(size))]
    # Separate memory for each call, so that none finds its weight in the cache.
    small = [shrink(dense[k % len(dense)], format) for k in range(harness.copies_to_rotate(size // 4))]
    ways = {
        "linear": (bp.linear, small),
        "expanded": (after_expanding, small),
        "dense": (functional.linear, dense),
    }
    if with_peers:
        for name, make in [("gemlite", peers.gemlite), ("torch", peers.torch_int4)]:
            if make(small[0]):
                ways[name] = (lambda x, layer: layer(x), [make(weight) for weight in small])
    for count in counts:
        x, times = torch.randn(count, shape[1], device=real.device).bfloat16(), {}
        expected = functional.linear(x.float(), expand(small[0], torch.float32))
        for way, (multiply, weights) in ways.items():
            assert way == "dense" or (multiply(x, weights[0]) - expected).norm() < 0.05 * expected.norm(), way
            calls = [partial(multiply, x, weight) for weight in weights]
            calls = harness.at_least(calls, 20) if method == "graph" and count < 1024 else calls
            times[way] = 1e6 * getattr(harness, method)(calls)
        of_copy = small[0].nbytes / times["linear"] * 1e6 / run.copy_speed
        run.add(format=format, shape=shape, count=count, method=method, of_copy=of_copy, **times)


if __name__ == "__main__":
    run = harness.Run("linear", __doc__)
    device = run.parse().device
    torch.manual_seed(0)
    run.measure_copy()
    real = samples.load()["weights"].to(device)
    if device == "cpu":
        torch.set_num_threads(1)
        for format in ("int4", "nvfp4", "mxfp4", "fp8", "int8", "lossless"):
            measure(run, real, format, (4096, 4096), [1, 4, 64], "host", True)
    else:
        for shape in MAIN:
            for format in FORMATS:
                measure(run, real, format, shape, [1, 16], "graph", True)
        for format in ("int4", "fp8", "lossless"):
            measure(run, real, format, MAIN[0], MANY, "graph")
            for shape in OTHERS:
                measure(run, real, format, shape, [1, 16], "graph")
            measure(run, real, format, OTHERS[0], [1], "eager")
    run.save()
