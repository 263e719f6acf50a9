"""The indexer's scores and sparse attention."""

import pytest
import torch

import bitpress as bp
from bitpress import kv
from tests.helpers import FLOATS
from tests.kv import spec
from tests.kv.cases import FORMATS, filled, int32, paged

BF16, FP16, FP32 = FLOATS
ERRORS = {BF16: 6e-3, FP16: 1e-3, FP32: 1e-5}


def assert_near(got, expected, dtype):
    assert (got.cpu().double() - expected).norm() <= ERRORS[dtype] * expected.norm()


@pytest.mark.parametrize(
    ("format", "dtype", "heads", "page_rows"),
    [
        ("fp8_scaled", BF16, 64, 64),
        ("fp8_scaled", FP16, 5, 3),
        ("fp8_scaled", FP32, 64, 2),
        ("mxfp4", BF16, 64, 32),
        ("mxfp4", FP16, 128, 1),
        ("fp8", BF16, 32, 8),
        ("bf16", BF16, 16, 5),
        ("fp32", FP32, 4, 8),
    ],
    ids=str,
)
def test_scores(format, dtype, heads, page_rows, device):
    keys, table, values = filled(format, 128, 2, 150, device, page_rows)
    q, weights, lengths = (
        torch.randn(4, heads, 128).to(dtype),
        torch.randn(4, heads).to(dtype),
        [150, 1, 0, 129],
    )
    got = kv.index_scores(q.to(device), weights.to(device), keys, table, int32(lengths, device))
    assert (got.dtype, got.shape) == (FP32, (4, table.shape[1] * page_rows))
    for t in (0, 3):
        assert_near(got[t, : lengths[t]], spec.scores(q[t], weights[t], values[t // 2, : lengths[t]]), dtype)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_queries_of_any_size_lose_nothing_to_fp8_keys(size, device):
    keys, table, values = filled("fp8_scaled", 128, 1, 40, device)
    q, weights = (torch.randn(1, 16, 128) * size).bfloat16(), torch.randn(1, 16)
    got = kv.index_scores(q.to(device), weights.to(device), keys, table, int32([40], device), columns=40)
    assert_near(got[0], spec.scores(q[0], weights[0], values[0]), FP16)


def test_scores_of_named_sequences_and_missing_pages(device):
    keys, table, values = filled("fp8_scaled", 128, 2, 12, device)
    table[1, 1], q, weights = -1, torch.randn(3, 16, 128), torch.randn(3, 16)
    lengths, sequences = int32([99, 5, 5], device), int32([1, -1, 2], device)
    got = kv.index_scores(
        q.to(device), weights.to(device), keys, table, lengths, sequences=sequences, columns=10, scale=1
    )
    expected = spec.scores(q[0], weights[0], values[1, :10]).float() * (16 * 128) ** 0.5
    torch.testing.assert_close(
        got[0].cpu(), expected.index_fill(0, torch.arange(4, 8), -torch.inf), rtol=1e-4, atol=1e-3
    )
    assert (got[1:, :5] == -torch.inf).all()


def test_the_indexer_picks_the_best_key_of_a_prefix(backend, device):
    """128 new tokens after 4,096, of which the interpreter takes two."""
    keys, table, _ = filled("fp8_scaled", 128, 1, 1056, "cpu", 64)
    best = torch.randn(128) * 4
    for place, part in zip(
        spec.entry_bytes(keys.data, keys, table[0], 1000), spec.encode(best, "fp8_scaled"), strict=True
    ):
        place.copy_(part)
    positions = torch.arange(4096, 4224, 127 if backend == "triton" and device.type == "cpu" else 1)
    q, lengths = (
        best.expand(len(positions), 16, 128).to(device, BF16),
        ((positions + 1) // 4).int().to(device),
    )
    keys = kv.PagedCache(keys.data.to(device), "fp8_scaled", 128, 64)
    scores = kv.index_scores(q, torch.ones_like(q[..., 0]), keys, table.to(device), lengths)
    assert (bp.topk_indices(scores, 1, lengths) == 1000).all()


@pytest.mark.parametrize(
    ("near", "far", "dtype", "heads", "page_rows"),
    [
        *((format, format, BF16, 16, 4) for format in FORMATS),
        ("bf16", "flashmla", BF16, 64, 2),
        ("flashmla", "mxfp4", FP16, 5, 1),
        ("fp32", "fp8", FP32, 3, 3),
    ],
    ids=str,
)
@pytest.mark.parametrize("chosen", [True, False])
def test_attention(chosen, near, far, dtype, heads, page_rows, device):
    (window, window_table, rows), (entries, table, pooled) = (
        filled(f, 512, 2, 60, device, page_rows) for f in (near, far)
    )
    tokens = 2 if device.type == "cpu" else 16 if chosen else 200
    positions, lengths = torch.tensor([2, 59]).repeat(tokens // 2), torch.tensor([0, 37]).repeat(tokens // 2)
    q, sinks, indices = (
        torch.randn(tokens, heads, 512).to(dtype),
        torch.randn(heads) * 3,
        torch.randint(-1, 60, (tokens, 19)),
    )
    choice = {"indices": indices.int().to(device)} if chosen else {"lengths": lengths.int().to(device)}
    tensors = (x.to(device) for x in (q, sinks, positions.int()))
    got = kv.sparse_attention(*tensors, window, window_table, entries, table, window_size=20, **choice)
    assert (got.dtype, got.shape) == (dtype, q.shape)
    for t, p in enumerate(positions.tolist()):
        b, picks = t // (tokens // 2), indices[t][indices[t] >= 0] if chosen else torch.arange(lengths[t])
        assert_near(
            got[t],
            spec.attention(q[t], sinks, torch.cat([rows[b, max(p - 19, 0) : p + 1], pooled[b, picks]])),
            dtype,
        )


def test_a_window_alone_with_padding_and_freed_pages(device):
    window, table, rows = filled("fp32", 512, 2, 12, device)
    table[1, 0], q, sinks = -1, torch.randn(9, 2, 512), torch.tensor([-torch.inf, 1])
    positions, sequences = int32([9, -1, 5, 2, *[-7] * 5], device), int32([1, 0, -1, 1, *[0] * 5], device)
    got = kv.sparse_attention(q.to(device), sinks.to(device), positions, window, table, sequences=sequences)
    assert_near(got[0], spec.attention(q[0], sinks, rows[1, 4:10]), FP32)
    assert not got[1:].any()


def test_indices_past_the_length_or_the_table_are_left_out(device):
    (window, table, rows), q, sinks = (
        filled("fp32", 512, 1, 12, device),
        torch.randn(1, 2, 512),
        torch.randn(2),
    )
    choice = {"indices": int32([[3, 9, 1 << 30, -5]], device), "lengths": int32([9], device)}
    got = kv.sparse_attention(
        q.to(device), sinks.to(device), int32([0], device), window, table, window, table, **choice
    )
    assert_near(got[0], spec.attention(q[0], sinks, rows[0, [0, 3]]), FP32)


def test_torch_compile(device):
    (keys, table, _), (rows, row_table, _) = (
        filled("fp8_scaled", 128, 1, 20, device),
        filled("flashmla", 512, 1, 20, device),
    )

    def step(q, weights, positions):
        lengths = (positions + 1) // 4
        indices = bp.topk_indices(kv.index_scores(q[..., :128], weights, keys, table, lengths), 2, lengths)
        return kv.sparse_attention(
            q, weights[0], positions, rows, row_table, rows, row_table, indices=indices
        )

    torch.compiler.reset()
    compiled = torch.compile(
        step, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for tokens in (1, 2):
        given = (
            torch.randn(tokens, 4, 512, device=device),
            torch.randn(tokens, 4, device=device),
            int32([15] * tokens, device),
        )
        torch.testing.assert_close(compiled(*given), step(*given))


KEYS, ROWS = paged("fp8", 128, 2, 4, "cpu"), paged("fp8", 512, 2, 4, "cpu")
Q, TWO = torch.ones(2, 4, 512), int32([1, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kv.index_scores(Q, Q[..., 0], *KEYS, TWO), r"q must have shape \(any, any, 128\)"),
        (lambda: kv.index_scores(Q[..., :128], Q[..., 0], *ROWS, TWO), "head size of 128"),
        (lambda: kv.index_scores(Q[..., :128], Q[0], *KEYS, TWO), r"weights must have shape \(2, 4\)"),
        (lambda: kv.index_scores(Q[:1, :, :128], Q[:1, :, 0], *KEYS, TWO[:1]), "equal shares"),
        (lambda: kv.sparse_attention(Q, Q[0, :, 0], TWO.long(), *ROWS), "positions must be torch.int32"),
        (lambda: kv.sparse_attention(Q, Q[0, :, 0], TWO, *ROWS, *ROWS), "must be given together"),
        (lambda: kv.sparse_attention(Q, Q[0, :, 0], TWO, *ROWS, indices=TWO), "must be given together"),
        (lambda: kv.sparse_attention(Q, Q[0, :2, 0], TWO, *ROWS), r"sinks must have shape \(4\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
