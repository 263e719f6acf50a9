"""Writes archives, from files or from tensors. Pieces are coded on all threads and written in order."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, reduce
from operator import and_
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch

from bitpress._core.checks import check_tensor, resolved
from bitpress._core.memory import Bytes
from bitpress._core.threads import map_ahead
from bitpress.files import atomic, pieces
from bitpress.files import safetensors_header as st
from bitpress.files.index import (
    HEADER,
    MAGIC,
    VERSION,
    Index,
    Member,
    Part,
    Piece,
    check_counts,
    check_name,
    write_index,
)
from bitpress.files.sources import Source, SourceFile
from bitpress.lossless.jobs import dtype_name
from bitpress.lossless.levels import find_level

_SAFETENSORS_NAMES = {torch_name: name for name, (torch_name, _) in st.DTYPES.items()}


class Lazy(NamedTuple):
    """A tensor that is made when its turn comes."""

    dtype: torch.dtype
    shape: torch.Size
    fetch: Callable[[], torch.Tensor]


class _Task(NamedTuple):
    part: Part  # receives the piece
    fetch: Callable[[], torch.Tensor]


def _write(
    file: BinaryIO, index: Index, tasks: Iterable[_Task], level: str, advance: Callable[[int], None]
) -> None:
    def encode(task: _Task) -> tuple[Part, Piece, Bytes]:
        return task.part, *pieces.encode(task.fetch(), task.part.tensor, level)

    file.write(HEADER.pack(MAGIC, VERSION))
    with map_ahead(encode, tasks) as results:
        for part, piece, stored in results:
            file.write(stored.data)
            part.pieces.append(piece)
            advance(piece.size)
    write_index(index, file)


def pack(source: Source, target: Path, level: str, replace: bool, advance: Callable[[int], None]) -> None:
    """Packs files, and tells `advance` the plain bytes of each piece done."""
    find_level(level)
    if target.exists() and any(os.path.samestat(target.stat(), file.status) for file in source.files):
        raise ValueError(f"{target} is one of the files being packed")
    members = [
        Member(f.name, f.status.st_mode & 0o777, f.metadata, [Part(s.tensor, []) for s in f.spans], f.copy_of)
        for f in source.files
    ]

    def tasks() -> Iterator[_Task]:
        for file, member in zip(source.files, members, strict=True):
            for span, part in zip(file.spans, member.parts, strict=True):
                for start, size in pieces.cut(span.tensor, span.size):
                    yield _Task(part, partial(_read, file, span.start + start, size))

    readers = reduce(and_, (member.mode for member in members), 0o044)  # private files stay private
    with atomic.new_file(target, replace, 0o600 | readers | readers >> 1) as out:
        _write(out, Index(members, source.folders), tasks(), level, advance)


def _read(source: SourceFile, start: int, size: int) -> torch.Tensor:
    data = np.empty(size, np.uint8)
    with source.path.open("rb", buffering=0) as file:
        whole, now = pieces.read_exactly(file, start, data), os.fstat(file.fileno())
    if not whole or (now.st_size, now.st_mtime_ns) != (source.status.st_size, source.status.st_mtime_ns):
        raise ValueError(f"{source.path} changed while it was being packed")
    return torch.from_numpy(data)


def save_file(
    tensors: Mapping[str, torch.Tensor],
    path: str | os.PathLike[str],
    metadata: dict[str, str] | None = None,
    *,
    level: str = "dense",
) -> None:
    """Saves tensors without loss, as `safetensors.torch.save_file` does, into an archive.

    Tensors may be strided or share memory, and are compressed on their own devices. A file at
    `path` is replaced once the new one is whole. `bitpress unpack` turns the archive into safetensors.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must map names to tensors, got {type(tensors).__name__}")
    check_counts(1, len(tensors))
    lazy = {}
    for name, x in tensors.items():
        check_tensor(x, f"tensors[{name!r}]")
        lazy[name] = Lazy(x.dtype, x.shape, partial(resolved, x, "tensor"))
    save_lazily(lazy, path, metadata, level)


def save_lazily(
    tensors: Mapping[str, Lazy], path: str | os.PathLike[str], metadata: dict[str, str] | None, level: str
) -> None:
    find_level(level)
    check_name(Path(path))
    described = [(_describe(name, x), x) for name, x in tensors.items()]
    described.sort(key=lambda pair: -pair[1].dtype.itemsize)  # wide first, so that each is aligned
    sizes = [(tensor, x.shape.numel() * x.dtype.itemsize) for tensor, x in described]
    header = torch.frombuffer(bytearray(st.build(sizes, st.checked_metadata(metadata))), dtype=torch.uint8)
    sources: list[tuple[Part, Callable[[], torch.Tensor]]] = [(Part(None, []), lambda: header)]
    sources += [(Part(tensor, []), x.fetch) for tensor, x in described]

    def tasks() -> Iterator[_Task]:
        for part, fetch in sources:
            x = fetch().detach().contiguous()
            data = x.as_strided((x.numel(),), (1,)).view(torch.uint8)
            if data.is_cuda:  # other threads do not share this one's stream
                torch.cuda.current_stream(data.device).synchronize()
            for start, size in pieces.cut(part.tensor, len(data)):
                yield _Task(part, partial(data.narrow, 0, start, size))

    member = Member("model.safetensors", 0o666, metadata, [part for part, _ in sources])
    with atomic.new_file(Path(path), replace=True) as out:
        _write(out, Index([member], None), tasks(), level, lambda _: None)


def _describe(name: str, x: Lazy) -> st.Tensor:
    if not isinstance(name, str) or name == "__metadata__":
        raise ValueError(f"a tensor's name must be a string other than '__metadata__', got {name!r}")
    dtype, shape = _SAFETENSORS_NAMES.get(dtype_name(x.dtype)), tuple(x.shape)
    if dtype is None or (dtype == "F4" and not shape):
        raise TypeError(f"tensors[{name!r}] is a {x.dtype} tensor, which safetensors cannot describe")
    return st.Tensor(name, dtype, (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape)
