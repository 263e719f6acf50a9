"""Has each producer's own package write a checkpoint, and beside it what that package decodes from it.

Runs in a process of its own, because these packages patch torch and transformers.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

LAYERS = ["model.layers.0.mlp.down_proj", "model.layers.0.self_attn.q_proj"]


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, architectures=["LlamaForCausalLM"])
    return transformers.LlamaForCausalLM(config).bfloat16()


def expect(folder, decode):
    """`decode` takes a layer's tensors by their last names."""
    stored = load_file(folder / "model.safetensors")
    parts = {
        layer: {k.removeprefix(f"{layer}."): x for k, x in stored.items() if k.startswith(f"{layer}.")}
        for layer in LAYERS
    }
    save_file(
        {f"{layer}.weight": decode(x).contiguous() for layer, x in parts.items()},
        folder.with_suffix(".expected"),
    )


def compressed_tensors(root):
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import BaseCompressor, ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    for preset in [
        "NVFP4",
        "MXFP4A16",
        "MXFP8A16",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "W8A8",
        "W8A16",
        "W4A16",
        "W4A16_ASYM",
    ]:
        model, scheme, folder = llama(), ct.preset_name_to_scheme(preset, ["Linear"]), root / f"ct-{preset}"
        ct.apply_quantization_config(
            model, ct.QuantizationConfig(config_groups={"a": scheme}, ignore=["lm_head"])
        )
        for module in model.modules():
            if hasattr(module, "weight_scale"):
                w, grid = module.weight.data.float(), (*module.weight_scale.shape, 1)[:2]
                blocks = w.view(grid[0], len(w) // grid[0], grid[1], -1)
                overall = generate_gparam(w.min(), w.max()) if preset == "NVFP4" else None
                found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, overall)
                for name, value in zip(
                    ["scale", "zero_point", "global_scale"], [*found, overall], strict=True
                ):
                    if hasattr(module, f"weight_{name}"):
                        parameter = getattr(module, f"weight_{name}").data
                        parameter.copy_(value.view(parameter.shape))
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(folder)
        format = json.loads((folder / "config.json").read_text())["quantization_config"]["format"]
        decoder = BaseCompressor.get_value_from_registry(format)
        expect(folder, lambda x, decoder=decoder, scheme=scheme: decoder.decompress(x, scheme)["weight"])


def modelopt(root):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def nvfp4(x):
        q = NVFP4QTensor(torch.Size([len(x["weight"]), 2 * x["weight"].shape[1]]), torch.float32, x["weight"])
        return q.dequantize(scale=x["weight_scale"], double_scale=x["weight_scale_2"], block_sizes={-1: 16})

    def fp8(x):
        scale = x["weight_scale"]
        scale = scale.reshape(len(scale) if scale.dim() else 1, 1, -1, 1)
        return (
            x["weight"]
            .float()
            .view(len(scale), -1, scale.shape[2], 128 if scale.shape[2] > 1 else x["weight"].shape[1])
            * scale
        ).view(x["weight"].shape)

    for name in ["NVFP4_DEFAULT", "FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_2D_BLOCKWISE_WEIGHT_ONLY"]:
        model = mtq.quantize(
            llama(), getattr(mtq, f"{name}_CFG"), lambda model: model(torch.arange(12)[None])
        )
        export_hf_checkpoint(model, export_dir=root / f"modelopt-{name}")
        expect(root / f"modelopt-{name}", nvfp4 if "NVFP4" in name else fp8)


def modelopt_unchecked(root):
    """Exports that ModelOpt has no decoder for on a CPU. What is expected are the weights that went in."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    def gpt_oss():
        sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_key_value_heads": 2}
        config = transformers.GptOssConfig(
            **sizes, num_attention_heads=2, num_hidden_layers=1, num_local_experts=4
        )
        config.architectures = ["GptOssForCausalLM"]
        return transformers.GptOssForCausalLM(config).bfloat16()

    for make, name in [
        (gpt_oss, "NVFP4_DEFAULT"),
        (gpt_oss, "FP8_DEFAULT"),
        (llama, "MXFP4_DEFAULT"),
        (llama, "MXFP8_DEFAULT"),
        (llama, "W4A8_NVFP4_FP8"),
    ]:
        model, folder = make(), root / f"near-{make.__name__}-{name}"
        save_file({key: w.clone() for key, w in model.state_dict().items()}, folder.with_suffix(".expected"))
        model = mtq.quantize(model, getattr(mtq, f"{name}_CFG"), lambda model: model(torch.arange(12)[None]))
        export_hf_checkpoint(model, export_dir=folder)


def auto_round(root):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
    from tokenizers import Tokenizer, models

    def through_layer(kind, bits, x):
        layer = kind.QuantLinear(
            bits, 32, len(x["qweight"]) * 32 // bits, x["scales"].shape[1], False, g_idx="g_idx" in x
        )
        layer.load_state_dict(x)
        return layer(torch.eye(layer.infeatures, dtype=torch.float16)).T

    tokenizer = transformers.TokenizersBackend(tokenizer_object=Tokenizer(models.BPE()))
    for format, bits, sym in [
        ("auto_gptq", 4, False),
        ("auto_gptq", 8, True),
        ("auto_round:gptqmodel", 4, False),
        ("auto_awq", 4, False),
    ]:
        settings = {"bits": bits, "sym": sym, "group_size": 32, "iters": 0, "disable_opt_rtn": True}
        AutoRound(llama(), tokenizer, **settings, device_map="cpu").quantize_and_save(
            str(root / "new"), format=format
        )
        folder = next((root / "new").rglob("config.json")).parent.rename(root / f"{format}-{bits}")
        if format == "auto_awq":
            expect(folder, lambda x: dequantize_gemm(x["qweight"], x["qzeros"], x["scales"], 4, 32).T)
            continue
        if format == "auto_gptq":  # as after ordering by activations
            stored = load_file(folder / "model.safetensors")
            shuffled = {
                k: x[torch.randperm(len(x))] if k.endswith("g_idx") else x.clone() for k, x in stored.items()
            }
            save_file(shuffled, folder / "model.safetensors")
        kind = qlinear_torch_zp if format == "auto_gptq" else qlinear_torch
        expect(folder, lambda x, kind=kind, bits=bits: through_layer(kind, bits, x))


def comfy_kitchen(root):
    from comfy_kitchen.backends.eager.quantization import dequantize_nvfp4, quantize_nvfp4

    stored = {}
    for layer in LAYERS:
        w = llama().get_parameter(f"{layer}.weight").data
        overall = w.abs().max().float() / 2688
        parts = [
            *quantize_nvfp4(w, overall),
            overall,
            torch.tensor([*b'{"format": "nvfp4"}'], dtype=torch.uint8),
        ]
        stored |= zip(
            [f"{layer}.{n}" for n in ("weight", "weight_scale", "weight_scale_2", "comfy_quant")],
            parts,
            strict=True,
        )
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        (folder := root / f"comfy-{str(dtype)[6:]}").mkdir()
        save_file(stored, folder / "model.safetensors")
        expect(
            folder,
            lambda x, dtype=dtype: dequantize_nvfp4(
                x["weight"], x["weight_scale_2"], x["weight_scale"], dtype
            ),
        )


def main(root):
    if not hasattr(torch.jit, "script"):  # gone in torch 2.16, but ModelOpt still decorates with it
        torch.jit.script = lambda function: function
    for producer in (compressed_tensors, comfy_kitchen, modelopt, modelopt_unchecked, auto_round):
        producer(Path(root))
