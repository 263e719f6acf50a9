"""Damaged and forged archives, and damaged sources."""

import pytest

import bitpress as bp
from bitpress.files import index, sources, writer
from tests.files import forge
from tests.files.forge import GOLDEN, unpack, verify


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


@pytest.mark.parametrize("name", ["unlisted/a", "weights/model.safetensors/a", "\ud800"])
def test_a_name_that_cannot_be_written_is_damage(tmp_path, good, name):
    front, entry = forge.split(good)
    entry["files"][1]["name"] = name
    (tmp_path / "a").write_bytes(forge.join(front, entry))
    with pytest.raises(bp.CorruptDataError, match="name"):
        unpack(tmp_path / "a", tmp_path / "target")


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
                forge.pack(GOLDEN / "model", tmp_path / "a")
    assert not list(tmp_path.iterdir())


def test_a_piece_that_decodes_to_other_bytes_does_not_verify(tmp_path, good):
    front, entry = forge.split(good)
    at, piece, _ = next(found for found in forge.pieces(entry) if found[1][0] == "dense")
    front = front[: at + 320] + bytes([front[at + 320] ^ 1]) + front[at + 321 :]
    piece[3] = index.checksum(front[at : at + piece[2]])
    (tmp_path / "a").write_bytes(forge.join(front, entry))
    with pytest.raises(bp.CorruptDataError, match="other bytes than were packed"):
        verify(tmp_path / "a")


def test_a_source_that_changes_is_not_packed(tmp_path, plain):
    source = sources.find(str(plain))
    plain.write_bytes(plain.read_bytes()[:-1])
    with pytest.raises(ValueError, match="changed while"):
        writer.pack(source, tmp_path / "a", "dense", False, lambda _: None)
    assert list(tmp_path.iterdir()) == [plain]
