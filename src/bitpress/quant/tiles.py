"""How GPU programs share out a stack of matrices."""

LANES = 128
PEAK_TILE = 8192  # values whose largest one program finds


def lanes_across(units: int, least: int) -> int:
    """How many of a program's lanes lie along a row of `units`: the most that leave few idle."""
    fitting = (across for across in (128, 32) if across >= least and -units % across * 8 <= units)
    return next(fitting, least)
