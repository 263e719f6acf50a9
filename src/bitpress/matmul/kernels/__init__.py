"""Triton kernels that multiply a few rows by weights which they decode in registers."""
