from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bitpress as bp
from tests.helpers import FLOATS, Guarded, assert_same, random_bits, raw
from tests.lossless import spec
from tests.lossless.cases import VALUES, mixed

DTYPES = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and not str(d).startswith("torch.q")},
    key=str,
)


@pytest.fixture
def check(level):
    return partial(check_level, level=level)


def check_level(x, level):
    """The bytes equal the specification's, so both back ends write and read the same ones."""
    before = raw(x)
    compressed = bp.compress(x, level)
    blob = compressed.to_bytes()
    as_specified = blob == spec.ENCODERS[level](before, str(x.dtype).removeprefix("torch."), x.shape)
    assert as_specified
    assert (compressed.shape, compressed.dtype, compressed.device) == (x.shape, x.dtype, x.device)
    assert compressed.nbytes <= x.numel() * x.element_size() * 1.01 + 512
    assert_same(bp.decompress(bp.Compressed.from_bytes(blob, x.device)), x)
    untouched = raw(x) == before
    assert untouched
    return compressed


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.many_cases
def test_values(check, device, kind, dtype):
    compressed = check(VALUES[kind](4096, dtype).to(device))
    if kind not in ("near the limit", "random bits"):
        assert compressed.ratio > 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.many_cases
def test_every_bit_pattern(check, device, dtype):
    x = (torch.randperm(65536) - 32768).to(torch.int16).view(dtype).to(device)
    assert len(check(x).to_bytes()) <= 1.01 * x.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_window(check, dtype):
    check(torch.arange(-32768, 32768).to(torch.int16).repeat_interleave(16).view(dtype))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8], ids=str)
@pytest.mark.parametrize("count", [0, 1, 17, 63, 64, 65, 2047, 4095, 4097])
@pytest.mark.many_cases
def test_lengths(check, device, count, dtype):
    x = (torch.randn(count) * 9).to(dtype).to(device)
    out = Guarded(count, dtype, device)
    assert bp.decompress(check(x), out=out.tensor) is out.tensor
    assert_same(out.tensor, x)
    out.check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.many_cases
def test_every_dtype(check, device, dtype):
    x = random_bits(2400, torch.uint8).to(device).view(dtype).view(3, -1)
    check(x)
    check(x.t())


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 5), (1,) * 30, (2, 3, 4, 5)], ids=str)
def test_shapes(check, device, shape):
    check(torch.randn(shape).bfloat16().to(device))


