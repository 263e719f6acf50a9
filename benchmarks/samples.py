"""Real tensors for the benchmarks, made once and kept in benchmarks/data."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from bitpress.cli import DEMO_MODEL

FILE = Path(__file__).parent / "data" / "samples.safetensors"
# A name on the hub, its file, and one of its matrices.
OTHER_MODELS = {
    "GPT-2": ("openai-community/gpt2", "model.safetensors", "h.5.mlp.c_fc.weight"),
    "Whisper": ("openai/whisper-tiny", "model.safetensors", "model.decoder.layers.2.fc1.weight"),
    "T5": ("google-t5/t5-small", "model.safetensors", "encoder.block.3.layer.1.DenseReluDense.wi.weight"),
    "VAE": (
        "stabilityai/sd-vae-ft-mse",
        "diffusion_pytorch_model.safetensors",
        "decoder.up_blocks.2.resnets.1.conv1.weight",
    ),
}


def other_models():
    """Half a million weights of each, flat and in float32."""
    path = FILE.with_stem("other_models")
    if not path.exists():
        from huggingface_hub import hf_hub_download

        found = {
            name: load_file(hf_hub_download(model, file))[matrix].flatten()[:500_009].clone()
            for name, (model, file, matrix) in OTHER_MODELS.items()
        }
        path.parent.mkdir(exist_ok=True)
        save_file(found, path)
    return load_file(path)


def load():
    """`kv`: the demo's cache as (2 * layers, heads, tokens, channels). `weights`: one layer's matrices.

    `logits`: the model's scores for the token after each of the prompt's last 64.
    """
    if not FILE.exists():
        from bitpress.cli import sample

        model, _, prompt = sample.load_model(DEMO_MODEL)
        kv = torch.cat(sample.cache_tensors(sample.prefill(model, prompt)))
        weights = torch.cat(
            [w.detach().flatten() for w in model.model.layers[15].parameters() if w.dim() == 2]
        )
        FILE.parent.mkdir(exist_ok=True)
        logits = model(prompt).logits[0, -64:].detach().clone()
        save_file({"kv": kv, "weights": weights, "logits": logits}, FILE)
    return load_file(FILE)


def tiled(x, nbytes, skip=0):
    """About `nbytes` of `x` repeated along its first dimension, from row `skip`."""
    rows = nbytes // x[0].nbytes
    return x[(torch.arange(rows, device=x.device) + skip) % len(x)]
