"""float32 arithmetic that LLVM can vectorise."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from bitpress._core.host import inlined
from bitpress._core.host_elements import as_bits, as_float

f32 = np.float32
_ROUNDER = 1.5 * 2.0**23 + 127  # a sum with it has a biased exponent in its low bits


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, fused where the processor can."""

    def build(_context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.fadd(builder.fmul(*args[:2], flags=["contract"]), args[2], flags=["contract"])

    return types.float32(types.float32, types.float32, types.float32), build


@intrinsic
def add_unordered(_: Any, total: Any, x: Any) -> Any:
    """A step of a sum whose terms may be taken in any order."""
    signature = types.float32(types.float32, types.float32)
    return signature, lambda _context, builder, _, args: builder.fadd(*args, flags=["reassoc"])


@inlined
def exp_below(x: Any, top: Any) -> Any:
    """`exp(x - top)` within an ulp, where x is at most `top`; 0 if x is minus infinity or far below."""
    x -= f32(0) if top == f32(-np.inf) else top
    shifted = fma(x, 1.442695041, _ROUNDER)
    power = shifted - f32(_ROUNDER)
    r = fma(power, 2.12194440e-4, fma(power, -0.693359375, x))  # less `power` times ln 2, in two terms
    y = fma(fma(fma(1.9875691500e-4, r, 1.3981999507e-3), r, 8.3334519073e-3), r, 4.1665795894e-2)
    y = fma(fma(fma(fma(y, r, 1.6666665459e-1), r, 0.5), r, 1.0), r, 1.0)
    return f32(0) if x < f32(-87.3) else y * as_float(as_bits(shifted) << 23)
