"""A DeepSeek-V4 attention layer served from bitpress's parts, beside the same layer in transformers.

Two sequences go through chunked prefill, decoding and rejected drafts. The weights are random.
Run it as `python examples/deepseek_v4_attention.py`; it needs the `transformers` extra.
"""

from itertools import accumulate

import torch
from transformers import DeepseekV4Config, DeepseekV4Model

import bitpress as bp
from bitpress import kv

PAGE = 128  # tokens, in every cache
EXACT, SMALL = ("fp32", "fp32"), ("flashmla", "fp8_scaled")  # the formats of rows, and of the indexer's keys
LAYER_TYPES = ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"]


def rotate(x, cosine, sine):
    """RoPE on the last channels of (tokens, heads, channels), in neighbouring pairs."""
    plain = x.shape[-1] - 2 * cosine.shape[-1]
    a, b, cosine, sine = x[..., plain::2], x[..., plain + 1 :: 2], cosine[:, None], sine[:, None]
    turned = torch.stack([a * cosine - b * sine, b * cosine + a * sine], -1).flatten(-2)
    return torch.cat([x[..., :plain], turned.to(x.dtype)], -1)


class ServedAttention:
    """Takes its projections from a `DeepseekV4Attention`, and keeps the caches of several sequences."""

    def __init__(self, layer, cos_sin, slots, draft_tokens, formats=SMALL):
        self.layer, self.cos_sin, self.device = layer, cos_sin, cos_sin.device
        # A server would hand out pages on demand, and take back those that have left the window.
        pages = slots * -(-len(cos_sin) // PAGE)
        self.table = torch.randperm(pages, dtype=torch.int32, device=self.device).view(slots, -1)
        self.window = kv.PagedCache.zeros(pages, formats[0], 512, PAGE, self.device)
        self.lengths, self.compressors = [0] * slots, {}
        self.indexer = layer.compressor and getattr(layer.compressor, "indexer", None)
        for module, format in zip((layer.compressor, self.indexer), formats, strict=True):
            if module is not None:
                self.compressors[module] = kv.Compressor(
                    kv.PagedCache.zeros(
                        pages, format, module.head_dim, PAGE // module.compress_rate, self.device
                    ),
                    module.position_bias,
                    module.kv_norm.weight,
                    cos_sin,
                    max_sequences=slots,
                    draft_tokens=draft_tokens,
                    rms_eps=layer.config.rms_norm_eps,
                    hadamard=module is self.indexer,
                    dtype=module.kv_proj.weight.dtype,
                )

    def _int32(self, numbers):
        return torch.tensor(numbers, dtype=torch.int32, device=self.device)

    def __call__(self, hidden, slots, counts):
        """`hidden` holds `counts[b]` new tokens of the sequence in `slots[b]`, one after another."""
        layer, table, starts = self.layer, self.table[slots], [self.lengths[slot] for slot in slots]
        sequences = self._int32([b for b, count in enumerate(counts) for _ in range(count)])
        positions = self._int32(
            [start + i for start, count in zip(starts, counts, strict=True) for i in range(count)]
        )
        cosine, sine = self.cos_sin[positions].unbind(1)

        # A window row is an entry that pools one token.
        norm = layer.kv_norm.weight, layer.config.rms_norm_eps
        kv.compressor_postprocess_scatter(
            *(layer.kv_proj(hidden), None, *norm, self.cos_sin, positions),
            *(448, 64, self.window.data, self._int32(counts), self._int32([0, *accumulate(counts)])),
            *(self._int32(starts), table, positions >= 0, PAGE, self.window.cache_scale_type, False),
        )
        for module, compressor in self.compressors.items():
            compressor(torch.cat([module.kv_proj(hidden), module.gate_proj(hidden)], 1), slots, table, counts)

        low_rank, entries = layer.q_a_norm(layer.q_a_proj(hidden)), {}
        if layer.compressor is not None:
            compressor = self.compressors[layer.compressor]
            entries = {
                "entries": compressor.cache,
                "entry_table": table,
                "lengths": (positions + 1) // compressor.ratio,
            }
        if self.indexer is not None:
            q = kv.hadamard(rotate(self.indexer.q_b_proj(low_rank).unflatten(1, (-1, 128)), cosine, sine))
            weights, keys = self.indexer.scorer.weights_proj(hidden), self.compressors[self.indexer].cache
            scores = kv.index_scores(q, weights, keys, table, entries["lengths"], sequences=sequences)
            entries["indices"] = bp.topk_indices(scores, self.indexer.index_topk, entries["lengths"])

        q = rotate(layer.q_b_norm(layer.q_b_proj(low_rank).unflatten(1, (-1, 512))), cosine, sine)
        out = kv.sparse_attention(
            q,
            layer.sinks,
            positions,
            self.window,
            table,
            **entries,
            sequences=sequences,
            window_size=layer.sliding_window,
        )
        for slot, count in zip(slots, counts, strict=True):
            self.lengths[slot] += count
        out = rotate(out, cosine, -sine).view(len(hidden), layer.config.o_groups, -1)
        return layer.o_b_proj(layer.o_a_proj(out).flatten(1))

    def reject(self, slots, counts):
        """Takes back drafts. Their rows and entries are overwritten as the sequences go on."""
        for compressor in self.compressors.values():
            compressor.rollback(slots, counts)
        for slot, count in zip(slots, counts, strict=True):
            self.lengths[slot] -= count


@torch.no_grad()
def run_transformers(layer_type, length, device):
    """A model of one layer with the real head sizes; and its attention's input, output and rotary table."""
    yarn = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536}
    small = {"hidden_size": 64, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "num_attention_heads": 4}
    unused = {"vocab_size": 8, "moe_intermediate_size": 8, "n_routed_experts": 8, "mlp_layer_types": ["moe"]}
    config = DeepseekV4Config(
        **small,
        **unused,
        num_hidden_layers=1,
        layer_types=[layer_type],
        index_topk=16,
        rope_parameters=yarn,
        attn_implementation="eager",
    )
    model, seen = DeepseekV4Model(config).eval().to(device), []
    layer = model.layers[0].self_attn
    for name, parameter in layer.named_parameters():
        parameter.normal_(1 if "norm" in name else 0, parameter.shape[-1] ** -0.5 if "proj" in name else 0.5)
    layer.register_forward_hook(
        lambda _, args, named, out: seen.extend([args[0] if args else named["hidden_states"], out[0]]),
        with_kwargs=True,
    )
    model(inputs_embeds=torch.randn(2, length, 64, device=device), use_cache=False)
    turns = model.rotary_emb(seen[0], torch.arange(length + PAGE, device=device)[None], layer.rope_layer_type)
    step = turns[0].shape[-1] // 32  # some releases give each angle twice
    return layer, *seen, torch.stack(turns, 2)[0, :, :, ::step]


