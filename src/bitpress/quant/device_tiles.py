"""The Triton device function that finds a program's tile."""

import triton
import triton.language as tl

from bitpress._core.device import Words


@triton.jit
def find_tile(tiles_down: tl.tensor, tiles_across: tl.tensor) -> Words:
    """This program's matrix, and its tile's place down and across it."""
    program = tl.program_id(0).to(tl.uint32)
    down, across = tiles_down.to(tl.uint32), tiles_across.to(tl.uint32)
    band = program // across
    matrix = band // down
    return matrix.to(tl.int64), (band - matrix * down).to(tl.int32), (program - band * across).to(tl.int32)
