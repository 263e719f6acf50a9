"""Turns an archive back into its files, or only checks that it could."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from bitpress._core.errors import CorruptDataError
from bitpress._core.memory import Bytes
from bitpress._core.threads import map_ahead
from bitpress.files import atomic
from bitpress.files.archive import Archive, Place
from bitpress.files.index import Member, checksum

Advance = Callable[[int], None]


def restore_member(archive: Archive, member: Member, out: BinaryIO | None, advance: Advance) -> None:
    def decode(place: Place) -> Bytes:
        data = np.empty(place.piece.size, np.uint8)
        archive.decode(place, torch.from_numpy(data))
        with archive.blaming(place):
            if place.piece.plain_checksum is not None and place.piece.plain_checksum != checksum(data.data):
                raise CorruptDataError("it decodes to other bytes than were packed")
        return data

    with map_ahead(
        decode, (Place(member, part, piece) for part in member.parts for piece in part.pieces)
    ) as results:
        for data in results:
            if out:
                out.write(data.data)
            advance(data.size)


def verify(archive: Archive, advance: Advance) -> None:
    for member in archive.index.originals():
        restore_member(archive, member, None, advance)


def unpack(archive: Archive, target: Path, replace: bool, advance: Advance) -> Path:
    """Returns what it wrote: `target`, or for one file and a folder as the target, the file in there."""
    members, folders = archive.index.members, archive.index.folders
    goals = (
        [inside(target, member.name) for member in members]
        if folders is not None or target.is_dir()
        else [target]
    )
    own = os.fstat(archive.file.fileno())
    for goal in goals:
        if goal.exists() and os.path.samestat(goal.stat(), own):
            raise ValueError(f"{goal} is the archive being unpacked")
    if folders is None:
        with atomic.new_file(goals[0], replace, members[0].mode) as out:
            restore_member(archive, members[0], out, advance)
        return goals[0]
    with atomic.new_folder(target, replace) as partial:
        for name, mode in sorted(folders.items()):
            inside(partial, name).mkdir(mode | 0o700)
        for member in members:
            with atomic.durable_file(inside(partial, member.name), member.mode | 0o400) as out:
                if member.copy_of is None:
                    restore_member(archive, member, out, advance)
                    continue
                with inside(partial, members[member.copy_of].name).open("rb") as original:
                    shutil.copyfileobj(original, out)
                advance(out.tell())
    return target


def inside(folder: Path, name: str) -> Path:
    """The index has refused what escapes everywhere; this refuses drives and backslashes where they do."""
    with suppress(UnicodeEncodeError):
        if os.fsencode(name) and not Path(name).anchor and Path(name).parts == tuple(name.split("/")):
            return folder / name
    raise CorruptDataError(f"the name {name!r} is not a path inside the archive on this system")
