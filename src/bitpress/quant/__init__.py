"""Quantized weights: their formats, expansion and quantization, and the checkpoints that hold them."""

from bitpress.quant.encode.ops import quantize
from bitpress.quant.format import Format
from bitpress.quant.lz4.ops import Lz4Tensor, dequantize_lz4
from bitpress.quant.lz4.pack import Lz4Blocks, pack_lz4
from bitpress.quant.nvfp4 import dequantize_nvfp4
from bitpress.quant.tensor import QuantizedTensor

__all__ = [
    "Format",
    "Lz4Blocks",
    "Lz4Tensor",
    "QuantizedTensor",
    "dequantize_lz4",
    "dequantize_nvfp4",
    "pack_lz4",
    "quantize",
]
