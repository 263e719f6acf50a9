import random

import numpy as np
import pytest
import torch
import xxhash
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


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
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
        (lambda: encode_fragments(w, 0), "rank must be positive"),
        (lambda: decode_fragments([]), "at least one"),
        (lambda: decode_fragments([encode_fragments(w)[0], encode_fragments(-w)[1]]), "different encodings"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_damaged_and_forged_bytes():
    blob, rng = encode_fragments(torch.randn(3, 4), 2, 2)[0].to_bytes(), random.Random(0)
    for at in range(len(blob)):
        for damaged in (blob[:at], blob[:at] + bytes([blob[at] ^ 4]) + blob[at + 1 :]):
            with pytest.raises(CorruptDataError):
                Fragment.from_bytes(damaged)
    for _ in range(500):
        body = bytearray(blob[16:])
        body[rng.randrange(64)] = rng.choice([0, 1, 2, 127, 255])
        try:
            fragment = Fragment.from_bytes(
                blob[:8] + xxhash.xxh3_64_intdigest(body).to_bytes(8, "little") + body
            )
        except CorruptDataError:
            continue
        assert decode_fragments([fragment]).shape == (3, 4)
        assert 0 <= fragments_error([fragment]) <= 1
