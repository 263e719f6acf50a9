"""Output that appears whole or not at all. Until then it has a hidden name that ends in `.partial`."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL = ".bitpress-{}.partial"


def _exists_error(path: Path) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "already exists; --force replaces it", str(path))


def _partial_in(folder: Path) -> Path:
    if not folder.is_dir():
        raise FileNotFoundError(errno.ENOENT, "no such folder", str(folder))
    return folder / PARTIAL.format(secrets.token_hex(6))


def check_file_target(path: Path, replace: bool) -> None:
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "is a folder, where a file is to be written", str(path))
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a device or pipe, where a file is to be written")
    if os.path.lexists(path) and not replace:
        raise _exists_error(path)


@contextmanager
def durable_file(path: Path, mode: int) -> Iterator[BinaryIO]:
    """A new file, whose bytes are on the disk when the block ends."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def new_file(path: Path, replace: bool, mode: int = 0o666) -> Iterator[BinaryIO]:
    check_file_target(path, replace)
    partial = _partial_in(path.parent)
    try:
        with durable_file(partial, mode) as file:
            yield file
        if not replace:
            try:
                os.link(partial, path)  # unlike a rename, fails if the name was taken meanwhile
                return
            except OSError:  # or the file system has no links
                check_file_target(path, replace)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path, replace: bool) -> Iterator[Path]:
    """Yields a folder to fill. If `path` exists, the finished files move into it and others stay."""
    merge = os.path.lexists(path)
    if merge and not path.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "is a file, where a folder is to be written", str(path))
    if merge and not replace and any(path.iterdir()):
        raise _exists_error(path)
    partial = _partial_in(path if merge else path.parent)
    partial.mkdir()
    try:
        yield partial
        if merge:
            _move_into(partial, path, replace)
        else:
            partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _move_into(source: Path, target: Path, replace: bool) -> None:
    moves = [(path, target / path.relative_to(source)) for path in sorted(source.rglob("*"))]
    for path, goal in moves:  # all that can be foreseen fails before the first file moves
        if path.is_file():
            check_file_target(goal, replace)
        elif goal.is_symlink() or goal.is_file():
            raise NotADirectoryError(
                errno.ENOTDIR, "is a link or file, where a folder is to be written", str(goal)
            )
    for path, goal in moves:
        if path.is_dir():
            goal.mkdir(path.stat().st_mode & 0o777, exist_ok=True)
        else:
            path.replace(goal)
