"""The dense level's Triton kernels and their sizes, tuned on an H100. The constants are the fast level's."""

from bitpress._core.kernel import Kernel
from bitpress.lossless.dense import layout
from bitpress.lossless.dense.blocks import most_bands
from bitpress.lossless.dense.decoder import decode_kernel
from bitpress.lossless.dense.encoder import code_kernel, encode_kernel, sample_kernel, start_kernel


def _block_threads(constants: tuple[int, ...]) -> int:
    return int(most_bands(constants[0])) * layout.LANES


def _encoder_registers(constants: tuple[int, ...]) -> int:
    item, _, vectors, *_ = constants
    return {1: 64, 2: 80, 4: 128}[item] if vectors else 128


def _decoder_registers(constants: tuple[int, ...]) -> int:
    item, _, vectors, *_ = constants
    return 168 if item < 4 and vectors else 255


ENCODE = (
    Kernel(start_kernel, 256),
    Kernel(sample_kernel, _block_threads, overlaps=True),
    Kernel(code_kernel, 256, overlaps=True),
    Kernel(encode_kernel, _block_threads, overlaps=True, registers=_encoder_registers),
)
DECODE = (Kernel(decode_kernel, layout.LANES, overlaps=True, registers=_decoder_registers),)
