"""Launches kernels (see kernel.py) without Triton's dispatcher, which costs more than a small one runs."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

Arguments = tuple[tuple[int, ...], ...]
Constants = tuple[int, ...]
Start = Callable[[tuple[int, ...]], None]  # a prepared launch, which takes its tensors' addresses

_compiling = threading.Lock()


def launch(
    device: int, kernels: Sequence[Any], grids: Sequence[int], arguments: Arguments, constants: Constants
) -> None:
    """Queues kernels, each with its number of programs, on the current stream of a CUDA device."""
    if device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return launch(device, kernels, grids, arguments, constants)
    stream, key = torch._C._cuda_getCurrentRawStream(device), (device, constants)
    for kernel, programs in zip(kernels, grids, strict=True):
        if programs:
            loaded = kernel.loaded.get(key)
            if loaded is None:
                with _compiling:  # threads that start together compile once
                    loaded = kernel.loaded[key] = kernel.loaded.get(key) or kernel.load(arguments, constants)
            loaded[0](programs, 1, 1, stream, *loaded[1], *arguments, *loaded[2])
    return None


def bind(
    device: int, kernels: Sequence[Any], grids: Sequence[int], rest: Arguments, constants: Constants
) -> Start:
    """A quicker `launch` for calls that differ in their first tuple alone, which `rest` follows."""
    steps: list[tuple[Any, int, tuple[Any, ...], tuple[Any, ...]]] = []

    def start(first: tuple[int, ...]) -> None:
        if steps and device == torch._C._cuda_getDevice():
            stream = torch._C._cuda_getCurrentRawStream(device)
            for launcher, programs, before, after in steps:
                launcher(programs, 1, 1, stream, *before, first, *after)
        else:
            launch(device, kernels, grids, (first, *rest), constants)
            found = [
                (kernel.loaded.get((device, constants)), n) for kernel, n in zip(kernels, grids, strict=True)
            ]
            steps[:] = [(one.launcher, n, one.before, rest + one.after) for one, n in found if one and n]

    return start
