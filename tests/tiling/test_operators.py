from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from bitpress import tiling
from bitpress.tiling import copies
from bitpress.tiling.nodes import gather
from bitpress.tiling.sizes import Window
from tests.helpers import assert_same
from tests.tiling.cases import assert_close, finest, fit_finest, measure, smallest

pytestmark = pytest.mark.usefixtures("always_cut")


def check_convolution(x, weight, *settings, bands=128, dtype=torch.float32, device="cpu"):
    name = f"conv{weight.dim() - 2}d"
    given_as = [y.to(device, dtype) for y in (x, weight / weight[0].numel() ** 0.5, torch.randn(len(weight)))]
    before = given_as[0].clone()
    expected = getattr(functional, name)(*(y.cpu().double() for y in given_as), *settings)
    got = finest(getattr(tiling, name), *given_as, *settings, bands=bands)
    assert got.dtype == dtype
    assert_close(got.cpu().double(), expected, max(2e-5, torch.finfo(dtype).eps))
    assert_same(given_as[0], before)


@pytest.mark.parametrize("bands", range(2, 8))
def test_edge_padding_counts_once(bands, place):
    check_convolution(torch.randn(1, 3, 7, 1), torch.randn(4, 3, 3, 3), 1, 1, bands=bands, device=place)


@pytest.mark.parametrize("extent", [(9,), (7, 300), (3, 5, 4)], ids=str)
def test_pieces_in_any_layout_are_gathered_with_their_padding(extent, device):
    x = torch.randn(2, *extent, 8, device=device).movedim(-1, 1)
    windows = (Window(2, 1, 1),) * len(extent)
    pieces = [*x[:, :, :-1].split(1, 2), x[:, :, -1:].contiguous()]
    got = gather.gather([pieces], 1, windows, x.shape, x.shape, 2, 0, x)
    assert_same(got, functional.pad(x, [1] * 2 * len(extent)))


@pytest.mark.parametrize("rows", [11, 12])
@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_interior_bands_keep_the_phase_of_the_stride(stride, dilation, rows, place):
    check_convolution(
        torch.randn(1, 3, rows, 1), torch.randn(4, 3, 3, 3), stride, dilation, dilation, bands=3, device=place
    )


def test_bands_that_lie_wholly_in_the_padding(place):
    check_convolution(torch.randn(1, 3, 7, 2), torch.randn(4, 3, 1, 1), 1, (5, 0), bands=8, device=place)


@given(st.data())
@settings(max_examples=80)
def test_any_convolution(data):
    dims, groups = data.draw(st.sampled_from([2, 3])), data.draw(st.integers(1, 3))
    kernel, stride, padding, dilation = (
        data.draw(st.tuples(*[st.integers(*ends)] * dims)) for ends in [(1, 4), (1, 3), (0, 4), (1, 2)]
    )
    sizes = [
        data.draw(st.integers(1, 7)) + step * (size - 1) for size, step in zip(kernel, dilation, strict=True)
    ]
    x, weight = (
        torch.randn(data.draw(st.integers(1, 2)), 2 * groups, *sizes),
        torch.randn(3 * groups, 2, *kernel),
    )
    if data.draw(st.booleans()):
        x = x.transpose(1, -1).contiguous().transpose(1, -1)
    if data.draw(st.integers(0, 4)) == 0:
        stride, padding = 1, data.draw(st.sampled_from(["same", "valid"]))
    check_convolution(x, weight, stride, padding, dilation, groups, bands=data.draw(st.integers(1, 9)))


@pytest.mark.parametrize(
    ("x", "weight", "settings", "dtype"),
    [
        ((2, 32, 9, 11), (24, 32, 3, 3), (1, 1), torch.bfloat16),
        ((1, 96, 3, 6, 7), (136, 48, 3, 1, 3), ((1, 2, 1), 1, 1, 2), torch.float16),
        ((1, 3, 12, 30), (20, 3, 5, 3), ((2, 1), (3, 0), (1, 2)), torch.float32),
        ((2, 16, 2, 5, 6), (3, 16, 2, 3, 3), (1, 1), torch.float32),
        ((1, 40, 8, 9), (40, 1, 3, 3), (2, 1, 1, 40), torch.bfloat16),
        ((1, 5, 8, 9), (5, 1, 3, 3), (1, 2, 2, 5), torch.float32),
        ((5, 8, 9), (10, 1, 1, 1), (1, 0, 1, 5), torch.float32),
        ((1, 4, 8, 9), (6, 4, 3, 3), (1, 1), torch.float64),
    ],
    ids=str,
)
def test_each_form_of_the_convolution_kernel(x, weight, settings, dtype, device):
    check_convolution(torch.randn(x), torch.randn(weight), *settings, bands=2, dtype=dtype, device=device)


