"""Small checkpoints of each dialect, put together from the formats' descriptions."""

import json

import torch
from safetensors.torch import save_file

from tests.quant import spec


def save(folder, tensors, settings=None, metadata=None, **config):
    folder.mkdir(exist_ok=True)
    save_file(
        {name: x.contiguous().clone() for name, x in tensors.items()}, folder / "model.safetensors", metadata
    )
    if settings is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings} | config))
    return folder


def named(**parts):
    return {f"a.{name}": x for name, x in parts.items()}


def filled(shape, byte):
    return torch.full(shape, byte, dtype=torch.uint8)


def words(values, bits=4, order=None):
    """Packs the last dimension into int32."""
    each = 32 // bits
    values = torch.nn.functional.pad(values.long(), (0, -values.shape[-1] % each)).unflatten(-1, (-1, each))
    return (values[..., order or slice(None)] << torch.arange(each) * bits).sum(-1).to(torch.int32)


def ct(format, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def example(dialect):
    """The tensors of a 128 x 64 layer "a", its quantization_config, and its values in float32."""
    u, z = torch.randint(0, 16, (128, 64)), torch.randint(1, 16, (128, 2))
    s8, s16 = (torch.rand(128, 4) * 9).to(torch.float8_e4m3fn), torch.rand(128, 2).half()
    fp4 = spec.E2M1[u] * s8.float().repeat_interleave(16, 1)
    ints = (u - z.repeat_interleave(32, 1)) * s16.float().repeat_interleave(32, 1)
    codes, four, awq = spec.paired(u), torch.tensor([4.0]), [0, 2, 4, 6, 1, 3, 5, 7]
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
    match dialect:
        case "modelopt":
            parts = named(weight=codes, weight_scale=s8, weight_scale_2=four[0], input_scale=four[0])
            return parts, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, fp4 * 4
        case "ct-nvfp4":
            settings = ct(
                "nvfp4-pack-quantized", num_bits=4, type="float", group_size=16, strategy="tensor_group"
            )
            return named(weight_packed=codes, weight_scale=s8, weight_global_scale=four), settings, fp4 / 4
        case "fastvideo":
            tiles = spec.tiled(s8).view(torch.uint8).view(128, 4)
            settings = {"quant_method": "nvfp4", "fmt": "e2m1", "group_size": 16, "scale_layout": "128x4"}
            return named(weight_packed=codes, weight_scale=tiles, weight_global_scale=four), settings, fp4 / 4
        case "comfyui":
            parts = named(
                weight=codes << 4 | codes >> 4,
                weight_scale=spec.tiled(s8).view(128, 4),
                weight_scale_2=four[0],
            )
            return parts | named(comfy_quant=torch.tensor([*b'{"format": "nvfp4"}']).byte()), None, fp4 * 4
        case "deepseek":
            w, s = torch.randn(128, 64).to(torch.float8_e4m3fn), torch.tensor([[1.0], [2]])
            settings = {"quant_method": "fp8", "weight_block_size": [96, 128]}
            return named(weight=w, weight_scale_inv=s), settings, w.float() * s.repeat_interleave(96, 0)[:128]
        case "ct-int4":
            parts = named(weight_packed=words(u), weight_scale=s16, weight_shape=torch.tensor([128, 64]))
            settings = ct(
                "pack-quantized", num_bits=4, type="int", group_size=32, strategy="group", symmetric=False
            )
            return parts | named(weight_zero_point=words(z.T).T), settings, ints
        case "gptq":
            return named(qweight=words(u).T, qzeros=words(z.T - 1), scales=s16.T), gptq, ints
        case "gptq_v2":
            return (
                named(qweight=words(u).T, qzeros=words(z.T), scales=s16.T),
                gptq | {"checkpoint_format": dialect},
                ints,
            )
        case "awq":
            parts = named(qweight=words(u.T, order=awq), qzeros=words(z.T, order=awq), scales=s16.T)
            return parts, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, ints


EXAMPLES = ["modelopt", "ct-nvfp4", "fastvideo", "comfyui", "deepseek", "ct-int4", "gptq", "gptq_v2", "awq"]
