"""The Numba kernel of `hadamard`."""

from bitpress._core import kinds
from bitpress._core.host import kernel, stack_bytes
from bitpress._core.host_elements import narrow, widen
from bitpress.kv.cpu.entries import ROW_BYTES, mix


@kernel
def mix_rows(source: int, target: int, kind: int, width: int, first: int, stop: int) -> None:
    row, step = stack_bytes(ROW_BYTES), width * (kind % kinds.WIDTHS // 8)
    for at in range(first * step, stop * step, step):
        widen(source + at, kind, width, row)
        mix(row, width)
        narrow(row, kind, width, target + at)
