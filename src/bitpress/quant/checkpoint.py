"""A checkpoint of any dialect as a lazy mapping."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch

from bitpress._core.checks import usable_device
from bitpress._core.errors import CorruptDataError
from bitpress.files.model import ModelFiles
from bitpress.files.reader import torch_shape
from bitpress.quant.dialects import detect
from bitpress.quant.dialects.catalog import Catalog
from bitpress.quant.tensor import QuantizedTensor


class Checkpoint(Mapping[str, QuantizedTensor | torch.Tensor]):
    """What `read_checkpoint` returns. Each lookup reads its tensors anew; nothing is cached.

    `dialect` is the producer's name, or None if nothing is quantized. `config` is config.json, or empty.
    """

    def __init__(self, files: ModelFiles, device: torch.device, shapes: Mapping[str, Sequence[int]]) -> None:
        self._files, self._device, catalog = files, device, Catalog(files)
        self.config: dict[str, Any] = files.json("config.json") or {}
        with _blaming(files.name):
            self.dialect = detect.fill(catalog, self.config, shapes)
        self._recipes, self._cache_scales = catalog.recipes, catalog.cache_scales
        self._names = dict.fromkeys(sorted(files.tensors.keys() - catalog.claimed | catalog.recipes.keys()))

    def __getitem__(self, name: str) -> QuantizedTensor | torch.Tensor:
        if not self.is_quantized(name):
            return self._files.read(name, self._device)
        with _blaming(f"{self._files.name}: {name!r}"):
            return self._recipes[name].build(lambda tensor: self._files.read(tensor.name, self._device))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._files.close()

    def is_quantized(self, name: str) -> bool:
        if name not in self._names:
            raise KeyError(f"{self._files.name} has no tensor {name!r}")
        return name in self._recipes

    def get_shape(self, name: str) -> torch.Size:
        """Without reading the tensor."""
        quantized = self.is_quantized(name)
        return torch.Size(self._recipes[name].shape) if quantized else torch_shape(self._files.tensors[name])


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except CorruptDataError:
        raise
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def read_checkpoint(
    path: str | os.PathLike[str],
    device: torch.device | str | int = "cpu",
    *,
    subfolder: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Checkpoint:
    """Maps the names that the dense model has to a `QuantizedTensor` or a plain tensor, read on demand.

    `path` is a model's folder, a safetensors file, a shard list, a packed archive or a name on the hub.
    The dialect comes from metadata alone; ValueError says if that is missing, contradictory or unsupported.
    `shapes` gives the true shapes of weights that ComfyUI has padded.
    """
    device, files = usable_device(device), ModelFiles(path, subfolder)
    try:
        return Checkpoint(files, device, shapes or {})
    except BaseException:
        files.close()
        raise
