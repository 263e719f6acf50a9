import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bitpress as bp
from bitpress._core import backend
from bitpress.lossless.rows import decompress_rows
from bitpress.matmul import fused, ops, plan, weights
from tests.conftest import HAS_GPU
from tests.helpers import FLOATS, assert_same
from tests.lossless.cases import VALUES
from tests.matmul.cases import FORMATS, SHAPES, assert_product, shrink, small_and_dense
from tests.quant.cases import KINDS

HALVES = FLOATS[:2]


@pytest.fixture(autouse=True)
def fuse_whenever_possible(monkeypatch):
    monkeypatch.setattr(plan, "expanding_time", lambda _: float("inf"))
    fused._prepare.cache_clear()
    yield
    fused._prepare.cache_clear()


def inputs(count, shape, dtype, device):
    return (torch.randn(size, device=device).to(dtype) / 64 for size in [(count, shape[1]), shape[0]])


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_quantized_weight(kind, device):
    number = list(KINDS).index(kind)
    for shape, count, dtype in [((21, 640), 3, HALVES[number % 2]), ((5, 101), 11, HALVES[~number % 2])]:
        weight, dense = small_and_dense(kind, shape, dtype, device)
        x, bias = inputs(count, shape, dtype, device)
        assert_product(bp.linear(x, weight, bias), x, dense, bias)


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(str(int(n)) for n in shape))
def test_each_shape_of_program(shape, triton_device, monkeypatch):
    monkeypatch.setattr(plan, "choose_shape", lambda *_: shape)
    kinds = ["nvfp4", "flashinfer", "int8", "int4", "mxfp4"]
    steps = max(shape.stages + 2, 3) if HAS_GPU else 1
    for kind in kinds if HAS_GPU else [kinds[SHAPES.index(shape) % 5]]:
        # Scales are staged where those of a row are whole words.
        rest = 256 if shape.stages and kind != "flashinfer" else 96
        size = (shape.height + 3, (128 if kind != "int8" else 64) * shape.parts * steps + rest)
        weight, dense = small_and_dense(kind, size, torch.float16, triton_device)
        x, bias = inputs(shape.x_rows + (3 if HAS_GPU else -3), size, torch.float16, triton_device)
        assert_product(bp.linear(x, weight, bias), x, dense, bias)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_unit_vectors_read_the_weights_back(format, dtype, device):
    w = torch.randn(64 if format == "lossless" else 17, 128, device=device).to(dtype)
    weight, x = shrink(w, format), torch.eye(128, dtype=dtype, device=device)
    dense = w if format == "lossless" else weight.dequantize(dtype)
    for first in range(0, 128, 16) if HAS_GPU else [48]:
        got, expected = bp.linear(x[first : first + 16], weight), dense.T[first : first + 16]
        torch.testing.assert_close(
            got, expected, atol=0, rtol=torch.finfo(dtype).eps if format == "nvfp4" else 0
        )


@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [
        ((16, 4096), 3, HALVES[0]),
        ((19, 8192), 13, HALVES[0]),
        ((30, 1536), 11, HALVES[1]),
        ((9, 2048), 18, HALVES[0]),
        ((70, 96), 2, HALVES[0]),
        ((50, 101), 2, HALVES[0]),
    ],
    ids=str,
)
def test_lossless_weights_with_blocks_in_every_mode(shape, count, dtype, device):
    w = torch.randn(shape)
    w[1:3] *= 2.0 ** torch.randint(-12, 3, (2, shape[1]))
    w[7:10] = w[7:10].relu()
    w = w.to(device, dtype)
    x, bias = inputs(count, shape, dtype, device)
    assert_product(bp.linear(x, bp.compress(w), bias), x, w, bias)


@pytest.mark.parametrize("room", [99 << 10, 163 << 10, 227 << 10])
def test_every_plan_fits_the_shared_memory(room):
    machine = backend.Hardware(132, room, 86)
    for rows, count in itertools.product([1024, 4096, 8192, 28672], [1, 8, 16, 32]):
        layout = bp.quant.quantize(torch.ones(1, 8192), "nvfp4")._layout._replace(shape=(rows, 8192))
        launches = [
            plan.for_quantized(layout, 4, torch.bfloat16, count, machine),
            plan.for_lossless(
                "fast", torch.bfloat16, torch.Size((rows, 8192)), torch.bfloat16, count, machine
            ),
        ]
        assert max(launch.room for launch in launches) < room


def test_a_weight_that_is_not_finite_spoils_its_own_row_alone(device):
    w, x = torch.randn(16, 512, device=device).bfloat16(), torch.ones(2, 512, device=device).bfloat16()
    w[3, 511], w[9, 0] = float("inf"), float("nan")
    got = bp.linear(x, bp.compress(w))
    assert got[:, 3].isposinf().all()
    assert got[:, 9].isnan().all()
    assert got.isfinite().sum() == 28


@given(
    kind=st.sampled_from(["lossless"] * 4 + list(KINDS)),
    shape=st.tuples(st.integers(1, 90), st.integers(1, 2500) | st.sampled_from([8, 96, 4104, 8192 + 256])),
    count=st.sampled_from([1, 2, 7, 40]),
    dtype=st.sampled_from(FLOATS),
)
@settings(max_examples=60)
def test_any_shape_on_the_cpu(kind, shape, count, dtype):
    weight, dense = small_and_dense(kind, shape, dtype, "cpu")
    x, bias = inputs(count, shape, dtype, "cpu")
    assert_product(bp.linear(x, weight, bias), x, dense, bias)


