"""Real tensors for the benchmarks, made once and kept in benchmarks/data."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from bitpress.cli import DEMO_MODEL

FILE = Path(__file__).parent / "data" / "samples.safetensors"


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
