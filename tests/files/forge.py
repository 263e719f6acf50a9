"""Takes archives apart and puts them together by docs/format.md."""

import json
import struct

import xxhash

MAGIC = b"\xb7BPA\r\n\x1a\n"


def split(data):
    """The bytes before the index, and the index."""
    length, checksum, magic = struct.unpack("<QQ8s", data[-24:])
    assert (data[:16], magic) == (MAGIC + struct.pack("<Q", 1), MAGIC)
    assert xxhash.xxh3_64_intdigest(data[-24 - length : -16]) == checksum
    return data[: -24 - length], json.loads(data[-24 - length : -24])


def join(front, index):
    text = json.dumps(index).encode()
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