@given(st.data())
@settings(max_examples=30)
def test_any_transposed_convolution(data):
    kernel, stride, padding, dilation = (
        data.draw(st.integers(*ends)) for ends in [(1, 4), (1, 3), (0, 3), (1, 2)]
    )
    layer = torch.nn.ConvTranspose2d(
        4, 6, kernel, stride, padding, data.draw(st.integers(0, stride - 1)), 2, True, dilation
    )
    x = torch.randn(2, 4, 9, 8)
    assert_close(fit_finest(layer, x, bands=data.draw(st.integers(1, 20))), layer(x))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
@pytest.mark.parametrize("factor", [2, 3, (4, 1.5), 1.5], ids=str)
def test_upsampling_with_a_convolution(factor, mode, place):
    x, weight = torch.randn(2, 4, 11, 6, device=place), torch.randn(5, 4, 3, 3, device=place) / 6
    got = finest(tiling.upsample_conv2d, x, weight, None, 1, 1, scale_factor=factor, mode=mode, bands=7)
    assert_close(
        got, functional.conv2d(functional.interpolate(x, scale_factor=factor, mode=mode), weight, None, 1, 1)
    )


MASKS = {
    "none": lambda: {},
    "causal": lambda: {"is_causal": True, "scale": 0.3},
    "bool": lambda: {"attn_mask": torch.rand(9, 13) < torch.linspace(0, 1, 9)[:, None]},
    "padding": lambda: {"attn_mask": (torch.arange(13) < torch.tensor([[5], [13]]))[:, None, None]},
    "bias": lambda: {"attn_mask": torch.randn(1, 6, 9, 13)},
}


@pytest.mark.parametrize("bands", [1, 3, 128])
@pytest.mark.parametrize(("kv_heads", "widths"), [(6, (8, 8)), (2, (8, 8)), (1, (5, 7))], ids=str)
@pytest.mark.parametrize("mask", MASKS)
def test_attention(mask, kv_heads, widths, bands, place):
    q, k, v = (
        torch.randn(2, 9, 6, widths[0]).transpose(1, 2),
        *(torch.randn(2, kv_heads, 13, width) for width in widths),
    )
    options = MASKS[mask]() | {"enable_gqa": kv_heads == 2}
    expected = functional.scaled_dot_product_attention(q, k, v, **options)
    options = {name: x.to(place) if torch.is_tensor(x) else x for name, x in options.items()}
    got = finest(
        tiling.scaled_dot_product_attention, *(x.to(place) for x in (q, k, v)), **options, bands=bands
    )
    assert_close(got.cpu(), expected)


@pytest.mark.parametrize("leading", [(), (3,), (2, 3, 2)], ids=str)
def test_attention_of_other_ranks_with_more_queries_than_keys(leading, place):
    q, k = torch.randn(*leading, 12, 8, device=place), torch.randn(*leading[1:], 7, 8, device=place)
    expected = functional.scaled_dot_product_attention(q, k, k, is_causal=True)
    assert_close(finest(tiling.scaled_dot_product_attention, q, k, k, is_causal=True), expected)


@pytest.mark.parametrize("bands", range(1, 18))
def test_rms_norm_of_a_permuted_view_in_any_number_of_bands(bands, place):
    x, weight = torch.randn(2, 8, 17, 5, device=place).permute(0, 2, 3, 1), torch.randn(8, device=place)
    assert_close(finest(tiling.rms_norm, x, [8], weight, bands=bands), functional.rms_norm(x, [8], weight))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 12, 9, 70), torch.float32),
        ((1, 136, 3, 4, 5), torch.bfloat16),
        ((3, 8, 33), torch.float16),
        ((5, 8), torch.float32),
    ],
    ids=str,
)
def test_group_norm(shape, dtype, device):
    x, weight, bias = (torch.randn(size).to(device, dtype) for size in (shape, shape[1], shape[1]))
    expected = functional.group_norm(x.double(), 4, weight.double(), bias.double(), 1e-3)
    assert_close(
        finest(tiling.group_norm, x, 4, weight, bias, 1e-3, bands=3).double(),
        expected,
        max(1e-5, torch.finfo(dtype).eps),
    )


