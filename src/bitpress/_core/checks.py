"""Argument checks. Kernels work on raw addresses, so what passes here must be plain memory."""

import torch

from bitpress._core import kinds

FLOATS = {torch.bfloat16: kinds.BF16, torch.float16: kinds.F16, torch.float32: kinds.F32}
Device = torch.device | str | int
Facts = tuple[torch.device, torch.dtype, torch.Size, tuple[int, ...]]  # the last are strides


def check_tensor(x: torch.Tensor, name: str) -> None:
    """Requires a strided tensor whose values lie in CPU or CUDA memory."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if not (x.is_cuda or x.is_cpu):
        raise ValueError(f"{name} must be on a CPU or CUDA device, got {x.device}")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one ({x.layout})")
    if x.is_quantized:
        raise TypeError(f"{name} is a {x.dtype} tensor, whose scales lie outside it; pass its int_repr()")
    if not x.untyped_storage().data_ptr() and x.numel():
        raise TypeError(f"{name} ({type(x).__name__}) holds no memory of its own; pass a plain tensor")


def facts(x: torch.Tensor) -> Facts:
    """All that a cached plan may depend on."""
    return x.device, x.dtype, x.shape, x.stride()


def checked_facts(x: torch.Tensor, name: str) -> Facts:
    if not torch.compiler.is_compiling():
        check_tensor(x, name)
    return facts(x)


def check_output(out: torch.Tensor, name: str) -> None:
    """Requires a tensor that a kernel may fill, by the rules of torch's `out=`."""
    check_tensor(out, name)
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad; write to it under torch.no_grad()")
    if out.is_conj() or out.is_neg():
        raise ValueError(f"{name} is a lazily conjugated or negated view, which cannot be written to")


def resolved(x: torch.Tensor, name: str) -> torch.Tensor:
    """Checks an input, and applies a pending conjugation or negation so that memory holds its values."""
    check_tensor(x, name)
    return x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x


def usable_device(device: Device) -> torch.device:
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be a CPU or CUDA device, got {device}")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if device.type == "cpu" else device


def float_kind(dtype: torch.dtype, name: str) -> int:
    if dtype not in FLOATS:
        raise TypeError(f"{name} must be torch.bfloat16, float16 or float32, got {dtype}")
    return FLOATS[dtype]
