"""Which kernels serve a device: Triton's on a GPU, Numba's on the CPU."""

from functools import cache
from typing import Any, NamedTuple

import torch


def uses_triton(device: torch.device) -> bool:
    return device.index is not None  # only CUDA tensors have one, and `type` is slow to ask


class Hardware(NamedTuple):
    processors: int  # 0 before Ampere
    shared_bytes: int  # that a program may ask for; 0 without inline PTX
    capability: int = 0  # as in 90; 0 where it is not CUDA's


INTERPRETER = Hardware(8, 0)  # Triton's, which runs kernels on CPU tensors


@cache
def hardware(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return INTERPRETER
    facts: Any = torch.cuda.get_device_properties(device)
    if facts.major < 8:
        return Hardware(0, 0)
    if torch.version.hip:
        return Hardware(facts.multi_processor_count, 0)
    return Hardware(
        facts.multi_processor_count, facts.shared_memory_per_block_optin, 10 * facts.major + facts.minor
    )
