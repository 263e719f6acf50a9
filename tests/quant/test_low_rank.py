from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bitpress import CorruptDataError
from bitpress.quant import Fragment, decode_fragments, encode_fragments, fragments_error
from tests.helpers import assert_same


@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=3),
    st.integers(1, 25),
    st.lists(st.integers(0, 5), min_size=1),
)
@settings(max_examples=60)
def test_any_subset_in_any_order_has_the_reported_error(shape, rank, chosen):
    w = torch.randn(shape).bfloat16()
    fragments = encode_fragments(w, rank, 6)
    received = [Fragment.from_bytes(fragments[index].to_bytes()) for index in chosen]
    rebuilt = decode_fragments(received)
    assert_same(rebuilt, decode_fragments(fragments[index] for index in sorted(set(chosen))))
    assert fragments_error(received) == pytest.approx(
        float((rebuilt - w).norm() / w.float().norm()), abs=1e-6
    )


def test_the_first_fragments_are_the_best_approximation(place):
    w = torch.randn(40, 30)
    fragments, sigma = encode_fragments(w.to(place), 16, 4), np.linalg.svd(w.numpy(), compute_uv=False)
    for count in range(1, 5):
        best = np.linalg.norm(sigma[4 * count :]) / np.linalg.norm(sigma)
        assert (decode_fragments(fragments[:count]).cpu() - w).norm() / w.norm() == pytest.approx(
            best, rel=1e-5
        )
    assert fragments[0].nbytes == 4 * 4 * 71
    assert fragments_error(encode_fragments(w * 0)) == 0


def test_bad_input():
    w = torch.randn(4, 4)
    for call, message in [
        (lambda: encode_fragments(w / 0), "NaN or infinite"),
        (lambda: encode_fragments(w.int()), "must hold floats"),
        (lambda: encode_fragments(w[:0]), "rows and columns"),
        (lambda: encode_fragments(torch.ones([1] * 65)), "at most 64 dimensions"),
        (lambda: encode_fragments(w, 0), "rank must be positive"),
        (lambda: decode_fragments([]), "at least one"),
        (lambda: decode_fragments([encode_fragments(w)[0], encode_fragments(-w)[1]]), "different encodings"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_damaged_bytes():
    blob = encode_fragments(torch.randn(3, 4), 2, 2)[0].to_bytes()
    for at in range(len(blob)):
        for damaged in (blob[:at], blob[:at] + bytes([blob[at] ^ 4]) + blob[at + 1 :]):
            with pytest.raises(CorruptDataError):
                Fragment.from_bytes(damaged)


def test_fields_that_no_encoding_has():
    fragment = encode_fragments(torch.randn(3, 4), 1, 2)[1]
    overflowing = replace(fragment, origin=replace(fragment.origin, energies=(1e308, 1e308)))
    empty = replace(fragment.origin, shape=(3, 0, *[1 << 31] * 3))
    for forged in (overflowing, replace(fragment, origin=empty, right=torch.ones(0, 0))):
        with pytest.raises(CorruptDataError, match="contradicts itself"):
            Fragment.from_bytes(forged.to_bytes())
