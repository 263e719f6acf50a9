"""Decoders and operators under a budget, beside their uncut selves and diffusers' tiles."""

import statistics
import time
from functools import partial

import diffusers
import torch
from torch.nn import functional

from benchmarks import harness
from benchmarks.harness import MIB
from bitpress import tiling


def stable_diffusion():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512), layers_per_block=2, sample_size=512, **blocks
    )


class Residual(torch.nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def super_resolution():
    conv = partial(torch.nn.Conv2d, kernel_size=3, padding=1)
    body = Residual(*(Residual(conv(64, 64), torch.nn.ReLU(), conv(64, 64)) for _ in range(16)), conv(64, 64))
    double = [layer for _ in range(2) for layer in (conv(64, 256), torch.nn.PixelShuffle(2))]
    return torch.nn.Sequential(conv(3, 64), body, *double, conv(64, 3))


def once(call):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    result = call()
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() - before, result


def observe(call):
    """The peak of a first call, and the median seconds, the peak and the result of three more."""
    torch._C._cuda_clearCublasWorkspaces()
    first = once(call)[1]
    seconds, peaks, results = zip(*(once(call) for _ in range(3)), strict=True)
    return first, statistics.median(seconds), max(peaks), getattr(results[0], "sample", results[0]).float()


def measure(run, work, function, inputs, shares, tiles=None):
    """The budgets are the uncut peak over each of `shares`."""
    _, seconds, uncut, expected = observe(partial(function, *inputs))
    run.add(work=work, who="uncut", ms=1e3 * seconds, peak_mib=uncut / MIB)

    def add(who, call, **more):
        first, seconds, peak, got = observe(call)
        error = float((got - expected).norm() / expected.norm())
        run.add(
            work=work,
            who=who,
            ms=1e3 * seconds,
            peak_mib=peak / MIB,
            first_mib=first / MIB,
            error=error,
            **more,
        )
        return first, peak

    if tiles:
        tiles.enable_tiling()
        add("diffusers' tiles", partial(function, *inputs))
        tiles.disable_tiling()
    for share in shares:
        small, start = tiling.fit(function, uncut / share), time.perf_counter()
        plan = small.plan(*inputs)
        facts = {
            "predicted_mib": (plan.peak - plan.workspace) / MIB,
            "predicted_first_mib": plan.peak / MIB,
            "extra_work": plan.extra_work,
            "plan_s": time.perf_counter() - start,
        }
        first, later = add(f"`fit`, 1 / {share}", partial(small, *inputs), **facts)
        assert max(first, later + plan.workspace) <= plan.peak


def cases():
    """Each makes a function, its inputs, and the shares. Weights are random."""

    def decoder(make, shape, shares, dtype=torch.bfloat16, tiled=False):
        vae = make().to(dtype).eval()
        return vae.decode, [torch.randn(shape, dtype=dtype)], shares, vae if tiled else None

    def random(*shape):
        return torch.randn(shape, dtype=torch.bfloat16)

    convolve = partial(functional.conv2d, padding=1)
    return {
        "SD decoder, 2048 px": lambda: decoder(
            stable_diffusion, (1, 4, 256, 256), [1.8, 3.3, 6, 12], tiled=True
        ),
        "Wan decoder, 81 x 480 x 832": lambda: decoder(
            diffusers.AutoencoderKLWan, (1, 16, 21, 60, 104), [2.5]
        ),
        "SD decoder, 2 x 776 x 1000 px": lambda: decoder(stable_diffusion, (2, 4, 97, 125), [2, 6]),
        "SD decoder, 512 px": lambda: decoder(stable_diffusion, (1, 4, 64, 64), [2]),
        "SD decoder, 1024 px, fp32": lambda: decoder(stable_diffusion, (1, 4, 128, 128), [2], torch.float32),
        "SD encoder, 2048 px": lambda: (
            stable_diffusion().bfloat16().eval().encoder,
            [random(1, 3, 2048, 2048)],
            [2, 4],
        ),
        "super-resolution, 1080 x 1920 by 4": lambda: (
            super_resolution().bfloat16(),
            [random(1, 3, 1080, 1920)],
            [4, 20],
        ),
        "`conv2d`, 256 x 1500 x 1500": lambda: (
            convolve,
            [random(1, 256, 1500, 1500), random(256, 256, 3, 3)],
            [2],
        ),
        "attention with a mask, 16 x 32768 x 64": lambda: (
            functional.scaled_dot_product_attention,
            [*random(3, 1, 16, 32768, 64), torch.rand(32768, 32768) < 0.9],
            [8],
        ),
    }


if __name__ == "__main__":
    run = harness.Run("tiling", __doc__)
    if run.parse().device != "cuda":
        raise SystemExit("this benchmark needs a GPU")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for work, make in cases().items():
        if run.wants(work):
            with torch.device("cuda"):
                case = make()
            measure(run, work, *case)
    run.save()
