import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import bitpress as bp
from bitpress.quant import Format, QuantizedTensor, dequantize_nvfp4
from tests.helpers import FLOATS, Guarded, assert_same, raw
from tests.quant import spec
from tests.quant.cases import E4M3, E8M0, KINDS, random_tensor
from tests.quant.spec import assert_same_numbers


def as_bytes(values, device="cpu"):
    return torch.tensor(values, dtype=torch.uint8, device=device)


def check(q, dtype):
    out = Guarded(q.shape.numel(), dtype, q.device)
    before = raw(q.codes), raw(q.scales)
    q.dequantize(out=out.tensor.view(q.shape))
    assert_same_numbers(out.tensor.view(q.shape), spec.expanded(q, dtype))
    out.check()
    assert before == (raw(q.codes), raw(q.scales))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_every_format_matches_its_formula(kind, dtype, device):
    check(random_tensor(kind, (136, 48), device), dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_stacked_and_ragged(kind, device):
    check(random_tensor(kind, (2, 1, 5, 37), device), torch.bfloat16)
    check(random_tensor(kind, (2, 8, 264), device), torch.float16)


@given(
    st.sampled_from(list(KINDS)),
    st.sampled_from(FLOATS),
    st.lists(st.integers(0, 3), max_size=2),
    st.integers(0, 300),
    st.integers(0, 2500),
)
@settings(max_examples=150)
def test_any_shape_on_the_cpu(kind, dtype, stack, rows, columns):
    check(random_tensor(kind, (*stack, rows, columns), "cpu"), dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("element", "scale"), [("e2m1", E4M3), ("e2m1", E8M0), ("e4m3", E8M0), ("e5m2", E4M3)]
)
def test_every_code_with_every_scale(element, scale, dtype, device):
    every = as_bytes(range(256), device)
    codes = every.repeat(256, 1) if element != "e2m1" else spec.paired(every[:16]).repeat(256, 1)
    check(QuantizedTensor(Format(element, (1, 0)), codes, every.view(scale)[:, None]), dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("scale", FLOATS[:2], ids=str)
def test_every_16_bit_scale(scale, dtype):
    scales = torch.arange(1 << 16).to(torch.int16).view(scale)[:, None]
    q = QuantizedTensor(
        Format("int8", (1, 0)), as_bytes([0, 1, 255, 3, 77, 128, 127, 201]).repeat(1 << 16, 1), scales
    )
    check(q.to("cuda" if torch.cuda.is_available() else "cpu"), dtype)
    check(q, dtype)


def test_known_values(device):
    one = as_bytes([[0x38]], device).view(E4M3)
    codes = as_bytes([[0x00, 0x22, 0x44, 0x66, 0xF7, 0x18, 0x3A, 0x6D]], device)
    values = [0, 0, 1, 1, 2, 2, 4, 4, 6, -6, -0.0, 0.5, -1, 1.5, -3, 4]
    assert_same(
        QuantizedTensor(Format("e2m1", (1, 16)), codes, one).dequantize(), torch.tensor([values]).bfloat16()
    )
    for high_first, pair in [(False, [0.5, 1]), (True, [1, 0.5])]:
        q = QuantizedTensor(Format("e2m1", (1, 16), high_first), as_bytes([[0x21]], device), one)
        assert q.dequantize().tolist() == [pair]


def test_partial_blocks_take_their_size_from_the_format(device):
    codes = torch.ones(192, 8, device=device).to(E4M3)
    w = QuantizedTensor(
        Format("e4m3", (128, 128)), codes, torch.tensor([[1.0], [2]], device=device)
    ).dequantize()
    assert w[:, 0].tolist() == [1] * 128 + [2] * 64


@pytest.mark.parametrize("kind", ["comfyui", "gpt-oss", "int4"])
def test_strided_and_unaligned_outputs(kind, device):
    q = random_tensor(kind, (2, 8, 32), device)
    expected, (_, a, b) = spec.expanded(q, torch.float16), q.shape
    for shape, view in [
        ((2, a, b + 8), lambda x: x[..., :b]),
        ((2, a, b + 8), lambda x: x[..., 1 : b + 1]),
        ((2, b, a), lambda x: x.mT),
        ((a, 2, b, 2), lambda x: x[..., 0].transpose(0, 1)),
    ]:
        whole = torch.full(shape, 7.0, dtype=torch.float16, device=device)
        assert_same_numbers(q.dequantize(out=view(whole)), expected)
        view(whole).fill_(7)
        assert (whole == 7).all()


def test_padded_and_unaligned_codes(device):
    format, scales = Format("uint4", (1, 8)), torch.rand(3, 2, device=device)
    codes = torch.randint(0, 256, (1 + 5 * 12,), dtype=torch.uint8, device=device)
    for start in (0, 1):
        check(
            QuantizedTensor(format, codes[start : start + 60].view(5, 12), scales, shape=(3, 16)),
            torch.float32,
        )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(128, 64), (130, 80), (3, 24)])
