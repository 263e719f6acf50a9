"""Quantization of float weights."""
