"""Triton device functions that read cache entries and queries as tiles for the matrix units.

A lane decodes RUN neighbouring channels of an entry, which have one scale in every layout.
"""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.access import load
from bitpress._core.device import Words, look_up, pick_bytes, pointer
from bitpress._core.elements import as_float, pack, to_float, unpack, unpack_e4m3
from bitpress._core.floats import load_floats, store_floats, stored_type, type_of
from bitpress.kv import job
from bitpress.kv.kernels.pages import data_bytes

RUN = tl.constexpr(16)


@triton.jit
def product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b`, with float32 operands at their full precision."""
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def tile_pointers(
    rows: tl.tensor, COUNT: tl.constexpr, DTYPE: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tensor:
    """To COUNT numbers at each of `rows`, which are aligned to ALIGN bytes."""
    return tl.multiple_of(pointer(rows, DTYPE)[:, None] + tl.arange(0, COUNT)[None, :], (ALIGN, ALIGN))


@triton.jit
def load_rows(
    rows: tl.tensor, exists: tl.tensor, COUNT: tl.constexpr, KIND: tl.constexpr, ARCH: tl.constexpr
) -> tl.tensor:
    """Floats as operands, or zeros."""
    return load_floats(tile_pointers(rows, COUNT, stored_type(KIND, ARCH), 16), exists[:, None], KIND, ARCH)


@triton.jit
def store_rows(
    rows: tl.tensor, x: tl.tensor, exists: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr
) -> None:
    store_floats(tile_pointers(rows, x.shape[1], stored_type(KIND, ARCH), 16), x, exists[:, None], KIND, ARCH)


@triton.jit
def _load_run(address: tl.tensor, exists: tl.tensor, WORDS: tl.constexpr, ALIGN: tl.constexpr) -> Words:
    """Triton's own loads, whose layout it then keeps for the whole tile."""
    STEP: tl.constexpr = min(WORDS, 4)
    KNOWN: tl.constexpr = min(ALIGN, 4 * STEP)
    words: Words = ()
    for at in tl.static_range(0, WORDS, STEP):
        some = pointer(address, tl.uint32)[:, :, None] + (at + tl.arange(0, STEP))[None, None, :]
        some = tl.reshape(some, (address.shape[0], address.shape[1] * STEP))
        inside = tl.reshape(
            tl.broadcast_to(exists[:, :, None], (address.shape[0], address.shape[1], STEP)), some.shape
        )
        some = tl.max_contiguous(tl.multiple_of(some, (KNOWN, KNOWN)), (1, STEP))
        x = tl.reshape(
            tl.load(some, tl.max_constancy(inside, (1, STEP)), 0), (address.shape[0], address.shape[1], STEP)
        )
        if STEP == 2:
            words += tl.split(x)
        else:
            even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], 2, 2)))
            first, third = tl.split(even)
            second, fourth = tl.split(odd)
            words += (first, second, third, fourth)
    return words


@triton.jit
def _fetch(
    found: Words, WIDTH: tl.constexpr, LAYOUT: tl.constexpr, ALIGN: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    """The words and scale bits of each run of what `find_entry` found, or zeros."""
    channel = tl.arange(0, WIDTH // RUN)[None, :] * RUN
    data, scales, exists = found[0][:, None], found[1][:, None], found[2][:, None] & (channel >= 0)
    if LAYOUT == job.FLASHMLA:
        rotary = tl.maximum(channel - job.FLASHMLA_PLAIN, 0)
        words = _load_run(data + (channel + rotary), exists, 4, ALIGN)
        words += _load_run(data + (channel + rotary) + 16, exists & (channel >= job.FLASHMLA_PLAIN), 4, ALIGN)
        scale = load(scales + channel // 64, exists, 1, ARCH)
    else:
        BYTES: tl.constexpr = data_bytes(LAYOUT, RUN)
        words = _load_run(data + channel // RUN * BYTES, exists, BYTES // 4, ALIGN)
        if LAYOUT == job.FP8_SCALED:
            scale = load(scales + channel // 128 * 4, exists, 4, ARCH)
        elif LAYOUT == job.MXFP4:
            scale = load(scales + channel // 32, exists, 1, ARCH)
        else:
            scale = words[0]
    return words, scale


@triton.jit
def _convert(words: Words, FROM: tl.constexpr, TO: tl.constexpr, ARCH: tl.constexpr) -> Words:
    return words if FROM == TO else pack(unpack(words, RUN, FROM), TO, ARCH)


@triton.jit
def _interleave(parts: Words, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    if len(parts) == STEP:
        x = parts[FIRST]
    else:
        x = tl.join(_interleave(parts, FIRST, 2 * STEP), _interleave(parts, FIRST + STEP, 2 * STEP))
    return x


@triton.jit
def _settle(x: tl.tensor) -> tl.tensor:
    """An opaque step, or Triton would change the layout for each product first, and decode after that."""
    return tl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 32 // x.dtype.primitive_bitwidth
    )


@triton.jit
def read_entries(
    found: Words,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    KIND: tl.constexpr,
    ALIGN: tl.constexpr,
    ARCH: tl.constexpr,
) -> tl.tensor:
    """A tile of entries by channels, rounded to KIND."""
    stored, scale = _fetch(found, WIDTH, LAYOUT, ALIGN, ARCH)
    if LAYOUT == job.FP8:
        words = pack(unpack_e4m3(stored, ARCH), KIND, ARCH)
    elif LAYOUT == job.FP8_SCALED or LAYOUT == job.MXFP4 or LAYOUT == job.FLASHMLA:
        codes = unpack(stored, RUN, kinds.E2M1) if LAYOUT == job.MXFP4 else unpack_e4m3(stored[:4], ARCH)
        factor = to_float(scale, 0, kinds.F32 if LAYOUT == job.FP8_SCALED else kinds.E8M0)
        values: Words = ()
        for k in tl.static_range(RUN):
            values += (codes[k] * factor,)
        words = pack(values, KIND, ARCH)
    else:
        words = _convert(stored, LAYOUT, KIND, ARCH)
    if LAYOUT == job.FLASHMLA:
        rotary = _convert(stored, kinds.BF16, KIND, ARCH)
        is_plain = tl.arange(0, scale.shape[1])[None, :] * RUN < job.FLASHMLA_PLAIN
    parts: Words = ()
    for k in tl.static_range(len(words)):
        word = tl.where(is_plain, words[k], rotary[k]) if LAYOUT == job.FLASHMLA else words[k]
        if KIND == kinds.F32:
            parts += (word.to(tl.float32, bitcast=True),)
        else:
            parts += (word.to(tl.uint16), (word >> 16).to(tl.uint16))
    x = tl.reshape(_interleave(parts, 0, 1), (scale.shape[0], scale.shape[1] * RUN))
    return x if KIND == kinds.F32 else _settle(x).to(type_of(KIND), bitcast=True)


@triton.jit
def _largest_byte(word: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.maximum(word & 255, word >> 8 & 255), tl.maximum(word >> 16 & 255, word >> 24))


@triton.jit
def read_as_e4m3(found: Words, LAYOUT: tl.constexpr, ALIGN: tl.constexpr, ARCH: tl.constexpr) -> Words:
    """Entries of 128 channels as E4M3, and a scale for each. sm_89 and later.

    MXFP4's codes are exact in it while their group's scale is within 2^14 of the entry's largest.
    """
    data, scales, exists = found
    if LAYOUT == job.MXFP4:
        group, scale_bytes = tl.arange(0, 4)[None, :], tl.load(pointer(scales, tl.uint32), exists, 0)
        words = _load_run(data[:, None] + group * 16, exists[:, None] & (group >= 0), 4, ALIGN)
        below = _largest_byte(scale_bytes)[:, None] - (
            scale_bytes[:, None] >> (group * 8).to(tl.uint32) & 255
        )
        unit = as_float((133 - tl.minimum(below, 133)) << 23)
        sizes: Words = ()
        for code in tl.static_range(8):
            sizes += (unit * to_float(tl.full(unit.shape, code, tl.uint32), 0, kinds.E2M1),)
        table = pack(sizes, kinds.E4M3, ARCH)
        parts: Words = ()
        for k in tl.static_range(8):
            codes = (words[k // 2] & 0x77777777) >> (k % 2 * 16)
            signs = pick_bytes(words[k // 2] << 4, words[k // 2], 0x7362 if k % 2 else 0x5140, ARCH)
            word = look_up(table[0], table[1], codes, ARCH) | signs & 0x80808080
            for byte in tl.static_range(4):
                parts += ((word >> (8 * byte)).to(tl.uint8),)
        x = _settle(tl.reshape(_interleave(parts, 0, 1), (data.shape[0], 128))).to(
            tl.float8e4nv, bitcast=True
        )
        scale = to_float(_largest_byte(scale_bytes), 0, kinds.E8M0) * 2.0**-6
    else:
        x = tl.load(tile_pointers(data, 128, tl.float8e4nv, ALIGN), exists[:, None])
        scale = tl.load(pointer(scales, tl.float32), exists) if LAYOUT == job.FP8_SCALED else 1.0
    return x, scale
