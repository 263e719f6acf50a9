import contextlib
import json
import struct

import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

import bitpress as bp
from bitpress.transfer import frames, messages
from tests.helpers import assert_same

CPU = torch.device("cpu")


def sealed(payload, device=CPU):
    return list(frames.seal(messages.Writer(payload, "fast").frames(), device))


def read(sent, device=CPU):
    """As a link would: it asks for the sizes that were announced."""
    reader = messages.Reader(None, device)
    for number, frame in enumerate(sent):
        if size := reader.size_of(number):
            frame = torch.cat([frame[:size], frame.new_zeros(max(min(size, 1 << 16) - len(frame), 0))])
            reader.take(frame, reader.open(frame))
    reader.finish()
    return reader.result()


def test_frames_are_as_the_format_says():
    x = torch.randn(3, 100).half()
    opening, chunk = (frame.numpy().tobytes() for frame in sealed(x))
    stream = bp.compress(x).to_bytes()[56:-8]
    text = json.dumps(["fast", 256 << 10, False, [["float16", [3, 100]]]]).encode()
    sizes = [len(chunk), 0, 0]
    for number, (frame, parts) in enumerate([(opening, [text]), (chunk, [stream])]):
        header = b"\x89BPW\x01\0\0\0" + struct.pack(
            f"<{4 + len(parts)}q", number, *sizes[number : number + 2], len(parts), *map(len, parts)
        )
        rest = header.ljust(120, b"\0") + b"".join(part + bytes(-len(part) % 128) for part in parts)
        rest = rest if number else rest.ljust(1016, b"\0")
        assert frame == struct.pack("<Q", xxhash.xxh3_64_intdigest(rest)) + rest


@pytest.mark.parametrize(("count", "frames_sent"), [(0, 1), (45, 2), (46, 3)])
def test_a_long_description_has_a_frame_of_its_own(count, frames_sent):
    sent = sealed(xs := list(torch.randn(count, 10)))
    assert len(sent) == frames_sent
    assert [x.tolist() for x in read(sent)] == [x.tolist() for x in xs]


def test_a_changed_byte_or_order_is_noticed(device):
    x = torch.arange(20_000, dtype=torch.int16, device=device)
    sent = sealed(x, device)
    assert_same(read(sent, device), x)
    changes = [lambda f, at=at: f[at].bitwise_xor_(128) for at in (0, 23, 200, -1)]
    for change in [*changes, lambda f: f[256:272].copy_(f[256:272].roll(8))]:
        change(damaged := sent[1].clone())
        with pytest.raises(bp.CorruptDataError, match="checksum"):
            read([sent[0], damaged], device)


@given(
    st.integers(0, 2), st.lists(st.tuples(st.integers(8, 255), st.integers(0, 255)), min_size=1, max_size=3)
)
@settings(max_examples=400)
def test_forged_frames_with_a_right_checksum_raise_or_decode(number, edits):
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(messages.CHUNKS, "cpu", (1024, 1024))
        sent = sealed([torch.randn(300), torch.randn(2, 70).bfloat16()])
    frame = sent[number]
    for at, byte in edits:
        frame[at % len(frame)] = byte
    frame[:8] = 0
    frames._add_checksum(frame, 1)
    with contextlib.suppress(bp.CorruptDataError):
        assert [x.dtype.is_floating_point for x in read(sent)] == [True, True]


JSON = st.recursive(
    st.sampled_from([None, True, False, "fast", "int8", "qint8", -1, 0, 3, 4096, 1 << 70, 0.5]),
    lambda inner: st.lists(inner, max_size=4),
)


@given(st.integers(0, 5), JSON)
@settings(max_examples=300)
def test_any_description_is_refused_or_can_be_followed(place, value):
    level, chunk, is_list, tensors, name, shape = (
        value if k == place else good for k, good in enumerate(["fast", 4096, True, None, "int8", [3, 5000]])
    )
    text = json.dumps([level, chunk, is_list, tensors if place == 3 else [[name, shape]]]).encode()
    with contextlib.suppress(bp.CorruptDataError):
        description = messages.parse_description(text)
        first = next(description.groups(), [])
        assert bool(first) == any(shape.numel() for _, shape in description.tensors)
