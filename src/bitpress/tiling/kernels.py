"""The Triton kernels for bands, which have their channels last. ALIGN is how many channels are known to be
aligned, 8 or 1."""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.access import load_words, store_words
from bitpress._core.device import Words, pointer
from bitpress._core.elements import as_float
from bitpress._core.floats import load_floats, store_floats, stored_type
from bitpress._core.kernel import Kernel


@triton.jit
def _tile(
    base: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    KIND: tl.constexpr,
    ALIGN: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    BYTES: tl.constexpr = min(ALIGN * (KIND % kinds.WIDTHS) // 8, 16)
    return tl.multiple_of(
        pointer(base, stored_type(KIND, ARCH)) + rows[:, None] + columns[None, :], (BYTES, BYTES)
    )


@triton.jit
def _below(index: tl.tensor, bound: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    return index < bound.to(tl.int32) // ALIGN * ALIGN


@triton.jit
def _tap_offset(tap: tl.tensor, steps: Words, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tap // (HEIGHT * WIDTH) * steps[0] + tap // WIDTH % HEIGHT * steps[1] + tap % WIDTH * steps[2]


@triton.jit
def _pixel_offset(at: tl.tensor, lengths: Words, steps: Words) -> tl.tensor:
    """`lengths` are frames, rows and columns. `steps` lead to the next batch item, frame, row and column."""
    frames, rows, columns = lengths
    row = at // columns.to(tl.int32)
    frame = row // rows.to(tl.int32)
    item = frame // frames.to(tl.int32)
    offset = item * steps[0] + (frame - item * frames) * steps[1] + (row - frame * rows) * steps[2]
    return offset + (at - row * columns) * steps[3]


@triton.jit
def convolution_kernel(
    addresses: Words,
    sizes: Words,
    pixel_steps: Words,
    tap_steps: Words,
    KIND: tl.constexpr,
    TAPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTHWISE: tl.constexpr,
    IN_ALIGN: tl.constexpr,
    OUT_ALIGN: tl.constexpr,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A matrix product of output pixels by a group's output channels, over taps and input channels.

    The input is already padded, and the weight is (output channels, taps, input channels of a group). The
    steps, in numbers, lead to the next batch item, frame, row and column of the output, and of the taps.
    """
    x, weight, bias, out = addresses
    pixels, frames, rows, columns, groups, inputs, outputs = sizes
    inputs, outputs = inputs.to(tl.int32), outputs.to(tl.int32)
    blocks = tl.cdiv(outputs, OUTPUTS)
    program, groups = tl.program_id(0), groups.to(tl.int32)
    channel, group = program % blocks * OUTPUTS + tl.arange(0, OUTPUTS), program // blocks % groups
    pixel = program // (blocks * groups) * PIXELS + tl.arange(0, PIXELS)
    at, is_channel = tl.minimum(pixel, pixels.to(tl.int32) - 1), _below(channel, outputs, OUT_ALIGN)
    first = _pixel_offset(at, (frames, rows, columns), pixel_steps) + group * inputs
    filters = (group * outputs + tl.minimum(channel, outputs - 1)).to(tl.int64) * (TAPS * inputs)

    total, k = tl.zeros((PIXELS, OUTPUTS), tl.float32), tl.arange(0, INPUTS)
    if DEPTHWISE:  # told as one group whose inputs are its outputs' own
        for tap in tl.range(0, TAPS):
            offset = _tap_offset(tap, tap_steps, HEIGHT, WIDTH)
            a = load_floats(
                _tile(x, first + offset, channel, KIND, OUT_ALIGN, ARCH), is_channel[None, :], KIND, ARCH
            )
            b = load_floats(pointer(weight, stored_type(KIND, ARCH)) + filters + tap, None, KIND, ARCH)
            total += a.to(tl.float32) * b.to(tl.float32)[None, :]
    else:
        for step in tl.range(0, tl.cdiv(TAPS * inputs, INPUTS), num_stages=STAGES):
            if IN_ALIGN > 1:  # channels in whole blocks; all taps of one come first, for the cache's sake
                tap, block = step % TAPS, step // TAPS * INPUTS
                offset = _tap_offset(tap, tap_steps, HEIGHT, WIDTH) + block
                a = load_floats(_tile(x, first + offset, k, KIND, IN_ALIGN, ARCH), None, KIND, ARCH)
                b = load_floats(
                    _tile(weight, filters + (tap * inputs + block), k, KIND, IN_ALIGN, ARCH), None, KIND, ARCH
                )
            else:
                flat = step * INPUTS + k
                offset = _tap_offset(flat // inputs, tap_steps, HEIGHT, WIDTH) + flat % inputs
                exists = (flat < TAPS * inputs)[None, :]
                a = load_floats(_tile(x, first, offset, KIND, 1, ARCH), exists, KIND, ARCH)
                b = load_floats(_tile(weight, filters, flat, KIND, 1, ARCH), exists, KIND, ARCH)
            total = tl.dot(
                a, tl.trans(b), total, input_precision="tf32x3" if KIND == kinds.F32 and ARCH > 0 else "ieee"
            )
    channel += group * outputs
    added = load_floats(
        pointer(bias, stored_type(KIND, ARCH)) + channel, is_channel & (bias != 0), KIND, ARCH
    )
    places = _tile(out, pixel.to(tl.int64) * (groups * outputs), channel, KIND, OUT_ALIGN, ARCH)
    total += added.to(tl.float32)[None, :]
    store_floats(places, total, (pixel < pixels)[:, None] & is_channel[None, :], KIND, ARCH)


@triton.jit
def moments_kernel(
    addresses: Words,
    sizes: Words,
    KIND: tl.constexpr,
    ALIGN: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Adds every `parts`-th tile to that part's own sums, so that they are the same on every run."""
    x, sums = addresses
    pixels, channels, parts = sizes
    blocks = tl.cdiv(channels, CHANNELS)
    channel = (tl.program_id(0) % blocks).to(tl.int32) * CHANNELS + tl.arange(0, CHANNELS)
    place = tl.program_id(0) // blocks
    start, at, is_channel = place // parts * pixels, place % parts * PIXELS, _below(channel, channels, ALIGN)
    # Around the mean of the band's first pixels, float32 is enough.
    pixel = tl.arange(0, PIXELS)
    some = _tile(x, (start + pixel % pixels) * channels, channel, KIND, ALIGN, ARCH)
    middle = tl.sum(load_floats(some, is_channel[None, :], KIND, ARCH).to(tl.float32), 0) / PIXELS
    first, second = tl.zeros((PIXELS, CHANNELS), tl.float32), tl.zeros((PIXELS, CHANNELS), tl.float32)
    count = at * 0
    while at < pixels:
        inside = (at + pixel < pixels)[:, None] & is_channel[None, :]
        tile = load_floats(
            _tile(x, (start + at + pixel) * channels, channel, KIND, ALIGN, ARCH), inside, KIND, ARCH
        )
        rest = tl.where(inside, tile.to(tl.float32) - middle[None, :], 0.0)
        first, second = first + rest, second + rest * rest
        at, count = at + parts * PIXELS, count + tl.minimum(pixels - at, PIXELS)
    mean = middle.to(tl.float64)
    total, squares = tl.sum(first, 0).to(tl.float64), tl.sum(second, 0).to(tl.float64)
    own = pointer(sums, tl.float64) + place * 2 * channels + channel
    before = tl.load(own, is_channel), tl.load(own + channels, is_channel)
    tl.debug_barrier()
    tl.store(own, before[0] + total + count * mean, is_channel)
    tl.store(own + channels, before[1] + squares + mean * (2 * total + count * mean), is_channel)


@triton.jit
def affine_kernel(
    addresses: Words,
    sizes: Words,
    KIND: tl.constexpr,
    OUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    UNIT: tl.constexpr,
    ALIGN: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """See `Affine`. With UNIT, a tile has all channels."""
    x, scales, shifts, out = addresses
    pixels, channels, coefficient_step, floor_bits = sizes
    blocks, tiles = tl.cdiv(channels, CHANNELS).to(tl.int32), tl.cdiv(pixels, PIXELS).to(tl.int32)
    channel, tile = tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS), tl.program_id(0) // blocks
    item, pixel = tile // tiles, tile % tiles * PIXELS + tl.arange(0, PIXELS)
    is_channel = _below(channel, channels, ALIGN)
    rows, inside = (item * pixels + pixel) * channels, (pixel < pixels)[:, None] & is_channel[None, :]
    y = load_floats(_tile(x, rows, channel, KIND, ALIGN, ARCH), inside, KIND, ARCH).to(tl.float32)
    scale = tl.load(pointer(scales, tl.float32) + item * coefficient_step + channel, is_channel)
    shift = tl.load(pointer(shifts, tl.float32) + item * coefficient_step + channel, is_channel)
    if UNIT:
        length = tl.maximum(
            tl.sqrt(tl.sum(y * y, 1)), as_float(floor_bits.to(tl.uint32)), propagate_nan=tl.PropagateNan.ALL
        )
        y *= (1 / length)[:, None]
    y = y * scale[None, :] + shift[None, :]
    if ACTIVATION == 1:
        y /= 1 + tl.exp(-y)
    elif ACTIVATION == 2:
        y = tl.where(y < 0, 0.0, y)
    store_floats(_tile(out, rows, channel, OUT, ALIGN, ARCH), y, inside, OUT, ARCH)


@triton.jit
def turn_kernel(
    addresses: Words,
    sizes: Words,
    last_steps: Words,
    other_steps: Words,
    ITEM: tl.constexpr,
    TO_LAST: tl.constexpr,
    SIDE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Copies a square of channels and pixels between a band and a tensor in another layout, or back."""
    pixels, channels, channel_step = sizes[0], sizes[4], sizes[5]
    blocks = tl.cdiv(channels.to(tl.int32), SIDE)
    channel = tl.program_id(0) % blocks * SIDE + tl.arange(0, SIDE)
    pixel = tl.program_id(0) // blocks * SIDE + tl.arange(0, SIDE)
    # Where it sees no adjacent numbers, Triton lays the lanes along the first axis.
    inside = (pixel < pixels)[:, None] & (channel < channels)[None, :]
    UNIT: tl.constexpr = tl.uint16 if ITEM == 2 else tl.uint32
    last = pointer(addresses[0], UNIT) + _pixel_offset(pixel, sizes[1:4], last_steps)[:, None]
    other = pointer(addresses[1], UNIT) + _pixel_offset(pixel, sizes[1:4], other_steps)[:, None]
    last, other = last + channel[None, :], other + channel[None, :] * channel_step
    tl.store(last if TO_LAST else other, tl.load(other if TO_LAST else last, inside), inside)


@triton.jit
def gather_kernel(
    addresses: Words, sizes: Words, boxes: Words, PIECES: tl.constexpr, RUN: tl.constexpr, ARCH: tl.constexpr
) -> None:
    """Writes RUN units of 16 bytes of one line of a band: from the piece that lies there, or zeros.

    A piece's box is its start, its length and its step in bytes, for the batch and three dimensions.
    """
    depth, height = sizes[0].to(tl.uint32), sizes[1].to(tl.uint32)
    width, units = sizes[2].to(tl.uint32), sizes[3].to(tl.uint32)
    runs, program = (width * units + (RUN - 1)) // RUN, tl.program_id(0).to(tl.uint32)
    line, unit = program // runs, program % runs * RUN + tl.arange(0, RUN).to(tl.uint32)
    place, column = (line // height // depth, line // height % depth, line % height), unit // units
    source = tl.zeros((RUN,), tl.int64)
    for k in tl.static_range(PIECES):
        first, crosses = addresses[1 + k].to(tl.int64), line == line
        for dim in tl.static_range(3):
            at = place[dim] - boxes[12 * k + 3 * dim].to(tl.uint32)
            crosses &= at < boxes[12 * k + 3 * dim + 1].to(tl.uint32)
            first += at.to(tl.int64) * boxes[12 * k + 3 * dim + 2]
        if crosses:
            own = column - boxes[12 * k + 9].to(tl.uint32)
            found = first + own.to(tl.int64) * boxes[12 * k + 11]
            source = tl.where(own < boxes[12 * k + 10].to(tl.uint32), found, source)
    words = load_words(source + (unit - column * units).to(tl.int64) * 16, source != 0, 4, ARCH)
    target = addresses[0] + (line.to(tl.int64) * (width * units) + unit) * 16
    store_words(target, words, column < width, ARCH)


GATHER, TURN = Kernel(gather_kernel, 128), Kernel(turn_kernel, 256)
CONVOLUTION = Kernel(convolution_kernel, lambda constants: constants[-1])
MOMENTS, AFFINE = Kernel(moments_kernel, 256), Kernel(affine_kernel, 256)
