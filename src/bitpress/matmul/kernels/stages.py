"""Triton device functions that bring a step of the kernel for quantized weights through shared memory.

A stage has the step's columns of x, then the codes of the program's rows, then any of their scales. Each
part is row after row, with zeros past a row's end.
"""

import triton
import triton.language as tl

from bitpress._core import shared
from bitpress._core.device import Words


@triton.jit
def x_at(row: tl.tensor, octet: tl.tensor, OCTETS: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """The exchanges, here and for codes, put the eight units that are read together in other banks."""
    return row * (OCTETS * STEP) + (octet ^ (octet >> 3 & OCTETS // 4) ^ (row % 2 * (OCTETS // 2))) * 16


@triton.jit
def codes_at(row: tl.tensor, unit: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    return row * STEP + (unit ^ (row % 2 * 4)) * 16


@triton.jit
def _fetch_rows(
    target: tl.tensor,
    part: Words,
    row: tl.tensor,
    at: tl.tensor,
    ROWS: tl.constexpr,
    BYTES: tl.constexpr,
    UNIT: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Each lane copies the UNIT bytes `at` of its `row`, and of those some rows on, to `target` on."""
    first, row_bytes, rows, length = part
    DOWN: tl.constexpr = row.shape[0] * UNIT // BYTES
    source, rows_left = first + row * row_bytes + at, tl.where(at < length, rows - row, 0)
    tl.static_assert(DOWN <= ROWS)
    for k in tl.static_range(0, ROWS, DOWN):
        shared.fetch_or_clear(target + k * BYTES, source, k < rows_left, UNIT, ARCH)
        source += DOWN * row_bytes


@triton.jit
def fetch_step(
    stage: tl.tensor,
    parts: Words,
    step: tl.tensor,
    OCTETS: tl.constexpr,
    X_ROWS: tl.constexpr,
    HEIGHT: tl.constexpr,
    STEP: tl.constexpr,
    SCALE_STEP: tl.constexpr,
    WARPS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A part is the address of its first row, the bytes from row to row, the rows, and each one's bytes."""
    lane = tl.arange(0, 32 * WARPS)
    X_STEP: tl.constexpr = OCTETS * STEP
    row, unit = lane // (STEP // 16), lane % (STEP // 16)
    target = stage + X_ROWS * X_STEP + codes_at(row, unit, STEP)
    _fetch_rows(target, parts[1], row, step * STEP + unit * 16, HEIGHT, STEP, 16, ARCH)
    row, unit = lane // (X_STEP // 16), lane % (X_STEP // 16)
    target = stage + x_at(row, unit, OCTETS, STEP)
    _fetch_rows(target, parts[0], row, step * X_STEP + unit * 16, X_ROWS, X_STEP, 16, ARCH)
    if SCALE_STEP:
        # Where there are more lanes than words, the rest write zeros behind them.
        UNITS: tl.constexpr = HEIGHT * SCALE_STEP // 4
        row, at = lane // (SCALE_STEP // 4), step * SCALE_STEP + lane % (SCALE_STEP // 4) * 4
        ROWS: tl.constexpr = HEIGHT * max(32 * WARPS // UNITS, 1)
        target = stage + (X_ROWS * X_STEP + HEIGHT * STEP) + lane * 4
        _fetch_rows(target, parts[2], row, at, ROWS, SCALE_STEP, 4, ARCH)
