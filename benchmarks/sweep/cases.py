"""What a case of the sweep is, and the data that cases are made of."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from benchmarks import samples

CAPTURED = ("eager", "graph")
COMPILED = ("eager", "graph", "compiled")
FAMILIES = {}


class Case(NamedTuple):
    call: str
    input: str
    ours: Callable
    against: str  # a peer, or "copy" for the floor
    other: Callable
    ways: tuple[str, ...] = ("eager",)  # the CPU has no graph
    error: float | None = None  # of our result, relative to the other's


def family(cuda, cpu, unit="B"):
    """Registers a function of a device and a size that yields cases. The last size is ten times as large."""

    def register(make):
        FAMILIES[make.__name__] = make, {"cuda": cuda, "cpu": cpu}, unit
        return make

    return register


@cache
def _weights(model, device):
    return samples.other_models()[model].to(device)


def real(model, dtype, shape, device):
    """One of the model's matrices, repeated to shape."""
    flat, count = _weights(model, device).to(dtype), torch.Size(shape).numel()
    return flat.repeat(-(-count // len(flat)))[:count].view(shape)


def odd_shape(size, dtype, columns=1283):
    return max(size // (columns * dtype.itemsize), 1), columns


def copy_of(x):
    """The floor of a call that reads `x`, or writes it."""
    out = torch.empty_like(x)
    return lambda: out.copy_(x)
