"""How a quantized tensor's numbers are laid out and combined, as data."""

from dataclasses import dataclass

import torch

from bitpress._core import kinds
from bitpress._core.checks import FLOATS

ELEMENTS = {
    "e2m1": kinds.E2M1,
    "e4m3": kinds.E4M3,
    "e5m2": kinds.E5M2,
    "uint4": kinds.UINT4,
    "uint8": kinds.UINT8,
    "int8": kinds.INT8,
}
SCALES = FLOATS | {torch.float8_e4m3fn: kinds.E4M3, torch.float8_e8m0fnu: kinds.E8M0}
ROUNDINGS = ("scale", "value", "output")
MAX_LENGTH = 1 << 30  # of rows and columns, which kernels count in 32 bits


@dataclass(frozen=True)
class Format:
    """A weight is `(code - zero point) * scale`, times or over the global scale, in float32.

    - `element`: what a code is: "e2m1", "e4m3", "e5m2", "uint4", "uint8" or "int8".
    - `block`: the rows and columns that share a scale; 0 stands for all. Edge blocks may be partial.
    - `high_first`: a byte's first 4-bit code is its high nibble.
    - `tiled_scales`: scales lie in tiles of 128 rows by 4 columns, as Blackwell reads them.
    - `global_divides`: the global scale divides.
    - `rounding`: where the global scale comes in. "scale": the scale is multiplied or divided first.
      "value": `code * scale` is multiplied by it or by its reciprocal. "output": as "scale", but it
      and the result are each rounded to the output's dtype.
    - `transposed`: the tensor is the transpose of the matrices that are stored.
    """

    element: str
    block: tuple[int, int]
    high_first: bool = False
    tiled_scales: bool = False
    global_divides: bool = False
    rounding: str = "scale"
    transposed: bool = False

    def __post_init__(self) -> None:
        if self.element not in ELEMENTS:
            raise ValueError(f"element must be one of {list(ELEMENTS)}, got {self.element!r}")
        if self.rounding not in ROUNDINGS:
            raise ValueError(f"rounding must be one of {list(ROUNDINGS)}, got {self.rounding!r}")
        pair = isinstance(self.block, tuple) and len(self.block) == 2
        if not (pair and all(type(length) is int and 0 <= length <= MAX_LENGTH for length in self.block)):
            raise ValueError(f"block must be a tuple of two lengths, got {self.block!r}")
        flags = self.high_first, self.tiled_scales, self.global_divides, self.transposed
        if not all(flag in (False, True) for flag in flags):
            raise ValueError(
                f"high_first, tiled_scales, global_divides and transposed must be bools, got {flags}"
            )
        if self.high_first and self.bits != 4:
            raise ValueError(f"high_first is for 4-bit codes, not {self.element}")

    @property
    def bits(self) -> int:
        return ELEMENTS[self.element] % kinds.WIDTHS

    def row_bytes(self, columns: int) -> int:
        return (columns * self.bits + 7) // 8

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """The rows and columns of a stored matrix's scales, with the padding of tiles."""
        down = -(-rows // self.block[0]) if self.block[0] else 1
        across = -(-columns // self.block[1]) if self.block[1] else 1
        return (down + -down % 128, across + -across % 4) if self.tiled_scales else (down, across)


def nibbles(codes: torch.Tensor) -> torch.Tensor:
    """A byte for each half of the bytes along the last dimension, the low half first."""
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
