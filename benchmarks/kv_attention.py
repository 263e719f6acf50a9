"""The part of benchmarks/kv.py that times scores, top-k and attention at V4-Flash's sizes."""

from functools import partial

import torch

import bitpress as bp
from benchmarks import harness
from bitpress import kv

HEADS, CHOSEN, WINDOW, ROWS = 64, 512, 128, 64
E4M3 = torch.float8_e4m3fn


def random_cache(format, width, sequences, count, device):
    """Normal entries on shuffled pages, and the table. A few hundred pages are repeated to size."""
    blocks, some = -(-count // ROWS), 256
    cache, int32 = (
        kv.PagedCache.zeros(some, format, width, ROWS, device),
        partial(torch.tensor, dtype=torch.int32, device=device),
    )
    zeros, turns = int32([0] * some * ROWS), torch.full((1, 2, 32), 0.5**0.5, device=device)
    kv.compressor_postprocess_scatter(
        *(
            torch.randn(len(zeros), width, device=device),
            None,
            torch.ones(width, device=device),
            1e-6,
            turns,
            zeros,
        ),
        *(
            width - 64,
            64,
            cache.data,
            int32([len(zeros)]),
            int32([0, len(zeros)]),
            int32([0]),
            int32([range(some)]),
        ),
        *(zeros == 0, ROWS, cache.cache_scale_type, False),
    )
    data = cache.data[torch.arange(sequences * blocks, device=device) % some]
    table = torch.randperm(len(data), device=device).int().view(sequences, blocks)
    return kv.PagedCache(data, format, width, ROWS), table


def _plain_rows(data, table, entries):
    """FlashMLA's entries in bf16."""
    page, place = table.gather(1, entries // ROWS), entries % ROWS
    rows = data[:, : ROWS * 576].view(-1, ROWS, 576)
    scales = data[:, ROWS * 576 : ROWS * 584].view(-1, ROWS, 8)[page, place][..., :7]
    plain = (
        rows[..., :448].view(E4M3)[page, place].float().unflatten(-1, (7, 64))
        * (scales.float() - 127).exp2()[..., None]
    )
    return torch.cat([plain.flatten(-2).bfloat16(), rows[..., 448:].view(torch.bfloat16)[page, place]], -1)


def plain_step(
    index_q, weights, q, sinks, positions, keys, key_table, window, window_table, entries, entry_table
):
    """A decode step in plain PyTorch, with products in bf16."""
    codes = keys[:, : ROWS * 128].view(E4M3)[key_table].bfloat16().view(len(q), -1, 128)
    scales = keys[:, ROWS * 128 :].view(torch.float32)[key_table].flatten(1)
    scores = ((codes @ index_q.mT).float().relu() * weights[:, None]).sum(-1) * scales * (HEADS * 128) ** -0.5
    visible = torch.arange(scores.shape[1], device=q.device) < (positions[:, None] + 1) // 4
    chosen = scores.masked_fill(~visible, -torch.inf).topk(CHOSEN, sorted=False).indices
    near = positions[:, None] - torch.arange(WINDOW, device=q.device)
    rows = torch.cat([_plain_rows(window, window_table, near), _plain_rows(entries, entry_table, chosen)], 1)
    logits = torch.cat([(q @ rows.mT).float() * 512**-0.5, sinks.expand(len(q), -1)[..., None]], -1)
    return logits.softmax(-1)[..., :-1].bfloat16() @ rows


class Step:
    """The last `each` tokens of sequences of `context` tokens."""

    def __init__(self, sequences, each, context, key_format, device):
        tokens, random = sequences * each, partial(torch.randn, device=device)
        self.index_q, self.q = (random(tokens, HEADS, width, dtype=torch.bfloat16) for width in (128, 512))
        self.weights, self.sinks = random(tokens, HEADS), random(HEADS)
        self.positions = torch.arange(context - each, context, dtype=torch.int32, device=device).repeat(
            sequences
        )
        self.lengths = (self.positions + 1) // 4
        self.keys = random_cache(key_format, 128, sequences, context // 4, device)
        self.entries = random_cache("flashmla", 512, sequences, context // 4, device)
        window, ring = random_cache("flashmla", 512, sequences, each + WINDOW + ROWS, device)
        self.window = window, ring[:, torch.arange(-(-context // ROWS)) % ring.shape[1]].contiguous()
        self.scored = self.scores()
        self.indices = self.topk()
        rows = min(tokens * (WINDOW + CHOSEN), sequences * (each + WINDOW + context // 4))
        self.moved = (
            self.keys[0].data.nbytes
            + 2 * self.scored.nbytes
            + self.index_q.nbytes
            + 2 * self.q.nbytes
            + 584 * rows
        )

    def scores(self):
        return kv.index_scores(self.index_q, self.weights, *self.keys, self.lengths)

    def topk(self):
        return bp.topk_indices(self.scored, CHOSEN, self.lengths)

    def attention(self, indices=None):
        indices = self.indices if indices is None else indices
        return kv.sparse_attention(
            self.q, self.sinks, self.positions, *self.window, *self.entries, indices=indices
        )

    def whole(self):
        return self.attention(bp.topk_indices(self.scores(), CHOSEN, self.lengths))

    def plain(self, step):
        caches = (x for cache, table in (self.keys, self.window, self.entries) for x in (cache.data, table))
        return partial(step, self.index_q, self.weights, self.q, self.sinks, self.positions, *caches)


def measure(run, sequences, each, context, key_format, method, peer=None):
    if not run.wants(f"attention {sequences} {each} {context} {key_format} {method}"):
        return
    make = partial(Step, sequences, each, context, key_format, run.args.device)
    steps = [make()]
    steps += [
        make()
        for _ in range(max(harness.copies_to_rotate(steps[0].moved), 2) - 1 if method == "graph" else 0)
    ]
    ways = {way: [getattr(step, way) for step in steps] for way in ("scores", "topk", "attention", "whole")}
    if peer:
        ways["plain"] = [step.plain(peer) for step in steps]
        ours, theirs = steps[0].whole().float(), ways["plain"][0]().float()
        assert (ours - theirs).norm() < 0.2 * ours.norm()  # rounding in bf16 changes a few of the chosen
    least = 20 if method == "graph" and each == 1 else 1
    times = {
        way: 1e6 * getattr(harness, method)(harness.at_least(calls, least)) for way, calls in ways.items()
    }
    case = {"work": "attention", "sequences": sequences, "each": each, "context": context, "keys": key_format}
    run.add(**case, method=method, **times, of_copy=steps[0].moved / times["whole"] * 1e6 / run.copy_speed)


def measure_all(run):
    if run.args.device == "cpu":
        measure(run, 1, 1, 131072, "fp8_scaled", "host", plain_step)
        measure(run, 1, 128, 8192, "fp8_scaled", "host")
        return
    compiled = torch.compile(plain_step, fullgraph=True, dynamic=False)
    for sequences in (1, 64):
        for method in ("graph", "eager"):
            measure(run, sequences, 1, 131072, "fp8_scaled", method, compiled)
        measure(run, sequences, 1, 131072, "mxfp4", "graph")
    for sizes in [(7, 1, 50_000), (24, 4, 20_000), (256, 1, 8192), (1, 1, 1 << 20), (1, 2048, 32768)]:
        measure(run, *sizes, "fp8_scaled", "graph")
