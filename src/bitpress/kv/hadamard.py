"""`hadamard`, for the queries of keys that were given the transform."""

from functools import lru_cache, partial

import torch
from torch.autograd import forward_ad

from bitpress._core import backend, launch
from bitpress._core.checks import FLOATS, resolved
from bitpress._core.graphs import needs_operator
from bitpress._core.lazy import load
from bitpress._core.memory import empty
from bitpress._core.threads import spread
from bitpress.kv import job
from bitpress.kv.arguments import bind

_LANES, _GRAIN = 128, 4096  # of a program; rows that are worth a thread


def hadamard(x: torch.Tensor) -> torch.Tensor:
    """The orthogonal Hadamard transform of the last dimension, a power of two, computed in float32.

    Queries need it where the indexer's keys were given it.
    """
    width = x.shape[-1]
    if width & (width - 1) or not width or not x.is_floating_point():
        raise ValueError(
            f"x must be floats in rows of a power of two, got {x.dtype} of shape {tuple(x.shape)}"
        )
    learns = (x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0
    plain = not (learns or needs_operator()) and type(x) is torch.Tensor and (x.is_cuda or x.is_cpu)
    if plain and width in (128, 512) and x.dtype in FLOATS:
        return _with_a_kernel(resolved(x, "x"), width)
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    for stage in range(width.bit_length() - 1):
        low, high = y.unflatten(-1, (width >> stage + 1, 2, 1 << stage)).unbind(-2)
        y = torch.stack([low + high, low - high], -2).flatten(-3)
    return y.mul(width**-0.5).to(x.dtype)


def _with_a_kernel(x: torch.Tensor, width: int) -> torch.Tensor:
    if not x.is_contiguous() or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
    out, kind = empty(x.shape, x.dtype, x.device), FLOATS[x.dtype]
    addresses = x.data_ptr(), out.data_ptr()
    if backend.uses_triton(x.device):
        _plan(x.device, kind, width, x.numel())(addresses)
    else:
        work = partial(load("bitpress.kv.cpu.hadamard").mix_rows, *addresses, kind, width)
        spread(work, x.numel() // width, _GRAIN, (x, out))
    return out


@lru_cache(1024)
def _plan(device: torch.device, kind: int, width: int, count: int) -> launch.Start:
    programs = -(-count // (_LANES * job.CHANNELS))
    return bind(device, "hadamard.HADAMARD", programs, ((count,),), (kind, width, _LANES))
