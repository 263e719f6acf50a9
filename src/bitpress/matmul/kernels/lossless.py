"""The fused kernel for weights in the fast level's stream, which it reads as it is.

A block is 4,096 values that follow one another: eight segments of 512. Rows that are a `period` apart lie
alike in their blocks, so eight of them make a tile. A program takes `tiles` tiles, and `span` neighbouring
rows from each of their rows on. Those rows lie in some blocks, the phases. For each phase it keeps x in
registers and goes through the tiles: it copies eight blocks to shared memory, and each quad decodes from one
of them. Warp w takes columns 32w to 32w + 31 of each segment, which belong to one row of the weight.
"""

import triton
import triton.language as tl

from bitpress._core import kinds, pairs, shared, warp
from bitpress._core.access import load, load_64, load_words, store
from bitpress._core.device import Words, invert, let_next_start, opaque, popcount, wait_for_previous
from bitpress._core.kernel import Kernel
from bitpress.lossless.fast import fields, layout
from bitpress.matmul import job
from bitpress.matmul.kernels import sums

BLOCK, SEGMENT, VERBATIM = map(tl.constexpr, (layout.BLOCK, layout.COLUMNS, layout.VERBATIM))
LANES = tl.constexpr(32 * job.WARPS)
TEAM = tl.constexpr(LANES.value // 8)  # lanes that copy one block


@triton.jit
def _fetch(
    stage: tl.tensor,
    stream: Words,
    block: tl.tensor,
    entry: tl.tensor,
    PLANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Starts to copy each team's block. An entry that cannot be right is marked by a mode past the last."""
    RECORD: tl.constexpr = (8 + PLANES) * SEGMENT
    records, runs, room = stream
    member, team = tl.arange(0, LANES) % TEAM, tl.arange(0, LANES) // TEAM
    target, record = stage + team * job.BLOCK_ROOM, records + block.to(tl.int64) * RECORD + member * 16
    for at in tl.static_range(0, RECORD, TEAM * 16):
        shared.fetch(target + member * 16 + at, record + at, member * 16 + at < RECORD, 16, ARCH)

    mode, length = fields.open_entry(entry)
    offset = fields.run_offset(entry)
    MOST: tl.constexpr = 2 * BLOCK - RECORD
    sound = (offset + ((length + 3) & -4) <= room) & tl.where(
        mode == VERBATIM, length == MOST, length <= MOST
    )
    left, run = tl.where(sound, length, 0) - member * 4, runs + offset + member * 4
    for at in tl.static_range(0, MOST, TEAM * 4):
        shared.fetch(target + member * 4 + (RECORD + at), run + at, at < left, 4, ARCH)
    details = entry.to(tl.uint32) | tl.where(sound, 0, 3 << layout.MODE_SHIFT).to(tl.uint32)
    shared.store(stage + job.ENTRIES_AT + team * 4, details, member == 0, ARCH)


@triton.jit
def _read_two(address: tl.tensor, ARCH: tl.constexpr) -> Words:
    both = shared.read(address, 64, ARCH)
    return both.to(tl.uint32), (both >> 32).to(tl.uint32)


@triton.jit
def _read_planes(address: tl.tensor, COUNT: tl.constexpr, ARCH: tl.constexpr) -> Words:
    first: Words = ()
    second: Words = ()
    for k in tl.static_range(COUNT):
        two = _read_two(address + k * SEGMENT, ARCH)
        first, second = first + two[:1], second + two[1:]
    return first, second


@triton.jit
def _count_before(stage: tl.tensor, own: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """The escapes of the lanes that have earlier columns of this lane's block."""
    lane = tl.arange(0, LANES)
    member, counts = lane % 4, stage + job.COUNTS_AT + lane // 4 % 8 * (job.WARPS * 4)
    # In a quad's word, byte t has the count of lane t; they add up to 256 at most.
    packed = own << (member * 8)
    packed |= warp.shuffle(packed, lane ^ 1, ARCH)
    packed |= warp.shuffle(packed, lane ^ 2, ARCH)
    in_quad = (packed * 0x01010100) >> (member * 8) & 255
    shared.store(counts + lane // 32 * 4, in_quad + own, member == 3, ARCH)
    tl.debug_barrier()
    four, before = _read_two(counts + member * 16, ARCH) + _read_two(counts + member * 16 + 8, ARCH), own * 0
    for k in tl.static_range(4):
        before += tl.where(member * 4 + k < lane // 32, four[k].to(tl.int32), 0)
    before += warp.shuffle(before, lane ^ 1, ARCH)
    return before + warp.shuffle(before, lane ^ 2, ARCH) + in_quad


@triton.jit
def _with_escapes(
    coded: Words, escaped: tl.tensor, end: tl.tensor, patch: tl.tensor, ARCH: tl.constexpr
) -> Words:
    """Puts the fields in the lane's `patch`, and writes over them the escapes that lie before `end`."""
    for k in tl.static_range(4):
        both = coded[2 * k].to(tl.uint64) | coded[2 * k + 1].to(tl.uint64) << 32
        shared.store(patch + k * LANES * 8, both, end == end, ARCH)
    if ARCH > 0:  # each lane loops for itself
        tl.inline_asm_elementwise(
            f"""{{ .reg .pred more; .reg .b32 left, at, bit, place, field;
            mov.b32 left, $1; mov.b32 at, $2; setp.ne.u32 more, left, 0; @!more bra done;
            next: sub.u32 at, at, 1; ld.shared.u8 field, [at]; bfind.u32 bit, left;
            shl.b32 place, 1, bit; xor.b32 left, left, place; setp.ne.u32 more, left, 0;
            shr.u32 place, bit, 2; mad.lo.u32 place, place, {1 - LANES * 32}, $3;
            mad.lo.u32 place, bit, {LANES * 8}, place; st.shared.u8 [place], field; @more bra next;
            done: bar.warp.sync -1; }}""",
            "=r,r,r,r",
            [escaped, end, patch],
            tl.int32,
            False,
            1,
        )
    else:
        while tl.max(escaped) != 0:
            bit, more = popcount(invert(escaped) & (escaped - 1), ARCH).to(tl.int32), escaped != 0
            field = load(end - popcount(escaped, ARCH), more, 1, ARCH)
            store(patch + bit % 4 * (LANES * 8) + bit // 4, field, more, 1, ARCH)
            escaped &= escaped - 1
    out: Words = ()
    for k in tl.static_range(4):
        out += _read_two(patch + k * LANES * 8, ARCH)
    return out


@triton.jit
def _decode_fields(
    stage: tl.tensor, record: tl.tensor, patch: tl.tensor, PLANES: tl.constexpr, ARCH: tl.constexpr
) -> Words:
    """The fields of a lane's first four columns, to which `record` points, and of its other four."""
    quad = tl.arange(0, LANES) // 4 % 8
    first, second = _read_planes(record + 8 * SEGMENT, PLANES, ARCH)
    details = shared.read(stage + job.ENTRIES_AT + quad * 4, 32, ARCH).to(tl.uint32)
    mode, length = fields.open_entry(details)
    coded = tl.where(mode < VERBATIM, -1, 0).to(tl.uint32)
    escaped = fields.escaped_plane(first) & coded, fields.escaped_plane(second) & coded
    some, more = popcount(escaped[0], ARCH).to(tl.int32), popcount(escaped[1], ARCH).to(tl.int32)
    near, far = fields.coded_fields(first, details, ARCH), fields.coded_fields(second, details, ARCH)
    before = _count_before(stage, some + more, ARCH)

    middle = stage + (quad * job.BLOCK_ROOM + (8 + PLANES) * SEGMENT) + before + some
    both = _with_escapes(near, escaped[0], middle, patch, ARCH)
    both += _with_escapes(far, escaped[1], middle + more, patch, ARCH)

    entries = shared.read(stage + job.ENTRIES_AT, 64, ARCH)
    for k in tl.static_range(1, 4):
        entries |= shared.read(stage + job.ENTRIES_AT + 8 * k, 64, ARCH)
    if fields.open_entry(entries | entries >> 32)[0] >= VERBATIM:
        planes = _read_planes(record + 8 * SEGMENT, 8, ARCH)  # the run's planes follow the record's
        others = fields.verbatim_fields(planes[0][:PLANES], planes[0][PLANES:], ARCH)
        others += fields.verbatim_fields(planes[1][:PLANES], planes[1][PLANES:], ARCH)
        mended: Words = ()
        for k in tl.static_range(16):
            mended += (tl.where(mode == VERBATIM, others[k], both[k]),)
        both = mended
    # What cannot be decoded gives each of its rows a weight that is not finite.
    poison = tl.where((mode > VERBATIM) | (before + some + more > length), -1, 0).to(tl.uint32)
    marked: Words = ()
    for k in tl.static_range(8):
        marked += (both[k] if k % 2 else both[k] | poison,)
    return marked, both[8:]


@triton.jit
def _as_operands(x: Words, ARCH: tl.constexpr) -> Words:
    """From each segment's upper and lower row to its near and far columns, in the registers' order.

    Unless that is hidden from the compiler, it moves the registers anew for each product.
    """
    out: Words = ()
    for r in tl.static_range(0, 16, 2):
        for k in tl.static_range(0, 4, 2):
            four: Words = ()
            for j in tl.static_range(4):
                four += (opaque(x[r + j % 2][k + j // 2], ARCH),)
            out += (four,)
    return out


@triton.jit
def _slot_of(
    named: tl.tensor, ROW: tl.constexpr, first: Words, span: tl.tensor, junk: tl.tensor
) -> tl.tensor:
    """`first` is the tile's first slot, and the bytes of each."""
    row = named >> (4 * ROW) & 15
    return tl.where(row < span, first[0] + row * first[1], junk)


@triton.jit
def _next(step: Words, tiles: tl.tensor, jump: tl.tensor) -> Words:
    """A step is its tile and its first block."""
    tile, block = step
    wraps = tile + 1 == tiles
    return tl.where(wraps, 0, tile + 1), tl.where(wraps, block - tile * jump + 1, block + jump)


@triton.jit
def lossless_kernel(
    addresses: Words,
    sizes: Words,
    weight: Words,
    KIND: tl.constexpr,
    WHOLE: tl.constexpr,
    X_ROWS: tl.constexpr,
    SLOT: tl.constexpr,
    STAGES: tl.constexpr,
    ROOM: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """WHOLE says that rows are whole blocks. Otherwise the last slot takes other programs' sums."""
    PLANES: tl.constexpr = 3 if KIND == kinds.BF16 else 6
    FULL: tl.constexpr = X_ROWS * job.WARPS * job.ROW  # a slot with every warp's sums
    FOLDS: tl.constexpr = SLOT < FULL
    count, x_step, _, columns, _, batches = sizes
    index, last_block = weight[0], weight[4].to(tl.int32)
    stream = index + weight[3], weight[1], weight[2]  # the records, the runs and their bytes
    period, span, tiles = weight[5].to(tl.int32), weight[6].to(tl.int32), weight[7].to(tl.int32)
    lane, columns, batches = tl.arange(0, LANES), columns.to(tl.int32), batches.to(tl.int32)
    quad, column = lane // 4 % 8, lane // 32 * 32 + lane % 4 * 8

    share, first_x = tl.program_id(0) // batches * span, tl.program_id(0) % batches * X_ROWS
    first = share // period * (8 * tiles * period) + share % period
    start = first.to(tl.int64) * columns
    skipped, blocks = (start % BLOCK).to(tl.int32), (period.to(tl.int64) * columns // BLOCK).to(tl.int32)
    phases, own_block = tl.cdiv(skipped + span * columns, BLOCK), lane // TEAM * blocks
    left = phases * tiles

    let_next_start(ARCH)
    now = tl.full((), 0, tl.int32), (start // BLOCK).to(tl.int32)
    room = sums.find_room(addresses[3], lane, ROOM, ARCH)
    patch, slots = room + STAGES * job.STAGE + lane * 8, room + (STAGES * job.STAGE + job.PATCHES)
    last_slot, slot = room + (ROOM - FULL), slots
    if FOLDS:
        sums.put(last_slot, sums.zeros(lane, 4), lane >= 0, X_ROWS, job.WARPS, ARCH)
    for number in tl.range(0, tiles * span, num_stages=1):
        if FOLDS:
            shared.store(slots + number * SLOT + lane * 4, lane * 0, lane >= 0, ARCH)
        else:
            sums.put(slots + number * SLOT, sums.zeros(lane, 4), lane >= 0, X_ROWS, job.WARPS, ARCH)
    wait_for_previous(ARCH)

    block = tl.minimum(now[1] + own_block, last_block)
    _fetch(room, stream, block, load_64(index + block.to(tl.int64) * 8, ARCH), PLANES, ARCH)
    soon = _next(now, tiles, 8 * blocks)
    block = tl.minimum(soon[1] + own_block, last_block)
    entry, stage, other = load_64(index + block.to(tl.int64) * 8, ARCH), room, room + (STAGES - 1) * job.STAGE

    for phase in tl.range(0, phases, num_stages=1):
        x: Words = ()
        marks = 0  # a bit for each segment in which some warp comes to another row
        named = tl.zeros(lane.shape, tl.int32)  # for each segment, a hex digit with its row of the span
        for r in tl.static_range(8):
            at = phase * BLOCK - skipped + r * SEGMENT + column
            if not WHOLE:
                row = tl.minimum(at.to(tl.uint32) // columns.to(tl.uint32), span.to(tl.uint32)).to(tl.int32)
                at, named = tl.where(row < span, at - row * columns, 0), named | row << (4 * r)
                last = (columns * 128 - skipped + phase * BLOCK + (r + 1) * SEGMENT - 32).to(tl.uint32)
                marks |= (last % columns.to(tl.uint32) < 2 * SEGMENT - 32).to(tl.int32) << r
            for k in tl.static_range(2):
                x_row = first_x + quad + 8 * k
                wanted = (x_row < count) & (quad + 8 * k < X_ROWS) & (8 * k < X_ROWS)
                x += (load_words(addresses[0] + (x_row * x_step + at) * 2, wanted, 4, ARCH),)

        for tile in tl.range(0, tiles, num_stages=1):
            left -= 1
            shared.wait_for_fetches(ARCH)
            if STAGES == 2 and left > 0:
                _fetch(other, stream, block, entry, PLANES, ARCH)
            if FOLDS:  # the barrier in `_decode_fields` comes before the next sums
                sums.fold(last_slot, slot, lane, ARCH)
            soon, fetched = _next(soon, tiles, 8 * blocks), (block, entry)
            block = tl.minimum(soon[1] + own_block, last_block)
            entry = load_64(index + block.to(tl.int64) * 8, ARCH)

            record = stage + (quad * job.BLOCK_ROOM + column)
            both = _decode_fields(stage, record, patch, PLANES, ARCH)
            if tile == 0:
                x = _as_operands(x, ARCH)
            slot = slots + tile * span * SLOT
            place = (
                last_slot if FOLDS else slot if WHOLE else _slot_of(named, 0, (slot, SLOT), span, last_slot)
            )
            total = sums.zeros(lane, 4)
            if not FOLDS:
                total = sums.take(place, total, lane >= 0, X_ROWS, job.WARPS, ARCH)
            rests = _read_two(record, ARCH)
            for r in tl.static_range(8):
                later = _read_two(record + (r + 1) * SEGMENT, ARCH) if r < 7 else rests
                if not WHOLE and r > 0 and marks >> r & 1 != 0:
                    moved = _slot_of(named, r, (slot, SLOT), span, last_slot)
                    sums.put(place, total, moved != place, X_ROWS, job.WARPS, ARCH)
                    total, place = sums.take(moved, total, moved != place, X_ROWS, job.WARPS, ARCH), moved
                for k in tl.static_range(2):
                    four, w = x[2 * r + k], fields.merge_row(both[k], r, rests[k], (), ARCH)
                    total = pairs.add_products(total, (four[0], four[2], four[1], four[3]), w, KIND, ARCH)
                rests = later
            sums.put(place, total, lane >= 0, X_ROWS, job.WARPS, ARCH)
            stage, other = other, stage
            if STAGES == 1 and left > 0:
                tl.debug_barrier()
                _fetch(stage, stream, fetched[0], fetched[1], PLANES, ARCH)

    if FOLDS:
        tl.debug_barrier()
        sums.fold(last_slot, slot, lane, ARCH)
    PARTS: tl.constexpr = job.WARPS * SLOT // FULL
    places = first_x, first, first, span, period
    sums.finish(
        addresses, sizes, slots, tiles * span, places, 1.0, KIND, False, X_ROWS, PARTS, job.WARPS, ARCH
    )


KERNEL = Kernel(lossless_kernel, LANES.value, overlaps=True, shared=lambda constants: constants[-1])
