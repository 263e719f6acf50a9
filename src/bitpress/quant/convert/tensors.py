"""What each tensor becomes, and the error that this introduces."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from bitpress.files import safetensors_header as st
from bitpress.quant.checkpoint import Checkpoint
from bitpress.quant.convert import layers
from bitpress.quant.dialects import compressed_tensors
from bitpress.quant.encode.ops import PRESETS, quantize
from bitpress.quant.tensor import QuantizedTensor

DENSE = {"bf16": "BF16", "fp16": "F16"}
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_CAST = (*_DTYPES, "F64", "F8_E4M3", "F8_E5M2")
_LEAST_INPUTS = {"nvfp4": 16, "mxfp4": 32, "fp8": 1, "int8": 4, "int4": 32}
_CHUNK = 1 << 18


@dataclass
class Error:
    """Sums over the finite values of a tensor, or of many."""

    squared: float = 0
    energy: float = 0
    largest: float = 0
    not_finite: int = 0

    @property
    def relative(self) -> float:
        return math.sqrt(self.squared / self.energy) if self.squared else 0.0

    def add(self, other: "Error") -> None:
        self.squared, self.energy = self.squared + other.squared, self.energy + other.energy
        self.largest, self.not_finite = max(self.largest, other.largest), self.not_finite + other.not_finite

    def measure(self, before: torch.Tensor, after: torch.Tensor) -> None:
        for old, new in zip(before.flatten().split(_CHUNK), after.flatten().split(_CHUNK), strict=True):
            found = _compare(old.float(), new.float())
            if old.dtype == torch.float64 or not math.isfinite(found.squared + found.energy):
                old, new = old.double(), new.double()
                if (old.isfinite() & ~new.isfinite()).any():
                    raise ValueError(f"it has values too large for {after.dtype}")
                found = _compare(old.nan_to_num(0, 0, 0), new.nan_to_num(0, 0, 0))
                found.not_finite = int((~old.isfinite()).sum())
            self.add(found)


def _compare(old: torch.Tensor, new: torch.Tensor) -> Error:
    change = (new - old).abs_()
    return Error(float(change @ change), float(old @ old), float(change.amax()) if len(old) else 0)


Pieces = Iterator[tuple[int, torch.Tensor]]  # each continues the output of that number


class Step(NamedTuple):
    name: str
    outputs: list[st.Tensor]
    run: Callable[[Any, Error], Pieces]  # from the source's tensor


class Plan(NamedTuple):
    steps: list[Step]
    dtype: str  # of the dense model
    notes: list[str]
    quantization_config: dict[str, Any] | None


def plan(source: Checkpoint, config: dict[str, Any], target: str) -> Plan:
    names = [name for name in source if name not in source._cache_scales]
    stored = {name: source._files.tensors[name] for name in names if not source.is_quantized(name)}
    counts = Counter[str]()
    for tensor in stored.values():
        counts[tensor.dtype] += math.prod(tensor.shape) * (tensor.dtype in _DTYPES)
    usual = max(_DTYPES, key=counts.__getitem__)
    # compressed-tensors expands FP4 to bf16 whatever the model's dtype, which then has to match.
    dtype = DENSE.get(target, "BF16" if target.endswith("fp4") else usual)

    schemes, notes, settings = (
        ({}, [], None) if target in DENSE else _choose_schemes(source, stored, config, target)
    )

    if schemes:
        counts = Counter({name: source.get_shape(name).numel() for name in names})
        share = sum(counts[name] for name in schemes) / counts.total()
        notes.insert(0, f"{len(schemes)} of {len(names)} tensors quantized, with {share:.0%} of the weights")
        if stacked := [name for name in names if "expert" in name and len(source.get_shape(name)) > 2]:
            notes.append(f"{len(stacked)} tensors of stacked experts are dense: the dialect has no such form")
    if source._cache_scales:
        notes.append(f"{len(source._cache_scales)} tensors that serve a quantized KV cache were dropped")

    def step(name: str) -> Step:
        shape, tensor = tuple(source.get_shape(name)), stored.get(name)
        if scheme := schemes.get(name):
            outputs = compressed_tensors.headers(name, *scheme, shape, dtype)
            return Step(name, outputs, partial(_quantize, *scheme, _DTYPES[dtype]))
        # float32 in a 16-bit checkpoint is there for a reason, as in a router's bias.
        if tensor and (tensor.dtype not in _CAST or tensor.dtype == dtype or tensor.dtype == "F32" != usual):
            return Step(name, [tensor], lambda x, _: iter([(0, x)]))
        return Step(name, [st.Tensor(name, dtype, shape)], partial(_cast, _DTYPES[dtype]))

    return Plan(list(map(step, names)), dtype, notes, settings)


def _choose_schemes(
    source: Checkpoint, stored: dict[str, st.Tensor], config: dict[str, Any], target: str
) -> tuple[dict[str, tuple[str, int]], list[str], dict[str, Any]]:
    """The format and group size of each weight to quantize, notes, and the `quantization_config`."""
    shapes = {
        name.removesuffix(".weight"): source.get_shape(name) for name in source if name.endswith(".weight")
    }
    inputs = {layer: shape[1] for layer, shape in shapes.items() if len(shape) == 2 and shape.numel()}
    floats = [layer for layer in inputs if (t := stored.get(f"{layer}.weight")) is None or t.dtype in _CAST]
    choice, notes = layers.choose(floats, config), []
    formats = dict.fromkeys(choice.linear, target)
    if target == "nvfp4" and choice.experts:
        formats |= dict.fromkeys(choice.experts, "mxfp4")
        notes.append(f"{len(choice.experts)} expert layers are mxfp4: transformers loses their global scales")
    unfit = [layer for layer, format in formats.items() if inputs[layer] % _LEAST_INPUTS[format]]
    if unfit:
        cause = (
            f"{unfit[0]!r} has {inputs[unfit[0]]} inputs, no multiple of {_LEAST_INPUTS[formats[unfit[0]]]}"
        )
        if len(unfit) == len(formats) or {*unfit} & {*choice.experts}:
            raise ValueError(f"{target} does not suit this model: {cause}")
        notes.append(f"{len(unfit)} linear layers stay dense: {cause}")
    for layer in unfit:
        del formats[layer]
    if not formats:
        raise ValueError("the checkpoint has no linear layer to quantize")
    # compressed-tensors has no short groups.
    groups = {f: PRESETS[f][0].block[1] for f in formats.values()}
    if target == "int4":
        groups[target] = math.gcd(groups[target], *(inputs[layer] for layer in formats))
    ignore = sorted({*inputs, *choice.modules} - {*formats, *map(choice.linear.get, formats)})
    settings = compressed_tensors.describe(
        target, groups.get(target, 16), ignore, {*formats.values()} != {target}
    )
    if choice.needs_dense:
        settings["dequantize"] = True  # transformers then expands while it loads
    return {f"{layer}.weight": (format, groups[format]) for layer, format in formats.items()}, notes, settings


def _cast(dtype: torch.dtype, x: QuantizedTensor | torch.Tensor, error: Error) -> Pieces:
    if isinstance(x, torch.Tensor):
        for chunk in x.flatten().split(16 * _CHUNK):
            error.measure(chunk, result := chunk.to(dtype))
            yield 0, result
    elif len(x.shape) > 2:
        for index in range(x.shape[0]):
            yield from _cast(dtype, x[index], error)
    else:
        error.measure(x.dequantize(torch.float32), result := x.dequantize(dtype))
        yield 0, result


def _quantize(
    target: str, group: int, dtype: torch.dtype, x: QuantizedTensor | torch.Tensor, error: Error
) -> Pieces:
    w = x if isinstance(x, torch.Tensor) else x.dequantize(torch.float32)
    # Scales that have no dtype of their own must have the model's, or loading would round them.
    try:
        q = quantize(
            w if PRESETS[target][1] and w.dtype in _DTYPES.values() else w.to(dtype), target, group_size=group
        )
    except ValueError:
        raise ValueError(
            f"it holds values that are NaN or infinite as {dtype}, which cannot be quantized"
        ) from None
    error.measure(w, q.dequantize(dtype))
    yield from enumerate(compressed_tensors.contents(q))
