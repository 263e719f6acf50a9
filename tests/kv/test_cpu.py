"""What only the CPU back end has: threads, pieces, its own exp, and the reading of a GPU's pages."""

import numba
import numpy as np
import pytest
import torch

from bitpress import kv
from bitpress._core import threads
from bitpress.kv.cpu import attention, floats, gather, pooling, scatter
from tests.helpers import assert_same
from tests.kv import spec
from tests.kv.cases import Sequences, filled, int32
from tests.kv.test_attention import assert_near
from tests.kv.test_pooling import drive

CPU = torch.device("cpu")


@pytest.fixture
def small_shares(monkeypatch):
    monkeypatch.setattr(threads, "_threads", lambda: 3)
    for module, name in [(pooling, "_GRAIN"), (scatter, "_GRAIN"), (gather, "GRAIN"), (attention, "GRAIN")]:
        monkeypatch.setattr(module, name, 512)


@pytest.mark.usefixtures("small_shares")
@pytest.mark.parametrize("ratio", [4, 128])
def test_threads_share_the_entries(ratio):
    drive(ratio, 128, [[5 * ratio + 3, 0, 7], [2, 3 * ratio, ratio], 3, -1, 9], CPU)
    run = Sequences(ratio, 128, 3, 9 * ratio + 99, CPU, draft_tokens=9)
    for counts in ({0: 5 * ratio + 3, 2: 7, 1: 0}, {2: 3 * ratio, 0: 21, 1: ratio + 1}, {0: 9, 1: 9, 2: 9}):
        run.add(counts)
        run.rollback({slot: min(count, 5) for slot, count in counts.items()})
    run.verify()
    assert_same(run.cache.read(run.table[0], 5), spec.read(run.cache, run.table[0], 5).float())


@pytest.mark.usefixtures("small_shares")
@pytest.mark.parametrize("piece", [1 << 9, 1 << 12, 1 << 17])
def test_scores_and_attention_in_pieces(piece, monkeypatch):
    monkeypatch.setattr(attention, "_PIECE", piece)
    sequences, lengths = int32([1] * 9 + [0, 1, 0]), int32([0, 0, 1, 2, 3, 9, 40, 33, 5, 40, 7, 0])
    (keys, key_table, known), (cache, table, rows) = (filled("fp8", d, 2, 40, CPU) for d in (128, 512))
    q, weights = torch.randn(12, 3, 512, requires_grad=True), torch.randn(12, 3, requires_grad=True)
    choice = {"lengths": lengths, "sequences": sequences}
    with torch.autocast("cpu", torch.bfloat16):
        scores = kv.index_scores(q[..., :128], weights, keys, key_table, **choice)
        got = kv.sparse_attention(q, weights[0], lengths - 1, cache, table, cache, table, **choice)
    assert not scores.requires_grad
    assert not got.requires_grad
    for t, (b, n) in enumerate(zip(sequences, lengths, strict=True)):
        assert_near(scores[t, :n], spec.scores(q[t, :, :128], weights[t], known[b, :n]), torch.float32)
        assert_near(got[t], spec.attention(q[t], weights[0], rows[b, :n].repeat(2, 1)), torch.float32)


@numba.njit
def exp(x, top, out):
    for i in range(len(x)):
        out[i] = floats.exp_below(x[i], top)


def test_exp():
    x = np.concatenate([-np.geomspace(1e-9, 87, 1 << 18), [0, -88, -1e30, -np.inf, np.nan]]).astype(
        np.float32
    )
    got, expected = np.empty_like(x), np.exp(x[:-4].astype(np.float64))
    exp(x, np.float32(0), got)
    assert (abs(got[:-4] - expected) < 1.5 * np.spacing(expected.astype(np.float32))).all()
    np.testing.assert_equal(got[-5:], [1, 0, 0, 0, np.nan])
    for top, results in [(np.inf, [0, np.nan]), (-np.inf, [0, 0])]:
        exp(np.float32([-np.inf, top]), np.float32(top), got)
        np.testing.assert_equal(got[:2], results)


@pytest.mark.parametrize("count", [0, 7])
def test_padded_pages_at_an_offset_are_read(count, place):
    cache, table, values = filled("flashmla", 512, 2, 7, CPU)
    data = torch.nn.functional.pad(cache.data, (16, 16, 1, 0)).to(place).view(torch.int16)[1:, 8:]
    cache = kv.PagedCache(data, "flashmla", 512, 4)
    got = cache.read(table[1], count)
    assert got.device == data.device
    assert_same(got.cpu(), values[1, :count].float())