def test_flashinfer_layout(shape, dtype, device):
    packed = torch.randint(0, 256, (shape[0], shape[1] // 2), dtype=torch.uint8)
    scales = torch.randint(0, 127, (shape[0], -(-shape[1] // 16)), dtype=torch.uint8)
    product = (
        spec.E2M1[spec.nibbles(packed).long()]
        * scales.view(E4M3).float().repeat_interleave(16, 1)[:, : shape[1]]
    )
    arguments = packed.to(device), spec.tiled(scales).to(device)
    stored = torch.tensor([562.196])
    for given_as in (stored.to(device), stored.to(device), stored, stored.bfloat16().to(device), 562.196, 3):
        expected = (product * torch.tensor(1 / float(given_as), dtype=torch.float64).float()).to(dtype)
        assert_same(dequantize_nvfp4(*arguments, given_as, dtype), expected)


def test_the_global_scale_divides_and_tiles_are_padded(device):
    scales = torch.zeros(2048, dtype=torch.uint8, device=device)
    scales[1552] = 0x38
    w = dequantize_nvfp4(torch.full((130, 40), 0x22, dtype=torch.uint8, device=device), scales, 4.0)
    assert w.dtype == torch.bfloat16
    assert (w[129, 64:] == 0.25).all()
    assert w.count_nonzero() == 16


@pytest.mark.parametrize("kind", ["nvfp4", "gpt-oss", "int4-indexed"])
def test_torch_compile(kind, device):
    torch.compiler.reset()
    q, tiled = (random_tensor(name, (8, 32), device, any_scales=False) for name in (kind, "flashinfer"))

    def both(out, divisor):
        q.dequantize(out=out)
        return q.dequantize(torch.float32) * 2, dequantize_nvfp4(tiled.codes, tiled.scales, divisor)

    compiled = torch.compile(both, fullgraph=True, backend="inductor" if q.codes.is_cuda else "aot_eager")
    for divisor in (tiled.global_scale, 3.0, 5.0):
        out = torch.empty(q.shape, dtype=torch.float16, device=device)
        doubled, other = compiled(out, divisor)
        assert_same(out, spec.expanded(q, torch.float16))
        assert_same(doubled, spec.expanded(q, torch.float32) * 2)
        assert_same(other, dequantize_nvfp4(tiled.codes, tiled.scales, divisor))


def test_a_tracer_sees_the_expansion():
    q = random_tensor("flashinfer", (8, 32), "cpu", any_scales=False)
    traced = make_fx(lambda g: (q.dequantize(), dequantize_nvfp4(q.codes, q.scales, g)))(torch.ones(()))
    for got in traced(q.global_scale):
        assert_same(got, spec.expanded(q, torch.bfloat16))


def test_size_copies_and_text():
    q = bp.quant.quantize(torch.randn(64, 64), "nvfp4")
    assert q.nbytes == 64 * 64 * 9 // 16 + 4
    assert_same(copy.deepcopy(q).dequantize(), q.dequantize())
    assert "shape=(64, 64)" in repr(q)
    with pytest.raises(AttributeError, match="scales cannot be replaced"):
        q.scales = q.scales.float()


def test_a_group_index_that_was_overwritten_reads_no_other_memory(device):
    q = random_tensor("int4-indexed", (4, 64), device, any_scales=False)
    q.group_index.fill_(1)
    expected = q.dequantize()
    q.group_index.fill_(-(1 << 30))
    assert_same(q.dequantize(), expected)


CODES, SCALES, INT4 = torch.zeros(4, 8, dtype=torch.uint8), torch.ones(4, 2), Format("uint4", (1, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Format("int3", (1, 8)), "element must be"),
        (lambda: Format("int8", (1, -1)), "block must be"),
        (lambda: Format("int8", (1, 1), high_first=True), "4-bit"),
        (lambda: QuantizedTensor("nvfp4", CODES, SCALES), "must be a bitpress.quant.Format"),
        (lambda: QuantizedTensor(INT4, CODES.int(), SCALES), "codes must be torch.uint8"),
        (lambda: QuantizedTensor(INT4, CODES[0], SCALES), "rows, bytes"),
        (lambda: QuantizedTensor(INT4, CODES, SCALES.T), r"scales must have shape \(4, 2\)"),
        (lambda: QuantizedTensor(INT4, CODES, SCALES.byte()), "scales must be"),
        (lambda: QuantizedTensor(INT4, CODES, SCALES, shape=(4, 17)), "cannot hold"),
        (lambda: QuantizedTensor(INT4, CODES, SCALES, zero_points=SCALES), "zero_points must be torch.uint8"),
        (lambda: QuantizedTensor(INT4, CODES, SCALES, group_index=torch.full((16,), 2)), "from 0 to 1"),
        (lambda: QuantizedTensor(INT4, CODES, SCALES, global_scale=torch.ones(2)), "one value"),
        (lambda: QuantizedTensor(INT4, CODES, SCALES).dequantize(torch.int8), "dtype must be"),
        (lambda: QuantizedTensor(INT4, CODES, SCALES).dequantize(out=torch.empty(4, 15)), "out must be"),
        (
            lambda: QuantizedTensor(INT4, CODES, SCALES).dequantize(torch.half, out=torch.empty(4, 16)),
            "out must",
        ),
        (lambda: QuantizedTensor(INT4, CODES, SCALES).dequantize(out=torch.empty(16).expand(4, 16)), "share"),
        (
            lambda: QuantizedTensor(INT4, CODES, (x := torch.ones(4, 16))[0, :8].view(4, 2)).dequantize(
                out=x
            ),
            "overlaps",
        ),
        (lambda: dequantize_nvfp4(CODES, CODES, 1.0), "take 512 bytes, got 32"),
        (lambda: dequantize_nvfp4(CODES, torch.ones(512), 1.0), "scales must be torch.uint8"),
        (lambda: dequantize_nvfp4(CODES, CODES.repeat(16, 1), 0), "must not be 0"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
