import random

import pytest
import torch

import bitpress as bp
from bitpress import kv
from tests.helpers import assert_same
from tests.kv import spec
from tests.kv.cases import (
    CONFIGURATIONS,
    Ops,
    Sequences,
    assert_entries,
    filled,
    int32,
    layer_weights,
    random_tokens,
)
from tests.kv.test_attention import assert_near
from tests.kv.test_pooling import arguments, drive, expected_rows

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


def capture(call):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call()
    return graph, out


@pytest.mark.parametrize(("ratio", "width"), CONFIGURATIONS)
def test_the_ops_on_long_and_on_many_sequences(ratio, width):
    rng = random.Random(ratio + width)
    drive(ratio, width, [[2001], [1030], *range(1, 9), -5, 130], CUDA, page=128)
    drive(
        ratio,
        width,
        [[rng.randrange(ratio + 6) for _ in range(300)] for _ in range(2)] + [1, 4],
        CUDA,
        page=16,
    )


@pytest.mark.parametrize(("ratio", "width"), CONFIGURATIONS)
@pytest.mark.parametrize(("slots", "most"), [(2, 2500), (300, 9)])
def test_the_compressor_on_any_schedule(slots, most, ratio, width):
    rng, most = random.Random(slots + ratio), most if ratio == 4 else most * 9
    run = Sequences(ratio, width, slots, 3 * most + 40, CUDA, draft_tokens=5)
    for turn in range(8):
        counts = {
            slot: rng.randrange(most) if turn % 3 == 0 else turn for slot in rng.sample(range(slots), slots)
        }
        run.add(counts)
        run.rollback({slot: rng.randint(0, min(count, 5)) for slot, count in counts.items()})
    run.verify()


def test_the_ops_in_a_graph_whose_rows_become_padding():
    call = arguments(CUDA, [4, 4, 4], tokens=4)
    del call["start_pos"], call["max_outputs"]
    graph, _ = capture(lambda: kv.compressor_paged_kv_compress(**call, next_n=4))
    call["kv_score"].normal_()
    call["kv_lens"][0], call["block_table_kv"][2] = 0, -1
    written = [call[name].zero_() for name in ("output", "paged_kv", "paged_score")]
    graph.replay()
    torch.testing.assert_close(call["output"][1:2].cpu(), expected_rows(call))
    assert not any(x[::2].any() for x in written)


@pytest.mark.parametrize("ratio", [4, 128])
def test_one_graph_decodes_and_rolls_back(ratio):
    run, tokens = Sequences(ratio, 512, 2, 400, CUDA, draft_tokens=3), random_tokens(12, ratio, 512).cuda()
    slots, rejected, table = int32([-1] * 3, CUDA), int32([0] * 3, CUDA), run.table[[1, 0, 0]]
    graph, _ = capture(
        lambda: (run.compressor(tokens, slots, table), run.compressor.rollback(slots, rejected))
    )
    slots.copy_(int32([1, -1, 0]))
    for _ in range(90):
        tokens.normal_()
        counts = rejected.random_(4).tolist()
        graph.replay()
        for slot, b in [(1, 0), (0, 2)]:
            run.seen[slot] = torch.cat([run.seen[slot], tokens[4 * b : 4 * b + 4 - counts[b]].cpu()])
    run.verify()


def test_a_fault_surfaces_in_a_later_call_and_only_in_its_own_compressor():
    run, other = (Sequences(4, 128, 1, 8, CUDA) for _ in range(2))
    torch.cuda._sleep(50_000_000)
    with pytest.raises(ValueError, match="rolled back"):  # noqa: PT012
        run.compressor.rollback(int32([0], CUDA), int32([1], CUDA))
        torch.cuda.synchronize()
        other.add({0: 4})
        run.compressor.free([0])
    other.verify()


def test_a_snapshot_moves_between_the_cpu_and_the_gpu():
    runs = []
    for device in (torch.device("cpu"), CUDA):
        torch.manual_seed(0)
        runs.append(Sequences(128, 128, 1, 130, device, draft_tokens=2))
    for source, target in (runs, runs[::-1]):
        source.add({0: 60})
        target.compressor.restore(0, source.compressor.snapshot(0))
        target.seen = list(source.seen)
    runs[0].add({0: 10})
    runs[0].verify()


def test_nothing_waits_for_the_device():
    run, (rows, table, _), (keys, key_table, _) = (
        Sequences(4, 128, 1, 64, CUDA),
        filled("flashmla", 512, 1, 8, CUDA),
        filled("mxfp4", 128, 1, 8, CUDA),
    )
    tokens, q, one, call = (
        random_tokens(4, 4, 128).cuda(),
        torch.randn(1, 4, 512, device=CUDA).bfloat16(),
        int32([1], CUDA),
        arguments(CUDA, [4]),
    )
    try:
        torch.cuda.set_sync_debug_mode("error")
        kv.compressor_prefill_reduction(**call)
        run.compressor(tokens, [0], run.table, [4])
        run.compressor.restore(0, run.compressor.snapshot(0))
        run.compressor.free([0])
        indices = bp.topk_indices(kv.index_scores(q[..., :128], q[..., 0], keys, key_table, one), 2, one)
        kv.sparse_attention(q, q[0, :, 0], one, rows, table, rows, table, indices=indices)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sorted(indices[0].tolist()) == [-1, 0]


