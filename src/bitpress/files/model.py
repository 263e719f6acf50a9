"""Finds a model's shards and configuration, and reads its tensors one by one."""

import os
import re
import weakref
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from bitpress.files import folders, sources
from bitpress.files import safetensors_header as st
from bitpress.files.archive import Archive
from bitpress.files.index import MAGIC
from bitpress.files.json_objects import parse_object, weight_map
from bitpress.files.reader import torch_dtype, torch_shape

SHARD_LIST = ".safetensors.index.json"
STEMS = ("model", "diffusion_pytorch_model")  # what transformers and diffusers load


class ModelFiles:
    """`source` is a folder, a safetensors file, a shard list, an archive, or a model's name on the hub."""

    def __init__(self, source: str | os.PathLike[str], subfolder: str | None = None) -> None:
        self.name, self._stack = os.fspath(source), ExitStack()
        self.close = weakref.finalize(self, self._stack.close)
        self.tensors: dict[str, st.Tensor] = {}
        self.metadata: list[dict[str, str]] = []
        self._stored: dict[str, folders.Stored] = {}
        self._packed: dict[str, folders.File] = {}
        try:
            chosen = self._find_files(subfolder)
            self.is_one_file = bool(chosen and not chosen.lower().endswith(SHARD_LIST))
            self._open_shards(chosen or self._choose())
        except BaseException:
            self.close()
            raise

    def read(self, name: str, device: torch.device) -> torch.Tensor:
        tensor, read = self._stored[name]
        return read(device).view(torch_dtype(tensor)).view(torch_shape(tensor))

    @property
    def size(self) -> int:
        return sum(self.files[shard].status[0] for shard in self.shards)

    def below(self) -> dict[str, folders.File]:
        """The files in subfolders."""
        return folders.below(self.path) if self.path.is_dir() else self._packed

    def find(self, name: str) -> str | None:
        """A file's name in the letter case that it has."""
        found = [name] if name in self.files else sorted(n for n in self.files if n.lower() == name.lower())
        if len(found) > 1:
            raise ValueError(f"{self.name} has both {found[0]} and {found[1]}")
        return found[0] if found else None

    def json(self, name: str) -> dict[str, Any] | None:
        if not (found := self.find(name)):
            return None
        if self.files[found].status[0] > st.MAX_HEADER_BYTES:
            raise ValueError(f"{self.name}: {found} is over the limit of {st.MAX_HEADER_BYTES:,} bytes")
        return parse_object(folders.read_bytes(self.files[found]), f"{self.name}: {found}")

    def _find_files(self, subfolder: str | None) -> str | None:
        """Returns the file that the caller named, if any."""
        self.path = path = Path(self.name)
        if not os.path.lexists(self.name):
            below = f"{subfolder}/" if subfolder else ""
            ignored = [*sources.OTHER_WEIGHTS, f"{below}*/*.safetensors"]
            self.path = path = sources.download(
                self.name, allow_patterns=f"{below}*", ignore_patterns=ignored
            )
        if path.is_dir():
            self.path = path / (subfolder or "")
            self.files = folders.on_disk(self.path)
            return None
        file: folders.File = folders.DiskFile(path)
        _ = file.status
        with path.open("rb") as opened:
            packed = opened.read(len(MAGIC)) == MAGIC
        if packed:
            archive = Archive(path)
            self._stack.enter_context(archive.file)
            if archive.index.folders is not None:
                self._packed = folders.in_archive(archive, subfolder)
                self.files = {name: file for name, file in self._packed.items() if "/" not in name}
                return None
            file = folders.PackedFile(archive, archive.index.members[0])
        if subfolder:
            raise ValueError(f"{self.name} is one file, which has no subfolder {subfolder!r}")
        self.files = folders.on_disk(path.parent) | {path.name: file}
        return path.name

    def _choose(self) -> str | None:
        """The shard list or the file that stands for the folder, or None for all of its files."""
        for stem in STEMS:
            whole, listed = self.find(f"{stem}.safetensors"), self.find(stem + SHARD_LIST)
            if whole and listed and whole not in self._weight_map(listed).values():
                raise ValueError(f"{self.name} has both {whole} and {listed}; name the one to read")
            if whole or listed:
                return listed or whole
        lists = sorted(name for name in self.files if name.lower().endswith(SHARD_LIST) and name[:2] != "._")
        if len(lists) > 1:
            raise ValueError(f"{self.name} has both {lists[0]} and {lists[1]}; name the one to read")
        return lists[0] if lists else None

    def _weight_map(self, shard_list: str) -> dict[str, str]:
        return weight_map(self.json(shard_list) or {}, f"{self.name}: {shard_list}")

    def _open_shards(self, chosen: str | None) -> None:
        places: dict[str, str] = {}
        shards = [chosen] if chosen else sorted(filter(st.is_named_so, self.files))
        if chosen and chosen.lower().endswith(SHARD_LIST):
            places = self._weight_map(chosen)
            shards = sorted(set(places.values()))
        if not shards:
            raise ValueError(
                f"{self.name} holds no .safetensors file at its top; name a subfolder that does."
                " bitpress never opens pickled checkpoints"
            )
        self.shards, homes = [], dict[str, str]()
        for shard in shards:
            if not (found := self.find(shard)):
                raise ValueError(f"{self.name} lacks {shard!r}, which {chosen} names")
            self.shards.append(found)
            contents, metadata = self.files[found].open_tensors(self._stack)
            self.metadata += [metadata] if metadata else []
            for stored in contents:
                name = stored.tensor.name
                if places.get(name, shard) != shard:
                    continue
                if homes.setdefault(name, found) != found:
                    raise ValueError(f"{self.name}: {homes[name]} and {found} both hold {name!r}; name one")
                self.tensors[name], self._stored[name] = stored.tensor, stored
        if missing := sorted(places.keys() - self.tensors.keys()):
            raise ValueError(f"{self.name}: {places[missing[0]]} lacks {missing[0]!r}, which {chosen} names")
        if not chosen:
            self._require_all_numbers(shards)

    def _require_all_numbers(self, shards: list[str]) -> None:
        """Without a shard list, only their names show that some are missing."""
        totals = Counter(
            found[1] for shard in shards if (found := re.search(r"\d-of-(\d{1,9})\.\w+$", shard))
        )
        for total, count in totals.items():
            if count < int(total):
                raise ValueError(f"{self.name} has only {count} of {int(total)} shards")
