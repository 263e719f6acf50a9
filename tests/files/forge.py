"""Takes archives apart and puts them together by docs/format.md, and runs the commands' work on them."""

import json
import struct
from functools import cache
from pathlib import Path

import xxhash

from bitpress.files import restore, sources, writer
from bitpress.files.archive import Archive

GOLDEN = Path(__file__).parent / "golden"
MAGIC = b"\xb7BPA\r\n\x1a\n"


def split(data):
    """The bytes before the index, and the index."""
    length, checksum, magic = struct.unpack("<QQ8s", data[-24:])
    assert (data[:16], magic) == (MAGIC + struct.pack("<Q", 1), MAGIC)
    assert xxhash.xxh3_64_intdigest(data[-24 - length : -16]) == checksum
    return data[: -24 - length], json.loads(data[-24 - length : -24])


def join(front, index):
    text = index if isinstance(index, bytes) else json.dumps(index).encode()
    text += struct.pack("<Q", len(text))
    return bytes(front) + text + struct.pack("<Q", xxhash.xxh3_64_intdigest(text)) + MAGIC


def pieces(index):
    """Each piece's offset, its entry, and its part."""
    offset = 16
    for file in index["files"]:
        for part in file.get("parts", ()):
            for piece in part["pieces"]:
                yield offset, piece, part
                offset += piece[2]


def pack(source, path, level="dense"):
    writer.pack(sources.find(str(source)), path, level, False, lambda _: None)


def verify(path):
    with (archive := Archive(path)).file:
        restore.verify(archive, lambda _: None)


def unpack(path, target):
    with (archive := Archive(path)).file:
        restore.unpack(archive, target, False, lambda _: None)


def contents(folder):
    """Each file's bytes, and None for each subfolder."""
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in folder.rglob("*")}


@cache
def cache_config():
    """That of the golden cache: a layer with a window of 24, and a full one."""
    import transformers

    return transformers.Gemma2Config(num_hidden_layers=2, sliding_window=24)
