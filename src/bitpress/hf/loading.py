"""Builds a transformers model from a checkpoint, one matrix at a time."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any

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
    dtype: torch.dtype | None = None,
    keep_lossless: Iterable[str] = (),
    bit_identical: bool = False,
    **options: Any,
) -> Any:
    """A transformers model with small weights, from anything that `read_checkpoint` opens.

    Without a `format`, or with "lossless", no value changes: quantized weights stay as they are, and others
    are compressed without loss. Any other format quantizes them all anew. `device` defaults to the CPU and
    `dtype` to the checkpoint's. `keep_lossless` and `bit_identical` are those of `compress_model`, and
    `options`, such as `attn_implementation`, go to `from_pretrained`. No code from the checkpoint runs.
    """
    format, device = (
        "lossless" if format is None else format,
        usable_device("cpu" if device is None else device),
    )
    pieces.check_format(format)
    if dtype is not None:
        float_kind(dtype, "dtype")
    if refused := options.keys() & {"device_map", "quantization_config", "trust_remote_code", "tp_plan"}:
        raise TypeError(f"load_model does not support {min(refused)}")
    with read_checkpoint(name_or_path, device) as checkpoint, torch.no_grad():
        model = _pending_model(checkpoint, os.fspath(name_or_path), dtype, options)
        targets = find_targets(model, format, keep_lossless, bit_identical)
        # The largest go first, while their dense form and scratch have the most room.
        for target in sorted(targets, key=lambda target: -target.weight.shape[-2:].numel()):
            try:
                target.replace(_small(target, device))
            except ValueError as error:
                raise type(error)(f"{target.name}: {error}") from None
        _fill_the_rest(model, device)
    adapt_transformers(model, targets)
    return model


def _pending_model(
    checkpoint: Checkpoint, name: str, dtype: torch.dtype | None, options: dict[str, Any]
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
    for option in options.keys() & vars(config).keys():
        setattr(config, option, options.pop(option))
    if settings := checkpoint._files.json("generation_config.json"):
        options.setdefault("generation_config", transformers.GenerationConfig.from_dict(settings))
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
            found[name] = (
                layout.shape,
                usual,
                partial(layout.read, checkpoint.__getitem__, Traits("lossless"), usual),
            )
            for key in layout.keys:
                found.pop(key, None)
    return {
        name: Pending(torch.empty(shape, dtype=dtype, device="meta"), read)
        for name, (shape, dtype, read) in found.items()
    }


def _small(target: Target, device: torch.device) -> SmallWeight:
    weight, traits, reader = target.weight, target.traits, Reader()
    if not isinstance(weight, Pending):  # one that the model computes, such as a table of sines
        return state.compressed(weight.to(device), traits)
    indices: Iterable[int | None] = range(len(weight)) if traits.stacked else [None]
    matrices = [
        _matrix(reader.pieces(weight, index, traits.turned), traits.format, weight.dtype) for index in indices
    ]
    return SmallWeight(matrices, traits, weight.dtype)


def _matrix(values: list[Value], format: str, dtype: torch.dtype) -> pieces.Matrix:
    if (
        format == "lossless"
        and isinstance(values[0], SmallWeight)
        and len(values) == 1
        and values[0]._is_matrix(False)
    ):
        return values[0].matrices[0]
    if format == "lossless" and any(isinstance(value, QuantizedTensor) for value in values):
        return tuple(
            pieces.repack(value)
            if isinstance(value, QuantizedTensor)
            else pieces.shrink(densify(value, dtype), format)
            for value in values
        )
    dense = [densify(value, dtype) for value in values]
    values.clear()
    dense = [torch.cat(dense)] if len(dense) > 1 else dense
    return (pieces.shrink(dense[0], format),)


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
