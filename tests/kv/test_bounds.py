"""Numbers in tensors may be anything. Whatever a kernel could reach by trusting them is a guard band here."""

from dataclasses import replace

import pytest
import torch

from bitpress import kv
from tests.helpers import assert_same
from tests.kv import spec, test_pooling, test_scatter
from tests.kv.cases import Sequences, filled, int32, random_tokens
from tests.kv.test_attention import assert_near

LEAST, MOST = -(1 << 31), (1 << 31) - 1


def banded(x, around):
    """A copy of x between two bands of four rows, and a check that those still hold `around`."""
    whole = x.new_full((len(x) + 8, *x.shape[1:]), around)
    whole[4:-4] = x
    before = whole.clone()

    def check():
        assert_same(torch.cat([whole[:4], whole[-4:]]), torch.cat([before[:4], before[-4:]]))

    return whole[4:-4], check


def fenced(table):
    """A copy of a table with valid page numbers all around it."""
    return torch.nn.functional.pad(table, (4, 4, 4, 4))[4:-4, 4:-4]


@pytest.mark.parametrize("ratio", [4, 128])
def test_the_pooling_ops(ratio, device):
    call = test_pooling.arguments(device, [ratio] * 9, ratio=ratio, tokens=ratio, page=ratio)
    call["block_table_kv"][1:3, 0] = int32([9, LEAST])
    call["block_table_score"][3] = MOST
    call["kv_lens"][4:6], call["start_pos"][4:6] = int32([2 * ratio, MOST]), int32([ratio, LEAST])
    call["cu_kv_comp"][6:8], call["cu_seq_lens"][8] = int32([-1, 9]), MOST
    checks = []
    for name in ("paged_kv", "paged_score", "output"):
        call[name], check = banded(call[name], 7)
        checks.append(check)
    kv.compressor_prefill_reduction(
        **call | {name: fenced(call[name]) for name in ("block_table_kv", "block_table_score")}
    )
    for check in checks:
        check()
    torch.testing.assert_close(call["output"][:1].cpu(), test_pooling.expected_rows(call))
    assert not call["output"][1:].any()
    for name in ("paged_kv", "paged_score"):
        assert call[name].flatten(1).any(1).nonzero().flatten().tolist() == [0, 6, 7]


@pytest.mark.parametrize(
    ("change", "rows"),
    [
        ({"block_offsets": [[-1, 5, MOST, LEAST, 0]]}, []),
        ({"block_offsets": [[0, 1]]}, [0, 1]),
        ({"position_ids": [-1, 40, LEAST, 39]}, [3]),
        ({"start_pos": [-1]}, []),
        ({"start_pos": [MOST]}, []),
        ({"num_outputs": [MOST]}, [0, 1, 2, 3]),
        ({"num_outputs": [LEAST]}, []),
        (
            {
                "num_outputs": [MOST, MOST],
                "cu_kv_comp": [-2, 1, MOST],
                "start_pos": [0, 0],
                "block_offsets": [[-1, -1, 0], [1, 2, 3]],
            },
            [0, 1, 2, 3],
        ),
    ],
)
def test_the_scatter_op(change, rows, device):
    cache, call = test_scatter.arguments(torch.randn(4, 128), "mxfp4", device, page_rows=1)
    call |= {name: int32(numbers, device) for name, numbers in change.items()}
    (data, check_cache), (out, check_out) = banded(cache.data.zero_(), 7), banded(call["kv_comp"] * 0, 7)
    call |= {"kv_cache": data, "kv_out": out, "block_offsets": fenced(call["block_offsets"])}
    kv.compressor_postprocess_scatter(**call)
    check_cache()
    check_out()
    assert out.any(1).nonzero().flatten().tolist() == rows
    assert data.any(1).sum() == len(rows)


@pytest.mark.parametrize("pages", [[0, 3], [0, -1], [0, MOST], [0, LEAST], [0]])
def test_the_compressor_and_read(pages, device):
    run = Sequences(4, 128, 1, 32, device)
    run.cache.data, check = banded(run.cache.data, 7)
    table = fenced(int32([pages], device))
    with pytest.raises(ValueError, match="no page"):  # noqa: PT012
        run.compressor(random_tokens(20, 4, 128).to(device), [0], table)
        run.compressor.check()
    check()
    with pytest.raises(ValueError, match="entry 4 has no page"):
        run.cache.read(table[0], 1 << 40)


@pytest.mark.parametrize("ratio", [4, 128])
@pytest.mark.parametrize("marks", [[-9, -99, 2, 0], [5, 1 << 40, -1, 0], [120, -(1 << 62), 1 << 40, 0]])
def test_a_damaged_snapshot_stays_in_its_slot_on_the_cpu(marks, ratio):
    run = Sequences(ratio, 128, 3, 300, torch.device("cpu"))
    run.compressor.restore(1, replace(run.compressor.snapshot(1), marks=torch.tensor(marks)))
    run.compressor(random_tokens(20, ratio, 128), [1], run.table[1:2])
    assert not any(part[::2].any() for part in run.compressor._state)


def guarded_cache(width, device):
    """Twelve entries on three pages, between pages of NaN, and a table that goes on with bad ones."""
    cache, table, values = filled("fp32", width, 1, 12, device)
    table = torch.cat([table[:, :3], int32([[cache.pages, -1, MOST, LEAST]], device)], 1)
    return kv.PagedCache(banded(cache.data, 255)[0], "fp32", width, 4), fenced(table), values[0]


def test_scores(device):
    (keys, table, values), q, weights = guarded_cache(128, device), torch.randn(4, 2, 128), torch.randn(4, 2)
    lengths, sequences = int32([MOST, LEAST, MOST, MOST], device), int32([0, 0, 1, LEAST], device)
    got = kv.index_scores(
        q.to(device), weights.to(device), keys, table, lengths, sequences=sequences, columns=40
    )
    assert_near(got[0, :12], spec.scores(q[0], weights[0], values), torch.float32)
    assert (torch.cat([got[0, 12:], got[2], got[3]]) == -torch.inf).all()


@pytest.mark.parametrize("indices", [None, [2, 12, 16, 20, 24, 28, -4, MOST, LEAST]])
def test_attention(indices, device):
    (cache, table, values), q, sinks = guarded_cache(512, device), torch.randn(5, 2, 512), torch.randn(2)
    got = kv.sparse_attention(
        *(
            q.to(device),
            sinks.to(device),
            int32([35, MOST - 1, 35, LEAST, 3], device),
            cache,
            table,
            cache,
            table,
        ),
        indices=indices and int32([indices] * 5, device),
        lengths=int32([MOST, MOST, LEAST, MOST, MOST], device),
        sequences=int32([0, 0, 0, 0, 1], device),
        window_size=30,
    )
    far = values[2:3] if indices else values
    for t, rows in enumerate([torch.cat([values[6:], far]), far, values[6:]]):
        assert_near(got[t], spec.attention(q[t], sinks, rows), torch.float32)
    assert not got[3:].any()
