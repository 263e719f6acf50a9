"""Reads tensors from an archive, with the habits of safetensors."""

import os
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import Any, Self

import torch
from torch.autograd.graph import increment_version

from bitpress._core.checks import Device, check_output, usable_device
from bitpress._core.memory import clone_bytes, empty, empty_bytes
from bitpress._core.threads import map_ahead
from bitpress.files import safetensors_header as st
from bitpress.files.archive import Archive, Place
from bitpress.files.gpu_load import Load, load_to_gpu
from bitpress.files.index import Member, Part


class TensorFile:
    """The tensors of an archive, from `open_file`. Only `get_tensor` and slices read more than the index."""

    def __init__(self, path: str | os.PathLike[str], device: Device, member: str | None) -> None:
        self._device, self._archive = usable_device(device), Archive(path)
        self._tensors: dict[str, tuple[Member, Part, st.Tensor]] = {}
        try:
            self._members = _choose(self._archive, member)
            for file in self._members:
                for part in file.parts:
                    if part.tensor:
                        self._add(file, part, part.tensor)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._archive.file.close()

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._tensors)

    def metadata(self) -> dict[str, str] | None:
        """What was saved with the tensors; for shards, that of all of them."""
        found = [member.metadata for member in self._members if member.metadata is not None]
        return {key: value for metadata in found for key, value in metadata.items()} if found else None

    def get_shape(self, name: str) -> torch.Size:
        return torch_shape(self._find(name)[2])

    def get_dtype(self, name: str) -> torch.dtype:
        return torch_dtype(self._find(name)[2])

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._get_tensors([name])[name]

    def get_slice(self, name: str) -> "TensorSlice":
        """The tensor, to be indexed. Indexing the first dimension reads only the pieces needed."""
        self._find(name)
        return TensorSlice(self, name)

    def load_into(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Fills contiguous tensors on the file's device, which have the dtypes and shapes of their names."""
        for name, x in tensors.items():
            check_output(x, name)
            wanted = self.get_dtype(name), self.get_shape(name), self._device
            if (x.dtype, x.shape, x.device) != wanted or not x.is_contiguous():
                raise ValueError("{!r} needs a contiguous {} tensor of {} on {}".format(name, *wanted))
        increment_version(tensors.values())
        self._fill({name: x.as_strided((x.numel(),), (1,)).view(torch.uint8) for name, x in tensors.items()})

    def _add(self, member: Member, part: Part, tensor: st.Tensor) -> None:
        if tensor.name in self._tensors:
            files = f"{self._tensors[tensor.name][0].name!r} and {member.name!r}"
            raise ValueError(f"{self._archive.path}: {files} both hold {tensor.name!r}; choose with member=")
        self._tensors[tensor.name] = member, part, tensor

    def _find(self, name: str) -> tuple[Member, Part, st.Tensor]:
        if name not in self._tensors:
            raise KeyError(f"{self._archive.path} has no tensor {name!r}")
        return self._tensors[name]

    def _get_tensors(self, names: Collection[str]) -> dict[str, torch.Tensor]:
        memory = empty_bytes([self._find(name)[1].size for name in names], self._device)
        flat = dict(zip(names, memory, strict=True))
        self._fill(flat)
        return {
            name: data.view(self.get_dtype(name)).view(self.get_shape(name)) for name, data in flat.items()
        }

    def _fill(self, flat: dict[str, torch.Tensor]) -> None:
        """Each name comes with flat bytes of its tensor's size, on the file's device."""
        loads = []
        for name, data in flat.items():
            member, part, _ = self._find(name)
            loads += _loads(member, part, data)
        _load(self._archive, loads, self._device)

    def _get_bytes(self, name: str, start: int, stop: int) -> torch.Tensor:
        member, part, _ = self._find(name)
        places, skipped, end = [], 0, 0
        for piece in part.pieces:
            end += piece.size
            if end <= start:
                skipped = end
            elif (first := end - piece.size) < stop:
                places.append(
                    Place(member, part, piece, range(max(start, first) - first, min(stop, end) - first))
                )
        sizes = [place.piece.size for place in places]
        data = empty(sum(sizes), torch.uint8, self._device)
        _load(self._archive, [*zip(places, data.split(sizes), strict=True)], self._device)
        return clone_bytes(data[start - skipped : stop - skipped], self._device)


class TensorSlice:
    """What `TensorFile.get_slice` returns."""

    def __init__(self, file: TensorFile, name: str) -> None:
        self._file, self._name = file, name

    def get_shape(self) -> list[int]:
        return list(self._file._find(self._name)[2].shape)

    def get_dtype(self) -> str:
        """safetensors' name for it, such as "BF16"."""
        return self._file._find(self._name)[2].dtype

    def __getitem__(self, key: Any) -> torch.Tensor:
        shape, dtype = self._file.get_shape(self._name), self._file.get_dtype(self._name)
        first, *others = key if isinstance(key, tuple) and key else (key,)
        rows = range(0)
        if shape and shape.numel() and type(first) is int:
            if not -shape[0] <= first < shape[0]:
                raise IndexError(f"index {first} is out of range for a first dimension of {shape[0]}")
            rows, first = range(shape[0])[first:][:1], 0
        elif shape and shape.numel() and isinstance(first, slice):
            rows, first = range(shape[0])[first], slice(None, None, first.step)
        if rows and rows.step > 0:
            row_bytes = shape[1:].numel() * dtype.itemsize
            data = self._file._get_bytes(self._name, rows[0] * row_bytes, (rows[-1] + 1) * row_bytes)
            found = data.view(dtype).view(-1, *shape[1:])[first, *others]
        else:
            found = self._file.get_tensor(self._name)[key]
        alone = found.is_contiguous() and found.nbytes == found.untyped_storage().nbytes()
        return found if alone else found.clone(memory_format=torch.contiguous_format)


def torch_shape(tensor: st.Tensor) -> torch.Size:
    if tensor.dtype != "F4":
        return torch.Size(tensor.shape)
    if tensor.shape[-1] % 2:
        raise ValueError(
            f"tensor {tensor.name!r} has rows of an odd number of 4-bit values, which torch cannot hold"
        )
    return torch.Size((*tensor.shape[:-1], tensor.shape[-1] // 2))  # torch counts pairs


def torch_dtype(tensor: st.Tensor) -> torch.dtype:
    dtype = getattr(torch, st.DTYPES.get(tensor.dtype, (None,))[0] or "", None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"tensor {tensor.name!r} has dtype {tensor.dtype!r}, which torch lacks")
    return dtype


def load_part(archive: Archive, member: Member, part: Part, device: torch.device) -> torch.Tensor:
    """A part's bytes."""
    data = empty(part.size, torch.uint8, device)
    _load(archive, _loads(member, part, data), device)
    return data


def _load(archive: Archive, loads: list[Load], device: torch.device) -> None:
    if archive.file.closed:
        raise ValueError(f"{archive.path} has been closed")
    if device.type == "cuda":
        load_to_gpu(archive, loads, device)
    else:
        with map_ahead(lambda load: archive.decode(*load), loads) as results:
            for _ in results:
                pass


def _loads(member: Member, part: Part, data: torch.Tensor) -> list[Load]:
    pieces = part.pieces
    outs = [data] if len(pieces) < 2 else data.split([piece.size for piece in pieces])
    return [(Place(member, part, piece), out) for piece, out in zip(pieces, outs, strict=False)]


def _choose(archive: Archive, wanted: str | None) -> list[Member]:
    """The safetensors files that `wanted` names: one, or those directly in a folder."""
    by_folder: dict[str, list[Member]] = {}
    for member in archive.index.members:
        if member.name == wanted or (archive.index.folders is None and wanted is None):
            return [member]
        if st.is_named_so(member.name):
            by_folder.setdefault(str(PurePosixPath(member.name).parent), []).append(member)
    folder = (
        next(iter(by_folder)) if wanted is None and len(by_folder) == 1 else str(PurePosixPath(wanted or "."))
    )
    if folder not in by_folder:
        raise ValueError(
            f"{archive.path} has tensors in {sorted(by_folder)}; name a folder or file with member="
        )
    return by_folder[folder]


def open_file(
    path: str | os.PathLike[str], device: Device = "cpu", *, member: str | None = None
) -> TensorFile:
    """Opens an archive from `save_file` or `bitpress pack`, to read tensors one by one. Use it in `with`.

    The shards of a packed folder appear as one file. If tensors lie in several subfolders,
    `member` names the subfolder or the file to read.
    """
    return TensorFile(path, device, member)


def load_file(
    path: str | os.PathLike[str], device: Device = "cpu", *, member: str | None = None
) -> dict[str, torch.Tensor]:
    """All tensors of an archive; see `open_file`. They travel to a GPU compressed, and are decoded there.

    Raises `CorruptDataError`, naming the tensor, if the archive is damaged.
    """
    with open_file(path, device, member=member) as file:
        return file._get_tensors(file._tensors)