@torch.no_grad()
def serve(served, hidden, chunks):
    """Prefills both sequences in `chunks`, then decodes with three drafts a step, some of them wrong."""
    outputs, length = [[], []], hidden.shape[1]

    def step(right, wrong):
        tokens = [
            torch.cat([x[start : start + good], torch.randn_like(x[:bad])])
            for x, start, good, bad in zip(hidden, served.lengths, right, wrong, strict=True)
        ]
        counts = list(map(len, tokens))
        for kept, out, good in zip(
            outputs, served(torch.cat(tokens), [0, 1], counts).split(counts), right, strict=True
        ):
            kept.append(out[:good])
        served.reject([0, 1], wrong)

    for chunk in chunks:
        step(chunk, [0, 0])
    while min(served.lengths) < length:
        right = [min(int(torch.randint(1, 5, ())), length - done) for done in served.lengths]
        step(right, [min(4 - good, 3) for good in right])
    return torch.stack([torch.cat(kept) for kept in outputs])


def compare(layer_type, formats, device, length=270, chunks=((3, 130), (130, 1), (107, 115))):
    """The error of each token's output, relative to its size."""
    layer, hidden, expected, cos_sin = run_transformers(layer_type, length, device)
    got = serve(ServedAttention(layer, cos_sin, 2, 3, formats), hidden, chunks)
    return (got - expected).norm(dim=-1) / expected.norm(dim=-1)


if __name__ == "__main__":
    torch.manual_seed(0)
    for layer_type in LAYER_TYPES:
        exact, small = (
            compare(layer_type, f, "cuda" if torch.cuda.is_available() else "cpu") for f in (EXACT, SMALL)
        )
        print(f"{layer_type}: largest error {exact.max():.0e} in fp32, median {small.median():.0e} in FP8")
