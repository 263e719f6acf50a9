"""Whole models with random weights: small weights, the cache, and budgets."""

import copy
import tempfile
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch.nn import functional

import bitpress as bp
from benchmarks.sweep.cases import CAPTURED, Case, family
from bitpress import tiling

MODELS = {
    "GPT-2": lambda **sizes: transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)),
    "Whisper": lambda: transformers.WhisperForConditionalGeneration(transformers.WhisperConfig()),
    "T5": lambda: transformers.T5ForConditionalGeneration(transformers.T5Config()),
}


def usual_dtype(device):
    return torch.float16 if device == "cuda" else torch.float32


def build(name, device, **sizes):
    with torch.device(device):
        return MODELS[name](**sizes).to(usual_dtype(device)).eval()


@family((1, 43, 430), (1, 11, 110), "tokens")
def small_models(device, tokens):
    ids = torch.randint(999, (1, tokens), device=device)
    for name in MODELS:
        model = build(name, device)
        inputs = {"input_ids": ids, "use_cache": False}
        if name != "GPT-2":
            encoded = torch.randn(1, 77, model.config.d_model, dtype=model.dtype, device=device)
            inputs = {"decoder_input_ids": ids, "encoder_outputs": (encoded,), "use_cache": False}
        for format in ("lossless", "int8"):
            small = bp.nn.compress_model(copy.deepcopy(model), format)
            ours, dense = (lambda m=m, inputs=inputs: m(**inputs).logits for m in (small, model))
            yield Case("a compressed model", f"{name}, {format}", ours, "dense", dense, error=0.3)


@family((1, 10), (1, 10), "layers")
def loading(device, layers):
    model = build("GPT-2", device, n_layer=layers, vocab_size=1283, bos_token_id=0, eos_token_id=0)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        model.save_pretrained(folder)

        def plain():  # cloned, since it may only map the file
            return copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(folder).to(device))

        for format in ("lossless", "int4"):
            shrink = lambda format=format: bp.nn.compress_model(copy.deepcopy(model), format)  # noqa: E731
            yield Case("compress_model", f"GPT-2, {format}", shrink, "copy", partial(copy.deepcopy, model))
            load = partial(bp.hf.load_model, folder, format, device)
            yield Case("load_model", f"GPT-2, {format}", load, "from_pretrained", plain)


@family((23, 2_300, 23_000), (23, 310, 3_100), "tokens")
def cache(device, tokens):
    model = build(
        "GPT-2", device, n_layer=4, n_positions=tokens + 9, vocab_size=1283, bos_token_id=0, eos_token_id=None
    )
    prompt, caches = torch.randint(999, (1, tokens), device=device), []
    for make in (bp.hf.CompressedCache, transformers.DynamicCache):
        caches.append(make(config=model.config))
        model(prompt[:, :-1], past_key_values=caches[-1], logits_to_keep=1)

    def generate(cache, beams):
        cache = copy.deepcopy(cache)
        cache.batch_repeat_interleave(beams)
        return model.generate(
            prompt, past_key_values=cache, max_new_tokens=8, num_beams=beams, pad_token_id=0
        )

    for beams in (1, 3):
        ours, theirs = (partial(generate, cache, beams) for cache in caches)
        yield Case("CompressedCache", f"GPT-2, {beams} beams", ours, "DynamicCache", theirs, error=0)
    states = {
        f"{n}{k}": x for n, own in enumerate(caches[1].layers) for k, x in enumerate((own.keys, own.values))
    }
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        ours, plain = Path(folder, "a.bp"), Path(folder, "a.safetensors")
        saves = partial(caches[0].save, ours), partial(safetensors.torch.save_file, states, plain)
        yield Case("CompressedCache.save", "GPT-2", saves[0], "safetensors", saves[1])
        for save in saves:
            save()
        load = partial(bp.hf.CompressedCache.load, ours, model.config, device)
        theirs = lambda: [x.clone() for x in safetensors.torch.load_file(plain, device).values()]  # noqa: E731
        yield Case("CompressedCache.load", "GPT-2", load, "safetensors", theirs)


@family((9, 211, 2_110), (9, 37, 370), "rows")
def operators(device, rows):
    """Each has its result's size and a third as its budget, or with nine rows room enough."""
    random = partial(torch.randn, dtype=usual_dtype(device), device=device)
    width = 1283 if device == "cuda" else 211
    x, w, q = random(1, 96, rows, width), random(96, 96, 3, 3) / 30, random(1, 6, rows * 11, 64)

    def upsample_conv2d(x, w, padding):
        return functional.conv2d(functional.interpolate(x, scale_factor=2), w, padding=padding)

    for name, arguments, options in [
        ("conv2d", (x, w), {"padding": 1}),
        (
            "conv3d",
            (x.view(1, 24, 4, rows, width).transpose(2, 3).contiguous(), random(24, 24, 3, 3, 3)),
            {"padding": 1},
        ),
        ("upsample_conv2d", (x, w[:24]), {"padding": 1}),
        ("group_norm", (x, 8), {}),
        ("rms_norm", (x, (width,)), {}),
        ("scaled_dot_product_attention", (q, q, q), {"is_causal": True}),
    ]:
        plain = partial(getattr(functional, name, upsample_conv2d), *arguments, **options)
        ours = partial(
            getattr(tiling, name),
            *arguments,
            **options,
            budget=plain().nbytes * 4 // 3 + (40 << 20 if device == "cuda" or rows < 10 else 4 << 20),
        )
        yield Case(f"tiling.{name}", f"rows of {width}", ours, "uncut", plain, CAPTURED, 0.01)


@family((5, 23, 230), (3, 5, 50), "rows")
def decoder(device, rows):
    """The budget is four of its largest tensors, or with the fewest rows room enough."""
    import diffusers

    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    with torch.device(device):
        vae = (
            diffusers.AutoencoderKL(block_out_channels=(96, 192, 192), **blocks)
            .to(usual_dtype(device))
            .eval()
        )
        z = torch.randn(1, 4, rows, 331 if device == "cuda" else 43, dtype=vae.dtype)
    budget = 2 * 192 * 4 * z.nbytes + (60 << 20 if device == "cuda" else 12 << 20)
    small, uncut = tiling.fit(vae.decoder, budget), partial(vae.decoder, z)
    yield Case("tiling.fit", "a VAE", partial(small, z), "uncut", uncut, CAPTURED, 0.05)
    yield Case("tiling.plan", "a VAE", partial(tiling.plan, vae.decoder, z, budget=budget), "uncut", uncut)
