"""Which kernels serve a device: Triton's on a GPU, Numba's on the CPU."""

import torch


def uses_triton(device: torch.device) -> bool:
    return device.index is not None  # only CUDA tensors have one, and `type` is slow to ask