def test_group_norm_counts_the_spread_between_bands_and_survives_a_large_mean(device):
    x = (torch.randn(1, 4, 12, 40) + torch.arange(12)[:, None] + 1000).to(device)
    assert_close(finest(tiling.group_norm, x, 2, bands=4), functional.group_norm(x.double(), 2).float())


def large(name, device):
    """An operator, torch's, and arguments of a few MiB on the CPU and some hundred on a GPU."""
    scale, dtype = (8, torch.bfloat16) if device.type == "cuda" else (1, torch.float32)
    random = partial(torch.randn, device=device, dtype=dtype)
    x, q = random(1, 64, 200 * scale, 150 * scale), random(1, 8, 500 * scale * (4 if scale > 1 else 1), 64)
    attention = tiling.scaled_dot_product_attention, functional.scaled_dot_product_attention
    return {
        "conv2d": (tiling.conv2d, functional.conv2d, x, random(64, 64, 3, 3) / 24, None, 1, 1),
        "conv3d": (
            tiling.conv3d,
            functional.conv3d,
            x.view(1, 16, 20, 40 * scale, -1),
            random(32, 16, 3, 3, 3) / 20,
            None,
            1,
            1,
        ),
        "group_norm": (tiling.group_norm, functional.group_norm, x, 8),
        "rms_norm": (tiling.rms_norm, functional.rms_norm, x.bfloat16().movedim(1, -1), [64]),
        "causal": (*attention, q, q[:, :1], q[:, :1], None, 0.0, True),
        "masked": (*attention, q, q, q, torch.rand(q.shape[2], q.shape[2], device=device) < 0.9),
        "unfused": (*attention, q[:, :2, :, :60], q[:, :2, :, :60], q[:, :2, :, :20]),
    }[name]


@pytest.mark.parametrize(
    "name", ["conv2d", "conv3d", "group_norm", "rms_norm", "causal", "masked", "unfused"]
)
def test_a_call_stays_in_its_budget_with_its_output_and_casts(name, place):
    ours, theirs, *arguments = large(name, place)
    ours = partial(ours, policy=tiling.Policy(most_bands=128 if place.type == "cuda" else 32))
    least, expected = smallest(lambda budget: ours(*arguments, budget=budget)), theirs(*arguments)
    assert least < 1.6 * expected.nbytes + (80 << 20 if place.type == "cuda" else 3 << 20)
    for budget in (least, least * 3 // 2, 4 * least):
        got, peak = measure(partial(ours, *arguments, budget=budget), place)
        assert peak <= budget
        assert_close(got, expected, 1e-4 if got.dtype == torch.float32 else 4e-2)
    with pytest.raises(tiling.BudgetError):
        ours(*arguments, budget=least - 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: tiling.conv2d(x, w[:, :2], budget="1GB"), "channel"),
        (lambda x, w: tiling.conv2d(x, w.double(), budget="1GB"), "dtype|type"),
        (lambda x, w: tiling.conv2d(x, w, torch.ones(2), budget="1GB"), "bias"),
        (lambda x, w: tiling.group_norm(x, 2, budget="1GB"), "divisible"),
        (lambda x, w: tiling.group_norm(x, 1, torch.ones(2), budget="1GB"), "weight"),
        (lambda x, w: tiling.conv2d(x, w, budget="lots"), "budget must"),
        (lambda x, w: tiling.conv2d(x, w, policy=8), "tiling.Policy"),
        (lambda x, w: torch.enable_grad()(tiling.conv2d)(x.requires_grad_(), w), "no gradients"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call(torch.ones(1, 3, 8, 8), torch.ones(4, 3, 3, 3))


@pytest.mark.parametrize("shape", [(2, 9, 70), (1, 70, 5, 13), (2, 8, 3, 4, 5)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_copies_to_channels_last_and_back(shape, dtype, triton_device):
    x = torch.randn(*shape[:-1], 2 * shape[-1], device=triton_device).to(dtype)[..., ::2]
    padded = x.new_zeros(shape[0], *shape[2:-1], shape[-1] + 2, shape[1]).movedim(-1, 1)
    assert_same(copies.copy(padded[..., 1:-1], x), x)
    assert not padded[..., :: shape[-1] + 1].any()
    assert_same(copies.copy(x.new_empty(shape), padded[..., 1:-1]), x)
