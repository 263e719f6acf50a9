"""A tensor in compressed form."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
import torch

from bitpress._core.checks import usable_device
from bitpress._core.errors import CorruptDataError
from bitpress._core.graphs import outside_graphs
from bitpress._core.memory import clone_bytes
from bitpress.lossless.buffers import check_buffer, check_holds, read_head
from bitpress.lossless.container import Parts, parse, serialise
from bitpress.lossless.jobs import plan_layout
from bitpress.lossless.levels import find_level

if TYPE_CHECKING:
    from typing_extensions import Buffer


class Compressed:
    """An immutable compressed tensor, made by `compress`, `from_bytes` or `from_buffer`.

    It holds `nbytes` of memory on `device`, and needs nothing else to be decompressed.
    """

    __slots__ = ("_parts",)

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    @property
    def shape(self) -> torch.Size:
        return self._parts.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._parts.dtype

    @property
    def device(self) -> torch.device:
        return self._parts.fixed.device

    @property
    def level(self) -> str:
        return self._parts.level

    @property
    def nbytes(self) -> int:
        return self._parts.fixed.numel() + self._parts.runs.numel()

    @property
    def ratio(self) -> float:
        """The tensor's own size divided by `nbytes`."""
        return self.shape.numel() * self.dtype.itemsize / self.nbytes

    def __repr__(self) -> str:
        return (
            f"Compressed(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}', "
            f"level={self.level!r}, nbytes={self.nbytes}, ratio={self.ratio:.3f})"
        )

    def to(self, device: torch.device | str | int) -> Self:
        """The same data on `device`, moved in compressed form."""
        device = usable_device(device)
        return self if device == self.device else type(self)(_copied(self._parts, device))

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        """As `Tensor.record_stream`: keeps the memory from reuse until `stream` has caught up."""
        self._parts.fixed.record_stream(stream)
        self._parts.runs.record_stream(stream)

    @outside_graphs
    def to_bytes(self) -> bytes:
        """Self-describing bytes under a checksum. Equal tensors give equal bytes on every device."""
        return serialise(self._parts)

    @classmethod
    @outside_graphs
    def from_bytes(cls, blob: "Buffer", device: torch.device | str | int = "cpu") -> Self:
        """Reads what `to_bytes` wrote, from any bytes-like object. Only `bytes` is kept, not copied.

        Raises `CorruptDataError` if the data is damaged, cut short or of an unknown version.
        """
        device, data = usable_device(device), np.frombuffer(memoryview(blob), np.uint8)
        try:
            shared = type(blob) is bytes and device.type == "cpu"
            return cls(parse(data) if shared else _copied(parse(data), device))
        except CorruptDataError as error:
            message = str(error)
        # Frames in a traceback would keep `blob` exported, and a memory map from being closed.
        del data
        raise CorruptDataError(message)

    @classmethod
    @outside_graphs
    def from_buffer(
        cls, buffer: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, level: str = "fast"
    ) -> Self:
        """A trimmed copy of what `compress_into` wrote to `buffer`. Waits for the device."""
        check_buffer(buffer, "buffer")
        shape = torch.Size(shape)
        layout = plan_layout(find_level(level), dtype, shape)
        size, tag = read_head(buffer)
        if (
            tag != layout.tag
            or min(shape, default=0) < 0
            or not layout.fixed <= size <= layout.fixed + layout.spare
        ):
            raise CorruptDataError(
                f"the buffer does not hold a {dtype} tensor of shape {tuple(shape)} at level {level!r}"
            )
        check_holds(size, buffer, "buffer")
        return cls(
            _copied(
                Parts(level, dtype, shape, buffer[: layout.fixed], buffer[layout.fixed : size]), buffer.device
            )
        )


def _copied(parts: Parts, device: torch.device) -> Parts:
    return parts._replace(fixed=clone_bytes(parts.fixed, device), runs=clone_bytes(parts.runs, device))
