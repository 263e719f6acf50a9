"""The fused kernel for quantized weights, which reads them as `QuantizedTensor` has them.

A team is PARTS warps, which share out the columns of TILES tiles. In a step, a lane takes 16 bytes of codes
from one row of each tile, and the same columns of x. Columns go in octets, which have one scale. With EARLY,
a step's loads start a step ahead. With STAGES, steps come through so many stages of shared memory, where
a program's teams share x. With SCALE_STEP, the bytes of a row's scales in a step, so do the scales.
"""

import triton
import triton.language as tl

from bitpress._core import kinds, pairs, shared
from bitpress._core.access import prefetch
from bitpress._core.device import Words, let_next_start, wait_for_previous
from bitpress._core.kernel import Kernel
from bitpress.matmul import job
from bitpress.matmul.kernels import stages, sums
from bitpress.matmul.kernels.codes import Form, decode_octet, lift, load_codes, load_scales
from bitpress.matmul.kernels.inputs import in_pair_order, load_x
from bitpress.quant.device_scales import read_global_scale

AHEAD = tl.constexpr(2)  # steps by which codes come into the L2 cache early


@triton.jit
def _add_octet(
    total: Words, w: Words, TILE: tl.constexpr, x: Words, KIND: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    """For one tile of `w`, and the next if there is one."""
    below = w[min(TILE + 1, len(w) - 1)]
    total = pairs.add_products(total, (w[TILE][:2] + below[:2])[: len(total)], x[:2], KIND, ARCH)
    return pairs.add_products(total, (w[TILE][2:] + below[2:])[: len(total)], x[2:], KIND, ARCH)


@triton.jit
def _load_step(lane_has: Words, byte: tl.tensor, FORM: tl.constexpr, ARCH: tl.constexpr) -> Words:
    """The codes at `byte`, their scales, and x, each unless it is staged. Past the end are the last codes."""
    weight, codes, row, x, length, columns = lane_has
    at = tl.minimum(byte, (length - 1) & -16)
    words = () if FORM.stages else load_codes(codes + at, weight[5], length - at, FORM, ARCH)
    found = () if FORM.scale_step else load_scales(weight, (row, at, columns), FORM, ARCH)
    inputs = () if FORM.stages else load_x(x, byte, 16 // FORM.bits, FORM.x_rows, FORM.aligned, ARCH)
    return words, found, inputs


@triton.jit
def quantized_kernel(
    addresses: Words,
    sizes: Words,
    weight: Words,
    ELEMENT: tl.constexpr,
    SCALE: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    HIGH_FIRST: tl.constexpr,
    TILED: tl.constexpr,
    HAS_GLOBAL: tl.constexpr,
    DIVIDES: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    PAIRED: tl.constexpr,
    GROUPS: tl.constexpr,
    ALIGNED: tl.constexpr,
    SCALE_STEP: tl.constexpr,
    STAGE: tl.constexpr,
    ROOM: tl.constexpr,
    X_ROWS: tl.constexpr,
    TILES: tl.constexpr,
    PARTS: tl.constexpr,
    WARPS: tl.constexpr,
    EARLY: tl.constexpr,
    STAGES: tl.constexpr,
    REGISTERS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """GROUPS is the scales that 16 bytes of codes need. ALIGNED says that rows are whole such units."""
    codes, scales, _, global_scale, global_bits, code_row_step, scale_columns = weight
    count, x_step, rows, columns, _, batches = sizes
    BITS: tl.constexpr = ELEMENT % kinds.WIDTHS
    OCTETS: tl.constexpr = 16 // BITS
    STEP: tl.constexpr = 64 * PARTS  # bytes of a row
    HEIGHT: tl.constexpr = 8 * TILES * WARPS // PARTS
    X_GROUPS: tl.constexpr = X_ROWS // 8
    SLOT: tl.constexpr = X_ROWS * PARTS * job.ROW
    SCALE_BYTES: tl.constexpr = SCALE % kinds.WIDTHS // 8
    # One load takes both of a lane's scales.
    ADJACENT: tl.constexpr = (
        ALIGNED and SCALE_BYTES == 1 and BLOCK_COLUMNS == 4 * OCTETS and not HAS_ZERO_POINTS
    )
    FORM: tl.constexpr = Form(
        *(BITS, ALIGNED, TILES, SCALE_BYTES, BLOCK_ROWS, BLOCK_COLUMNS, TILED, HAS_ZERO_POINTS),
        *(GROUPS, ADJACENT, X_ROWS, STAGES, SCALE_STEP),
    )

    lane, rows, columns = tl.arange(0, 32 * WARPS), rows.to(tl.int32), columns.to(tl.int32)
    quad, team, own_byte = lane // 4 % 8, lane // (32 * PARTS), lane // 32 % PARTS * 64 + lane % 4 * 16
    length, batches = tl.cdiv(columns, 8 // BITS), batches.to(tl.int32)
    first_x, own = tl.program_id(0) % batches * X_ROWS, tl.program_id(0) // batches * HEIGHT
    # The last program moves back, so that no load needs a mask.
    first = tl.maximum(tl.minimum(own, rows - HEIGHT), 0)
    row = tl.minimum(first + team * (8 * TILES) + quad, rows - 1)

    # Each lane asks for one cache line of the codes of a step to come, also while the last kernel runs.
    let_next_start(ARCH)
    line_row, line_byte = lane // (STEP // 128), lane % (STEP // 128) * 128
    lines = codes + (first + line_row).to(tl.int64) * code_row_step + line_byte
    line_end = tl.where(line_row < tl.minimum(rows, HEIGHT), length - line_byte, 0)
    for k in tl.static_range(max(AHEAD, STAGES)):
        prefetch(lines + k * STEP, line_end > k * STEP, ARCH)
    row_bytes = scale_columns.to(tl.int32) * SCALE_BYTES
    if BLOCK_ROWS == 1 and not TILED:
        for k in tl.static_range(2):
            at = (lane + k * 32 * WARPS) * 128
            prefetch(
                scales + first.to(tl.int64) * row_bytes + at, at < tl.minimum(rows, HEIGHT) * row_bytes, ARCH
            )
    room = sums.find_room(addresses[3], lane, ROOM, ARCH)
    wait_for_previous(ARCH)

    factor = 1.0
    if HAS_GLOBAL:
        factor = read_global_scale(global_scale, 0, global_bits)
        factor = tl.div_rn(1.0, factor) if DIVIDES else factor
    x = addresses[0] + first_x * x_step * 2, x_step * 2, count.to(tl.int32) - first_x, 2 * columns
    own_codes = codes + row.to(tl.int64) * code_row_step
    totals: Words = ()  # for each two tiles and eight rows of x
    for _k in tl.static_range((TILES + 1) // 2 * X_GROUPS):
        totals += (sums.zeros(lane, 2 * min(TILES, 2)),)

    parts = (
        x,
        (codes + first.to(tl.int64) * code_row_step, code_row_step, tl.minimum(rows, HEIGHT), length),
        (scales + first.to(tl.int64) * row_bytes, row_bytes, tl.minimum(rows, HEIGHT), row_bytes),
    )
    steps, own_row, stage, free = tl.cdiv(length, STEP), team * (8 * TILES) + quad, room, room
    for k in tl.static_range(STAGES - 1):
        if k < steps:
            stages.fetch_step(free, parts, k, OCTETS, X_ROWS, HEIGHT, STEP, SCALE_STEP, WARPS, ARCH)
        shared.close_fetches(ARCH)
        free += STAGE

    lane_has = weight, own_codes, row, x, length, columns
    early: Words = ()
    if EARLY:
        early = _load_step(lane_has, own_byte, FORM, ARCH)
    for step in tl.range(0, steps, num_stages=1):
        start = step * STEP
        words, found, inputs = early if EARLY else _load_step(lane_has, start + own_byte, FORM, ARCH)
        if STAGES:
            shared.wait_for_earlier_fetches(STAGES - 2, ARCH)
            place = stage + X_ROWS * STEP * OCTETS + stages.codes_at(own_row, own_byte // 16, STEP)
            for t in tl.static_range(TILES):
                words += (shared.read_16(place + 8 * t * STEP, ARCH),)
        if SCALE_STEP:
            place = stage + (X_ROWS * OCTETS + HEIGHT) * STEP + own_row * SCALE_STEP
            for k in tl.static_range(1 if ADJACENT else GROUPS):
                at = place + (own_byte + 16 * k // GROUPS) // (BLOCK_COLUMNS * BITS // 8) * SCALE_BYTES
                each: Words = ()
                for t in tl.static_range(TILES):
                    each += ((shared.read_short(at + 8 * t * SCALE_STEP, SCALE_BYTES << ADJACENT, ARCH),),)
                found += (each,)
        if EARLY and start + STEP < length:  # the branch also keeps the compiler from delaying these loads
            early = _load_step(lane_has, start + STEP + own_byte, FORM, ARCH)
        if not STAGES:
            prefetch(lines + (start + AHEAD * STEP), start + AHEAD * STEP < line_end, ARCH)

        for o in tl.static_range(OCTETS):
            some: Words = ()
            for k in tl.static_range(X_GROUPS):
                if STAGES:
                    place = stage + stages.x_at(quad, own_byte // 16 * OCTETS + o, OCTETS, STEP)
                    octet = shared.read_16(place + k * (8 * STEP * OCTETS), ARCH)
                else:
                    octet = inputs[o * X_GROUPS + k]
                some += (in_pair_order(octet, HIGH_FIRST, ARCH) if PAIRED else octet,)
            if STAGES and o == 0:  # after the reads that the first products wait for
                later = step + STAGES - 1
                if later < steps:
                    stages.fetch_step(
                        free, parts, later, OCTETS, X_ROWS, HEIGHT, STEP, SCALE_STEP, WARPS, ARCH
                    )
                shared.close_fetches(ARCH)
            w: Words = ()
            for t in tl.static_range(TILES):
                scale = (
                    (found[0][t][0] >> 2 * o // OCTETS * 8,) if ADJACENT else found[o * GROUPS // OCTETS][t]
                )
                w += (
                    decode_octet(words[t], o, scale, factor, ELEMENT, SCALE, HIGH_FIRST, PAIRED, KIND, ARCH),
                )
            updated: Words = ()
            for k in tl.static_range(len(totals)):
                updated += (_add_octet(totals[k], w, k // X_GROUPS * 2, some[k % X_GROUPS], KIND, ARCH),)
            totals = updated
        free, stage = stage, tl.where(stage == room + (STAGES - 1) * STAGE, room, stage + STAGE)

    if STAGES:  # the slots take the place of the stages
        tl.debug_barrier()
    for t in tl.static_range(TILES):
        total: Words = ()
        for k in tl.static_range(X_GROUPS):
            total += totals[t // 2 * X_GROUPS + k][2:] if t % 2 else totals[t // 2 * X_GROUPS + k][:2]
        sums.put(room + (team * TILES + t) * SLOT, total, lane >= 0, X_ROWS, PARTS, ARCH)
    if PAIRED and SCALE == kinds.E4M3:
        factor *= pairs.e2m1_factor(KIND) / lift(KIND)
    places, last = (first_x, first, own, 1, 1), factor if PAIRED else 1.0
    sums.finish(addresses, sizes, room, HEIGHT // 8, places, last, KIND, True, X_ROWS, PARTS, WARPS, ARCH)


KERNEL = Kernel(
    quantized_kernel,
    lambda constants: 32 * constants[-4],  # WARPS
    overlaps=True,
    registers=lambda constants: constants[-1],  # REGISTERS
    shared=lambda constants: constants[-8],  # ROOM
)
