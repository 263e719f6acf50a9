"""Faults that fuzzing found in sizes, messages, state dicts and saved caches."""

import json

import pytest
import torch

import bitpress as bp
from bitpress._core.units import parse_bytes
from bitpress.nn import state
from bitpress.transfer import messages
from tests.files import forge
from tests.fuzz import targets
from tests.helpers import assert_same


def test_a_size_with_many_spaces_is_refused_at_once():
    with pytest.raises(ValueError, match="a number and a unit"):
        parse_bytes("1" + " " * 1_000_000 + "!", "size")
    assert parse_bytes(" 1.5  KiB\n", "size") == 1536


def receive(payload, description=None):
    writer, reader = messages.Writer(payload, "fast"), messages.Reader(None, targets.CPU)
    sent = list(writer.frames())
    sent[0] = targets.frame_of([json.dumps(description).encode()]) if description else sent[0]
    for frame in messages.frames.seal(sent, targets.CPU):
        reader.take(frame, reader.open(frame))
    reader.finish()
    return reader


def test_a_description_of_too_much_is_damage_if_the_frames_do_not_follow():
    with pytest.raises(bp.CorruptDataError, match="ends before"):
        receive(torch.ones(3), ["fast", 4096, False, [["int8", [1 << 57]]]])


def test_a_message_that_does_not_fit_is_taken_to_its_end(monkeypatch):
    def empty(shape, dtype, device):
        return torch.empty(shape if dtype is torch.uint8 else 1 << 57, dtype=dtype, device=device)

    monkeypatch.setattr(messages, "empty", empty)
    reader = receive(torch.ones(3))
    with pytest.raises(RuntimeError, match="allocate"):
        reader.result()


def test_both_ends_limit_the_dimensions():
    with pytest.raises(bp.CorruptDataError, match="description"):
        receive(torch.ones(3), ["fast", 4096, False, [["int8", [1] * 50_000 + [300_000]]]])
    with pytest.raises(ValueError, match="256 dimensions"):
        receive(torch.ones([1] * 257))
    assert_same(receive(x := torch.ones([1] * 64)).result(), x)


@pytest.mark.parametrize("shape", [[4], [-1, 4], [1, 1, 4, 4], [0, 1 << 62, 4]])
def test_a_small_weight_of_an_impossible_shape(shape):
    text = json.dumps({"bitpress": 1, "shape": shape, "turned": False, "matrices": []}).encode()
    with pytest.raises(bp.CorruptDataError, match="shape is impossible"):
        state.Layout("weight", torch.tensor([*text], dtype=torch.uint8))


@pytest.mark.parametrize(
    ("second", "keys", "values", "message"),
    [
        (1, None, (1, 1, 3, 8), "does not have the 3 tokens"),
        (5, None, None, "of another model"),
        (1, (1, 1, 3, 8), (2, 1, 3, 8), "impossible shapes"),
        (1, (1 << 40, 0, 3, 8), (1 << 40, 0, 3, 8), "impossible shapes"),
    ],
)
def test_a_saved_cache_that_contradicts_its_table(second, keys, values, message, tmp_path):
    from bitpress.hf import CompressedCache

    shapes = {"layers.1.keys": keys, "layers.1.values": values}
    tensors = {name: torch.empty(shape) for name, shape in shapes.items() if shape}
    bp.save_file(tensors | {"layers": torch.tensor([[0, 0, 24], [second, 3, 0]])}, tmp_path / "a.bp")
    with pytest.raises(ValueError, match=message):
        CompressedCache.load(tmp_path / "a.bp", forge.cache_config())
