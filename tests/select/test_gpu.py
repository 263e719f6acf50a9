import random

import pytest
import torch

import bitpress as bp
from tests.helpers import assert_same
from tests.select.cases import SCORES, check_indices, check_topk, expected_indices

pytestmark = pytest.mark.gpu

SIZES = [
    (1, 131072, 50),
    (3, 1 << 20, 4096),
    (40, 100_003, 1024),
    (33, 16385, 2048),
    (300, 9001, 512),
    (500, 256, 8),
    (300, 1000, 200),
    (2, 4096, 4096),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "columns", "k"), SIZES)
def test_hard_scores_at_full_size(rows, columns, k, dtype):
    for make in SCORES.values():
        x = make((rows, columns)).to("cuda", dtype)
        check_topk(x, k, largest=dtype == torch.float32 or rows % 2 == 1)
        if dtype == torch.float32:
            check_indices(x, k, torch.randint(columns, (rows,), device="cuda"))


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes_give_the_values_of_torch(seed):
    rng = random.Random(seed)
    for _ in range(5):
        columns = int(2 ** rng.uniform(1, 19))
        x = torch.randn(int(2 ** rng.uniform(0, 24)) // columns + 1, columns, device="cuda").half()
        k = min(int(2 ** rng.uniform(0, 13)), columns)
        assert torch.equal(bp.topk(x, k, sorted=False).values.sort(descending=True).values, x.topk(k).values)


def test_above_the_largest_k_ties_still_go_to_the_lower_index():
    check_indices(torch.randint(9, (3, 50_000), device="cuda").float(), 5000)


@pytest.mark.parametrize(("rows", "columns", "k"), [(4, 262144, 1024), (2, 1 << 20, 64), (300, 9001, 512)])
def test_one_graph_serves_all_data_and_lengths(rows, columns, k):
    x, lengths = (
        torch.zeros(rows, columns, device="cuda"),
        torch.zeros(rows, dtype=torch.int64, device="cuda"),
    )
    bp.topk_indices(x, k, lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = bp.topk_indices(x, k, lengths)
    for make in SCORES.values():
        x.copy_(make((rows, columns)))
        lengths.copy_(columns ** torch.rand(rows))[0] = columns
        graph.replay()
        assert_same(out.sort().values, expected_indices(x, k, lengths))


def test_two_streams_at_once():
    xs, streams, results = (
        torch.randn(2, 4, 262144, device="cuda"),
        [torch.cuda.Stream() for _ in range(2)],
        [],
    )
    bp.topk_indices(xs[0], 1024)
    torch.cuda.synchronize()
    for turn in range(200):
        with torch.cuda.stream(streams[turn % 2]):
            if turn < 2:
                torch.cuda._sleep(20_000_000)  # so that both queues fill
            results.append(bp.topk_indices(xs[turn % 2], 1024))
    torch.cuda.synchronize()
    expected = torch.stack([expected_indices(x, 1024) for x in xs]).repeat(100, 1, 1)
    assert_same(torch.stack(results).sort().values, expected)


@pytest.mark.xdist_group("huge")
def test_more_than_2_31_scores():
    x = torch.zeros(32769, 65536, dtype=torch.bfloat16, device="cuda")
    x[-1].normal_()
    assert_same(bp.topk(x, 50).values[-1], x[-1].topk(50).values)
    del x
    torch.cuda.empty_cache()