VIEWS = {
    "offset": lambda x: x.view(-1)[1:],
    "rows": lambda x: x[1:],
    "transposed": lambda x: x.view(-1, 72).t(),
    "every other": lambda x: x[..., ::2],
    "heads swapped": lambda x: x.transpose(0, 1),
    "tokens cut": lambda x: x[:, :20],
    "channels cut": lambda x: x[:, :, 3:60],
    "column": lambda x: x[:, :, 5],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.many_cases
def test_views(check, device, view, dtype):
    base = (torch.randn(3, 29, 72) * 99).to(dtype).to(device)
    target, expected = torch.ones_like(base), torch.ones_like(base)
    bp.decompress(check(VIEWS[view](base)), out=VIEWS[view](target))
    VIEWS[view](expected).copy_(VIEWS[view](base))
    assert_same(target, expected)


def test_rows_longer_than_a_block(check, device):
    check(torch.randn(3, 5004).bfloat16().to(device)[:, :5000])


def test_views_that_repeat_memory(check, device):
    x = torch.randn(70).bfloat16().to(device)
    check(x.expand(31, 70))
    check(x[0].expand(300))
    check(x.unfold(0, 8, 3))


def test_lazy_views_and_parameters(check, device):
    x = torch.randn(99, dtype=torch.complex64).to(device)
    check(x.conj())
    check(x.conj().imag)
    assert not bp.decompress(check(torch.nn.Parameter(x.real.clone()))).requires_grad


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.many_cases
def test_blocks_of_all_modes_together(check, device, dtype):
    x = mixed(dtype).to(device)
    assert_same(bp.decompress(check(x)), x)


@st.composite
def strided_tensors(draw, most):
    dtype = draw(st.sampled_from(FLOATS))
    shape = draw(st.lists(st.integers(1, most), max_size=3))
    torch.manual_seed(draw(st.integers(0, 2**31)))
    base = VALUES[draw(st.sampled_from(list(VALUES)))](torch.Size(shape).numel(), dtype).view(shape)
    cuts = tuple(slice(draw(st.integers(0, 2)), None, draw(st.integers(1, 2))) for _ in shape)
    return base, cuts, draw(st.permutations(range(len(shape))))


@settings(max_examples=150)
@given(strided_tensors(70))
def test_any_tensor_with_numba(check, case):
    base, cuts, order = case
    check(base[cuts].permute(order))


@settings(max_examples=15)
@given(strided_tensors(30))
def test_any_tensor_with_triton(check, triton_device, case):
    base, cuts, order = case
    check(base.to(triton_device)[cuts].permute(order))


def test_ratios():
    x = torch.randn(1 << 20).bfloat16()
    assert bp.compress(x).ratio > 1.41
    for zeros in (torch.rand(len(x)) < 0.5, torch.arange(len(x)) % 4 < 2, torch.arange(len(x)) % 2000 < 1000):
        assert bp.compress(x.masked_fill(zeros, 0)).ratio > 1.39
    for mask in (-torch.inf, torch.nan, torch.finfo(x.dtype).min):
        assert bp.compress(x.masked_fill(torch.rand(len(x)) < 0.03, mask)).ratio > 1.38


def test_a_compressed_holds_only_its_bytes(device, level):
    compressed = bp.compress(mixed(torch.bfloat16).to(device), level)
    held = [part for part in compressed._parts if isinstance(part, torch.Tensor)]
    assert sum(part.untyped_storage().nbytes() for part in held) == compressed.nbytes
    assert compressed.to(device) is compressed
    assert repr(compressed).startswith("Compressed(shape=(12645,), dtype=torch.bfloat16")


def test_decompress_tells_autograd_that_out_changed():
    weight, out = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * out).sum()
    bp.decompress(bp.compress(torch.zeros(4)), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: bp.compress([1.0]), TypeError, "x must be a torch.Tensor, got list"),
        (lambda c: bp.compress(torch.ones(4), "best"), ValueError, "level must be 'fast'"),
        (lambda c: bp.compress(torch.ones(4, device="meta")), ValueError, "CPU or CUDA"),
        (lambda c: bp.compress(torch.ones(4).to_sparse()), TypeError, "dense"),
        (lambda c: bp.compress(torch.nested.nested_tensor([torch.ones(2)])), TypeError, "dense"),
        (
            lambda c: bp.compress(torch.quantize_per_tensor(torch.ones(4), 1, 0, torch.qint8)),
            TypeError,
            "int_repr",
        ),
        (lambda c: bp.decompress(c.to_bytes()), TypeError, "must be a Compressed, got bytes"),
        (lambda c: bp.decompress(c, out=torch.ones(4).half()), ValueError, "dtype torch.float32"),
        (lambda c: bp.decompress(c, out=torch.ones(2, 2)), ValueError, "shape"),
        (lambda c: bp.decompress(c, out=torch.ones(1).expand(4)), ValueError, "share memory"),
        (lambda c: bp.decompress(c, out=torch.ones(4, requires_grad=True)), ValueError, "requires grad"),
        (lambda c: c.to("meta"), ValueError, "CPU or CUDA"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(bp.compress(torch.ones(4)))


def test_a_tensor_whose_storage_was_freed_is_refused():
    x = torch.ones(1 << 20)[5:]
    x.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="holds no memory"):
        bp.compress(x)
