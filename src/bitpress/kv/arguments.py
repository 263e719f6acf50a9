"""Checks and adapts the tensors of this family, whose kernels move 16 bytes at a time."""

from collections.abc import Collection, Sequence

import torch

from bitpress._core import launch
from bitpress._core.checks import FLOATS, Facts, check_output, resolved
from bitpress._core.lazy import load

INT32, FP32 = (torch.int32,), (torch.float32,)
ANY = -1
Plan = tuple[launch.Start | None, launch.Arguments]  # a launch, or else the sizes that the CPU's kernel takes


def dense(x: torch.Tensor, name: str, align: int = 16) -> torch.Tensor:
    """An input that is contiguous and aligned: itself, or else a copy."""
    x = resolved(x, name)
    if x.is_contiguous() and not x.data_ptr() % align:
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


def in_rows(x: torch.Tensor, name: str, align: int = 16) -> torch.Tensor:
    """Like `dense`, for a matrix whose rows may lie apart."""
    x = resolved(x, name)
    steps = x.stride()
    if len(steps) == 2 and steps[1] == 1 and not (x.data_ptr() | steps[0] * x.itemsize) % align:
        return x
    return x.detach().clone(memory_format=torch.contiguous_format)


def written(x: torch.Tensor, name: str, align: int = 16) -> torch.Tensor:
    check_output(x, name)
    if x.data_ptr() % align:
        raise ValueError(f"{name} must start at a multiple of {align} bytes")
    return x


def address(x: torch.Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def check_device(x: Facts, name: str, device: torch.device, owner: str = "the call's first tensor") -> None:
    if x[0] != device:
        raise ValueError(f"{name} is on {x[0]}, but {owner} is on {device}")


def expect(
    x: Facts,
    name: str,
    device: torch.device,
    shape: Sequence[int],
    dtypes: Collection[torch.dtype] = FLOATS,
    rows_at_least: int = 0,
) -> None:
    """ANY in `shape` stands for any length."""
    check_device(x, name, device)
    if x[1] not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {x[1]}")
    fits = len(x[2]) == len(shape) and all(want in (ANY, got) for want, got in zip(shape, x[2], strict=True))
    if not fits or x[2][0] < rows_at_least:
        wanted = ["any" if length == ANY else str(length) for length in shape]
        wanted[0] = f"{rows_at_least} or more" if rows_at_least else wanted[0]
        raise ValueError(f"{name} must have shape ({', '.join(wanted)}), got {tuple(x[2])}")


def byte_steps(x: Facts, name: str) -> list[int]:
    """Between the rows of an output, along each dimension but the last."""
    _, dtype, shape, strides = x
    steps = [stride * dtype.itemsize if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    extent, apart = dtype.itemsize, strides[-1] == 1 and not any(step % 16 for step in steps[:-1])
    for step, size in sorted((step, size) for step, size in zip(steps, shape, strict=True) if size > 1):
        apart, extent = apart and step >= extent, extent + step * (size - 1)
    if not apart and shape.numel():
        raise ValueError(
            f"{name} must have contiguous rows that lie apart at multiples of 16 bytes, got strides {strides}"
        )
    return steps[:-1]


def check_sizes(ratio: int, width: int) -> int:
    """Returns the width of a token's values."""
    if ratio not in (4, 128):
        raise ValueError(f"the compression ratio must be 4 or 128, got {ratio}")
    check_width(width)
    return 2 * width if ratio == 4 else width


def check_width(width: int) -> None:
    if width not in (128, 512):
        raise ValueError(f"the head size must be 128 or 512, got {width}")


def check_sequences(sequences: Facts | None, device: torch.device, tokens: int, batch: int) -> None:
    if sequences:
        expect(sequences, "sequences", device, (tokens,), INT32)
    elif tokens % batch if batch else tokens:
        raise ValueError(
            f"without sequences, the table's {batch} rows must have equal shares of the {tokens} tokens"
        )


def bind(
    device: torch.device, kernel: str, programs: int, rest: Sequence[Sequence[int]], constants: Sequence[int]
) -> launch.Start:
    """`kernel` is named as in "scatter.SCATTER"."""
    module, name = kernel.split(".")
    kernels = (getattr(load(f"bitpress.kv.kernels.{module}"), name),)
    fixed = tuple(tuple(map(int, some)) for some in rest), tuple(map(int, constants))
    return launch.bind(device.index, kernels, (programs,), *fixed)
