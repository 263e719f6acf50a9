"""What dialects share: a checkpoint's layers, checked by their headers and built on demand."""

from collections.abc import Callable, Collection, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import torch

from bitpress._core.memory import CPU
from bitpress.files import safetensors_header as st
from bitpress.files.model import ModelFiles
from bitpress.quant.format import Format, nibbles
from bitpress.quant.tensor import QuantizedTensor

FLOATS = ("F32", "BF16", "F16")
FP8 = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2"}
E8M0 = ("U8", "F8_E8M0")
_FOR_ACTIVATIONS = [
    *(f"{side}_{what}" for side in ("input", "output") for what in ("scale", "global_scale", "zero_point")),
    *("scale_input", "activation_scale", "_input_scale"),
]

Read = Callable[[st.Tensor], torch.Tensor]
Extras = Callable[[Read], dict[str, Any]]


class Recipe(NamedTuple):
    shape: tuple[int, ...]
    build: Callable[[Read], QuantizedTensor]


class Catalog:
    def __init__(self, files: ModelFiles) -> None:
        self.files, self.tensors = files, files.tensors
        self.recipes: dict[str, Recipe] = {}
        self.claimed: set[str] = set()
        self.has_activation_scales = True  # unless the metadata rules them out
        self.cache_scales: set[str] = set()

    def layers(self, part: str, dtypes: Collection[str] | None = None) -> Iterator["Layer"]:
        """Those that have a tensor of this last name, and of one of these dtypes."""
        for name, tensor in self.tensors.items():
            if name.rpartition(".")[2] == part and (dtypes is None or tensor.dtype in dtypes):
                yield Layer(self, name.removesuffix(part))


class Layer:
    """The tensors whose names start with `prefix`. The quantized tensor will be `prefix + result`."""

    def __init__(self, catalog: Catalog, prefix: str, result: str = "weight") -> None:
        self.catalog, self.prefix, self.result = catalog, prefix, prefix + result
        self.views: dict[str, st.Tensor] = {}
        self.name = prefix.removesuffix(".") if result == "weight" else self.result

    def error(self, cause: str) -> ValueError:
        return ValueError(f"layer {self.name!r} {cause}")

    def has(self, part: str) -> bool:
        return self.prefix + part in self.catalog.tensors

    def part(self, part: str, dtypes: Collection[str], *shapes: Sequence[int]) -> st.Tensor:
        """Claims a tensor, which must have one of the dtypes and, if any are given, of the shapes."""
        if not self.has(part):
            raise self.error(f"lacks its {part}")
        tensor = self.views.get(self.prefix + part) or self.catalog.tensors[self.prefix + part]
        if tensor.dtype not in dtypes:
            raise self.error(
                f"has a {part} of {tensor.dtype}, where the metadata calls for {' or '.join(dtypes)}"
            )
        if shapes and tensor.shape not in map(tuple, shapes):
            raise self.error(
                f"has a {part} of shape {list(tensor.shape)}, where the metadata calls for {list(shapes[0])}"
            )
        self.catalog.claimed.add(tensor.name)
        return tensor

    def matrix(self, part: str, dtypes: Collection[str], stacked: bool = True) -> st.Tensor:
        tensor = self.part(part, dtypes)
        if len(tensor.shape) < 2 or (len(tensor.shape) > 2 and not stacked):
            raise self.error(f"has a {part} of shape {list(tensor.shape)}, which is no matrix")
        return tensor

    def read_now(self, tensor: st.Tensor) -> torch.Tensor:
        if prod(tensor.shape) > 1 << 16:
            raise self.error(f"has a {tensor.name!r} that is too large for metadata")
        return self.catalog.files.read(tensor.name, CPU)

    def add(self, shape: Sequence[int], build: Callable[[Read], QuantizedTensor]) -> None:
        catalog = self.catalog
        if self.result in catalog.recipes or (
            self.result in catalog.tensors and self.result not in catalog.claimed
        ):
            raise self.error("is stored twice")
        # Nothing in the file bounds the other lengths of an empty weight, but its scales grow with them.
        if min(shape) < 0 or (0 in shape and prod(filter(None, shape)) > 1 << 20):
            raise self.error(f"has the impossible shape {list(shape)}")
        catalog.recipes[self.result] = Recipe(tuple(shape), build)
        if catalog.has_activation_scales:
            catalog.claimed.update(self.prefix + part for part in _FOR_ACTIVATIONS if self.has(part))

    def add_rows(
        self,
        format: Format,
        codes: st.Tensor,
        scale: str,
        scale_dtypes: Collection[str],
        global_scale: str | None = None,
        size: tuple[int, int] | None = None,
        extras: Extras = lambda _: {},
    ) -> None:
        """Adds codes that lie row by row. `size` is that of a matrix without its padding."""
        *stack, rows, length = codes.shape
        row_bytes = length * st.DTYPES[codes.dtype][1] // 8
        stored = rows, row_bytes * 8 // format.bits
        size = size or stored
        grid = (*stack, *format.grid(*size))
        shapes = spellings(grid) + [()] * (format.block == (0, 0))
        scales = self.part(scale, scale_dtypes, *(() if format.tiled_scales else shapes))
        if format.tiled_scales and prod(scales.shape) != prod(grid):
            raise self.error(
                f"has {prod(scales.shape)} bytes of tiled scales, where its shape calls for {prod(grid)}"
            )
        overall = (
            self.part(global_scale, FLOATS, (), (1,), *spellings((*stack, 1, 1))) if global_scale else None
        )
        by_column = (
            self.part("pre_quant_scale", FLOATS, size[1:], (1, size[1]))
            if self.has("pre_quant_scale")
            else None
        )
        shape = (*stack, *size[:: -1 if format.transposed else 1])

        def build(as_stored: Read) -> QuantizedTensor:
            def read(tensor: st.Tensor) -> torch.Tensor:
                return as_stored(tensor).mT.contiguous() if tensor.name in self.views else as_stored(tensor)

            factors, parts = read(scales), extras(read)
            if scales.dtype == "U8":
                factors = factors.view(torch.float8_e4m3fn if global_scale else torch.float8_e8m0fnu)
            if overall:
                parts["global_scale"] = g = read(overall)
                if not (g.isfinite() & ((g > 0) if format.global_divides else (g >= 0))).all():
                    raise ValueError(f"its {global_scale} is not a positive number")
            if by_column:
                parts["column_scales"] = read(by_column).flatten()
            data = read(codes).flatten().view(torch.uint8).view(*stack, rows, row_bytes)
            return QuantizedTensor(
                format,
                data,
                factors.view(grid) if factors.dim() else factors.expand(grid),
                shape=shape,
                **parts,
            )

        self.add(shape, build)

    def turned(self, part: str) -> None:
        """Presents a stack of matrices, and what is read of it, with the last two dimensions swapped."""
        tensor = self.matrix(part, st.DTYPES)
        self.views[tensor.name] = tensor._replace(shape=(*tensor.shape[:-2], *tensor.shape[:-3:-1]))

    def add_fp8(
        self, block: tuple[int, int], scale: str, codes: str = "weight", any_scale: bool = False
    ) -> None:
        tensor = self.matrix(codes, FP8)
        self.add_rows(Format(FP8[tensor.dtype], block), tensor, scale, FLOATS + E8M0 if any_scale else FLOATS)


