"""What both back ends are told about a quantization, and the constants of its scale rules."""

from typing import NamedTuple

UNIT = 16  # neighbouring values that are always of one group

NVFP4_RANGE = 6.0 * 448.0
NVFP4_LARGEST_PEAK = 0x7F7F0000  # above it, float32's largest weights would come back infinite
NVFP4_LARGEST_GLOBAL = 2.0**127
NVFP4_EMPTY_SCALE = 0x20  # 0.125, in place of a scale that rounds to 0


class Addresses(NamedTuple):
    weights: int
    codes: int
    scales: int
    global_scales: int
    peaks: int  # int32, zeroed: for a global scale, the bits of each matrix's largest magnitude
    refusal: int  # an int32 in host memory, zeroed, which a NaN or infinity sets


class Sizes(NamedTuple):
    rows: int
    columns: int
    code_row_step: int
    scale_columns: int
    largest_scale: int  # the code of the largest with which every weight stays finite in its own dtype


class Variant(NamedTuple):
    source: int
    element: int
    scale: int
    group: int  # 0 for a whole row
