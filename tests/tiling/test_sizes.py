import dataclasses
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitpress.tiling import BudgetError, Policy, sizes
from bitpress.tiling.sizes import GIB, MIB, AttentionCost, Slab, Window
from tests.helpers import run_python

POLICY = Policy()


def test_sizes_need_no_torch():
    run_python("import sys, bitpress.tiling.sizes; assert 'torch' not in sys.modules")


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("2GiB", 2 << 30),
        (" 1.5 gb ", 1_500_000_000),
        ("500MB", 5 * 10**8),
        (".5KiB", 512),
        ("77", 77),
        (2e9, 2 * 10**9),
    ],
)
def test_budgets(text, count):
    assert sizes.parse_budget(text) == count


@pytest.mark.parametrize(
    "budget", ["", "GiB", "2G", "-1MB", "2 GiB each", "1e3", -1, float("nan"), float("inf"), True, [1]]
)
def test_bad_budgets(budget):
    with pytest.raises((TypeError, ValueError), match="budget must"):
        sizes.parse_budget(budget)


@given(st.text("0123456789. kKmMgGiIbB-e\n²", max_size=8) | st.text(max_size=30))
def test_any_text_is_a_budget_or_a_value_error(text):
    try:
        count = sizes.parse_budget(text)
    except ValueError:
        return
    assert count >= 0


@given(
    st.integers(0, 6),
    st.integers(1, 3),
    st.integers(-2, 7),
    st.integers(1, 3),
    st.integers(0, 9),
    st.integers(1, 4),
)
def test_a_band_reads_from_the_first_to_the_last_row_under_it(reach, stride, before, spread, start, count):
    under = range(start * stride, (start + count - 1) * stride + reach + 1)
    expected = [row for row in range(8) if row * spread + before in under]
    assert list(range(*Window(reach, stride, before, spread).reads(start, start + count, 8))) == expected


def test_the_overlap_of_a_chain_counts_dilation_stride_and_upsampling():
    assert sizes.overlap([Window(2, 1, 1)] * 3) == 6
    assert sizes.overlap([Window(2, 1, 1), Window(8, 1, 4)]) == 10
    assert sizes.overlap([Window(2, 2, 1), Window(2, 1, 1)]) == 5
    assert sizes.overlap([Slab(up=2), Window(2, 1, 1), Window(2, 1, 1)]) == 2
    assert sizes.overlap([Window(2, 1, 2)] * 4) == 8  # causal in time


def test_cards_of_different_sizes_get_different_budgets():
    assert [
        sizes.operator_budget(total * GIB, 2 * GIB, Policy(card_percent=75)) for total in (2, 16, 32)
    ] == [0, 10 * GIB, 22 * GIB]


def test_each_threshold_just_below_at_and_just_above():
    around = (-1, 0, 1)
    assert [sizes.overwrites(MIB + step, POLICY) for step in around] == [False, True, True]
    assert [sizes.band_count(100, 1, 8 * GIB + step, GIB, POLICY) for step in around] == [8, 8, 9]
    assert [sizes.band_count(100, (1 << 30) + step, 1, GIB, POLICY) for step in around] == [1, 1, 2]
    assert [sizes.band_count(999, 1, 128 + step, 1, POLICY) for step in around] == [127, 128, 128]
    cost = AttentionCost(row=1000)
    assert [sizes.attention_piece(4, 512, cost, 256_000 + step, POLICY) for step in around] == [
        (1, 128),
        (1, 256),
        (1, 256),
    ]


def test_the_index_limit_outranks_the_most_bands():
    assert sizes.band_count(1 << 20, 1 << 40, 1, GIB, POLICY) == 1024


def test_few_queries_are_cut_by_heads():
    assert sizes.attention_piece(32, 4, AttentionCost(row=4 * 4096), MIB, POLICY) == (16, 4)


def test_the_policy_is_frozen_and_checked():
    with pytest.raises(dataclasses.FrozenInstanceError):
        POLICY.most_bands = 3
    with pytest.raises(ValueError, match="most_bands must be at least 1"):
        Policy(most_bands=0)


def test_a_budget_error_can_leave_a_worker_process():
    kind, arguments, *_ = BudgetError(1, 2048).__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    assert "the smallest that fits is 2048 bytes" in str(kind(*arguments))
