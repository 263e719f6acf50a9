"""Builds a transformers model from a checkpoint, one matrix at a time."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

import torch
import transformers

from bitpress._core.checks import Device, float_kind, usable_device
from bitpress.files.reader import torch_dtype
from bitpress.hf.pending import Pending, Reader, Value, densify
from bitpress.nn import pieces, state
from bitpress.nn.model import Target, adapt_transformers, find_targets
from bitpress.nn.weight import SmallWeight, Traits
from bitpress.quant.checkpoint import Checkpoint, read_checkpoint
from bitpress.quant.convert.layers import model_class
from bitpress.quant.tensor import QuantizedTensor


def load_model(
    name_or_path: str | os.PathLike[str],
    format: str | None = None,
    device: Device | None = None,
    *,
    dtype: torch.dtype | Literal["auto"] | None = None,
    subfolder: str | None = None,
    keep_lossless: Iterable[str] = (),
    bit_identical: bool = False,
    **options: Any,
) -> Any:
    """A transformers model with small weights, from anything that `read_checkpoint` opens.

    Without a `format`, or with "lossless", no value changes: quantized weights stay as they are, and others
    are compressed without loss. Any other format quantizes all that are not in it yet. `device` defaults to
    the CPU and `dtype` to the checkpoint's. `keep_lossless` and `bit_identical` are as in `compress_model`.
    `options` are `attn_implementation` and fields of the configuration. No code from the checkpoint runs.
    """
    format = "lossless" if format is None else format
    device = usable_device("cpu" if device is None else device)
    pieces.check_format(format)
    if dtype is not None and dtype != "auto":
        float_kind(dtype, "dtype")
    opened = read_checkpoint(name_or_path, device, subfolder=subfolder)
    with opened as checkpoint, torch.inference_mode(False), torch.no_grad():
        model = _pending_model(checkpoint, os.fspath(name_or_path), dtype, options)
        largest = max(checkpoint.get_shape(name).numel() for name in checkpoint)
        targets = find_targets(model, format, keep_lossless, bit_identical)
        # The largest go first, while their dense form and scratch have the most room.
        for target in sorted(targets, key=lambda target: -target.weight.shape[-2:].numel()):
            try:
                target.replace(_small(target, device, largest))
            except ValueError as error:
                raise type(error)(f"{target.name}: {error}") from None
        _fill_the_rest(model, device)
    adapt_transformers(model, targets)
    return model


def _pending_model(
    checkpoint: Checkpoint, name: str, dtype: torch.dtype | str | None, options: dict[str, Any]
) -> Any:
    if not checkpoint.config:
        raise ValueError(f"{name} has no config.json")
    found = model_class(checkpoint.config)
    if found is None:
        raise ValueError(
            f"transformers has no model of type {checkpoint.config.get('model_type')!r}, as {name} is"
        )
    kind, config = found
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    for option in sorted(options.keys() - {"attn_implementation"}):
        if option == "torch_dtype" or not hasattr(config, option):
            raise TypeError(f"load_model takes no {option}, and {type(config).__name__} has no such field")
        setattr(config, option, options.pop(option))
    if settings := checkpoint._files.json("generation_config.json"):
        try:
            options["generation_config"] = transformers.GenerationConfig.from_dict(settings)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name}: transformers refuses generation_config.json: {error}") from None
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=_pending_state(checkpoint),
        dtype=dtype or "auto",
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{name} lacks {missing[0]!r}" + f" and {len(missing) - 1} more" * (len(missing) > 1)
        )
    if "generation_config" not in options and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_model_config(model.config)
    model.name_or_path = model.config.name_or_path = name
    return model


def _pending_state(checkpoint: Checkpoint) -> dict[str, Pending]:
    plain = {
        name: torch_dtype(checkpoint._files.tensors[name])
        for name in checkpoint
        if not checkpoint.is_quantized(name)
    }
    usual = next(
        (dtype for dtype in plain.values() if dtype.is_floating_point and dtype.itemsize > 1), torch.bfloat16
    )
    found: dict[str, tuple[torch.Size, torch.dtype, Any]] = {
        name: (checkpoint.get_shape(name), plain.get(name, usual), partial(checkpoint.__getitem__, name))
        for name in checkpoint
    }
    for name, dtype in plain.items():  # what save_pretrained wrote for a small weight
        if dtype is torch.uint8 and (f"{name}.codes_0_0" in plain or f"{name}.fixed_0_0" in plain):
            layout = state.Layout(name, checkpoint[name])  # type: ignore[arg-type]
            read = partial(layout.read, checkpoint.__getitem__, Traits("lossless"), usual)
            found[name] = layout.shape, usual, read
            for key in layout.keys:
                found.pop(key, None)
    return {
        name: Pending(torch.empty(shape, dtype=dtype, device="meta"), read)
        for name, (shape, dtype, read) in found.items()
    }


def _small(target: Target, device: torch.device, largest: int) -> SmallWeight:
    weight, traits, reader = target.weight, target.traits, Reader()
    if not isinstance(weight, Pending):  # one that the model computes, such as a table of sines
        return state.compressed(weight.to(device), traits)
    indices: Iterable[int | None] = range(len(weight)) if traits.stacked else [None]
    join = weight.shape[-2:].numel() <= largest  # or halves and whole together would exceed the stated peak
    matrices = [
        _matrix(reader.pieces(weight, index, traits.turned), traits.format, weight.dtype, join)
        for index in indices
    ]
    return SmallWeight(matrices, traits, weight.dtype)


def _matrix(values: list[Value], format: str, dtype: torch.dtype, join: bool) -> pieces.Matrix:
    """Empties `values`, so that each is freed once it has been used."""
    if join and len(values) > 1 and not any(_stays(value, format) for value in values):
        values.append(torch.cat([densify(values.pop(0), dtype) for _ in range(len(values))]))
    matrix: pieces.Matrix = ()
    while values:
        matrix += _pieces_of(values.pop(0), format, dtype)
    return matrix


def _stays(value: Value, format: str) -> bool:
    if isinstance(value, SmallWeight):
        return value._is_matrix(False) and value._satisfies(format)
    return isinstance(value, QuantizedTensor) and pieces.satisfies(value, format)


def _pieces_of(value: Any, format: str, dtype: torch.dtype) -> pieces.Matrix:
    if not _stays(value, format):
        return (pieces.shrink(densify(value, dtype), format),)
    return value.matrices[0] if isinstance(value, SmallWeight) else (pieces.repack(value),)


def _fill_the_rest(model: torch.nn.Module, device: torch.device) -> None:
    done: dict[torch.Tensor, torch.Tensor] = {}  # tensors hash by identity, so tied ones stay tied
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            for name, x in held.items():
                if x is None or isinstance(x, SmallWeight):
                    continue
                if x not in done:
                    value = (Reader().dense(x) if isinstance(x, Pending) else x).to(device)
                    done[x] = (
                        torch.nn.Parameter(value, x.requires_grad) if held is module._parameters else value
                    )
                held[name] = done[x]  # type: ignore[assignment]
