import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bitpress.quant import quantize
from tests.helpers import FLOATS, assert_same, random_bits
from tests.quant import spec

GROUPS = {"nvfp4": 16, "mxfp4": 32, "fp8": 0, "int8": 0, "int4": 128}


def check(w, name, group_size=None):
    before = w.clone()
    q = quantize(w, name, group_size=group_size)
    codes, scales, overall = spec.quantized(w, name, GROUPS[name] if group_size is None else group_size)
    assert (q.shape, q.device) == (w.shape, w.device)
    assert_same(q.scales, scales)
    assert_same(q.codes, codes)
    if name == "nvfp4":
        assert_same(q.global_scale, overall)
    assert_same(w, before)
    return q


def finite_bits(shape, dtype):
    return random_bits(torch.Size(shape).numel(), dtype).view(shape).nan_to_num(0, 0, 0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", GROUPS)
def test_every_format_follows_its_rule(name, dtype, device):
    check(torch.randn(2, 5, 256, device=device).to(dtype), name)
    check(torch.randn(7, 141, device=device).to(dtype), name)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", GROUPS)
def test_weights_of_every_magnitude_stay_finite(name, dtype, device):
    limits = torch.finfo(dtype)
    sizes = torch.cat(
        [finite_bits((26,), dtype).float(), torch.tensor([0, limits.max, limits.tiny, limits.tiny / 64])]
    )
    w = (torch.rand(30, 32) * 2 - 1).index_fill(1, torch.tensor(3), -1) * sizes[:, None]
    for x in [w, w[-8:, None]] if name == "nvfp4" else [w]:  # a global scale for each matrix
        assert check(x.to(device, dtype), name).dequantize(dtype).isfinite().all()


@pytest.mark.parametrize("group_size", [0, 16, 64, 256])
@pytest.mark.parametrize("name", ["fp8", "int4"])
def test_group_sizes(name, group_size, device):
    check(torch.randn(3, 576, device=device).bfloat16(), name, group_size)


def test_rows_longer_than_registers_hold(device):
    w = torch.randn(2, 10_000, device=device).half()
    w[1, -1] = 99
    check(w, "int8")


@given(
    st.sampled_from(list(GROUPS)),
    st.sampled_from(FLOATS),
    st.integers(1, 70),
    st.integers(1, 3000),
    st.booleans(),
)
@settings(max_examples=100)
def test_any_shape_on_the_cpu(name, dtype, rows, columns, wild):
    check(finite_bits((rows, columns), dtype) if wild else torch.randn(rows, columns).to(dtype), name)


def test_ties_go_to_the_even_code(device):
    w = torch.tensor(
        [[0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -6, -0.1, 0.5, -1, 1.5, -3, 4]], device=device
    )
    assert bytes(quantize(w, "mxfp4").codes[0].tolist()).hex() == "00224466f7183a6d"


@pytest.mark.parametrize("name", GROUPS)
def test_zeros_give_no_nan_scale(name, device):
    for w in (torch.zeros(2, 32), torch.tensor([[0.0] * 16 + [0.01] * 16])):
        q = check(w.to(device), name)
        assert q.scales.float().isfinite().all()
        torch.testing.assert_close(q.dequantize(torch.float32).cpu(), w, rtol=0.2, atol=0)


@pytest.mark.parametrize("bad", ["nan", "inf", "-inf"])
@pytest.mark.parametrize("name", GROUPS)
def test_nan_and_infinity_are_refused(name, bad, device):
    w = torch.randn(3, 50, device=device).bfloat16()
    w[2, 49] = float(bad)
    with pytest.raises(ValueError, match="NaN or infinite"):
        quantize(w, name)


@pytest.mark.parametrize("name", ["nvfp4", "int8"])
def test_views_parameters_and_empty_tensors(name, device):
    w = torch.randn(33 * 32, device=device).bfloat16()
    for view in (w[1:1025].view(32, 32), w.view(33, 32).T, torch.nn.Parameter(w.view(33, 32))):
        assert_same(quantize(view, name).codes, spec.quantized(view.detach(), name, GROUPS[name])[0])
    for shape in [(0, 16), (4, 0), (0, 2, 16)]:
        assert quantize(w.new_empty(shape), name).dequantize().shape == shape


@pytest.mark.parametrize(
    ("w", "name", "group_size", "message"),
    [
        (torch.ones(2, 2), "int3", None, "format must be one of"),
        (torch.ones(2), "int4", None, "must be matrices"),
        (torch.ones(2, 2).double(), "int4", None, "w must be torch.bfloat16"),
        ([[1.0]], "int4", None, "must be a torch.Tensor"),
        (torch.ones(2, 2), "int4", 48, "group_size for int4"),
        (torch.ones(2, 2), "nvfp4", 32, r"one of \[16\]"),
    ],
)
def test_bad_arguments(w, name, group_size, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quantize(w, name, group_size=group_size)