def spellings(grid: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shapes that producers give to a grid of scales."""
    *stack, down, across = grid
    shapes = [grid, (*stack, down, 1, across, 1)]
    return shapes + [grid[:-1]] * (across == 1) + [grid[:-2]] * (down == across == 1)


class Settings:
    """An object of metadata. Text is compared without regard to case."""

    def __init__(self, values: Any, name: str) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{name} must be a JSON object, got {values!r:.80}")
        self.values: dict[str, Any] = values
        self.name = name

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self.values.get(key)
        if value is not None and type(value) is not kind:
            raise ValueError(f"{key} in {self.name} must be of type {kind.__name__}, got {value!r:.80}")
        return default if value is None else value.lower() if isinstance(value, str) else value

    def need(self, key: str, kind: type) -> Any:
        if (value := self.get(key, kind)) is None:
            raise ValueError(f"{self.name} lacks {key}")
        return value

    def choice(self, key: str, options: Collection[Any], default: Any = None) -> Any:
        kind = type(next(iter(options)))
        value = self.need(key, kind) if default is None else self.get(key, kind, default)
        if value not in options:
            raise ValueError(
                f"{key} {self.values[key]!r:.80} in {self.name} is unsupported; known are {list(options)}"
            )
        return value

    def child(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}), f"{key} of {self.name}")

    def group_size(self) -> int:
        """0 for a whole row."""
        size: int = self.need("group_size", int)
        if size < 1 and size != -1:
            raise ValueError(f"group_size in {self.name} must be positive or -1, got {size}")
        return max(size, 0)

    def block(self, key: str) -> tuple[int, int]:
        block = self.need(key, list)
        if len(block) != 2 or not all(type(length) is int and length > 0 for length in block):
            raise ValueError(f"{key} in {self.name} must be two positive numbers, got {block!r:.80}")
        return block[0], block[1]


def fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The fields of int32 words, lowest first, as uint8 along the last dimension."""
    data = words.flatten().view(torch.uint8)
    data = data if bits == 8 else nibbles(data)
    return data.view(*words.shape[:-1], words.shape[-1] * 32 // bits)
