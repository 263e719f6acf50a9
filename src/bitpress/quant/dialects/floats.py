"""The dialects of FP4 and FP8: ModelOpt, FastVideo, gpt-oss and DeepSeek."""

from bitpress.files import safetensors_header as st
from bitpress.quant.dialects.catalog import E8M0, FP8, Catalog, Layer, Settings
from bitpress.quant.format import Format
from bitpress.quant.nvfp4 import FLASHINFER

_MODELOPT_NVFP4 = {"nvfp4": 16, "w4a16_nvfp4": 16, "nvfp4_awq": 16, "w4a8_nvfp4_fp8": 32}
_MODELOPT_MXFP4 = ("mxfp4", "w4a8_mxfp4_fp8")
_MODELOPT_FP8 = {
    "fp8": (0, 0),
    "fp8_per_channel_per_token": (1, 0),
    "fp8_pb_wo": (128, 128),
    "mxfp8": (1, 32),
}
_MODELOPT = (*_MODELOPT_NVFP4, *_MODELOPT_MXFP4, *_MODELOPT_FP8)
_FP8_NAMES = {"e4m3": "F8_E4M3", "float8_e4m3fn": "F8_E4M3", "e5m2": "F8_E5M2", "float8_e5m2": "F8_E5M2"}


def find_modelopt(catalog: Catalog, settings: Settings) -> None:
    mixed = settings.choice("quant_algo", (*_MODELOPT, "mixed_precision")) == "mixed_precision"
    listed = settings.child("quantized_layers")
    # Stacked experts have no ".weight", and lie as (experts, inputs, outputs).
    stacks = [
        Layer(catalog, name, "") for name in catalog.tensors if f"{name}_weight_scale" in catalog.tensors
    ]
    for layer in [*catalog.layers("weight", ("U8", *FP8)), *stacks]:
        own, stacked = settings, layer.result == layer.prefix
        if mixed:  # experts are listed by the module that holds them all
            names = (layer.name, layer.name.rpartition(".experts.")[0] + ".experts")
            if not (name := next((name for name in names if name in listed.values), None)):
                raise layer.error(f"is quantized, but {listed.name} does not list it")
            own = listed.child(name)
        algorithm = own.choice("quant_algo", ["fp8", *_MODELOPT_NVFP4] if stacked else _MODELOPT)
        codes, scale = ("", "_weight_scale") if stacked else ("weight", "weight_scale")
        if algorithm in _MODELOPT_FP8:
            layer.add_fp8(_MODELOPT_FP8[algorithm], scale, codes, any_scale=algorithm == "mxfp8")
        elif algorithm in _MODELOPT_MXFP4:
            layer.add_rows(Format("e2m1", (1, 32)), layer.matrix(codes, ["U8"]), scale, E8M0)
        else:
            for part in (codes, scale) if stacked else ():
                layer.turned(part)
            group = own.choice("group_size", (16, 32), _MODELOPT_NVFP4[algorithm])
            format = Format("e2m1", (1, group), transposed=stacked)
            layer.add_rows(format, layer.matrix(codes, ["U8"]), scale, ["F8_E4M3"], f"{scale}_2")


def find_fastvideo(catalog: Catalog, settings: Settings) -> None:
    settings.choice("scale_layout", ["128x4"])
    for key, only in [("fmt", "e2m1"), ("scale_fmt", "e4m3"), ("group_size", 16)]:
        settings.choice(key, [only], only)
    for layer in catalog.layers("weight_packed"):
        layer.add_rows(
            FLASHINFER, layer.matrix("weight_packed", ["U8"]), "weight_scale", ["U8"], "weight_global_scale"
        )


def find_gpt_oss(catalog: Catalog, _: Settings) -> None:
    for name in [name for name in catalog.tensors if name.endswith("_blocks")]:
        layer = Layer(catalog, name.removesuffix("_blocks"), "")
        blocks = layer.part("_blocks", ["U8"])
        if len(blocks.shape) < 3 or blocks.shape[-1] != 16:
            raise layer.error(f"has blocks of shape {list(blocks.shape)}, not [experts, rows, groups, 16]")
        codes = st.Tensor(name, "U8", (*blocks.shape[:-2], blocks.shape[-2] * 16))
        layer.add_rows(Format("e2m1", (1, 32), transposed=True), codes, "_scales", E8M0)


def find_deepseek(catalog: Catalog, settings: Settings) -> None:
    block = settings.block("weight_block_size") if settings.get("weight_block_size", list) else (0, 0)
    element = settings.choice("fmt", _FP8_NAMES, "e4m3")
    fp4_experts = settings.choice("expert_dtype", ["fp8", "fp4"], "fp8") == "fp4"
    for name, tensor in catalog.tensors.items():
        part = name.rpartition(".")[2]
        layer = Layer(catalog, name.removesuffix(part), part)
        names = [f"{part}_scale_inv", *(["scale", "weight_scale"] if part == "weight" else [])]
        found = [scale for scale in names if layer.has(scale)]
        if tensor.dtype not in (*FP8, "I8", "U8") or not (found or part == "weight"):
            continue
        if len(found) > 1:
            raise layer.error(f"has both a {found[0]} and a {found[1]}")
        scale = found[0] if found else " or ".join(names[:2])
        if tensor.dtype in FP8:
            if settings.get("fmt", str) and tensor.dtype != _FP8_NAMES[element]:
                raise layer.error(f"is stored as {tensor.dtype}, but fmt is {element}")
            layer.add_fp8(block, scale, part, any_scale=True)
        elif fp4_experts:
            layer.add_rows(Format("e2m1", (1, 32)), layer.matrix(part, ["I8", "U8"]), scale, (*E8M0, "F32"))
        else:
            raise layer.error(
                f'is stored as {tensor.dtype}, but config.json does not have expert_dtype "fp4"'
            )
