"""The dialect of compressed-tensors and llm-compressor, which `convert` also writes."""

from collections.abc import Sequence
from typing import Any

import torch

from bitpress.files import safetensors_header as st
from bitpress.quant.dialects.catalog import (
    E8M0,
    FLOATS,
    FP8,
    Catalog,
    Layer,
    Read,
    Settings,
    fields,
    spellings,
)
from bitpress.quant.dialects.patterns import matches
from bitpress.quant.encode.ops import PRESETS
from bitpress.quant.format import Format
from bitpress.quant.tensor import QuantizedTensor

_NVFP4, _MXFP4, _PACKED = "nvfp4-pack-quantized", "mxfp4-pack-quantized", "pack-quantized"
_FORMATS = (_NVFP4, _MXFP4, _PACKED, "mxfp8-quantized", "float-quantized", "int-quantized", "naive-quantized")
EXPERTS = r".*\.experts\.\d+\.\w+$"


def find(catalog: Catalog, settings: Settings) -> None:
    settings.child("sparsity_config").choice("format", ["dense"], "dense")
    if settings.child("transform_config").get("config_groups", dict):
        raise ValueError(f"{settings.name} has a transform_config; rotated weights are unsupported")
    listed = settings.child("config_groups")
    groups = [group for group in map(listed.child, listed.values) if group.get("weights", dict)]
    catalog.has_activation_scales = any(
        listed.child(name).values.get(f"{side}_activations")
        for name in listed.values
        for side in ("input", "output")
    )
    for layer in [*catalog.layers("weight_packed"), *catalog.layers("weight", ("I8", *FP8))]:
        schemes = {_scheme_of(group, settings): group.child("weights") for group in _groups_of(layer, groups)}
        if len(schemes) > 1:  # a checkpoint does not record the classes of its layers
            schemes = {key: weights for key, weights in schemes.items() if _suits(layer, key[0], weights)}
        if len(schemes) != 1:
            raise layer.error("may belong to several config_groups, and its tensors do not tell which")
        for (name, *_), weights in schemes.items():
            _add(layer, name, weights)


def _scheme_of(group: Settings, settings: Settings) -> tuple[Any, ...]:
    """The format's name, and all else that the layout depends on."""
    mixed = settings.get("format", str, "mixed-precision") == "mixed-precision"
    name = (group if mixed or group.get("format", str) else settings).choice("format", _FORMATS)
    if not mixed and name != settings.get("format", str):
        raise ValueError(f"{group.name} has the format {name}, which contradicts that of {settings.name}")
    weights = group.child("weights")
    return name, _block(weights), weights.get("num_bits", int), weights.get("symmetric", bool, True)


def _suits(layer: Layer, name: str, weights: Settings) -> bool:
    try:
        _add(Layer(Catalog(layer.catalog.files), layer.prefix), name, weights)
    except ValueError:
        return False
    return True


def _groups_of(layer: Layer, groups: Sequence[Settings]) -> Sequence[Settings]:
    """A target is a layer's name, a pattern or a class, and counts in that order."""
    targets = [(str(target), group) for group in groups for target in group.get("targets", list, [])]
    for found in (
        groups if len(groups) == 1 else [],
        [group for target, group in targets if target == layer.name],
        [group for target, group in targets if target[:3] == "re:" and matches(target[3:], layer.name)],
        [group for target, group in targets if target.isidentifier() and target[0].isupper()],
    ):
        if found:
            return found
    raise layer.error("is quantized, but none of the config_groups has it among its targets")


def _block(weights: Settings) -> tuple[int, int]:
    strategy = weights.choice("strategy", ["tensor", "channel", "group", "tensor_group", "block"])
    if "group" in strategy:
        return 1, weights.group_size()
    return weights.block("block_structure") if strategy == "block" else (int(strategy == "channel"), 0)


