"""The kinds of number that kernels read and write. `kind % WIDTHS` is a kind's width in bits."""

import numpy as np

WIDTHS = 64

E2M1, UINT4 = 4, 4 + WIDTHS
E4M3, E5M2, E8M0, UINT8, INT8 = (8 + WIDTHS * k for k in range(5))
BF16, F16, INT16 = (16 + WIDTHS * k for k in range(3))
F32 = 32

# Every NaN that a kernel writes has these bits, or their upper half, as NVIDIA's arithmetic gives it.
NAN = 0x7FFFFFFF
INFINITY = 0x7F800000


def float_bits(x: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(x).view(np.uint32))
