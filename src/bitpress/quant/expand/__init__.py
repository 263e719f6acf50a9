"""Expansion of quantized weights to floats."""
