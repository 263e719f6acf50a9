"""Triton device functions on tiles of bf16, fp16 or fp32.

Without CUDA, bf16 travels as integers and products are taken in float32, as Triton's interpreter needs.
"""

from typing import Any

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.elements import from_float, to_float


@triton.constexpr_function
def type_of(kind: int) -> Any:
    return {kinds.BF16: tl.bfloat16, kinds.F16: tl.float16, kinds.F32: tl.float32}[kind]


@triton.constexpr_function
def stored_type(kind: int, arch: int) -> Any:
    return tl.uint16 if kind == kinds.BF16 and not arch else type_of(kind)


@triton.constexpr_function
def operand_kind(kind: int, arch: int) -> int:
    """What products of this kind are taken in."""
    return kind if arch else kinds.F32


@triton.jit
def load_floats(pointers: tl.tensor, inside: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr) -> tl.tensor:
    """Operands from pointers to `stored_type`, or zeros. With `inside` None, all are loaded."""
    x = tl.load(pointers) if inside is None else tl.load(pointers, inside, 0)
    if x.dtype == tl.uint16:
        x = to_float(x.to(tl.uint32), 0, KIND)
    return x.to(type_of(operand_kind(KIND, ARCH)))


@triton.jit
def store_floats(
    pointers: tl.tensor, x: tl.tensor, inside: tl.tensor, KIND: tl.constexpr, ARCH: tl.constexpr
) -> None:
    if KIND == kinds.BF16 and ARCH == 0:
        x = from_float(x, KIND)
    tl.store(pointers, x.to(stored_type(KIND, ARCH)), inside)
