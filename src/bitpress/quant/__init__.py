"""Quantized weights: their formats, expansion and quantization, and the checkpoints that hold them."""

from bitpress.quant.checkpoint import Checkpoint, read_checkpoint
from bitpress.quant.encode.ops import quantize
from bitpress.quant.format import Format
from bitpress.quant.low_rank import Fragment, decode_fragments, encode_fragments, fragments_error
from bitpress.quant.lz4.ops import Lz4Tensor, dequantize_lz4
from bitpress.quant.lz4.pack import Lz4Blocks, pack_lz4
from bitpress.quant.nvfp4 import dequantize_nvfp4
from bitpress.quant.tensor import QuantizedTensor

__all__ = [
    "Checkpoint",
    "Format",
    "Fragment",
    "Lz4Blocks",
    "Lz4Tensor",
    "QuantizedTensor",
    "decode_fragments",
    "dequantize_lz4",
    "dequantize_nvfp4",
    "encode_fragments",
    "fragments_error",
    "pack_lz4",
    "quantize",
    "read_checkpoint",
]
