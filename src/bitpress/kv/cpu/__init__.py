"""The CPU back end: Numba kernels, around torch's matrix products."""
