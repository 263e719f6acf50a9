"""ComfyUI's dialect, whose metadata lies in the safetensors file."""

from collections.abc import Mapping, Sequence
from numbers import Integral

from bitpress.files.json_objects import parse_object
from bitpress.quant.dialects.catalog import FP8, Catalog, Layer, Settings
from bitpress.quant.format import Format

HEADER_KEY = "_quantization_metadata"
_NVFP4 = Format("e2m1", (1, 16), high_first=True, tiled_scales=True, rounding="output")
_FP8 = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_PREFIXES = ("", "model.diffusion_model.")  # the header may name layers without it


def is_marked(catalog: Catalog) -> bool:
    in_header = any(HEADER_KEY in metadata for metadata in catalog.files.metadata)
    return in_header or any(catalog.layers("comfy_quant")) or any(catalog.layers("scaled_fp8"))


def _descriptions(catalog: Catalog) -> dict[str, list[Settings]]:
    """What the header and the layers' own tensors say, by the layers' prefixes."""
    found: dict[str, list[Settings]] = {}
    for text in {metadata[HEADER_KEY] for metadata in catalog.files.metadata if HEADER_KEY in metadata}:
        for name, entry in Settings(parse_object(text, HEADER_KEY), HEADER_KEY).need("layers", dict).items():
            prefixes = [
                f"{start}{name}." for start in _PREFIXES if f"{start}{name}.weight" in catalog.tensors
            ]
            settings = Settings(
                {"format": entry} if isinstance(entry, str) else entry, f"{HEADER_KEY} for {name!r}"
            )
            found.setdefault(prefixes[0] if prefixes else f"{name}.", []).append(settings)
    for layer in catalog.layers("comfy_quant"):
        data, what = layer.read_now(layer.part("comfy_quant", ["U8"])), f"comfy_quant of {layer.name!r}"
        found.setdefault(layer.prefix, []).append(Settings(parse_object(data.numpy().tobytes(), what), what))
    return found


def find(catalog: Catalog, shapes: Mapping[str, Sequence[int]]) -> None:
    for prefix, descriptions in _descriptions(catalog).items():
        layer = Layer(catalog, prefix)
        name, *others = sorted({settings.choice("format", ["nvfp4", *_FP8]) for settings in descriptions})
        if others:
            raise layer.error(f"is described as both {name} and {others[0]}")
        if any(settings.values.get("convrot") for settings in descriptions):
            raise layer.error("has rotated weights (convrot), which are unsupported")
        if name in _FP8:
            layer.part("weight", [_FP8[name]])
            layer.add_fp8((0, 0), "weight_scale")
            continue
        codes = layer.matrix("weight", ["U8"], stacked=False)
        padded = [codes.shape[0], 2 * codes.shape[1]]
        size = list(shapes.get(layer.result, descriptions[-1].get("orig_shape", list, padded)))
        whole = all(isinstance(length, Integral) for length in size)
        if not (whole and padded in (size, [length + -length % 16 for length in size])):
            raise layer.error(f"is stored with shape {padded}, which is not {size} padded to multiples of 16")
        layer.add_rows(_NVFP4, codes, "weight_scale", ["F8_E4M3", "U8"], "weight_scale_2", (size[0], size[1]))
    for marker in catalog.layers("scaled_fp8"):  # older files
        marker.part("scaled_fp8", [*FP8, "F32"])
        for layer in catalog.layers("weight", FP8):
            if (
                layer.prefix.startswith(marker.prefix)
                and layer.has("scale_weight")
                and layer.result not in catalog.recipes
            ):
                layer.add_fp8((0, 0), "scale_weight")
