"""Small weights in a state dict, as plain tensors. docs/format.md has their names."""

import json
from collections.abc import Callable, Container
from dataclasses import asdict
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch

from bitpress._core.errors import CorruptDataError
from bitpress.lossless.compressed import Compressed
from bitpress.lossless.jobs import dtype_name
from bitpress.matmul.weights import Weight
from bitpress.nn import pieces
from bitpress.nn.pieces import Piece
from bitpress.nn.weight import SmallWeight, Traits
from bitpress.quant.format import SCALES, Format
from bitpress.quant.tensor import PARTS, QuantizedTensor

VERSION = 1
_DTYPES = {dtype_name(dtype): dtype for dtype in SCALES}


def compressed(dense: torch.Tensor, traits: Traits) -> SmallWeight:
    stored = dense.detach().mT if traits.turned else dense.detach()
    matrices = [
        (pieces.shrink(matrix, traits.format),) for matrix in (stored if traits.stacked else [stored])
    ]
    return SmallWeight(matrices, traits, dense.dtype)


def _adopt(module: torch.nn.Module, _name: str, weight: object) -> None:
    if isinstance(weight, SmallWeight) and _save not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_save)
        module.register_load_state_dict_pre_hook(_load)


# For every module, because a small weight may be tied to a new one at any time.
torch.nn.modules.module.register_module_parameter_registration_hook(_adopt)


def _small_weights(module: torch.nn.Module, prefix: str) -> dict[str, SmallWeight]:
    held: dict[str, Any] = module._parameters
    return {prefix + name: p for name, p in held.items() if isinstance(p, SmallWeight)}


def _describe(piece: Piece) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    weight = piece.weight
    if isinstance(weight, Compressed):
        facts: dict[str, Any] = {"dtype": dtype_name(weight.dtype)}
        parts: dict[str, Any] = {"fixed": weight._parts.fixed, "runs": weight._parts.runs}
    else:
        facts = {"dtype": dtype_name(weight.scales.dtype), "format": asdict(weight.format)}
        parts = dict(zip(PARTS, weight._parts(), strict=True)) | {"scales": weight._raw_scales}
    parts = {
        name: torch.as_tensor(part)
        for name, part in (parts | {"order": piece.order}).items()
        if part is not None
    }
    return facts | {"shape": list(weight.shape), "parts": list(parts)}, parts


def _flat(key: str, weight: SmallWeight) -> dict[str, torch.Tensor]:
    outline: list[list[Any]] = [[] for _ in weight.matrices]
    flat: dict[str, torch.Tensor] = {}
    for m, matrix in enumerate(weight.matrices):
        for p, (facts, parts) in enumerate(map(_describe, matrix)):
            outline[m].append(facts)
            flat |= {f"{key}.{name}_{m}_{p}": part for name, part in parts.items()}
    layout = {"bitpress": VERSION, "shape": list(weight.shape), "turned": weight.traits.turned}
    text = json.dumps(layout | {"matrices": outline}).encode()
    # Tied weights share this tensor too, so that whoever saves them drops all of a duplicate.
    if "text" not in vars(weight) or vars(weight)["text"].numpy().tobytes() != text:
        vars(weight)["text"] = torch.from_numpy(np.frombuffer(text, np.uint8).copy())
    return flat | {key: vars(weight)["text"]}


