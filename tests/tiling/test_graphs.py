"""Whatever a module does, cutting it changes nothing but rounding."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from bitpress import tiling
from tests.helpers import assert_same
from tests.tiling.cases import assert_close, fit_finest, measure, smallest

pytestmark = pytest.mark.usefixtures("always_cut")
_random = torch.Generator().manual_seed(0)
WEIGHT, GAINS, MATRIX = (torch.randn(shape, generator=_random) for shape in [(8, 8, 3, 3), 8, (8, 8)])


def conv(x, **options):
    return functional.conv2d(x, WEIGHT.to(x) / 8, **{"padding": 1} | options)


def write_to_parts(x):
    y = x * 1
    half = y[:, :4]
    y[:, :, 1::2] = 3
    y.mul_(0.5)
    half.add_(1)
    return y + half.repeat(1, 2, 1, 1)


def attend(x):
    tokens = functional.linear(x.flatten(2).mT, MATRIX.to(x) / 3)[:, None]
    return x + functional.scaled_dot_product_attention(tokens, tokens, tokens)[:, 0].mT.reshape(x.shape)


# Each keeps (batch, 8, height, width).
STEPS = {
    "conv": conv,
    "strided": lambda x: conv(functional.pad(x, (0, 1, 2, 1)), stride=2),
    "dilated residual": lambda x: x + conv(conv(x, dilation=2, padding=2).relu_()),
    "transposed": lambda x: functional.conv_transpose2d(x, WEIGHT.to(x) / 8, stride=(2, 1), padding=1),
    "group norm": lambda x: functional.silu(functional.group_norm(x, 2, GAINS.to(x), GAINS.to(x))),
    "norm read twice": lambda x: (y := functional.group_norm(x, 1)).relu() - y,
    "unit norm": lambda x: functional.silu(
        functional.normalize(x, eps=0.5) * 2 * GAINS.to(x)[:, None, None] + 0.5
    ),
    "unit norm along the width": lambda x: functional.normalize(x, dim=-1, eps=0.5),
    "layer norm": lambda x: functional.layer_norm(x.permute(0, 2, 3, 1), [8], GAINS.to(x), eps=0.1).permute(
        0, 3, 1, 2
    ),
    "batch norm": lambda x: functional.batch_norm(x, GAINS.to(x), GAINS.to(x).abs() + 1),
    "instance norm": lambda x: functional.instance_norm(functional.pad(x, (1, 1, 1, 1))),
    "squeeze and excite": lambda x: x * functional.adaptive_avg_pool2d(x, 1).sigmoid(),
    "softmax down the rows": lambda x: x.softmax(2) + x.mean(1, keepdim=True),
    "reflect": lambda x: functional.pad(functional.pad(x, (2, 2, 2, 2)), (1, 0, 3, 1), "reflect"),
    "replicate": lambda x: functional.pad(x, (0, 0, 1, 4), "replicate"),
    "circular": lambda x: functional.pad(x, (1, 1, 1, 0), "circular"),
    "pad with ones": lambda x: conv(functional.pad(x, (1, 0, 0, 3), value=1)),
    "max pool": lambda x: functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average pool": lambda x: functional.avg_pool2d(x, (4, 1), (3, 1), (2, 0), count_include_pad=False),
    "nearest": lambda x: functional.interpolate(x, (2 * x.shape[2], 5)),
    "bicubic": lambda x: functional.interpolate(x, scale_factor=(3, 1), mode="bicubic"),
    "corners": lambda x: functional.interpolate(x, scale_factor=(2, 1), mode="bilinear", align_corners=True),
    "shuffles": lambda x: functional.pixel_unshuffle(functional.pixel_shuffle(x, 2) + 1, 2),
    "gates": lambda x: torch.cat([(parts := x.chunk(2, 1))[0] * parts[1].sigmoid(), parts[1]], 1),
    "joined copies": lambda x: conv(functional.pad(torch.cat([x[..., -2:].clone(), x], 3), (1, 0, 0, 2))),
    "joined rows": lambda x: torch.cat([x[:, :, :1], x], 2),
    "stacked": lambda x: torch.stack([x[:, :4], -x[:, 4:]], 2).flatten(1, 2),
    "transpose": lambda x: conv(x.mT),
    "flip and crop": lambda x: conv(x.flip(2))[:, :, 1:] if x.shape[2] > 1 else x,
    "rows split in two": lambda x: conv(x.repeat_interleave(2, 2).unflatten(2, (-1, 2)).sum(3)),
    "positions": lambda x: x + torch.arange(x.shape[2], device=x.device)[:, None] / 9,
    "several results": lambda x: x - x.max(1, keepdim=True).values + x.sort(3).values,
    "bits": lambda x: x + (x.view(torch.int32) * 0).float(),
    "literals": lambda x: x * torch.tensor(2.0) + x.new_tensor([1.0]),
    "shapes in place": lambda x: (x * 2).unsqueeze_(0).transpose_(3, 4).squeeze_(0),
    "unknown operators": lambda x: (
        x.roll((1, 2), (2, 3)) + x.logsumexp((2, 3), True) + x.median() + (x > 0).sum() * 0
    ),
    "in place": write_to_parts,
    "attention": attend,
}


@pytest.mark.parametrize("name", STEPS)
def test_each_step_between_convolutions(name, place):
    def network(x):
        return conv(STEPS[name](conv(x)))

    x = torch.randn(2, 8, 13, 6, device=place)
    before = x.clone()
    for bands in (2, 128):
        assert_close(fit_finest(network, x, bands=bands), network(x))
    assert_same(x, before)


@given(
    st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=5),
    st.integers(1, 2),
    st.integers(1, 14),
    st.integers(1, 9),
)
@settings(max_examples=120)
def test_any_chain_of_steps(names, batch, rows, bands):
    def network(x):
        results = [x]
        for name in names:
            results.append(STEPS[name](results[-1]))
        return {"last": results[-1], "middle": [results[len(results) // 2][:, 1]]}

    x = torch.randn(batch, 8, rows, 5)
    assert_close(fit_finest(network, x, bands=bands), network(x), 1e-3)


@pytest.mark.parametrize("name", [name for name in STEPS if name != "attention"])
def test_no_step_takes_more_than_predicted(name, place):
    def network(x):
        return conv(STEPS[name](conv(x)))[:, :1].clone()

    x = torch.randn(1, 8, *((1500, 1000) if place.type == "cuda" else (300, 200)), device=place)
    least = smallest(lambda budget: tiling.plan(network, x, budget=budget))
    for budget in (least, 3 * x.nbytes + least):
        fitted = tiling.fit(network, budget)
        assert measure(lambda fitted=fitted: fitted(x), place)[1] <= fitted.plan(x).peak <= budget


@pytest.mark.parametrize("name", ["group norm", "unit norm"])
def test_the_fused_norms_on_the_kernels(name, triton_device):
    x = torch.randn(2, 8, 5, 6, device=triton_device)
    assert_close(fit_finest(STEPS[name], x, bands=2), STEPS[name](x))


def test_casts_around_nearest_upsampling_change_no_bit(place):
    def network(x):
        return functional.interpolate(x.float(), scale_factor=2, mode="nearest-exact").type_as(x)

    x = torch.randn(1, 3, 9, 4, device=place).bfloat16()
    assert_same(fit_finest(network, x, bands=4), network(x))


def test_a_network_without_convolutions_is_cut_by_tokens(place):
    network = (
        nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, 16))
        .to(place)
        .eval()
    )
    x = torch.randn(2, 400, 16, device=place)
    assert_close(fit_finest(network, x), network(x))
    if place.type == "cpu":
        assert smallest(lambda budget: tiling.plan(network, x, budget=budget)) < 3 * x.nbytes


def test_planning_leaves_the_threads_dispatch_keys_alone():
    before = torch._C._dispatch_tls_local_include_set().raw_repr()
    tiling.plan(lambda x: (x * 2).unsqueeze_(0), torch.ones(4, 4), budget="1MiB")
    assert torch._C._dispatch_tls_local_include_set().raw_repr() == before
