"""An archive's table of contents, and the frame around it. docs/format.md specifies both.

header | pieces | index, as JSON | footer
"""

import json
import os
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from bitpress._core.errors import CorruptDataError
from bitpress.files import safetensors_header as st

MAGIC, VERSION = b"\xb7BPA\r\n\x1a\n", 1
HEADER = struct.Struct("<8sQ")  # magic, version
_FOOTER = struct.Struct("<QQ8s")  # the index's bytes, the checksum of index and that number, magic
ALIGNMENT = 16

PIECE_BYTES = 4 << 20  # of plain data; the unit of checksums, threads and memory
MAX_INDEX_BYTES = 128 << 20
MAX_TENSORS = 500_000
MAX_FILES = 100_000
MAX_DEPTH = 100
_MAX_RATIO = 4096  # no stream reaches it, so a forged index cannot ask for much memory
CODINGS = ("plain", "fast", "dense")


@dataclass(frozen=True, slots=True)
class Piece:
    coding: str
    size: int
    stored: int  # bytes in the archive, padding included
    checksum: int  # of those bytes
    plain_checksum: int | None
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Part:
    """A stretch of a file: a tensor, or other bytes."""

    tensor: st.Tensor | None
    pieces: list[Piece]

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def stored(self) -> int:
        return sum(piece.stored for piece in self.pieces)


@dataclass(frozen=True, slots=True)
class Member:
    name: str  # a relative path with forward slashes
    mode: int
    metadata: dict[str, str] | None
    parts: list[Part]
    copy_of: int | None = None  # an earlier member, whose parts these are

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def describe(self, part: Part) -> str:
        return f"tensor {part.tensor.name!r} of {self.name!r}" if part.tensor else f"file {self.name!r}"


@dataclass(frozen=True, slots=True)
class Index:
    members: list[Member]
    folders: dict[str, int] | None  # each subfolder's mode; None for an archive of one file

    def sizes(self) -> list[int]:
        sizes: list[int] = []
        for member in self.members:
            sizes.append(member.size if member.copy_of is None else sizes[member.copy_of])
        return sizes

    def originals(self) -> Iterator[Member]:
        return (member for member in self.members if member.copy_of is None)


def checksum(data: Any) -> int:
    digest = xxhash.xxh3_64()
    digest.update(data)  # unlike the one-shot functions, lets other threads run
    return digest.intdigest()


def check_name(path: Path) -> None:
    if path.suffix.lower() == ".safetensors":
        raise ValueError(f"{path} would pass for plain weights; end the name in .bp")


def check_counts(files: int, tensors: int) -> None:
    for count, limit, what in [(files, MAX_FILES, "files and folders"), (tensors, MAX_TENSORS, "tensors")]:
        if count > limit:
            raise ValueError(f"an archive holds at most {limit:,} {what}, and this has more")


def write_index(index: Index, file: BinaryIO) -> None:
    def part_entry(part: Part) -> dict[str, Any]:
        pieces = [[p.coding, p.size, p.stored, p.checksum, p.plain_checksum] for p in part.pieces]
        return {**(part.tensor._asdict() if part.tensor else {}), "pieces": pieces}

    files = [
        {"name": m.name, "mode": m.mode}
        | (
            {"metadata": m.metadata, "parts": list(map(part_entry, m.parts))}
            if m.copy_of is None
            else {"copy_of": m.copy_of}
        )
        for m in index.members
    ]
    text = json.dumps({"files": files, "folders": index.folders}, separators=(",", ":")).encode()
    if len(text) > MAX_INDEX_BYTES:
        raise ValueError(
            f"the archive's index would have {len(text):,} bytes, over the limit of {MAX_INDEX_BYTES:,}"
        )
    file.write(text + _FOOTER.pack(len(text), checksum(text + struct.pack("<Q", len(text))), MAGIC))


