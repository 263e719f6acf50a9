"""Damaged and forged archives, and damaged sources."""

import contextlib
import copy
import json
import random
from pathlib import Path

import pytest
import torch
import xxhash

import bitpress as bp
from bitpress.cli.summary import as_text, summarise
from bitpress.files import index, restore, sources, writer
from bitpress.files.archive import Archive
from tests.files import forge

GOLDEN = Path(__file__).parent / "golden"


def verify(path):
    with (archive := Archive(path)).file:
        restore.verify(archive, lambda _: None)


def unpack(path, target):
    with (archive := Archive(path)).file:
        restore.unpack(archive, target, False, lambda _: None)


def test_the_golden_archive(tmp_path):
    unpack(GOLDEN / "model.bp", tmp_path / "out")
    expected = {p.relative_to(GOLDEN / "model"): p.read_bytes() for p in (GOLDEN / "model").rglob("*.*")}
    assert {
        p.relative_to(tmp_path / "out"): p.read_bytes() for p in (tmp_path / "out").rglob("*.*")
    } == expected
    assert len(expected) == 2


@pytest.fixture
def good():
    return (GOLDEN / "model.bp").read_bytes()


def test_a_change_of_any_byte_is_caught_and_blamed(tmp_path, good):
    owners = {
        at: part.get("name")
        for start, piece, part in forge.pieces(forge.split(good)[1])
        for at in range(start, start + piece[2])
    }
    for at in range(len(good)):
        (tmp_path / "a").write_bytes(good[:at] + bytes([good[at] ^ 1 << at % 8]) + good[at + 1 :])
        with pytest.raises(
            bp.CorruptDataError, match=f"tensor '{owners[at]}'" if owners.get(at) else "damaged|magic"
        ):
            verify(tmp_path / "a")


def test_any_cut_or_addition_is_caught(tmp_path, good):
    for data in [*(good[:length] for length in range(len(good))), good + b"\0", good + good]:
        (tmp_path / "a").write_bytes(data)
        with pytest.raises(bp.CorruptDataError):
            bp.open_file(tmp_path / "a")


@pytest.mark.parametrize(
    "name", ["../out", "/tmp/out", "a/../../out", "a//b", "", ".", "a\0", 7, "weights", "a/" * 100 + "a"]
)
@pytest.mark.parametrize("where", ["files", "folders"])
def test_names_cannot_leave_the_target(tmp_path, good, name, where):
    front, entry = forge.split(good)
    if where == "files":
        entry["files"][1]["name"] = name
    else:
        entry["folders"][name if isinstance(name, str) and name != "weights" else "config.json"] = 0o755
    (tmp_path / "a").write_bytes(forge.join(front, entry))
    with pytest.raises(bp.CorruptDataError, match="name"):
        unpack(tmp_path / "a", tmp_path / "target")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_forged_size_is_refused_before_any_allocation(tmp_path, good):
    front, entry = forge.split(good)
    _, piece, part = next(found for found in forge.pieces(entry) if found[1][0] == "dense")
    piece[1], part["shape"] = 2**51, [2**50]
    (tmp_path / "a").write_bytes(forge.join(front, entry))
    with pytest.raises(bp.CorruptDataError, match="index is invalid"):
        bp.load_file(tmp_path / "a")


@pytest.mark.parametrize("parts", [[{"pieces": []}], 2 * [{"pieces": [["plain", 1, 16, 0, 0]]}]])
def test_parts_cannot_be_multiplied_for_nothing(tmp_path, good, parts):
    front, entry = forge.split(good)
    entry["files"][1]["parts"] = parts
    (tmp_path / "a").write_bytes(forge.join(front, entry))
    with pytest.raises(bp.CorruptDataError, match="part"):
        bp.open_file(tmp_path / "a")


