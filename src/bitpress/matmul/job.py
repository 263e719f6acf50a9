"""What the host and the fused kernels agree on.

Both kernels take `(x, out, bias, scratch)` first, then `(rows of x, their step, rows of the weight, columns,
the step of out's rows, batches)`. A batch is X_ROWS rows of x. Scratch stands in for shared memory in
Triton's interpreter, and is 0 on a GPU.

A tile is eight rows of the weight, one for each quad of a warp. Warps share out a tile's columns, and each
leaves its sums in the tile's slot: for every eight rows of x, for every warp, 8 by 8 float32. A batch of
fewer than eight rows has only those.
"""

ROW = 32  # bytes of one warp's sums for a row of x

# The lossless kernel. A stage of its shared memory holds eight blocks, their index entries and escape counts.
WARPS = 16
BLOCK_ROOM = 8192 + 32  # a record and the longest run; the rest moves each quad to other banks
ENTRIES_AT = 8 * BLOCK_ROOM
COUNTS_AT = ENTRIES_AT + 32
STAGE = COUNTS_AT + 8 * WARPS * 4
PATCHES = 32 * WARPS * 32  # after the stages: 32 bytes for each lane, in which it puts its escapes in place
# With 16 rows of x and rows of whole blocks, the warps share one slot. Each lane then adds four warps' sums
# to its own word of a smaller slot for the tile.
FOLDED = 32 * WARPS * 4


def slot_bytes(x_rows: int, warps: int) -> int:
    return x_rows * warps * ROW
