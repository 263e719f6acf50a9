"""Writes a converted checkpoint: its shards, its configuration, and the files that go with it."""

import json
import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, BinaryIO

import torch

from bitpress.files import atomic
from bitpress.files import safetensors_header as st
from bitpress.files.model import SHARD_LIST, STEMS
from bitpress.files.restore import inside
from bitpress.quant.checkpoint import Checkpoint
from bitpress.quant.convert import companions, tensors
from bitpress.quant.convert.tensors import DENSE, Error, Step
from bitpress.quant.dialects import comfyui, detect

SHARD_BYTES = 5 * 10**9


class Conversion:
    """Plans on creation, and refuses what it can foresee. `write` does the work and fills `errors`."""

    def __init__(self, source: Checkpoint, target: str, path: Path, replace: bool) -> None:
        self.source, self.files, self.path, self.replace = source, source._files, path, replace
        self.one_file = st.is_named_so(path.name)
        if self.one_file and target not in DENSE:
            raise ValueError(
                f"{path} must be a folder, since {target} needs a config.json beside the weights"
            )
        home = self.files.path
        folder = home if home.is_dir() else home.parent
        read = [home, folder, *(folder / shard for shard in self.files.shards)]
        if path.exists() and any(other.exists() and path.samefile(other) for other in read):
            raise ValueError(f"{path} is where the source lies; convert to another place")
        self.config = _plain_config(source.config)
        self.plan = tensors.plan(source, self.config, target)
        self.size = sum(map(_size, self.plan.steps))
        self.companions, self.left_out = ({}, []) if self.one_file else companions.sort_out(self.files, path)
        self.errors: dict[str, Error] = {}
        # Who may not read the source may not read the result.
        self.mode = 0o600 | 0o666 & min(self.files.files[shard].status[1] for shard in self.files.shards)

    def write(self, advance: Callable[[int], None]) -> None:
        if self.one_file:
            with atomic.new_file(self.path, self.replace, self.mode) as out:
                return self._write_shard(self.plan.steps, out, advance)
        stem = STEMS[self.files.shards[0].startswith(STEMS[1])]
        shards = _shards(self.plan.steps, stem)
        texts = self._texts(shards, stem + SHARD_LIST)
        with atomic.new_folder(self.path, self.replace) as folder:
            for other in self.path.iterdir() if self.path.exists() else ():
                if other.name not in {*shards, *texts} and companions.is_outdated(other.name):
                    raise ValueError(f"{other} would be left beside the new weights; remove it first")
            for name, file in self.companions.items():
                (path := inside(folder, name)).parent.mkdir(parents=True, exist_ok=True)
                with atomic.durable_file(path, 0o600 | file.status[1]) as out:
                    file.copy_to(out)
            for name, value in texts.items():
                with atomic.durable_file(folder / name, self.mode) as out:
                    out.write(json.dumps(value, indent=2).encode() + b"\n")
            for name, steps in shards.items():
                with atomic.durable_file(folder / name, self.mode) as out:
                    self._write_shard(steps, out, advance)
        return None

    def _texts(self, shards: dict[str, list[Step]], shard_list: str) -> dict[str, Any]:
        config, texts = _plain_config(self.config, st.DTYPES[self.plan.dtype][0]), dict[str, Any]()
        if self.plan.quantization_config:
            config["quantization_config"] = self.plan.quantization_config
        if config:
            texts["config.json"] = config
        if len(shards) > 1:
            places = {
                out.name: name for name, steps in shards.items() for step in steps for out in step.outputs
            }
            texts[shard_list] = {"metadata": {"total_size": self.size}, "weight_map": places}
        return texts

    def _write_shard(self, steps: Sequence[Step], out: BinaryIO, advance: Callable[[int], None]) -> None:
        # Wide dtypes come first, so that every tensor is aligned.
        outputs = sorted((tensor for step in steps for tensor in step.outputs), key=lambda t: -_bits(t))
        if len({tensor.name for tensor in outputs}) < len(outputs):
            raise ValueError("a tensor of the source has the name that a quantized layer's part needs")
        metadata = {
            key: text for one in self.files.metadata for key, text in one.items() if key != comfyui.HEADER_KEY
        }
        header = st.build(((tensor, _bytes(tensor)) for tensor in outputs), metadata | {"format": "pt"})
        places = dict(zip(outputs, accumulate(map(_bytes, outputs), initial=len(header)), strict=False))
        out.write(header)
        for step in steps:
            x, error = self.source[step.name], Error()
            try:
                for number, piece in step.run(x, error):
                    out.seek(places[step.outputs[number]])
                    places[step.outputs[number]] += out.write(piece.flatten().view(torch.uint8).numpy().data)
                    advance(piece.nbytes)
            except ValueError as cause:
                raise ValueError(f"{step.name!r} cannot be converted: {cause}") from None
            if error.energy or error.not_finite:
                self.errors[step.name] = error
            del x


def _plain_config(config: dict[str, Any], dtype: str | None = None) -> dict[str, Any]:
    """With no word of quantization, also in the configurations of its parts, and with this dtype."""
    plain = {key: value for key, value in config.items() if key not in (*detect.CONFIG_KEYS, "expert_dtype")}
    for key, value in plain.items():
        if isinstance(value, dict) and key.endswith("_config"):
            plain[key] = _plain_config(value, dtype)
        elif dtype and key in ("dtype", "torch_dtype"):
            plain[key] = dtype
    return plain


def _bits(tensor: st.Tensor) -> int:
    if tensor.dtype not in st.DTYPES:
        raise ValueError(f"tensor {tensor.name!r} has the unknown dtype {tensor.dtype!r}")
    return st.DTYPES[tensor.dtype][1]


def _bytes(tensor: st.Tensor) -> int:
    return math.prod(tensor.shape) * _bits(tensor) // 8


def _size(step: Step) -> int:
    return sum(map(_bytes, step.outputs))


def _shards(steps: Sequence[Step], stem: str) -> dict[str, list[Step]]:
    groups, used = [list[Step]()], 0
    for step in steps:
        if used and used + _size(step) > SHARD_BYTES:
            groups, used = [*groups, []], 0
        groups[-1].append(step)
        used += _size(step)
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}
    return {f"{stem}-{k:05}-of-{len(groups):05}.safetensors": group for k, group in enumerate(groups, 1)}
