from itertools import accumulate

import pytest
import torch
from torch import nn

from bitpress import tiling
from bitpress.tiling.fitted import _without_collections


def smallest(call):
    """`call` takes a budget."""
    with pytest.raises(tiling.BudgetError) as refused:
        call(0)
    return refused.value.smallest


def finest(operator, *args, bands=128, **options):
    """An operator's result in the smallest budget that so many bands allow."""
    options["policy"] = tiling.Policy(most_bands=bands, in_place_bytes=1, attention_rows=2)
    return operator(
        *args, **options, budget=smallest(lambda budget: operator(*args, **options, budget=budget))
    )


def fit_finest(module, *args, bands=128):
    return finest(lambda *given, **options: tiling.fit(module, **options)(*given), *args, bands=bands)


@_without_collections()  # which would free other tensors meanwhile
def measure(call, device):
    """A call's result, and the most bytes that it had allocated at once."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return call(), torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        result = call()
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    return result, max(
        accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    )


def assert_close(got, expected, tolerance=1e-4):
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)


class Residual(nn.Sequential):
    def forward(self, x):
        out = super().forward(x)
        out += x
        return out


def super_resolution(channels=16, blocks=3, dilation=1):
    def conv(inputs=channels, outputs=channels):
        return nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation)

    body = Residual(*(Residual(conv(), nn.ReLU(inplace=True), conv()) for _ in range(blocks)), conv())
    return nn.Sequential(
        conv(3), body, conv(outputs=4 * channels), nn.PixelShuffle(2), nn.PReLU(channels), conv(outputs=3)
    ).eval()


def norm_chain(channels=16, blocks=3):
    def half():
        norm = nn.GroupNorm(4, channels)
        nn.init.normal_(norm.weight, 1, 0.2), nn.init.normal_(norm.bias)
        return norm, nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1)

    first = nn.Upsample(scale_factor=2), nn.Conv2d(3, channels, 3, padding=1)
    return nn.Sequential(
        *first, *(Residual(*half(), *half()) for _ in range(blocks)), nn.Conv2d(channels, 3, 1)
    ).eval()
