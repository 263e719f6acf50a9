"""What both back ends are told about an expansion."""

from typing import NamedTuple

# Where the global scale comes in: one more than the place of its name in format.ROUNDINGS.
NO_GLOBAL, INTO_SCALE, INTO_VALUE, THROUGH_OUTPUT = range(4)


class Addresses(NamedTuple):
    """0 stands for a part that is absent."""

    out: int
    codes: int
    scales: int
    zero_points: int
    group_index: int
    column_scales: int
    global_scale: int
    global_bits: int  # the global scale itself, where it has no address


class Sizes(NamedTuple):
    """Of the stored matrices. Steps lead to the next matrix, row or column."""

    rows: int
    columns: int
    code_matrix_step: int  # in bytes
    code_row_step: int
    scale_matrix_step: int  # in numbers, as are the rest
    scale_columns: int
    global_step: int
    out_matrix_step: int
    out_row_step: int
    out_column_step: int


class Variant(NamedTuple):
    element: int
    scale: int
    out: int
    block_rows: int
    block_columns: int
    high_first: bool
    tiled: bool
    order: int
    divides: bool
    has_zero_points: bool
    has_group_index: bool
    has_column_scales: bool