@pytest.mark.parametrize("kind", ["lossless", "int4"])
def test_inputs_of_any_layout_are_left_as_they_were(kind, device):
    weight, dense = small_and_dense(kind, (32, 128), torch.float16, device)
    memory = torch.randn(2000, device=device).half() / 8
    before, bias = memory.clone(), memory[:64:2]
    for x in [memory[1:129], memory[:768].view(128, 2, 3).permute(2, 1, 0), memory[:128].expand(2, 128)]:
        assert_product(bp.linear(x, weight, bias), x, dense, bias)
    assert_same(memory, before)


@pytest.mark.parametrize("format", ["lossless", "mxfp4"])
@pytest.mark.parametrize(("count", "shape"), [(0, (8, 32)), (2, (0, 32)), (2, (8, 0))])
def test_empty_products(format, count, shape, device):
    w = torch.ones(shape, device=device).bfloat16()
    x, bias = inputs(count, shape, w.dtype, device)
    assert_same(bp.linear(x, shrink(w, format), bias), torch.nn.functional.linear(x, w, bias))


def test_the_dense_level(device):
    w, x = torch.randn(8, 64, device=device).half(), torch.randn(3, 64, device=device).half()
    assert_product(bp.linear(x, bp.compress(w.cpu(), "dense").to(device)), x, w)


@pytest.mark.parametrize("kind", ["lossless", "nvfp4", "int4-indexed"])
@pytest.mark.parametrize("lead", [(), (2, 3)])
def test_gradients(kind, lead):
    weight, dense = small_and_dense(kind, (24, 64), torch.float32, "cpu")
    given = torch.randn(*lead, 64, requires_grad=True), torch.randn(24, requires_grad=True)
    grad = torch.randn(*lead, 24)
    got = torch.autograd.grad(bp.linear(given[0], weight, given[1]), given, grad)
    expected = torch.autograd.grad(torch.nn.functional.linear(given[0], dense, given[1]), given, grad)
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("format", ["lossless", "nvfp4", "mxfp4"])
def test_torch_compile(format):
    torch.compiler.reset()
    device = "cuda" if HAS_GPU else "cpu"
    compiled = torch.compile(
        lambda x, w: bp.linear(x, w) * 2, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager"
    )
    for rows, count, learns in [(64, 1, False), (96, 5, False), (128, 300, True)]:
        weight = shrink(torch.randn(rows, 64, device=device).bfloat16(), format)
        x = torch.randn(count, 64, device=device).bfloat16().requires_grad_(learns)
        got, expected = compiled(x, weight), bp.linear(x, weight) * 2
        assert_same(got, expected)
    assert_same(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, expected)))


@pytest.mark.parametrize("format", ["lossless", "nvfp4"])
def test_the_operators_are_well_formed(format):
    flat, x = weights.flatten(shrink(torch.randn(64, 96), format)), torch.randn(2, 96, requires_grad=True)
    torch.library.opcheck(ops.linear_op, (x, None, *flat))
    torch.library.opcheck(ops.expand_op, (*flat, torch.float32))
    torch.library.opcheck(ops.rows_op, (torch.tensor([3]), *flat, torch.float32))


def test_forward_mode_is_refused():
    x = torch.randn(3, 64)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        bp.linear(torch.autograd.forward_ad.make_dual(x, x), bp.compress(x))


def test_autocast():
    w, x = torch.randn(8, 64), torch.randn(3, 64)
    with torch.autocast("cpu"):
        assert_same(bp.linear(x, bp.compress(w), w[:, 0]), torch.nn.functional.linear(x, w, w[:, 0]))


@pytest.mark.parametrize("shape", [(9, 4096), (300, 96), (201, 103), (7, 5003), (241, 17)], ids=str)
@pytest.mark.parametrize("dtype", FLOATS[::2], ids=str)
def test_rows_of_a_compressed_matrix(shape, dtype, device):
    w = VALUES["specials"](shape[0] * shape[1], dtype).view(shape).to(device)
    for rows in [[shape[0] - 1], [4096 // shape[1], 0], []]:
        index = torch.tensor(rows, dtype=torch.int32, device=device)
        assert_same(decompress_rows(bp.compress(w), index), w[index])


@pytest.mark.parametrize("kind", ["lossless", *KINDS])
def test_rows_of_every_kind_of_weight(kind):
    weight, dense = small_and_dense(kind, (400, 200), torch.float32, "cpu")
    index = torch.tensor([399, 0, 7, 7])
    assert_same(weights.take_rows(weight, index, torch.float32), dense[index])
    for wrong in (400, -1):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            weights.take_rows(weight, torch.tensor([wrong]), torch.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, q: bp.linear(x, x), "weight must be a QuantizedTensor or a Compressed"),
        (lambda x, q: bp.linear([1], q), "x must be a torch.Tensor"),
        (lambda x, q: bp.linear(x, q, 1.0), "bias must be a torch.Tensor"),
        (lambda x, q: bp.linear(x.double(), q), "x must be torch.bfloat16"),
        (lambda x, q: bp.linear(x[:, 1:], q), r"x must have shape \(..., 32\)"),
        (lambda x, q: bp.linear(x[0, 0], q), r"x must have shape"),
        (lambda x, q: bp.linear(x.to("meta"), q), "CPU or CUDA"),
        (lambda x, q: bp.linear(x, q, x[0]), r"bias must be torch.float32 of shape \(4,\)"),
        (lambda x, q: bp.linear(x, q, x[0, :4].half()), "bias must be torch.float32"),
        (lambda x, q: bp.linear(x.half(), bp.compress(x)), "the weight's dtype"),
        (lambda x, q: bp.linear(x, bp.compress(x[None])), r"shape \(rows, columns\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(2, 32), bp.quant.quantize(torch.ones(4, 32), "int8"))
