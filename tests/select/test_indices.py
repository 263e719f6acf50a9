import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bitpress as bp
from bitpress._core.backend import hardware
from bitpress.select import plan
from tests.helpers import FLOATS, assert_same
from tests.select.cases import INF, SCORES, check_indices, expected_indices


@pytest.mark.parametrize(("columns", "k"), [(100, 8), (700, 64), (4099, 40), (5, 40), (0, 3)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_nothing_past_a_length_is_picked(dtype, columns, k, device):
    lengths = torch.tensor([0, k - 1, columns // 2 + 1, columns + 9, -4], dtype=dtype)
    x = torch.randn(5, columns).masked_fill(torch.arange(columns) >= lengths[:, None], INF)
    check_indices(x.to(device), k, lengths.to(device))


@pytest.mark.parametrize("kind", ["normal", "constant", "ascending", "mostly NaN"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_split_rows_that_start_unaligned(dtype, kind, triton_device, split_early):
    x = SCORES[kind]((2, 70_001 // dtype.itemsize)).to(triton_device, dtype)[:, 1:]
    assert plan.choose(*x.shape, 50, dtype.itemsize, hardware(triton_device)).splits > 1
    check_indices(x, 50, torch.tensor([x.shape[1], 77], device=triton_device))


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("sampled", [INF, -INF])
def test_a_wrong_guess_falls_back_on_the_device(sampled, split, triton_device, request, fallbacks):
    """Every place that is sampled holds an outlier, so too few scores pass, or too many."""
    if split:
        request.getfixturevalue("split_early")
    columns, k = 16384, 100
    shape = plan.choose(1, columns, k, 4, hardware(triton_device))
    number, run = torch.arange(shape.samples * shape.lanes // shape.run), 4 * shape.run
    noise = (number * number + number) * 0x9E3779B1 % 2**32 / 2**32
    places = ((number + noise) * (columns // run) / len(number)).long()
    x = torch.randn(1, columns)
    x.view(-1, run)[places] = torch.rand(len(places), run) + (9 if sampled > 0 else -9)
    check_indices(x.to(triton_device), k)
    assert fallbacks is None or len(fallbacks) == 1


@pytest.mark.parametrize(("columns", "k"), [(8192, 512), (40_000, 50)])
def test_ordinary_scores_are_read_once(columns, k, triton_device, fallbacks):
    x = torch.randn(5, columns)
    x[0, ::4] += 3
    x[1, ::2], x[2], x[3] = -INF, 1, x[3].sort().values
    x[4, ::16] += 3
    check_indices(x.to(triton_device), k)
    assert not fallbacks


@pytest.mark.parametrize(("columns", "k"), [(100, 8), (700, 64)])
def test_a_page_table(columns, k, device):
    x, lengths = torch.randn(2, 2, columns), torch.tensor([[columns, 3], [0, 50]])
    table = torch.randperm(400).view(2, 2, 100).int()
    table[0, 0, :5] = -1
    plain = expected_indices(x.flatten(0, 1), k, lengths.flatten()).view(2, 2, k).long()
    pages = table.gather(2, plain.clamp(min=0) // 12)
    expected = torch.where((plain < 0) | (pages < 0), -1, pages * 12 + plain % 12).int().sort().values
    for given_as in (table.to(device)[..., :60], table.to(device).long().mT.contiguous().mT):
        got = bp.topk_indices(x.to(device), k, lengths.to(device), page_table=given_as, page_size=12)
        assert_same(got.sort().values, expected)


def test_shapes_and_strides(device):
    x = torch.randn(40, 3, device=device, requires_grad=True)
    check_indices(x.T, 5)
    assert bp.topk_indices(x, 0).shape == (40, 0)
    assert bp.topk_indices(x[:0], 2).shape == (0, 2)
    assert bp.topk_indices(x[:, 0], 1, torch.tensor(30, device=device)).tolist() == [x[:30, 0].argmax()]
    check_indices(torch.randn(2, 6000, device=device), 5000, torch.tensor([6000, 10], device=device))


@given(st.sampled_from(list(SCORES)), st.sampled_from(FLOATS), st.integers(1, 3000), st.integers(1, 400))
@settings(max_examples=300)
def test_any_scores_on_the_cpu(kind, dtype, columns, k):
    check_indices(SCORES[kind]((3, columns)).to(dtype), k, torch.randint(columns + 2, (3,)))


def test_rows_that_threads_share():
    check_indices(torch.randn(7, 100_003).half(), 333, torch.randint(100_003, (7,)))


def test_plain_pytorch_gives_the_same_pages(triton_device, monkeypatch):
    x, lengths, table = (
        torch.randn(3, 700).round(),
        torch.tensor([700, 9, 333]),
        torch.randint(-1, 50, (3, 60)),
    )
    monkeypatch.setattr(plan, "choose", lambda *_: None)
    x, lengths, table = (part.to(triton_device) for part in (x, lengths, table))
    plain = expected_indices(x, 64, lengths).long()
    pages = table.cpu().gather(1, plain.clamp(min=0) // 12)
    expected = torch.where((plain < 0) | (pages < 0), -1, pages * 12 + plain % 12).int().sort().values
    assert_same(bp.topk_indices(x, 64, lengths, page_table=table, page_size=12).sort().values, expected)


def test_torch_compile(device):
    torch.compiler.reset()
    compiled = torch.compile(
        bp.topk_indices, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for columns, k in [(50, 4), (60, 5)]:
        x, lengths = torch.randn(2, columns, device=device), torch.tensor([2, 40], device=device)
        table = torch.arange(8, device=device).repeat(2, 1)
        assert_same(
            compiled(x, k, lengths, page_table=table, page_size=8).sort().values,
            expected_indices(x, k, lengths),
        )


X, LENGTHS, TABLE = torch.ones(2, 9), torch.tensor([1, 2]), torch.zeros(2, 2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bp.topk_indices(X.double(), 1), "scores must be torch.bfloat16"),
        (lambda: bp.topk_indices(X, -1), "k must not be negative"),
        (lambda: bp.topk_indices(X[0, 0], 1), "must be rows"),
        (lambda: bp.topk_indices(X, 1, [1, 2]), "lengths must be a torch.Tensor"),
        (lambda: bp.topk_indices(X, 1, LENGTHS.float()), "lengths must be torch.int32"),
        (lambda: bp.topk_indices(X, 1, LENGTHS[:1]), r"shape \(2,\)"),
        (lambda: bp.topk_indices(X, 1, page_table=TABLE), "given together"),
        (lambda: bp.topk_indices(X, 1, page_table=TABLE, page_size=4), "for all columns"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
