"""A real KV cache, for the demo and the benchmarks."""

from importlib.resources import files
from typing import Any

import torch
import transformers

PROMPT_TOKENS = 512


def _text() -> str:
    return files("bitpress.cli").joinpath("demo.txt").read_text("utf-8").strip()


def load_model(name: str) -> tuple[Any, Any, torch.Tensor]:
    """A pretrained model in bf16, its tokenizer, and the embedded text as a prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, use_safetensors=True, trust_remote_code=False
    )
    return model, tokenizer, tokenizer(_text(), return_tensors="pt").input_ids[:, -PROMPT_TOKENS - 1 :]


def random_model() -> tuple[Any, None, torch.Tensor]:
    """As `load_model`, with random weights and the text's bytes for tokens."""
    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=256, intermediate_size=512, num_hidden_layers=4, num_attention_heads=4
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()
    return model, None, torch.tensor([list(_text().encode()[-PROMPT_TOKENS - 1 :])])


@torch.no_grad()
def prefill(model: Any, prompt: torch.Tensor) -> Any:
    """The cache of all but the prompt's last token, from which `generate` can go on."""
    return getattr(model(prompt[:, :-1], use_cache=True), "past_key_values", None)


def cache_tensors(cache: Any) -> list[torch.Tensor]:
    """Each attention layer's keys and values."""
    found = (
        getattr(layer, name, None) for layer in getattr(cache, "layers", ()) for name in ("keys", "values")
    )
    return [x for x in found if isinstance(x, torch.Tensor)]