@pytest.mark.parametrize("sequences", [1, 5, 70])
@pytest.mark.parametrize("format", ["fp8_scaled", "mxfp4"])
def test_a_decode_step_at_the_real_sizes_in_a_graph(format, sequences):
    (keys, key_table, key_values), (rows, table, values) = (
        filled(format, 128, 1, 3000, CUDA, 64),
        filled("flashmla", 512, 1, 3000, CUDA, 64),
    )
    index_q, q = (torch.randn(sequences, 64, width, device=CUDA).bfloat16() for width in (128, 512))
    weights, sinks, lengths = (
        torch.randn(sequences, 64, device=CUDA),
        torch.randn(64, device=CUDA),
        int32([0] * sequences, CUDA),
    )

    def step():
        scores = kv.index_scores(index_q, weights, keys, key_table, lengths)
        indices = bp.topk_indices(scores, 512, lengths)
        return (
            scores,
            indices,
            kv.sparse_attention(q, sinks, lengths, rows, table, rows, table, indices=indices),
        )

    graph, (scores, indices, out) = capture(step)
    lengths.random_(1, 2999)[0] = 2999
    graph.replay()
    for t, length in enumerate(lengths.tolist()):
        assert_near(
            scores[t, :length],
            spec.scores(index_q[t].cpu(), weights[t].cpu(), key_values[0, :length]),
            torch.float16,
        )
        seen = [*range(max(length - 127, 0), length + 1), *indices[t][indices[t] >= 0].tolist()]
        assert_near(out[t], spec.attention(q[t].cpu(), sinks.cpu(), values[0, seen]), torch.bfloat16)


def test_scores_for_each_head_are_never_in_memory():
    keys, table = kv.PagedCache.zeros(512, "fp8_scaled", 128, 64, CUDA), int32([range(512)], CUDA)
    q, weights, lengths = (
        torch.randn(64, 64, 128, device=CUDA).bfloat16(),
        torch.randn(64, 64, device=CUDA),
        int32([32768] * 64, CUDA),
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    scores = kv.index_scores(q, weights, keys, table, lengths)
    assert torch.cuda.max_memory_allocated() - before < 1.2 * scores.nbytes


@pytest.mark.xdist_group("huge")
def test_pages_past_2_to_the_32_bytes():
    pages, weights, tokens = (
        (1 << 32) // (64 * 2048) + 2,
        layer_weights(4, 512, 12),
        random_tokens(12, 4, 512),
    )
    cache, table = kv.PagedCache.zeros(pages, "fp32", 512, 64, CUDA), int32([[pages - 1]], CUDA)
    ops = Ops(weights, cache, table, 12, page=32, out=torch.float32)
    pool = torch.empty(pages, 32, 1024, device=CUDA)
    ops.pools, ops.tables = [pool, pool], [table, table - 1]
    ops.prefill(tokens[:7], [0], [7])
    ops.decode(tokens[7:], [7], [5])
    last, expected = kv.PagedCache(cache.data[-1:], "fp32", 512, 64), spec.entries(tokens, weights)
    assert_entries(last, int32([0]), expected)
    last.data.zero_()
    kv.Compressor(cache, *(x.cuda() for x in weights), max_sequences=1)(tokens.cuda(), [0], table)
    assert_entries(last, int32([0]), expected)
    q, sinks = torch.randn(1, 2, 512), torch.randn(2)
    out = kv.sparse_attention(q.cuda(), sinks.cuda(), int32([2], CUDA), cache, table)
    torch.testing.assert_close(
        out[0].cpu(), spec.attention(q[0], sinks, expected).float(), rtol=1e-4, atol=1e-4
    )
    del cache, last, ops, pool
    torch.cuda.empty_cache()


def test_more_than_65535_entries():
    run, tokens = Sequences(4, 128, 1, 280_000, CUDA), random_tokens(280_000, 4, 128)
    run.compressor(tokens.cuda(), [0], run.table)
    by_compressor = run.cache.read(run.table[0], 70_000)
    run.cache.data.zero_()
    Ops(run.weights, run.cache, run.table, 280_000, page=128, out=torch.float32).prefill(
        tokens, [0], [280_000]
    )
    torch.testing.assert_close(run.cache.read(run.table[0], 70_000), by_compressor)
    ape, gains, turns = run.weights
    last = spec.transform(spec.pool(*spec.state_rows(tokens[-8:], ape), 4)[1:], gains, turns[-4:-3])
    torch.testing.assert_close(by_compressor[-1:].cpu(), last.float())


def test_two_streams_at_once():
    runs, streams = (
        [Sequences(128, 512, 1, 6400, CUDA) for _ in range(2)],
        [torch.cuda.Stream() for _ in range(2)],
    )
    tokens = random_tokens(6400, 128, 512).cuda()
    runs[1].compressor = kv.Compressor(runs[1].cache, *(x.cuda() for x in runs[0].weights), max_sequences=1)
    torch.cuda.synchronize()
    for turn in range(20):
        for run, stream, chunk in zip(
            runs,
            streams,
            [tokens.chunk(20)[turn], tokens.tensor_split([*range(300, 6000, 300)])[turn]],
            strict=True,
        ):
            with torch.cuda.stream(stream):
                run.compressor(chunk, [0], run.table)
    torch.cuda.synchronize()
    assert_same(*(run.cache.read(run.table[0], 50) for run in runs))
