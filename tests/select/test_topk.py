import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import bitpress as bp
from tests.helpers import FLOATS, assert_same
from tests.select.cases import INF, NAN, SCORES, check_topk

# Columns and k for a warp a row, for a whole row among the candidates, and for a guessed threshold.
PATHS = {"short": (200, 8), "whole": (600, 100), "guessed": (5000, 20)}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("kind", SCORES)
def test_hard_scores(kind, path, triton_device):
    (columns, k), turn = PATHS[path], list(SCORES).index(kind)
    x = SCORES[kind]((1, columns)).to(triton_device)
    check_topk(x, k, largest=bool(turn % 2), sorted=path == "short")
    check_topk(x.to(FLOATS[turn % 3]), k, largest=not turn % 2, sorted=path == "short")


@pytest.mark.parametrize(("columns", "k"), [(70, 40), (33, 33), (32, 32), (1024, 32), (1, 1), (3000, 1)])
def test_sorted_results_at_the_edges(columns, k, triton_device):
    check_topk(torch.randn(2, columns, device=triton_device).round(decimals=1), k)


def test_nan_of_either_sign_ranks_highest(triton_device):
    x = torch.cat([torch.tensor([NAN, -NAN]).repeat(250), torch.randn(100)])[torch.randperm(600)].to(
        triton_device
    )
    check_topk(x, 512, sorted=False)
    assert bp.topk(x, 512, sorted=False).values.isnan().sum() == 500


def test_equal_and_infinite_scores_fill_every_slot(triton_device):
    check_topk(torch.ones(8192, device=triton_device), 512, sorted=False)
    check_topk(
        torch.randn(8192).index_fill(0, torch.randperm(8192)[:3000], INF).to(triton_device),
        2048,
        sorted=False,
    )


@given(st.data(), st.sampled_from(FLOATS), st.booleans(), st.booleans())
@settings(max_examples=25)
def test_any_dim_and_strides_agree_with_torch(triton_device, data, dtype, largest, sorted):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    x = torch.randn([2 * size + 1 for size in shape], device=triton_device).to(dtype)
    x = x[tuple(slice(1, None, data.draw(st.integers(2, 3)) if size > 3 else 1) for size in shape)]
    x = x.permute(data.draw(st.permutations(range(len(shape)))))
    x = x.expand(2, *x.shape) if x.numel() < 30 and data.draw(st.booleans()) else x
    dim = data.draw(st.integers(-x.dim(), x.dim() - 1))
    k = data.draw(st.integers(1, x.shape[dim]))
    check_topk(x, k, dim, largest, sorted)
    assert_same(bp.topk(x, k, dim, largest).values, torch.topk(x, k, dim, largest).values)


def test_the_return_type_and_what_goes_to_torch(triton_device):
    x = torch.randn(3, 9, device=triton_device)
    for y, k in [
        (x, 2),
        (x, 0),
        (x[:0], 2),
        (x[0, 0], 1),
        (x.double(), 2),
        ((x * 99).int(), 9),
        (x, torch.tensor(2)),
    ]:
        got, expected = bp.topk(y, k), torch.topk(y, k)
        assert type(got) is type(expected)
        assert_same(got.values, expected.values)
    assert_same(bp.topk(x, k=2, dim=0).values, x.topk(2, 0).values)
    out = (x.new_empty(0), x.new_empty(0, dtype=torch.int64))
    assert bp.topk(x, 2, out=out).values is out[0]
    assert_same(torch.vmap(lambda row: bp.topk(row, 2).values)(x), x.topk(2).values)


@pytest.mark.parametrize(
    "arguments", [(10,), (-1,), (2, 2), (2, -3), (2.0,), (True,), (2, None), (2, 0, 1)], ids=str
)
def test_errors_are_those_of_torch(arguments, triton_device):
    x = torch.randn(3, 9, device=triton_device)
    with pytest.raises((RuntimeError, IndexError, TypeError)) as expected:
        torch.topk(x, *arguments)
    with pytest.raises(expected.type) as got:
        bp.topk(x, *arguments)
    assert str(got.value) == str(expected.value)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_gradient_is_that_of_torch(compiled, triton_device):
    torch.compiler.reset()
    compiler = "inductor" if triton_device.type == "cuda" else "aot_eager"

    def loss(select, x, k):
        result = select(x * 2, k, 0)
        return (result.values * result.indices).sum()

    ours = torch.compile(loss, fullgraph=True, backend=compiler) if compiled else loss
    for rows, k in [(7, 3), (9, 4)]:
        x = torch.randn(rows, 3, device=triton_device, requires_grad=True)
        got, expected = ours(bp.topk, x, k), loss(torch.topk, x, k)
        torch.testing.assert_close(got, expected)
        assert_same(torch.autograd.grad(got, x)[0], torch.autograd.grad(expected, x)[0])


def test_forward_mode(triton_device):
    x, tangent = torch.randn(2, 2, 9, device=triton_device)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, tangent)
        got, expected = (
            torch.autograd.forward_ad.unpack_dual(f(dual, 3).values).tangent for f in (bp.topk, torch.topk)
        )
    assert_same(got, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("last", "largest"), [(NAN, True), (INF, True), (-INF, False), (NAN, False)])
def test_a_special_last_score_lets_nothing_past_the_row_in(last, largest, dtype, triton_device):
    x = torch.randn(2, 8000)
    x[0, -1], x[1] = last, x[1] + (100 if largest else -100)
    check_topk(x.to(triton_device, dtype)[:1], 5, largest=largest)


def test_the_input_may_change_before_the_backward_pass(triton_device):
    a, gradients = torch.randn(3, 9, device=triton_device, requires_grad=True), []
    for select in (bp.topk, torch.topk):
        values, indices = select(y := a * 2, 2)
        y.scatter_(1, indices, 0)
        (first,) = torch.autograd.grad(values.mul_(3).square().sum(), a, create_graph=True)
        gradients.append(torch.stack([first, torch.autograd.grad(first.sum(), a)[0]]))
    assert_same(*gradients)


def test_tracers_see_the_selection(triton_device):
    x, y = torch.randn(2, 3, 9, device=triton_device)
    assert_same(make_fx(lambda t: bp.topk(t, 2).values)(x)(y), y.topk(2).values)
    if hasattr(torch.jit, "trace"):  # torch 2.16 has none
        assert_same(torch.jit.trace(lambda t: bp.topk(t, 2).values, x)(y), y.topk(2).values)
    assert_same(make_fx(lambda t: bp.topk_indices(t, 1))(x)(y), y.argmax(1, keepdim=True).int())
