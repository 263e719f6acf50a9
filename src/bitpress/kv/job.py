"""Layouts that the host and the kernels share."""

from bitpress._core import kinds

# A cache's layout is one of these, which are the scatter op's types, or the kind of its plain numbers.
FP8, FP8_SCALED, MXFP4, FLASHMLA = 1, 2, 3, 584
FLASHMLA_PLAIN = 448  # channels in E4M3; the rest are bf16

CHANNELS = 4  # that a lane holds of an entry
FOLD = 8  # tokens that a lane pools at once: all of an entry at ratio 4

# A Compressor's int64 marks for a slot.
LENGTH, FLOOR, SIDE, TICKETS = range(4)  # FLOOR: the least length that a rollback can reach
MARKS = 4
# What it can find wrong on the device.
BAD_SLOT, SLOT_TWICE, BAD_COUNT, NO_PAGE, NO_POSITION, TOO_FAR_BACK = range(1, 7)


def data_bytes(layout: int, width: int) -> int:
    """Of an entry of `width` channels."""
    quantized = {FP8: width, FP8_SCALED: width, MXFP4: width // 2, FLASHMLA: 576}
    return quantized.get(layout, width * (layout % kinds.WIDTHS) // 8)


def scale_bytes(layout: int, width: int) -> int:
    return {FP8_SCALED: width // 32, MXFP4: width // 32, FLASHMLA: 8}.get(layout, 0)
