"""Integer weights in raw LZ4 blocks, decompressed and dequantized in one step."""