def open_index(path: Path) -> tuple[BinaryIO, Index]:
    """Opens an archive, and reads and checks all but its pieces."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError(f"{path} is a device or pipe, and an archive must be a file")
    with ExitStack() as on_failure:
        file = on_failure.enter_context(path.open("rb"))
        try:
            index = _read_index(file)
        except CorruptDataError as error:
            raise CorruptDataError(f"{path}: {error}") from None
        on_failure.pop_all()
    return file, index


def _read_index(file: BinaryIO) -> Index:
    size, start = os.fstat(file.fileno()).st_size, file.read(HEADER.size)
    if not start or not MAGIC.startswith(start[:8]):
        hint = "; it looks like plain safetensors" if start[8:9] == b"{" else ""
        raise CorruptDataError(f"not a bitpress archive: the magic at its start is wrong{hint}")
    if size < HEADER.size + _FOOTER.size:
        raise CorruptDataError("the archive is cut short")
    if (version := HEADER.unpack(start)[1]) != VERSION:
        raise CorruptDataError(
            f"archive version {version} is not version {VERSION}: it is from a newer bitpress, or damaged"
        )
    file.seek(size - _FOOTER.size)
    length, expected, magic = _FOOTER.unpack(file.read(_FOOTER.size))
    if magic != MAGIC:
        raise CorruptDataError("the archive is cut short, or its footer is damaged")
    index_at = size - _FOOTER.size - length
    if length > MAX_INDEX_BYTES or index_at < HEADER.size:
        raise CorruptDataError(
            f"the footer is damaged, or the index is over the limit of {MAX_INDEX_BYTES:,} bytes"
        )
    file.seek(index_at)
    text = file.read(length + 8)
    if checksum(text) != expected:
        raise CorruptDataError("the index is damaged: its checksum does not match")
    try:
        return _Parser().index(json.loads(text[:length]), index_at)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CorruptDataError(f"the index is invalid: {cause}") from None


def _number(value: Any, limit: int) -> int:
    if type(value) is not int or not 0 <= value <= limit:
        raise ValueError(f"a number is not from 0 to {limit}")
    return value


def _path(name: Any) -> str:
    if not isinstance(name, str) or "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"the name {name!r:.200} is not a path inside the archive")
    if name.count("/") >= MAX_DEPTH:
        raise ValueError(f"the name {name!r:.200} is more than {MAX_DEPTH} levels deep")
    return name


def _list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError("a list is missing")
    return value


class _Parser:
    def __init__(self) -> None:
        self.offset, self.tensors = HEADER.size, 0

    def index(self, entry: Any, index_at: int) -> Index:
        folders = entry["folders"]
        if not isinstance(folders, dict | None):
            raise TypeError("folders must map names to modes")
        for name, mode in (folders or {}).items():
            _path(name), _number(mode, 0o777)
        check_counts(len(_list(entry["files"])) + len(folders or ()), 0)
        members: list[Member] = []
        for file in entry["files"]:
            members.append(self.member(file, members))
        names = [member.name for member in members] + list(folders or ())
        if len(set(names)) < len(names):
            raise ValueError("two files have one name")
        if folders is None and (len(names) != 1 or "/" in names[0]):
            raise ValueError("an archive of one file must name just that file")
        if homeless := [n for n in names if "/" in n and n.rpartition("/")[0] not in (folders or ())]:
            raise ValueError(f"the folder of the name {homeless[0]!r:.200} is not listed")
        if self.offset != index_at:
            raise ValueError("the pieces do not fill the archive")
        return Index(members, folders)

    def member(self, entry: Any, earlier: list[Member]) -> Member:
        name, mode = _path(entry["name"]), _number(entry["mode"], 0o777)
        if "copy_of" in entry:
            number = _number(entry["copy_of"], len(earlier) - 1)
            return replace(earlier[number], name=name, mode=mode, copy_of=number)
        parts = list(map(self.part, _list(entry["parts"])))
        if any(not a.tensor and not b.tensor for a, b in pairwise(parts)):
            raise ValueError(f"{name!r} has two parts in a row that are no tensors")
        tensors = [part.tensor.name for part in parts if part.tensor]
        if len(set(tensors)) < len(tensors):
            raise ValueError(f"two tensors of {name!r} have one name")
        return Member(name, mode, st.checked_metadata(entry["metadata"]), parts)

    def part(self, entry: Any) -> Part:
        part = Part(None, list(map(self.piece, _list(entry["pieces"]))))
        if "name" not in entry:
            if not part.pieces:
                raise ValueError("a part is empty")
            return part
        self.tensors += 1
        check_counts(0, self.tensors)
        tensor = st.checked_tensor(entry["name"], entry["dtype"], entry["shape"], part.size)
        if any(piece.size % st.coding_dtype(tensor)[1] for piece in part.pieces):
            raise ValueError(f"a piece of tensor {tensor.name!r} splits a value")
        return Part(tensor, part.pieces)

    def piece(self, entry: Any) -> Piece:
        coding, size, stored, stored_sum, plain_sum = _list(entry)
        _number(size, min(PIECE_BYTES, _MAX_RATIO * _number(stored, PIECE_BYTES)))
        if coding not in CODINGS:
            raise ValueError(f"the coding {coding!r:.50} is unknown")
        if not size or stored % ALIGNMENT or (coding == "plain" and stored != size + -size % ALIGNMENT):
            raise ValueError("a piece's sizes contradict each other")
        plain_sum = None if plain_sum is None else _number(plain_sum, 2**64 - 1)
        self.offset += stored
        return Piece(coding, size, stored, _number(stored_sum, 2**64 - 1), plain_sum, self.offset - stored)
