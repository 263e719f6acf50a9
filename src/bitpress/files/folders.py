"""A model's files, read in the same way from a folder on disk and from one in an archive."""

import io
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO, NamedTuple

import torch

from bitpress._core.memory import CPU, empty
from bitpress._core.threads import spread
from bitpress.files import safetensors_header as st
from bitpress.files.archive import Archive
from bitpress.files.index import Member
from bitpress.files.pieces import read_exactly
from bitpress.files.reader import load_part
from bitpress.files.restore import restore_member
from bitpress.files.sources import walk

_THREAD_BYTES = 8 << 20


class Stored(NamedTuple):
    tensor: st.Tensor
    read: Callable[[torch.device], torch.Tensor]  # its bytes


Contents = tuple[list[Stored], dict[str, str] | None]


class DiskFile(NamedTuple):
    path: Path

    @property
    def status(self) -> tuple[int, int]:
        """Size and mode."""
        status = self.path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{self.path} is not a regular file")
        return status.st_size, status.st_mode & 0o777

    def copy_to(self, out: BinaryIO) -> None:
        with self.path.open("rb") as file:
            shutil.copyfileobj(file, out)

    def open_tensors(self, stack: ExitStack) -> Contents:
        _ = self.status
        file = stack.enter_context(self.path.open("rb"))
        spans, metadata = st.read(file)
        return [
            Stored(span.tensor, partial(self._read, file, span)) for span in spans if span.tensor
        ], metadata

    def _read(self, file: BinaryIO, span: st.Span, device: torch.device) -> torch.Tensor:
        if file.closed:
            raise ValueError(f"{self.path} has been closed")
        data = empty(span.size, torch.uint8, CPU)
        view = data.numpy()
        if not all(
            spread(lambda a, b: read_exactly(file, span.start + a, view[a:b]), span.size, _THREAD_BYTES)
        ):
            raise ValueError(f"{self.path} has been cut short since it was opened")
        return data.to(device)


class PackedFile(NamedTuple):
    archive: Archive
    member: Member

    @property
    def status(self) -> tuple[int, int]:
        return self.member.size, self.member.mode

    def copy_to(self, out: BinaryIO) -> None:
        restore_member(self.archive, self.member, out, lambda _: None)

    def open_tensors(self, _: ExitStack) -> Contents:
        parts = ((part, part.tensor) for part in self.member.parts)
        found = [Stored(tensor, partial(load_part, *self, part)) for part, tensor in parts if tensor]
        return found, self.member.metadata


File = DiskFile | PackedFile


def read_bytes(file: File) -> bytes:
    file.copy_to(out := io.BytesIO())
    return out.getvalue()


def on_disk(folder: Path) -> dict[str, File]:
    """A folder's files by name. Broken links are among them, and fail when they are read."""
    with os.scandir(folder) as entries:
        return {entry.name: DiskFile(folder / entry.name) for entry in entries if not entry.is_dir()}


def below(folder: Path) -> dict[str, File]:
    """The files of subfolders that are not hidden, by their relative paths."""
    subfolders = [path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(".")]
    found = (entry for path in subfolders for entry in walk(path, f"{path.name}/", (folder.resolve(),)))
    return {name: DiskFile(path) for name, path, status in found if stat.S_ISREG(status.st_mode)}


def in_archive(archive: Archive, subfolder: str | None) -> dict[str, File]:
    """All files under a subfolder; by default the top one, or the only one that has tensors."""
    members = [(PurePosixPath(member.name), member) for member in archive.index.members]
    holding = {path.parent for path, _ in members if st.is_named_so(path.name)}
    wanted = holding.pop() if subfolder is None and len(holding) == 1 else PurePosixPath(subfolder or ".")
    inside = ((path.relative_to(wanted), member) for path, member in members if wanted in path.parents)
    return {str(path): PackedFile(archive, member) for path, member in inside}