def test_limits_of_the_index(tmp_path, good, monkeypatch):
    for limit, message in [
        ("MAX_TENSORS", "at most 1 tensors"),
        ("MAX_FILES", "at most 1 files"),
        ("MAX_INDEX_BYTES", "over the limit"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(index, limit, 1)
            with pytest.raises(bp.CorruptDataError, match=message):
                bp.open_file(GOLDEN / "model.bp")
            with pytest.raises(ValueError, match=message):
                writer.pack(
                    sources.find(str(GOLDEN / "model")), tmp_path / "a", "dense", False, lambda _: None
                )
    assert not list(tmp_path.iterdir())


ODD = [
    None,
    True,
    -1,
    0,
    1,
    16,
    2**22,
    2**64,
    1.5,
    "",
    "x",
    "F4",
    "BF16",
    "plain",
    "fast",
    [],
    [[]],
    [0],
    {},
    {"a": 1},
    "\ud800",
]


def mutated(tree, rng):
    """A copy of a JSON tree with one node replaced or removed."""
    root = node = copy.deepcopy(tree)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if isinstance(node[key], dict | list) and node[key] and rng.random() < 0.85:
            node = node[key]
        elif rng.random() < 0.2:
            del node[key]
            return root
        else:
            node[key] = rng.choice(ODD)
            return root


def test_fuzzed_indexes_are_refused_or_work(tmp_path, good):
    rng, (front, entry), accepted = random.Random(0), forge.split(good), 0
    for _ in range(3000):
        (tmp_path / "a").write_bytes(forge.join(front, mutated(entry, rng)))
        with contextlib.suppress(bp.CorruptDataError):
            as_text(summarise(tmp_path / "a"), True).encode()
            verify(tmp_path / "a")
            accepted += 1
        with contextlib.suppress(ValueError):
            bp.load_file(tmp_path / "a")
    assert 0 < accepted < 1000


def test_fuzzed_pieces_under_valid_checksums_never_verify(tmp_path, good):
    rng, (front, entry), refused = random.Random(0), forge.split(good), 0
    expected = bp.load_file(GOLDEN / "model.bp")
    for _ in range(2000):
        forged, forged_entry = bytearray(front), copy.deepcopy(entry)
        offset, piece, _ = rng.choice(
            [found for found in forge.pieces(forged_entry) if found[1][0] == "dense"]
        )
        forged[offset + rng.randrange(rng.choice([32, 320, piece[2]]))] = rng.choice(
            [0, 255, rng.randrange(256)]
        )
        piece[3] = xxhash.xxh3_64_intdigest(forged[offset : offset + piece[2]])
        (tmp_path / "a").write_bytes(forge.join(forged, forged_entry))
        try:
            verify(tmp_path / "a")
        except bp.CorruptDataError:
            refused += 1
        else:
            assert all(torch.equal(x, expected[name]) for name, x in bp.load_file(tmp_path / "a").items())
    assert refused > 1000


def test_fuzzed_safetensors_headers_are_refused_or_restored(tmp_path):
    rng, data, accepted = random.Random(0), (GOLDEN / "model/weights/model.safetensors").read_bytes(), 0
    data_at = 8 + int.from_bytes(data[:8], "little")
    for _ in range(600):
        text = json.dumps(mutated(json.loads(data[8:data_at]), rng)).encode()
        forged = (len(text).to_bytes(8, "little") + text + data[data_at:])[
            : rng.choice([None, None, rng.randrange(400)])
        ]
        (tmp_path / "in").write_bytes(forged)
        try:
            source = sources.find(str(tmp_path / "in"))
        except ValueError:
            continue
        accepted += 1
        writer.pack(source, tmp_path / "a", "dense", True, lambda _: None)
        unpack(tmp_path / "a", tmp_path / str(accepted))
        assert (tmp_path / str(accepted)).read_bytes() == forged
    assert 0 < accepted < 300


def test_a_source_that_changes_is_not_packed(tmp_path, plain):
    source = sources.find(str(plain))
    plain.write_bytes(plain.read_bytes()[:-1])
    with pytest.raises(ValueError, match="changed while"):
        writer.pack(source, tmp_path / "a", "dense", False, lambda _: None)
    assert list(tmp_path.iterdir()) == [plain]
