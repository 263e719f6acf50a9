"""Files that format version 1 has written, and that every release must open. They never change."""

import hashlib
import math
import struct
from pathlib import Path

import pytest
import safetensors.torch
import torch

import bitpress as bp
from bitpress.nn import compress_model
from tests.files import forge
from tests.files.forge import GOLDEN
from tests.files.test_tensors import assert_all_same
from tests.helpers import assert_same

TESTS = Path(__file__).parent.parent


def expected(name):
    return safetensors.torch.load_file(GOLDEN / f"{name}.safetensors")


def test_no_golden_file_has_changed():
    """If this fails, restore the file. A new one adds a line, which `sha256sum` prints in tests/."""
    paths = [path for path in TESTS.glob("*/golden/**/*") if path.is_file()]
    found = {f"{hashlib.sha256(p.read_bytes()).hexdigest()}  {p.relative_to(TESTS)}" for p in paths}
    assert found == set(Path(__file__).with_name("golden.sha256").read_text().splitlines())


def branches(blob, values):
    """The ways of docs/format.md that a serialised tensor takes."""
    level, dimensions, name = struct.unpack_from("<BH24s", blob, 5)
    count, stream = math.prod(struct.unpack_from(f"<{dimensions}Q", blob, 40)), blob[40 + 8 * dimensions :]
    kind = name.rstrip(b"\0").decode() if b"float" in name else "bytes"
    if level == 1:
        blocks = 0 if kind == "bytes" else -(-(count // 64) // 64)
        yield from (f"fast {kind} mode {e >> 8 & 3}" for e in struct.unpack_from(f"<{blocks}Q", stream, 16))
        yield f"fast {kind}" + " with a remainder" * bool(blocks and count % 64)
        return
    bands, most = (len(values) // 2048, 16) if kind == "bytes" else (count // 2048, 8)
    yield "dense " + ("with a remainder" if bands and count % 2048 else "whole" if bands else "with no block")
    for block in range(-(-bands // most)):
        _, _, constant, _, adjusted, width, _, kept = struct.unpack_from(
            "<QIIBBHHH", stream, 288 + 24 * block
        )
        unlisted = kind == "bytes" and set(values[: 2048 * bands]) - set(stream[32:288])
        ways = {
            f"{kind} in lanes": width,
            f"{kind} adjusted": adjusted,
            f"width {width}": True,
            "flips": adjusted >> 4,
            "constant bits": constant,
            "folded": stream[27] > 1,
            "symbols with no code": width and unlisted,
            "a band of zeros": 0 < kept < (1 << min(bands - block * most, most)) - 1,
            "a block of zeros": not kept,
        }
        yield from (f"dense {way}" for way, taken in ways.items() if taken)


def test_the_golden_tensors_take_every_branch():
    """tests/lossless/test_bytes.py decodes them."""
    paths, floats = TESTS.glob("lossless/golden/*.bpt"), ["bfloat16", "float16", "float32"]
    pairs = ((path, path.with_suffix("").with_suffix(".raw")) for path in paths)
    found = {way for blob, values in pairs for way in branches(blob.read_bytes(), values.read_bytes())}
    fast = [f"{kind} {way}" for kind in floats for way in ("mode 0", "mode 1", "mode 2", "with a remainder")]
    dense = [f"{kind} {way}" for kind in floats for way in ("in lanes", "adjusted")]
    dense += ["bytes in lanes", "width 0", "width 1", "width 2", "flips", "constant bits", "folded", "whole"]
    dense += [
        "symbols with no code",
        "a band of zeros",
        "a block of zeros",
        "with a remainder",
        "with no block",
    ]
    assert {"fast bytes", *(f"fast {way}" for way in fast), *(f"dense {way}" for way in dense)} <= found


def codings(path):
    return {piece[0] for _, piece, _ in forge.pieces(forge.split(path.read_bytes())[1])}


@pytest.mark.parametrize(("name", "level"), [("model.bp", "dense"), ("linked.fast.bp", "fast")])
def test_a_packed_folder(name, level, tmp_path):
    files = forge.contents(GOLDEN / "model")
    files |= {"link.json": files["config.json"], "empty": b""} if "linked" in name else {}
    forge.unpack(GOLDEN / name, tmp_path / "out")
    assert (forge.contents(tmp_path / "out"), codings(GOLDEN / name)) == (files, {"plain", level})


def test_saved_tensors(level, place, tmp_path):
    path = GOLDEN / f"saved.{level}.bp"
    assert codings(path) == {"plain", level}
    assert_all_same(bp.load_file(path, place), expected("saved"))
    forge.unpack(path, tmp_path / "out")
    assert_all_same(safetensors.torch.load_file(tmp_path / "out"), expected("saved"))
    with bp.open_file(path) as file:
        assert file.metadata() == {"format": "pt"}


def test_a_tensor_of_two_pieces_without_plain_checksums(place):
    x = torch.zeros((1 << 22) + 2048, dtype=torch.uint8)
    x[:: 1 << 21] = torch.tensor([1, 2, 3])
    forge.verify(GOLDEN / "long.bp")
    assert_same(bp.load_file(GOLDEN / "long.bp", place)["x"], x)


def test_a_saved_cache():
    from bitpress.hf import CompressedCache

    layers = CompressedCache.load(GOLDEN / "cache.bp", forge.cache_config()).layers
    found = {f"{n}.{part}": getattr(x, part) for n, x in enumerate(layers) for part in ("keys", "values")}
    assert_all_same(found, expected("cache"))
    assert [layer.get_seq_length() for layer in layers] == [66, 66]


def test_a_fragment():
    fragment, stored = (
        bp.quant.Fragment.from_bytes((GOLDEN / "second.fragment").read_bytes()),
        expected("second"),
    )
    assert (fragment.index, fragment.origin.shape) == (1, (5, 2, 3))
    assert bp.quant.fragments_error([fragment]) == pytest.approx(stored.pop("error").item(), rel=1e-12)
    assert_all_same({name: getattr(fragment, name) for name in stored}, stored)


class TurnedExperts(torch.nn.Module):
    is_transposed = True

    def __init__(self, shape):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(shape))


def test_small_weights_in_a_state_dict():
    weights = expected("weights")
    layers = {
        name: TurnedExperts(x.shape) if x.dim() == 3 else torch.nn.Linear(*x.shape[::-1], bias=False)
        for name, x in weights.items()
    }
    compress_model(torch.nn.ModuleDict(layers).bfloat16()).load_state_dict(expected("weights.state"))
    assert_all_same({name: layer.weight.clone() for name, layer in layers.items()}, weights)
