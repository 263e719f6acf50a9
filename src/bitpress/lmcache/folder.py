"""A folder with an archive for each chunk.

A file's name is a hash of its key, so that no model's name or salt is ever part of a path. The key itself is
in the archive's metadata.
"""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from bitpress._core.errors import CorruptDataError
from bitpress.files.atomic import PARTIAL
from bitpress.files.reader import open_file
from bitpress.files.writer import save_file

_ABANDONED = 3600  # seconds after which a partial file is no other server's work in progress


class ChunkFolder:
    def __init__(self, path: Path, level: str) -> None:
        path.mkdir(0o700, parents=True, exist_ok=True)  # a KV cache gives away its prompts
        self.path, self._level = path, level
        for partial in path.glob(PARTIAL.format("*")):
            with suppress(FileNotFoundError):
                if time.time() - partial.stat().st_mtime > _ABANDONED:
                    partial.unlink()

    def file(self, key: str) -> Path:
        return self.path / f"{hashlib.sha256(key.encode()).hexdigest()}.bp"

    def write(self, key: str, tensors: Sequence[torch.Tensor]) -> int:
        """Returns the file's bytes."""
        save_file({str(n): x for n, x in enumerate(tensors)}, self.file(key), {"key": key}, level=self._level)
        return self.file(key).stat().st_size

    def read(self, key: str, tensors: Sequence[torch.Tensor]) -> None:
        """Fills contiguous tensors on the CPU. Raises `CorruptDataError` unless the file has just them."""
        wanted = {str(n): x for n, x in enumerate(tensors)}
        with open_file(self.file(key)) as file:
            found = {name: (file.get_dtype(name), file.get_shape(name)) for name in file.keys()}  # noqa: SIM118
            if file.metadata() != {"key": key} or found != {n: (x.dtype, x.shape) for n, x in wanted.items()}:
                raise CorruptDataError("it holds another chunk, or this one in another layout")
            file.load_into(wanted)

    def contents(self) -> Iterator[tuple[str, int]]:
        """The key and the bytes of each chunk, oldest first. Removes those whose key is lost."""
        found = []
        for path in self.path.glob("[0-9a-f]" * 64 + ".bp"):
            with suppress(OSError):
                key, status = "", path.stat()
                with suppress(CorruptDataError), open_file(path) as file:
                    key = (file.metadata() or {}).get("key", "")
                if self.file(key) == path:
                    found.append((status.st_mtime, key, status.st_size))
                else:
                    path.unlink()
        return ((key, size) for _, key, size in sorted(found))
