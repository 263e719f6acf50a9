import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

import bitpress as bp

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
GUARD = 0xA5


def raw(x):
    """A tensor's bytes in row-major order."""
    flat = torch.empty(x.shape, dtype=x.dtype)
    if not x.numel():
        return b""
    same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: x.dtype}[
        x.element_size()
    ]
    flat.view(same_size).copy_(x.detach().resolve_conj().resolve_neg().view(same_size))
    return flat.view(-1).view(torch.uint8).numpy().tobytes()


def assert_same(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    same = raw(got) == raw(expected)  # kept out of the assert, whose diff would take minutes
    assert same


def random_bits(count, dtype):
    return torch.randint(0, 256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def buffer_for(x):
    """A serving buffer full of stale bytes."""
    return torch.full((bp.compress_bound(x.numel(), x.dtype),), GUARD, dtype=torch.uint8, device=x.device)


class Guarded:
    """A tensor with bytes around it that nothing may touch."""

    MARGIN = 256

    def __init__(self, count, dtype, device):
        self.all = torch.full(
            (2 * self.MARGIN + count * dtype.itemsize,), GUARD, dtype=torch.uint8, device=device
        )
        self.tensor = self.all[self.MARGIN : -self.MARGIN].view(dtype)

    def check(self):
        assert (self.all[: self.MARGIN] == GUARD).all()
        assert (self.all[-self.MARGIN :] == GUARD).all()


def clean_environment():
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def run_python(code, *arguments, **environment):
    """Runs code in a fresh process, outside Triton's interpreter, and returns what it printed."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env=clean_environment() | environment,
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
