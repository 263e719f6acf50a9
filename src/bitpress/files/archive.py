"""An open archive: its index, and checked reads of its pieces."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bitpress._core.errors import CorruptDataError
from bitpress._core.memory import Bytes
from bitpress.files import pieces
from bitpress.files.index import Member, Part, Piece, open_index


class Place(NamedTuple):
    """A piece, and what it belongs to."""

    member: Member
    part: Part
    piece: Piece
    wanted: range | None = None  # its bytes that are of use, if not all


class Archive:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.file, self.index = open_index(self.path)

    @contextmanager
    def blaming(self, place: Place) -> Iterator[None]:
        try:
            yield
        except CorruptDataError as error:
            raise CorruptDataError(
                f"{self.path}: {place.member.describe(place.part)} is damaged: {error}"
            ) from None

    def read(self, place: Place, stored: Bytes) -> None:
        with self.blaming(place):
            if not pieces.read_exactly(self.file, place.piece.offset, stored):
                raise CorruptDataError("the archive is cut short")
            pieces.check(place.piece, place.part.tensor, stored)

    def decode(self, place: Place, out: torch.Tensor) -> None:
        """Reads and decodes on the CPU."""
        stored = np.empty(place.piece.stored, np.uint8)
        self.read(place, stored)
        with self.blaming(place):
            pieces.decode(place.piece, place.part.tensor, torch.from_numpy(stored), out, place.wanted)
