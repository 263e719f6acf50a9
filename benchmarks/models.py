"""Whole models: decoding and loading on a GPU, and each format's perplexity on the CPU."""

import tempfile
import time
from pydoc_data.topics import topics

import torch
import transformers

import bitpress as bp
from benchmarks import harness
from benchmarks.harness import MIB
from bitpress.cli import DEMO_MODEL
from bitpress.nn.pieces import FORMATS

LLAMA_3_8B = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
CONTEXT = 256


def random_llama(layers=32):
    config = transformers.LlamaConfig(**LLAMA_3_8B, num_hidden_layers=layers)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def weight_mib(model):
    return sum(weight.nbytes for weight in model.parameters()) / MIB


def decode_step(model):
    """A call that picks one token and feeds it to the next call. Each attends to the whole cache."""
    cache = transformers.StaticCache(model.config, CONTEXT)
    token = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
    mask = torch.ones(1, 1, 1, CONTEXT, dtype=torch.bool, device=model.device)
    position = torch.zeros_like(token)

    def step():
        logits = model(token, mask, position, past_key_values=cache, use_cache=True).logits
        token.copy_(logits.argmax(-1))
        position.add_(1)

    return step


def decoding(run, layers=32):
    """With transformers' own small operators, and with the whole step under `torch.compile`."""
    for format in (None, *FORMATS):
        if run.wants(f"decode {format}"):
            torch.compiler.reset()
            model = bp.nn.compress_model(random_llama(layers), format) if format else random_llama(layers)
            step = decode_step(model)
            step()  # allocates the cache
            compiled = torch.compile(step, fullgraph=True, dynamic=False)
            compiled()
            speeds = {
                name: 1 / harness.graph([call]) for name, call in [("plain", step), ("compiled", compiled)]
            }
            speeds["eager"] = 1 / harness.host([lambda step=step: (step(), torch.cuda.synchronize())])
            run.add(work="decode", format=format or "bf16", mib=weight_mib(model), **speeds)
            del model, step, compiled


def loading(run):
    with tempfile.TemporaryDirectory() as folder:
        model = random_llama(2)
        largest = max(weight.nbytes for weight in model.parameters()) / MIB
        model.save_pretrained(folder)
        for format in ("lossless", "int4"):
            del model
            torch.cuda.reset_peak_memory_stats()
            before, start = torch.cuda.memory_allocated(), time.perf_counter()
            model = bp.hf.load_model(folder, format, "cuda")
            peak, seconds = (torch.cuda.max_memory_allocated() - before) / MIB, time.perf_counter() - start
            run.add(
                work="load", format=format, mib=weight_mib(model), peak=peak, largest=largest, seconds=seconds
            )


def perplexities(run):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_MODEL)
    text = "\n".join(topics[name][:2000] for name in sorted(topics))
    windows = tokenizer(text, return_tensors="pt").input_ids[0, : 16 * 512].view(16, 1, 512)

    def facts(model):
        losses = torch.stack([model(window, labels=window).loss for window in windows])
        return weight_mib(model), float(losses.mean().exp())

    mib, perplexity = facts(transformers.AutoModelForCausalLM.from_pretrained(DEMO_MODEL))
    run.add(work="perplexity", format="bf16", all=(mib, perplexity))
    for format in FORMATS:
        ways = {"all": (), "layers": "lm_head"} if format != "lossless" else {"all": ()}
        found = {
            way: facts(bp.hf.load_model(DEMO_MODEL, format, keep_lossless=kept)) for way, kept in ways.items()
        }
        run.add(work="perplexity", format=format, **found)


if __name__ == "__main__":
    run = harness.Run("models", __doc__)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if run.parse().device == "cpu":
        perplexities(run)
    else:
        decoding(run)
        if run.wants("load"):
            loading(run)
    run.save()
