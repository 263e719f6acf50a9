"""Numbers of bytes as people write them. No torch."""

import re
from fractions import Fraction

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_bytes(count: int | float | str, name: str) -> int:
    """Bytes, or text such as "2GiB" (2^31) and "1.5 GB" (1.5 * 10^9)."""
    if isinstance(count, str):
        found = re.fullmatch(r"([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20})\s*([a-z]*)", count.strip().lower())
        if not found or (found[2] or "b") not in _UNITS:
            raise ValueError(f'{name} must be a number and a unit, such as "2GiB" or "500 MB", got {count!r}')
        return int(Fraction(found[1]) * _UNITS[found[2] or "b"])
    if isinstance(count, bool) or not hasattr(count, "__int__"):
        raise TypeError(f"{name} must be a number of bytes or text, got {type(count).__name__}")
    if not 0 <= count < 1 << 80:
        raise ValueError(f"{name} must be finite and not negative, got {count}")
    return int(count)


def format_bytes(count: int) -> str:
    unit, name = (GIB, "GiB") if count >= 10 * GIB else (MIB, "MiB") if count >= MIB else (KIB, "KiB")
    return f"{count / unit:,.1f} {name}"
