"""Starts the kernels on bands that are dense, aligned and have their channels last."""

from functools import lru_cache
from math import gcd, prod
from operator import mul
from typing import Any

import torch

from bitpress._core import backend, kinds, launch
from bitpress._core.checks import FLOATS, Facts, facts
from bitpress._core.integers import power_of_two
from bitpress._core.lazy import load

_KERNELS = "bitpress.tiling.kernels"
_TILE = 4096  # numbers in a tile of a norm
_RUN, PIECES = 512, 6  # units that a program gathers; tensors that a launch does
_SIDE = 64  # of a tile that is turned
_float_bits = lru_cache(64)(kinds.float_bits)


def serves(device: torch.device, dtype: torch.dtype) -> bool:
    return backend.uses_triton(device) and dtype in FLOATS


def _align(channels: int) -> int:
    return 1 if channels % 8 else 8


def _tiles(inputs: int, outputs: int, item: int, large: bool, machine: backend.Hardware) -> tuple[int, ...]:
    """Pixels, outputs and inputs of a step; stages; lanes. Tuned on an H100."""
    block = gcd(inputs, 128 // item) if inputs % 16 == 0 else 32
    columns = min(max(power_of_two(outputs), 16), 64)
    if large and item == 2 and inputs % 16 == 0 and machine.capability == 90 and outputs > 64:
        return (256, 128, block, 4, 256) if -outputs % 128 < 64 else (256, 64, block, 4, 128)
    roomy = machine.shared_bytes >= 160 << 10
    block, stages = block if roomy else min(block, 64 // item), 3 if machine.shared_bytes else 1
    return 128, columns, block, stages, 128 if inputs % 16 == 0 else 256


@lru_cache(4096)
def _plan_convolution(
    x: Facts,
    weight: torch.Size,
    out: torch.Size,
    stride: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
) -> launch.Start:
    device, dtype, _, strides = x
    inputs, outputs, taps = weight[1], out[1] // groups, (1, 1, *weight[2:])[-3:]
    depthwise, pixels = inputs == outputs == 1, out.numel() // out[1]
    groups, outputs = (1, groups) if depthwise else (groups, outputs)
    pixel_steps, tap_steps = ((0, 0, *map(mul, strides[2:], steps))[-3:] for steps in (stride, dilation))
    tiles = _tiles(inputs, outputs, dtype.itemsize, pixels * outputs >= 1 << 22, backend.hardware(device))
    tiles = (32, tiles[1], 16, 1, 128) if depthwise else tiles
    rest = (pixels, *(1, 1, *out[2:])[-3:], groups, inputs, outputs), (strides[0], *pixel_steps), tap_steps
    aligns = 1 if inputs % 16 else 8, _align(outputs)
    constants = FLOATS[dtype], prod(taps), *taps[1:], int(depthwise), *aligns, *tiles
    programs = -(-pixels // tiles[0]) * -(-outputs // tiles[1]) * groups
    return launch.bind(device.index, (load(_KERNELS).CONVOLUTION,), (programs,), rest, constants)


def convolve(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, *settings: Any
) -> None:
    """Without padding. The settings are stride, dilation and groups."""
    start = _plan_convolution(facts(x), weight.shape, out.shape, *settings)
    start((x.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr()))


@lru_cache(4096)
def _plan_turn(last: Facts, others: tuple[int, ...], to_last: bool) -> launch.Start:
    device, dtype, shape, strides = last
    pixels, channels = shape.numel() // shape[1], shape[1]
    sizes = pixels, *(1, 1, *shape[2:])[-3:], channels, others[1]
    steps = ((given[0], *(0, 0, *given[2:])[-3:]) for given in (strides, others))
    programs = -(-pixels // _SIDE) * -(-channels // _SIDE)
    constants = dtype.itemsize, int(to_last), _SIDE
    return launch.bind(device.index, (load(_KERNELS).TURN,), (programs,), (sizes, *steps), constants)


def turn(last: torch.Tensor, other: torch.Tensor, to_last: bool) -> None:
    """Copies `other` to `last`, whose channels are adjacent, or the other way."""
    _plan_turn(facts(last), other.stride(), to_last)((last.data_ptr(), other.data_ptr()))


@lru_cache(4096)
def _plan_gather(band: Facts, boxes: tuple[tuple[int, torch.Size, tuple[int, ...]], ...]) -> launch.Start:
    device, dtype, shape, strides = band
    numbers, more = list[int](), 5 - len(shape)
    for offset, size, steps in boxes:
        for dim in (0, *range(2, len(shape))):
            numbers += offset // strides[dim] % shape[dim], size[dim], steps[dim] * dtype.itemsize
            numbers += (0, 1, 0) * (0 if dim else more)
    sizes = *(1, 1, *shape[2:])[-3:], shape[1] * dtype.itemsize // 16
    programs = shape[0] * sizes[0] * sizes[1] * -(-sizes[2] * sizes[3] // _RUN)
    rest = sizes, (*numbers, *[0] * 12 * (PIECES - len(boxes)))
    return launch.bind(device.index, (load(_KERNELS).GATHER,), (programs,), rest, (PIECES, _RUN))


def gather(band: torch.Tensor, pieces: list[tuple[int, torch.Tensor]]) -> None:
    """Fills a band with up to PIECES tensors, each at its offset, and zeros. All is in 16-byte units."""
    start = _plan_gather(facts(band), tuple([(offset, x.shape, x.stride()) for offset, x in pieces]))
    start((band.data_ptr(), *[x.data_ptr() for _, x in pieces], *[0] * (PIECES - len(pieces))))


def add_moments(x: torch.Tensor, sums: torch.Tensor) -> None:
    """`x` is (batch, pixels, channels), here and below."""
    (batch, pixels, channels), parts = x.shape, sums.shape[1]
    across = min(power_of_two(channels), 128)
    arguments = (x.data_ptr(), sums.data_ptr()), (pixels, channels, parts)
    constants = FLOATS[x.dtype], _align(channels), _TILE // across, across
    programs = batch * parts * -(-channels // across)
    launch.launch(x.device.index, (load(_KERNELS).MOMENTS,), (programs,), arguments, constants)


def apply_affine(
    x: torch.Tensor, coefficients: torch.Tensor, out: torch.Tensor, activation: int, floor: float | None
) -> None:
    (batch, pixels, channels), scales = x.shape, coefficients.data_ptr()
    across = min(power_of_two(channels), 128 if floor is None else _TILE)
    addresses = x.data_ptr(), scales, scales + coefficients.nbytes // 2, out.data_ptr()
    sizes = pixels, channels, channels * (coefficients.shape[1] > 1), _float_bits(floor or 0)
    down, unit = _TILE // across, int(floor is not None)
    constants = FLOATS[x.dtype], FLOATS[out.dtype], activation, unit, _align(channels), down, across
    programs = batch * -(-pixels // down) * -(-channels // across)
    launch.launch(x.device.index, (load(_KERNELS).AFFINE,), (programs,), (addresses, sizes), constants)
