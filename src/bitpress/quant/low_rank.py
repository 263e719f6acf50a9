"""A matrix as fragments of its singular value decomposition, any subset of which approximates it."""

import math
import operator
import struct
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from bitpress._core.checks import resolved, usable_device
from bitpress._core.errors import CorruptDataError
from bitpress.files.index import checksum

# docs/format.md gives the bytes.
_FRAME, _MAGIC, _VERSION = struct.Struct("<4sIQ"), b"\xb7BPL", 1
_HEAD = struct.Struct("<QdIII")
_MAX_LENGTH, _MAX_DIMENSIONS = (1 << 32) - 1, 64
_MAX_ENERGY = 2.0**260  # above the square of any float32, and low enough that no sum overflows


@dataclass(frozen=True)
class Origin:
    """What all fragments of one encoding share."""

    identity: int
    shape: tuple[int, ...]
    energies: tuple[float, ...]  # each fragment's sum of squared singular values
    residual: float  # the squared error that is left with all of them


@dataclass(frozen=True, eq=False)
class Fragment:
    """Fragment `index` of an encoding: `left @ diag(sigma) @ right`, in float32."""

    origin: Origin
    index: int
    left: torch.Tensor
    sigma: torch.Tensor
    right: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.left.nbytes + self.sigma.nbytes + self.right.nbytes

    def to_bytes(self) -> bytes:
        origin, counts = self.origin, (len(self.left), self.right.shape[1], len(self.sigma))
        total, dims = len(origin.energies), len(origin.shape)
        body = _HEAD.pack(origin.identity, origin.residual, self.index, total, dims)
        body += struct.pack(f"<{total}d{dims + 3}I", *origin.energies, *origin.shape, *counts)
        body += torch.cat([self.sigma[:, None], self.left.T, self.right], 1).cpu().numpy().tobytes()
        return _FRAME.pack(_MAGIC, _VERSION, checksum(body)) + body

    @classmethod
    def from_bytes(cls, blob: bytes, device: torch.device | str | int = "cpu") -> "Fragment":
        data = memoryview(blob).cast("B")
        if len(data) < _FRAME.size + _HEAD.size or data[:4] != _MAGIC:
            raise CorruptDataError("this is not a low-rank fragment, or it is cut short")
        (_, version, expected), body = _FRAME.unpack_from(data), data[_FRAME.size :]
        if version != _VERSION:
            raise CorruptDataError(f"the fragment has version {version}; this release reads {_VERSION}")
        if checksum(body) != expected:
            raise CorruptDataError("the fragment is damaged or cut short: its checksum does not match")
        identity, residual, index, total, dims = _HEAD.unpack_from(body)
        start = _HEAD.size + 8 * total + 4 * (dims + 3)
        if len(body) < start or not (index < total and 0 < dims <= _MAX_DIMENSIONS):
            raise CorruptDataError("the fragment's header contradicts its size")
        *lists, rows, columns, rank = struct.unpack_from(f"<{total}d{dims + 3}I", body, _HEAD.size)
        origin = Origin(identity, tuple(lists[total:]), tuple(lists[:total]), residual)
        if (
            _as_matrix(origin.shape) != (rows, columns)
            or not rows * columns
            or len(body) != start + 4 * rank * (1 + rows + columns)
            or not all(0 <= energy < _MAX_ENERGY for energy in (residual, *origin.energies))
        ):
            raise CorruptDataError("the fragment's header contradicts itself or its size")
        rest = torch.tensor(np.frombuffer(body[start:], np.float32), device=usable_device(device))
        sigma, left, right = rest.view(rank, 1 + rows + columns).split([1, rows, columns], 1)
        return cls(origin, index, left.T, sigma[:, 0], right)


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, shape[0])


def encode_fragments(w: torch.Tensor, rank: int = 256, fragments: int = 8) -> list[Fragment]:
    """The first `rank` singular components, in `fragments` equal runs from the largest down.

    A vector counts as one row, and dimensions after the first as one. Late fragments may be empty.
    """
    w = resolved(w, "w").detach()
    if not w.is_floating_point():
        raise TypeError(f"w must hold floats, got {w.dtype}")
    if w.dim() > _MAX_DIMENSIONS:
        raise ValueError(f"w must have at most {_MAX_DIMENSIONS} dimensions, got {w.dim()}")
    if not (w.dim() and w.numel() and max(_as_matrix(w.shape)) <= _MAX_LENGTH):
        raise ValueError(f"w must have 1 to {_MAX_LENGTH:,} rows and columns, got shape {tuple(w.shape)}")
    if operator.index(rank) < 1 or not 0 < operator.index(fragments) <= 4096:
        raise ValueError(f"rank must be positive and fragments from 1 to 4,096, got {rank} and {fragments}")
    matrix = w.reshape(_as_matrix(w.shape)).double()
    if not matrix.norm().float().isfinite():
        raise ValueError("w holds NaN or infinite values, or is too large for float32")
    # In float64 the components are orthogonal enough for their energies to give the error.
    u, s, v = torch.linalg.svd(matrix, full_matrices=False)
    u, s, v = u[:, :rank].float(), s[:rank].float(), v[:rank].float()
    residual = torch.addmm(matrix, u.double() * s, v.double(), alpha=-1).square_().sum().item()
    each = -(-len(s) // fragments)
    runs = [slice(index * each, (index + 1) * each) for index in range(fragments)]
    identity = checksum(torch.cat([u.flatten(), v.flatten()]).cpu().numpy().data)
    origin = Origin(
        identity, tuple(w.shape), tuple(s[run].double().square().sum().item() for run in runs), residual
    )
    return [
        Fragment(origin, i, u[:, run].clone(), s[run].clone(), v[run].clone()) for i, run in enumerate(runs)
    ]


def _distinct(fragments: Iterable[Fragment]) -> list[Fragment]:
    received = list(fragments)
    if not all(isinstance(fragment, Fragment) for fragment in received):
        raise TypeError("fragments must be Fragment objects; Fragment.from_bytes reads bytes")
    if not received:
        raise ValueError("at least one fragment is needed")
    if any(fragment.origin != received[0].origin for fragment in received):
        raise ValueError("the fragments come from different encodings")
    return [fragment for _, fragment in sorted({fragment.index: fragment for fragment in received}.items())]


def decode_fragments(fragments: Iterable[Fragment], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The approximation from any fragments of one encoding. Their order and repeats change nothing."""
    parts = _distinct(fragments)
    left = torch.cat([f.left.double() * f.sigma for f in parts], 1)
    right = torch.cat([f.right for f in parts])
    return (left @ right.double()).to(dtype).view(parts[0].origin.shape)  # float32 might mean TF32


def fragments_error(fragments: Iterable[Fragment]) -> float:
    """|w - decode_fragments(fragments)| / |w| in the Frobenius norm, counting what the rank left out."""
    parts = _distinct(fragments)
    origin, present = parts[0].origin, {fragment.index for fragment in parts}
    missing = origin.residual + sum(energy for k, energy in enumerate(origin.energies) if k not in present)
    return math.sqrt(missing / (origin.residual + sum(origin.energies))) if missing else 0.0
