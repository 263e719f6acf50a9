"""`bitpress demo`: a KV cache goes through the codec, and the model cannot tell."""

import copy
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers

import bitpress as bp
from bitpress.cli import sample

NEW_TOKENS = 16


def run(name: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", ".*past_key_values")  # its new name is not in every transformers 5
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        model, tokenizer, prompt = sample.load_model(name)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        print(f"Cannot load {name}: {reason}\nUsing a small model with random weights instead.\n")
        name, (model, tokenizer, prompt) = "RANDOM WEIGHTS (not a real model)", sample.random_model()
    _show("model", name)
    _show(
        "device",
        torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads",
    )

    model, prompt = model.to(device), prompt.to(device)
    cache = sample.prefill(model, prompt)
    originals = sample.cache_tensors(cache)
    if not originals:
        raise SystemExit(f"error: {name} keeps no keys and values to compress")
    size = sum(x.nbytes for x in originals)
    _show(
        "KV cache",
        f"{size:,} bytes: {len(originals)} tensors, {prompt.shape[1] - 1} tokens, {originals[0].dtype}",
    )

    blobs = [compressed.to_bytes() for compressed in bp.compress_batch(originals)]
    packed = sum(map(len, blobs))
    _show("compressed", f"{packed:,} bytes: ratio {size / packed:.3f}, {1 - packed / size:.1%} smaller")

    restored_cache = copy.deepcopy(cache)
    restored = sample.cache_tensors(restored_cache)
    for blob, out in zip(blobs, restored, strict=True):
        bp.decompress(bp.Compressed.from_bytes(blob, device), out=out.zero_())
    same_bits = all(torch.equal(_bits(a), _bits(b)) for a, b in zip(originals, restored, strict=True))
    _show("bits", "identical" if same_bits else "DIFFERENT")

    buffers = [x.new_empty(bp.compress_bound(x.numel(), x.dtype), dtype=torch.uint8) for x in originals]
    batch = bp.Batch([x.clone() for x in originals], buffers)
    encode, decode = (size / _seconds(step, device) / 1e9 for step in (batch.compress, batch.decompress))
    _show("speed", f"{encode:,.1f} GB/s to compress, {decode:,.1f} GB/s to decompress")

    expected, got = _next_tokens(model, prompt, cache), _next_tokens(model, prompt, restored_cache)
    _show("next tokens", "identical" if expected == got else "DIFFERENT")
    for label, tokens in (("  original", expected), ("  restored", got)):
        _show(label, repr(tokenizer.decode(tokens) if tokenizer else tokens))
    if not same_bits or expected != got:
        raise SystemExit("error: the restored cache differs from the original")


def _show(label: str, text: str) -> None:
    print(f"{label:<13}{text}", flush=True)


def _bits(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous().view(torch.uint8)


def _next_tokens(model: Any, prompt: torch.Tensor, cache: Any) -> list[int]:
    mask = torch.ones_like(prompt)
    tokens = model.generate(
        prompt, attention_mask=mask, past_key_values=cache, max_new_tokens=NEW_TOKENS, do_sample=False
    )
    return list(tokens[0, prompt.shape[1] :].tolist())


def _seconds(step: Callable[[], None], device: torch.device, calls: int = 20) -> float:
    """The time of one call among several in a row; a median, so that compiling does not count."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            step()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)
