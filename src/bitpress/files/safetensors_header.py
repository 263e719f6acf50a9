"""The header of a safetensors file: a 64-bit length, then JSON that places each tensor in the rest."""

import json
import os
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit

# safetensors' name: torch's name, if it has the dtype, and the bits of a value.
DTYPES = {
    "BOOL": ("bool", 8),
    "F4": ("float4_e2m1fn_x2", 4),
    "F6_E2M3": (None, 6),
    "F6_E3M2": (None, 6),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "BF16": ("bfloat16", 16),
    "C64": ("complex64", 64),
    **{f"F{bits}": (f"float{bits}", bits) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
}


class Tensor(NamedTuple):
    name: str
    dtype: str  # safetensors' name
    shape: tuple[int, ...]


class Span(NamedTuple):
    tensor: Tensor | None
    start: int
    size: int


def is_named_so(name: str) -> bool:
    # macOS puts a file's attributes beside it under a name that starts with "._".
    return name.lower().endswith(".safetensors") and not name.rpartition("/")[2].startswith("._")


def coding_dtype(tensor: Tensor | None) -> tuple[str, int]:
    """Torch's name and the size of the dtype as which a tensor's pieces are compressed."""
    floats = {"BF16": ("bfloat16", 2), "F16": ("float16", 2), "F32": ("float32", 4)}
    return floats.get(tensor.dtype if tensor else "", ("uint8", 1))


def checked_metadata(metadata: Any) -> dict[str, str] | None:
    if metadata is None or (
        isinstance(metadata, dict) and all(isinstance(x, str) for pair in metadata.items() for x in pair)
    ):
        return metadata
    raise TypeError("metadata must map strings to strings")


def checked_tensor(name: Any, dtype: Any, shape: Any, size: int) -> Tensor:
    """Requires a description that fits `size` bytes. An unknown dtype fits any."""
    if not (isinstance(name, str) and isinstance(dtype, str) and isinstance(shape, list)):
        raise TypeError(f"tensor {name!r:.200} lacks a name, dtype or shape")
    span = 1
    for length in shape:
        if type(length) is not int or length < 0 or (span := span * max(length, 1)) >= 1 << 59:
            raise ValueError(f"tensor {name!r} has an impossible shape")
    if dtype in DTYPES and (0 if 0 in shape else span) * DTYPES[dtype][1] != 8 * size:
        raise ValueError(f"tensor {name!r} has {size} bytes, which is wrong for {dtype} of shape {shape}")
    return Tensor(name, dtype, tuple(shape))


def read(file: BinaryIO) -> tuple[list[Span], dict[str, str] | None]:
    """Spans that cover the whole file in order, and its metadata. Raises ValueError with the cause."""
    try:
        return _read(file)
    except ValueError as error:
        raise ValueError(f"{file.name} is not a safetensors file: {error}") from None


def _read(file: BinaryIO) -> tuple[list[Span], dict[str, str] | None]:
    size, start = os.fstat(file.fileno()).st_size, file.read(24)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    data_at = 8 + int.from_bytes(start[:8], "little")
    if not start[8:].lstrip().startswith(b"{") or data_at > 8 + MAX_HEADER_BYTES:
        if start.startswith((b"PK\3\4", b"\x80")):
            raise ValueError("it looks like a pickled checkpoint, which bitpress never opens")
        raise ValueError(f"it does not start with a JSON header of at most {MAX_HEADER_BYTES:,} bytes")
    if data_at > size:
        raise ValueError("it is cut short inside its header")
    file.seek(8)
    try:
        entries = json.loads(file.read(data_at - 8).decode())
        metadata, tensors = checked_metadata(entries.pop("__metadata__", None)), []
        for name, entry in entries.items():
            first, stop = entry["data_offsets"]
            if type(first) is not int or type(stop) is not int or not 0 <= first <= stop:
                raise ValueError(f"tensor {name!r} has impossible offsets")
            tensor = checked_tensor(name, entry["dtype"], entry["shape"], stop - first)
            tensors.append(Span(tensor, data_at + first, stop - first))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"its header is invalid: {cause}") from None
    return _cover(tensors, size), metadata


def _cover(tensors: list[Span], size: int) -> list[Span]:
    spans, covered = [], 0
    for span in sorted(tensors, key=lambda span: span[1:]):
        assert span.tensor
        if span.start < covered:
            raise ValueError(f"tensor {span.tensor.name!r} overlaps another")
        if span.start + span.size > size:
            raise ValueError(f"it is cut short: tensor {span.tensor.name!r} ends past its end")
        spans += [Span(None, covered, span.start - covered), span]
        covered = span.start + span.size
    return [span for span in [*spans, Span(None, covered, size - covered)] if span.tensor or span.size]


def build(tensors: Iterable[tuple[Tensor, int]], metadata: dict[str, str] | None) -> bytes:
    """The header for tensors of these sizes, laid out in this order."""
    entries: dict[str, Any] = {} if metadata is None else {"__metadata__": metadata}
    used = 0
    for tensor, size in tensors:
        entries[tensor.name] = {
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            "data_offsets": [used, used + size],
        }
        used += size
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"names and metadata take {len(text):,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
        )
    return len(text).to_bytes(8, "little") + text