def _save(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key, weight in _small_weights(module, prefix).items():
        if state.get(key) is not weight:  # as it is with keep_vars
            state.update(_flat(key, weight))


class Layout:
    """What a state dict has under a small weight's own name."""

    def __init__(self, key: str, text: torch.Tensor) -> None:
        self.key = key
        try:
            facts = json.loads(text.cpu().numpy().tobytes())
            if facts["bitpress"] != VERSION:
                raise ValueError(f"its version is {facts['bitpress']}, and this release reads {VERSION}")
            self.shape, self.turned = torch.Size(facts["shape"]), bool(facts["turned"])
            if len(self.shape) not in (2, 3) or min(self.shape) < 0 or prod(filter(None, self.shape)) >> 58:
                raise ValueError("its shape is impossible")
            self._matrices = [
                [
                    (piece, {name: f"{key}.{name}_{m}_{p}" for name in piece["parts"]})
                    for p, piece in enumerate(matrix)
                ]
                for m, matrix in enumerate(facts["matrices"])
            ]
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise CorruptDataError(f"{key!r} does not describe a compressed weight: {error}") from None
        self.keys = [key for matrix in self._matrices for _, keys in matrix for key in keys.values()]

    def missing(self, present: Container[str]) -> list[str]:
        return [key for key in self.keys if key not in present]

    def read(self, copy_of: Callable[[str], Any], traits: Traits, dtype: torch.dtype) -> SmallWeight:
        """Checks all that kernels rely on."""
        try:
            matrices = [
                tuple(
                    _piece(facts, {name: copy_of(key) for name, key in keys.items()})
                    for facts, keys in matrix
                )
                for matrix in self._matrices
            ]
            *stack, rows, columns = self.shape
            rows, columns = (columns, rows) if self.turned else (rows, columns)
            sizes = [
                (sum(p.weight.shape[0] for p in matrix), {p.weight.shape[1:] for p in matrix})
                for matrix in matrices
            ]
            if (
                not sizes
                or len(sizes) != (stack or [1])[0]
                or any(size != (rows, {(columns,)}) for size in sizes)
            ):
                raise ValueError(f"its pieces do not add up to shape {tuple(self.shape)}")
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise CorruptDataError(f"the compressed weight {self.key!r} is damaged: {error}") from None
        return SmallWeight(matrices, traits._replace(stacked=bool(stack), turned=self.turned), dtype)


def _piece(facts: dict[str, Any], parts: dict[str, Any]) -> Piece:
    order, weight = parts.pop("order", None), _weight(facts, parts)
    if order is not None:
        columns = torch.arange(weight.shape[-1], device=order.device)
        if order.dtype is not torch.int64 or not torch.equal(order.sort().values, columns):
            raise ValueError("its order does not name each column once")
    return Piece.of(weight, order)


def _weight(facts: dict[str, Any], parts: dict[str, Any]) -> Weight:
    if "format" not in facts:
        stream = torch.cat([parts.pop(name).flatten() for name in ("fixed", "runs")])
        return Compressed.from_buffer(stream, facts["shape"], _DTYPES[facts["dtype"]])
    format = Format(**facts["format"] | {"block": tuple(facts["format"]["block"])})
    scales = parts.pop("scales")
    scales = scales.view(_DTYPES[facts["dtype"]]) if scales.dtype is torch.uint8 else scales
    return QuantizedTensor(format, scales=scales, shape=facts["shape"], **parts)


def _copy(state: dict[str, Any], device: torch.device, key: str) -> Any:
    return state[key].to(device, copy=True)


def _load(module: torch.nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Replaces what each weight holds. torch then copies the weight to itself."""
    _metadata, _strict, missing, _unexpected, errors = rest
    for key, weight in _small_weights(module, prefix).items():
        given, device = state.get(key), weight.device
        if type(given) is torch.Tensor and given.dtype is torch.uint8 and given.dim() == 1:
            layout = Layout(key, given)
            if absent := layout.missing(state):
                missing += absent
                new = weight
            else:
                new = layout.read(partial(_copy, state, device), weight.traits, weight.dtype)
            for name in layout.keys:
                state.pop(name, None)
        elif (
            isinstance(given, SmallWeight) and given.matrices and given.traits.turned == weight.traits.turned
        ):
            copy = partial(torch.Tensor.to, device=device, copy=True)
            matrices = [tuple(piece.map(copy) for piece in matrix) for matrix in given.matrices]
            new = SmallWeight(matrices, weight.traits._replace(stacked=given.traits.stacked), weight.dtype)
        elif isinstance(given, torch.Tensor) and given.shape == weight.shape:
            dense = given.clone() if isinstance(given, SmallWeight) else given
            new = compressed(dense.to(device, weight.dtype), weight.traits)
        else:
            missing += [] if key in state else [name for name in _flat(key, weight) if name != key]
            continue
        if (new.shape, new.traits.turned) != (weight.shape, weight.traits.turned):
            errors.append(
                f"{key} is {tuple(weight.shape)} here, but {tuple(new.shape)} or transposed in the state dict"
            )
        elif new is not weight:
            for name in weight.__tensor_flatten__()[0]:
                delattr(weight, name)
            vars(weight).update(vars(new))
        state[key] = weight
