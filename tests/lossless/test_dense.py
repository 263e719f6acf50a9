"""What only the dense level does. The guarantees that both levels share are tested for both."""

import pytest
import torch

import bitpress as bp
from bitpress.lossless import ops
from tests.helpers import FLOATS, assert_same, buffer_for, random_bits
from tests.lossless.test_round_trip import check_level


def keys(tokens, *channels):
    """Values whose scale and sign depend on the channel, as attention keys' do."""
    return (torch.randn(tokens, *channels) + 2 * torch.randn(channels)) * torch.randn(channels).mul(2).exp2()


def ratio(x):
    return check_level(x, "dense").ratio


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_channels_in_folded_blocks(device, dtype):
    check_level(keys(74, 4, 128).to(dtype).to(device), "dense")


@pytest.mark.parametrize("octaves", [15, 16])
def test_codes_at_the_most_that_a_block_holds(device, octaves):
    exponents = torch.randint(110, 110 + octaves, (16384,), dtype=torch.int16)
    x = (random_bits(16384, torch.int16) & ~0x7F80 | exponents << 7).view(torch.bfloat16)
    assert ratio(x.to(device)) > 1.1


def test_lanes_of_very_different_lengths(device):
    x = torch.randint(4, (64, 256), dtype=torch.uint8)
    x[:, 8:24] = random_bits(64 * 16, torch.uint8).view(64, 16)
    assert ratio(x.to(device)) > 2


def test_symbols_that_the_sample_missed(device):
    x = torch.zeros(5, 32768, dtype=torch.uint8)
    x[:, :64] = 1
    x[2, :2048] = random_bits(2048, torch.uint8)
    assert ratio(x.to(device)) > 4


@pytest.mark.parametrize("shape", [(4096, 64), (1024, 8, 128), (512, 3, 64), (1024, 576)], ids=str)
def test_channel_statistics_pay(shape):
    x = keys(*shape).bfloat16()
    assert ratio(x) > 1.53
    assert ratio(x.flatten()[torch.randperm(x.numel())]) < 1.42


def test_normal_values():
    x = torch.randn(1 << 20)
    assert ratio(x.bfloat16()) > 1.505
    assert ratio(x) > 1.2
    assert ratio(x.half()) > 1.17


def test_widened_floats_cost_what_they_did_before():
    x = torch.randn(1 << 18)
    for narrow in (x.bfloat16(), x.half()):
        assert bp.compress(narrow.float(), "dense").nbytes < 1.01 * bp.compress(narrow, "dense").nbytes


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8], ids=str)
def test_constant_runs_cost_almost_nothing(dtype):
    values = (torch.randn(1 << 18) * 9).to(dtype)
    padded = torch.cat([values, torch.zeros_like(values), torch.full_like(values, 7)])
    assert ratio(padded[1 << 18 :]) > 300
    assert bp.compress(padded, "dense").nbytes < 1.02 * bp.compress(values, "dense").nbytes


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8], ids=str)
def test_bands_of_zeros_among_others(device, dtype):
    x = (keys(6, 8, 256) * 9).to(dtype)
    x[[0, 2, 3, 5]] = 0
    x[3, 7, 255] = 1
    assert ratio(x.to(device)) > 1.8


def test_padding_in_a_cache_or_matrix_costs_almost_nothing():
    for x in (keys(8, 256, 64).bfloat16(), torch.randn(8, 256, 1024).bfloat16()):
        x[:, 32:] = 0
        assert ratio(x) > 10


def _nibbles(weights):
    codes = (weights / weights.abs().amax(1, keepdim=True) * 7).round().add(8).to(torch.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4


PAYLOADS = {
    "e4m3": lambda w: (w * 100).to(torch.float8_e4m3fn),
    "e5m2": lambda w: (w * 100).to(torch.float8_e5m2),
    "int8": lambda w: (w * 25).round().clamp(-127, 127).to(torch.int8),
    "int4": _nibbles,
    "int4 in int32": lambda w: _nibbles(w).view(torch.int32),
}


@pytest.mark.parametrize("kind", PAYLOADS)
def test_quantized_weights_come_within_a_percent_of_their_entropy(kind):
    x = PAYLOADS[kind](torch.randn(1 << 15, 128))
    shares = torch.bincount(x.view(torch.uint8).flatten()).double() / x.nbytes
    entropy = -torch.xlogy(shares, shares).sum().item() / torch.tensor(2.0).log().item()
    assert 8 * bp.compress(x, "dense").nbytes / x.nbytes < 1.01 * entropy


def test_scales_and_masks_shrink():
    scales = torch.randn(1 << 12, 16, 16).abs().amax(2)
    assert ratio(scales.to(torch.float8_e4m3fn)) > 2
    assert ratio(scales.to(torch.float8_e8m0fnu)) > 4
    assert ratio(scales.bfloat16()) > 1.8
    assert ratio(scales > 2) > 7


@pytest.mark.gpu
def test_large_batches_are_measured_first(monkeypatch):
    tensors = [torch.randn(count).bfloat16().cuda() for count in (50000, 9, 2048)]
    expected = [bp.compress(x, "dense").to_bytes() for x in tensors]
    monkeypatch.setattr(ops, "_SMALL_SCRATCH", 0)
    monkeypatch.delattr(torch, "_foreach_copy_")
    assert [c.to_bytes() for c in bp.compress_batch(tensors, "dense")] == expected


def test_a_buffer_decodes_into_any_shape_but_only_at_its_level():
    x = keys(128, 4, 128).bfloat16()
    buffer, out = buffer_for(x), torch.empty(x.numel(), dtype=x.dtype)
    bp.compress_into(x, buffer, "dense")
    bp.decompress_into(buffer, out, "dense")
    assert_same(out, x.flatten())
    with pytest.raises(bp.CorruptDataError, match="level 'fast'"):
        bp.decompress_into(buffer, out)
