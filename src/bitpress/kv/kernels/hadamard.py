"""The kernel of `hadamard`. A team of lanes takes a row."""

import triton
import triton.language as tl

from bitpress._core import kinds
from bitpress._core.device import Words, let_next_start, wait_for_previous
from bitpress._core.kernel import Kernel
from bitpress._core.numbers import store_values
from bitpress.kv.kernels.entries import mix
from bitpress.kv.kernels.pooling import CHANNELS, load_channels


@triton.jit
def hadamard_kernel(
    addresses: Words,
    sizes: Words,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    own = tl.arange(0, LANES) * CHANNELS
    first = tl.program_id(0).to(tl.int64) * (LANES * CHANNELS) + own
    at, inside = first * (KIND % kinds.WIDTHS // 8), first < sizes[0]
    let_next_start(ARCH)
    wait_for_previous(ARCH)
    x = load_channels(addresses[0] + at, inside, KIND, ARCH)
    store_values(addresses[1] + at, mix(x, own % WIDTH, WIDTH), inside, KIND, ARCH)


HADAMARD = Kernel(hadamard_kernel, lambda constants: constants[-1], overlaps=True)
