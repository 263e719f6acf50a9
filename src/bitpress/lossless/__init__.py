"""Lossless compression of tensors."""
