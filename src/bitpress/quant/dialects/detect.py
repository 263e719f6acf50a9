"""Learns a checkpoint's dialect from its metadata, and requires that this explains every tensor."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bitpress.quant.dialects import comfyui, compressed_tensors, floats, integers
from bitpress.quant.dialects.catalog import FP8, Catalog, Layer, Settings

CONFIG_KEYS = ("quantization_config", "compression_config")
SIDE_FILES = ("hf_quant_config.json", "quantize_config.json")

# By quant_method.
_DIALECTS: dict[str, tuple[str, Callable[[Catalog, Settings], None]]] = {
    "modelopt": ("modelopt", floats.find_modelopt),
    "modelopt_fp4": ("modelopt", floats.find_modelopt),
    "compressed-tensors": ("compressed-tensors", compressed_tensors.find),
    "nvfp4": ("fastvideo", floats.find_fastvideo),
    "mxfp4": ("gpt-oss", floats.find_gpt_oss),
    "fp8": ("deepseek", floats.find_deepseek),
    "gptq": ("gptq", integers.find_gptq),
    "awq": ("awq", integers.find_awq),
    "auto-round": ("auto-round", integers.find_auto_round),
}
_DECISIVE = {"quant_algo", "bits", "group_size", "sym", "desc_act", "expert_dtype"}
_DECISIVE |= {"checkpoint_format", "format", "version"}
_SIGNS = re.compile(
    r"weight_(packed|global_scale|zero_point|g_idx|shape)|(.*_)?weight_scale(_2)?|.*_scale_inv|scale_weight"
    r"|qweight|qzeros|pre_quant_scale|svdquant_.*|absmax|SCB"
)
_FOR_CACHE = re.compile(r".*\.((k|v|q|kv)_(scale|zero_point)|[kv]_proj\.[kv]_bias)")
_CODES = ("U8", "I8", "I32", "U32", "F4", "F8_E4M3FNUZ", "F8_E5M2FNUZ", *FP8)


def fill(catalog: Catalog, config: dict[str, Any], shapes: Mapping[str, Sequence[int]]) -> str | None:
    """Claims all quantized layers. Returns the dialect's name, or None for a plain checkpoint."""
    statements, dialect = _statements(catalog, Settings(config, "config.json")), None
    named = {_DIALECTS[s.choice("quant_method", _DIALECTS)][0]: s.name for s in statements}
    if comfyui.is_marked(catalog):
        named["comfyui"] = "the safetensors file"
    if len(named) > 1:
        says = ", but ".join(f"{source} says {name}" for name, source in named.items())
        raise ValueError(f"its metadata is contradictory: {says}")
    if statements:
        dialect, find = _DIALECTS[statements[0].get("quant_method", str)]
        find(catalog, _merge(statements))
    elif named:
        dialect = "comfyui"
        comfyui.find(catalog, shapes)
    _require_explained(catalog, dialect)
    if statements and not catalog.recipes and not catalog.files.is_one_file:
        raise ValueError(
            f"its metadata is contradictory: {statements[0].name} says {dialect}, but no layer is stored so"
        )
    for name, shape in shapes.items():
        if name in catalog.recipes and tuple(shape) != catalog.recipes[name].shape:
            raise ValueError(f"{name!r} has shape {catalog.recipes[name].shape}, not {tuple(shape)}")
    return dialect


def _statements(catalog: Catalog, config: Settings) -> list[Settings]:
    found = [
        Settings({"expert_dtype": holder.get("expert_dtype", str)} | settings.values, settings.name)
        for holder in _holders(config)
        for settings in map(holder.child, CONFIG_KEYS)
        if settings.values
    ]
    for name, method in zip(SIDE_FILES, ("modelopt", "gptq"), strict=True):
        if (values := catalog.files.json(name)) is not None:
            side = Settings(values, name)
            side.values = {"quant_method": method} | side.get("quantization", dict, values)
            for settings in found:
                settings.values.setdefault("quant_method", side.values["quant_method"])
            found.append(side)
    if any(
        key.startswith("kv_cache") and value for settings in found for key, value in settings.values.items()
    ):
        catalog.cache_scales = set(filter(_FOR_CACHE.fullmatch, catalog.tensors))
    return [settings for settings in found if not _spares_weights(settings)]


def _holders(config: Settings) -> list[Settings]:
    """The configuration, and those of its parts."""
    parts = [
        key for key, value in config.values.items() if key.endswith("_config") and isinstance(value, dict)
    ]
    return [
        config,
        *(holder for key in parts if key not in CONFIG_KEYS for holder in _holders(config.child(key))),
    ]


def _spares_weights(settings: Settings) -> bool:
    """Some checkpoints quantize only their KV cache."""
    if settings.get("quant_method", str) == "modelopt":
        return not settings.values.get("quant_algo") and bool(settings.values.get("kv_cache_quant_algo"))
    return bool(settings.values.get("kv_cache_scheme")) and not settings.values.get("config_groups")


def _merge(statements: Sequence[Settings]) -> Settings:
    values: dict[str, Any] = {}
    for settings in statements:
        for key, value in settings.values.items():
            if (
                value is not None
                and str(values.setdefault(key, value)).lower() != str(value).lower()
                and key in _DECISIVE
            ):
                first = f"{statements[0].name} has {key} {values[key]!r:.80}"
                says = f"{first}, but {settings.name} has {value!r:.80}"
                raise ValueError(f"its metadata is contradictory: {says}")
    return Settings(values, statements[0].name)


def _require_explained(catalog: Catalog, dialect: str | None) -> None:
    scaled = {
        name.removesuffix(part) for name in catalog.tensors if "scale" in (part := name.rpartition(".")[2])
    }
    scaled |= {name.rpartition("_scale")[0] for name in catalog.tensors}
    for name, tensor in catalog.tensors.items():
        part = name.rpartition(".")[2]
        layer = Layer(catalog, name.removesuffix(part))
        coded = tensor.dtype in _CODES and len(tensor.shape) > 1
        telling = bool(_SIGNS.fullmatch(part)) or (coded and part.endswith(("blocks", "scales")))
        if coded and (part == "weight" or tensor.dtype.startswith("F")):
            # FP8 with no scale is a plain cast, except where a config promises one.
            plain = dialect is None or (dialect == "comfyui" and tensor.dtype in FP8)
            telling |= not plain or (layer.prefix if part == "weight" else name) in scaled
        if telling and name not in catalog.claimed:
            if dialect:
                raise layer.error(
                    f"has a {part} of {tensor.dtype} that its {dialect} metadata does not explain"
                )
            raise layer.error(
                f"has a {part} of {tensor.dtype}, so it is quantized, but the metadata that names the"
                f" dialect is missing: no quantization_config in config.json, no {' or '.join(SIDE_FILES)},"
                " and none of ComfyUI's"
            )
