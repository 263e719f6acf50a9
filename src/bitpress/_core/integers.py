"""Arithmetic on sizes. No torch."""


def power_of_two(least: int) -> int:
    """Rounds a positive number up to one."""
    return 1 << (least - 1).bit_length()
