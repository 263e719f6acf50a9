import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import bitpress as bp
from bitpress._core import launch
from tests.conftest import HAS_GPU
from tests.helpers import assert_same, buffer_for

COUNT = 7  # pages
# The shape in memory, the order in which the engine sees it, page_dim and page_size.
LAYOUTS = {
    "vllm-flash-attention": ((2, COUNT, 16, 2, 128), (0, 1, 2, 3, 4), 1, 1),
    "vllm-flashinfer": ((COUNT, 2, 4, 2, 64), (0, 1, 2, 3, 4), 0, 1),
    "vllm-heads-first": ((COUNT, 2, 3, 4, 40), (0, 1, 3, 2, 4), 0, 1),
    "vllm-mla": ((COUNT, 4, 576), (0, 1, 2), 0, 1),
    "sglang": ((COUNT * 4 + 1, 3, 64), (0, 1, 2), 0, 4),
    "odd": ((COUNT, 5, 67), (0, 1, 2), -3, 1),
}


def make_layers(name, dtype, device, count=2):
    shape, order, *_ = LAYOUTS[name]
    return [torch.randn(shape).to(dtype).to(device).permute(order) for _ in range(count)]


def gathered(layers, table, dim, size):
    """By plain slicing."""
    dim %= layers[0].dim()
    pages = [[x.narrow(dim, p * size, size) for p in table] for x in layers]
    return torch.stack([(torch.cat if size == 1 else torch.stack)(some, dim) for some in pages])


def check_round_trip(layers, others, dim, size, source, target, level):
    before, expected = [x.clone() for x in layers], [x.clone() for x in others]
    compressed = bp.compress(bp.PagedPool(layers, dim, size)[source], level)
    assert compressed.to_bytes() == bp.compress(gathered(before, source, dim, size).cpu(), level).to_bytes()
    bp.decompress(compressed, out=bp.PagedPool(others, dim, size)[torch.tensor(target, dtype=torch.int32)])
    for x, y, got, wanted in zip(layers, before, others, expected, strict=True):
        for p, q in zip(source, target, strict=True):
            wanted.narrow(dim, q * size, size).copy_(y.narrow(dim, p * size, size))
        assert_same(x, y)
        assert_same(got, wanted)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "level"),
    [
        (torch.bfloat16, "fast"),
        (torch.float16, "fast"),
        (torch.float8_e4m3fn, "dense"),
        (torch.bfloat16, "dense"),
    ],
    ids=str,
)
def test_pages_go_from_pool_to_pool(name, dtype, level, backend, device):
    if (backend == "triton" and not HAS_GPU and dtype is not torch.bfloat16) or (
        backend == "triton" and not HAS_GPU and level == "dense" and name != "sglang"
    ):
        pytest.skip("runs on a GPU only")
    layers, others = (make_layers(name, dtype, device) for _ in range(2))
    check_round_trip(layers, others, *LAYOUTS[name][2:], [6, 0, 6], [2, 5, 1], level)


@given(st.data(), st.lists(st.integers(2, 9), min_size=2, max_size=4), st.sampled_from(["fast", "dense"]))
@settings(max_examples=40)
def test_any_layout(data, shape, level):
    order = data.draw(st.permutations(range(len(shape))))
    dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float32, torch.float64, torch.uint8]))
    layers, others = ([(torch.randn(shape) * 9).to(dtype).permute(order) for _ in range(3)] for _ in range(2))
    dim, size = data.draw(st.integers(0, len(shape) - 2)), data.draw(st.integers(1, 2))
    target = data.draw(st.permutations(range(layers[0].shape[dim] // size)))
    check_round_trip(layers, others, dim, size, sorted(target), target, level)


def test_the_serving_path_takes_one_launch_and_no_copy(triton_device, monkeypatch):
    layers = make_layers("vllm-flash-attention", torch.bfloat16, triton_device)
    pool, expected = bp.PagedPool(layers, 1), gathered(layers, [3], 1, 1)
    source, target, buffer, version = pool[[3]], pool[[5]], buffer_for(expected), layers[1]._version
    launches, real = [], launch.launch
    monkeypatch.setattr(launch, "launch", lambda *given: (launches.append(given), real(*given)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        bp.compress_into(source, buffer)
        bp.decompress_into(buffer, target)
    assert len(launches) == 2
    assert not [event.name for event in profile.events() if "empty" in event.name or "copy" in event.name]
    assert_same(gathered(layers, [5], 1, 1), expected)
    assert layers[1]._version > version


@pytest.mark.gpu
def test_a_large_pool_in_a_graph():
    pool = torch.empty(2, 70_000, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    source, target = torch.randperm(70_000)[:1000].split(500)
    pages = [bp.PagedPool(pool, 1)[table] for table in (source, target.cuda())]
    buffer, graph = buffer_for(pool[:, :500]), torch.cuda.CUDAGraph()
    for context in (torch.no_grad(), torch.cuda.graph(graph)):
        with context:
            bp.compress_into(pages[0], buffer)
            bp.decompress_into(buffer, pages[1])
    pool[:, source] = expected = torch.randn_like(pool[:, :500])
    graph.replay()
    assert_same(pool[:, target], expected)


def test_pages_follow_a_copy_of_their_pool_and_notice_a_move():
    x = torch.zeros(3, 64)
    pages, ones = bp.PagedPool(x)[[1]], torch.ones(1, 64)
    twin = bp.decompress(bp.compress(ones), copy.deepcopy(pages))
    assert_same(bp.decompress(bp.compress(twin)), ones)
    assert not x.any()
    x.share_memory_()
    with pytest.raises(ValueError, match="has moved"):
        bp.compress(pages)


def test_an_empty_table_and_a_single_tensor(level):
    x = torch.randn(3, 5, 8)
    assert_same(bp.decompress(bp.compress(bp.PagedPool(x, 1)[[4, 1]], level)), x[:, [4, 1]])
    assert bp.decompress(bp.compress(bp.PagedPool([x, x])[[]], level)).shape == (2, 0, 5, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: bp.PagedPool([]), "at least one"),
        (lambda x: bp.PagedPool([x, None]), r"layers\[1\] must be a torch.Tensor"),
        (lambda x: bp.PagedPool([x, x.half()]), "a pool for each kind"),
        (lambda x: bp.PagedPool(x, 2), "page_dim is 2"),
        (lambda x: bp.PagedPool(x, 1), "two values or more"),
        (lambda x: bp.PagedPool(x, 0, 0), "page_size must be positive"),
        (lambda x: bp.PagedPool(x.expand(2, 4, 4096)), "share memory"),
        (lambda x: bp.PagedPool(x)[[0, 4]], "names page 4, but the pool has pages 0 to 3"),
        (lambda x: bp.PagedPool(x)[torch.tensor([-1])], "names page -1"),
        (lambda x: bp.PagedPool(x)[[[0]]], "flat list of integers"),
        (lambda x: bp.PagedPool(x)[[True]], "flat list of integers"),
        (lambda x: bp.decompress(bp.compress(x[:2]), bp.PagedPool(x)[[1, 1]]), "a page twice"),
        (lambda x: bp.decompress(bp.compress(x[:2]), bp.PagedPool(x)[[1]]), "out must have shape"),
        (
            lambda x: bp.compress_into(bp.PagedPool(x)[[1]], x.view(-1).view(torch.uint8)),
            "overlaps one of the pages",
        ),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(torch.ones(4, 4096))