def _add(layer: Layer, name: str, weights: Settings) -> None:
    block, bits = _block(weights), weights.choice("num_bits", [4, 8])
    kind, symmetric = weights.choice("type", ["int", "float"], "int"), weights.get("symmetric", bool, True)
    fits = {
        _NVFP4: (kind, bits, block) == ("float", 4, (1, 16)),
        _MXFP4: (kind, bits, block) == ("float", 4, (1, 32)),
        _PACKED: kind == "int",
        "int-quantized": kind == "int",
        "naive-quantized": kind == "int" or bits == 8,
    }
    if not fits.get(name, (kind, bits) == ("float", 8)) or (kind == "float" and not symmetric):
        raise ValueError(f"{weights.name} contradicts the format {name}")
    scale_dtypes = ["F8_E4M3"] if name == _NVFP4 else E8M0 if name.startswith("mx") else FLOATS
    size, overall = None, "weight_global_scale" if name == _NVFP4 else None
    if name in (_NVFP4, _MXFP4):
        format, codes = PRESETS[name[:5]][0], layer.matrix("weight_packed", ["U8"])
    elif name == _PACKED:
        format, codes = Format(f"uint{bits}", block), layer.matrix("weight_packed", ["I32"], stacked=False)
        rows, columns = size = tuple(layer.read_now(layer.part("weight_shape", ["I64", "I32"], [2])).tolist())
        layer.part("weight_packed", ["I32"], [rows, -(-columns * bits // 32)])
    else:
        codes = layer.matrix("weight", FP8 if kind == "float" else ["I8"])
        format = Format(FP8.get(codes.dtype, "int8"), block)
    rows, columns = size or (codes.shape[-2], codes.shape[-1] * 8 // format.bits)
    grid, zeros, index = (*codes.shape[:-2], *format.grid(rows, columns)), None, None
    if not symmetric or layer.has("weight_zero_point"):
        zeros = layer.part("weight_zero_point", ["I8", "I32"] if name == _PACKED else ["I8", *FP8])
        packed = (-(-grid[0] * bits // 32), grid[1])
        layer.part(
            "weight_zero_point", [zeros.dtype], *([packed] if zeros.dtype == "I32" else spellings(grid))
        )
    if layer.has("weight_g_idx") or weights.values.get("actorder") in ("group", "dynamic", True):
        index = layer.part("weight_g_idx", ["I32", "I64"], [columns])

    def extras(read: Read) -> dict[str, Any]:
        parts = {"group_index": read(index)} if index else {}
        if zeros:
            middle = 1 << (bits - 1) if name == _PACKED else 0
            points = read(zeros)
            if zeros.dtype == "I32":  # packed down the rows
                points = fields(points.T.contiguous(), bits).T[: grid[0]]
            else:
                points = points.view(torch.uint8) + middle if middle else points.view(torch.int8)
            if not symmetric:
                parts["zero_points"] = points.reshape(grid)
            elif (points != middle).any():
                raise ValueError("it has zero points, which contradicts its symmetric scheme")
        return parts

    layer.add_rows(format, codes, "weight_scale", scale_dtypes, overall, size, extras)


def describe(name: str, group_size: int, ignore: Sequence[str], mxfp4_experts: bool) -> dict[str, Any]:
    """The `quantization_config` of linear layers that `quantize` made."""
    groups = [_scheme(name, group_size, ["Linear"])]
    if mxfp4_experts:  # transformers knows this group by the word in its pattern
        groups.append(_scheme("mxfp4", 32, [f"re:{EXPERTS}"]))
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if mxfp4_experts else groups[0]["format"],
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": list(ignore),
    }


def _scheme(name: str, group_size: int, targets: list[str]) -> dict[str, Any]:
    format = {"nvfp4": _NVFP4, "mxfp4": _MXFP4, "fp8": "float-quantized"}.get(name, _PACKED)
    weights = {
        "num_bits": PRESETS[name][0].bits,
        "type": "int" if format == _PACKED else "float",
        "symmetric": True,
        "strategy": "tensor_group" if format == _NVFP4 else "group" if group_size else "channel",
        "group_size": group_size or None,
        "dynamic": False,
    }
    if format in (_NVFP4, _MXFP4):
        weights["scale_dtype"] = "torch.float8_e4m3fn" if format == _NVFP4 else "torch.uint8"
    return {"targets": targets, "format": format, "weights": weights}


def headers(weight: str, name: str, group_size: int, shape: Sequence[int], dtype: str) -> list[st.Tensor]:
    """The tensors that stand for a matrix, whose rows must fill whole groups and 32-bit words."""
    rows, columns = shape
    row_bytes = PRESETS[name][0].row_bytes(columns)
    scale_dtype = {"nvfp4": "F8_E4M3", "mxfp4": "U8"}.get(name, dtype)
    scales = st.Tensor(f"{weight}_scale", scale_dtype, (rows, columns // (group_size or columns)))
    if name == "fp8":
        return [st.Tensor(weight, "F8_E4M3", (rows, columns)), scales]
    if name.startswith("int"):
        codes = st.Tensor(f"{weight}_packed", "I32", (rows, row_bytes // 4))
        return [codes, scales, st.Tensor(f"{weight}_shape", "I64", (2,))]
    overall = [st.Tensor(f"{weight}_global_scale", "F32", (1,))] if name == "nvfp4" else []
    return [st.Tensor(f"{weight}_packed", "U8", (rows, row_bytes)), scales, *overall]


def contents(q: QuantizedTensor) -> list[torch.Tensor]:
    """The data of `headers`, in their order."""
    if "int" in q.format.element:
        return [q.codes, q.scales, torch.tensor(q.shape, device="cpu")]
    return [part for part in q._parts() if part is not None]
