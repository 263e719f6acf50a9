from itertools import accumulate

import torch

from bitpress import kv
from tests.kv import spec

CONFIGURATIONS = [(4, 512), (128, 512), (4, 128), (128, 128)]
FORMATS = ["bf16", "fp16", "fp32", "fp8", "fp8_scaled", "mxfp4", "flashmla"]


def int32(numbers, device="cpu"):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def layer_weights(ratio, width, positions, rope=64):
    """The position bias, the gains and the rotary table."""
    angles = torch.arange(positions)[:, None] * 160000 ** -(torch.arange(rope // 2) / (rope // 2))
    ape = torch.randn(ratio, width * (2 if ratio == 4 else 1))
    return ape, 1 + torch.randn(width) / 4, torch.stack([angles.cos(), angles.sin()], 1)


def random_tokens(count, ratio, width, dtype=torch.bfloat16):
    return torch.randn(count, width * (4 if ratio == 4 else 2)).to(dtype)


def shuffled_table(sequences, blocks, device="cpu"):
    return torch.randperm(sequences * blocks).view(sequences, blocks).int().to(device)


def paged(format, width, sequences, count, device, rows=4):
    """A cache for `count` entries of each sequence, and its table."""
    blocks = count // rows + 1
    return kv.PagedCache.zeros(sequences * blocks, format, width, rows, device), shuffled_table(
        sequences, blocks, device
    )


def filled(format, width, sequences, count, device, rows=4):
    """As `paged`, with random entries that the oracle has encoded; and their values."""
    cache, table = paged(format, width, sequences, count, "cpu", rows)
    some = [
        spec.encode(torch.randn(width) * 2 ** torch.randn(width // 32).repeat_interleave(32) / 2, format)
        for _ in range(37)
    ]
    values, picks = (
        torch.stack([spec.decode(*one, format) for one in some]),
        torch.randint(37, (sequences, count)),
    )
    for blocks, picked in zip(table.tolist(), picks.tolist(), strict=True):
        for entry, pick in enumerate(picked):
            for place, part in zip(
                spec.entry_bytes(cache.data, cache, blocks, entry), some[pick], strict=True
            ):
                place.copy_(part)
    return kv.PagedCache(cache.data.to(device), format, width, rows), table.to(device), values[picks]


def assert_entries(cache, blocks, expected, tolerance=2e-5):
    """Within a format's own rounding."""
    got = spec.read(cache, blocks, len(expected))
    step = {"fp32": 0, "fp16": 2**-11, "bf16": 2**-8, "mxfp4": 0.25}.get(cache.format, 0.067)
    floor = {"fp8": 2**-10, "mxfp4": 1}.get(cache.format, step / 2**8)
    torch.testing.assert_close(got, expected, rtol=step + tolerance, atol=floor + tolerance)
    if cache.format == "mxfp4" and len(got):
        assert (got - expected).norm() < 0.15 * expected.norm()


class Ops:
    """Drives the three ops as an engine would. Its pools start as NaN."""

    def __init__(
        self,
        weights,
        cache,
        table,
        longest,
        *,
        page=8,
        state=torch.float32,
        out=torch.bfloat16,
        hadamard=False,
        space=kv,
    ):
        self.cache, self.table, self.page, self.out, self.hadamard, self.space = (
            cache,
            table,
            page,
            out,
            hadamard,
            space,
        )
        self.device, blocks = table.device, -(-longest // page)
        self.ape, self.gains, self.turns = (x.to(self.device) for x in weights)
        shape = len(table) * blocks, page, self.ape.shape[1]
        self.pools = [torch.full(shape, torch.nan, dtype=state, device=self.device) for _ in range(2)]
        self.tables = [shuffled_table(len(table), blocks, self.device) for _ in range(2)]

    def prefill(self, tokens, starts, counts):
        return self._run(tokens, starts, counts, False)

    def decode(self, tokens, starts, counts):
        return self._run(tokens, starts, counts, True)

    def _run(self, tokens, starts, counts, decode):
        """Returns the pooled rows, with two more at the end that must stay 7."""
        ratio, width = len(self.ape), self.cache.head_dim
        lengths = [start + count for start, count in zip(starts, counts, strict=True)]
        due = [range(start // ratio, length // ratio) for start, length in zip(starts, lengths, strict=True)]
        numbers = [
            starts,
            lengths,
            [0, *accumulate(counts)],
            [0, *accumulate(map(len, due))],
            list(map(len, due)),
        ]
        start_pos, kv_lens, cu_seq_lens, cu_kv_comp, num_outputs = (int32(x, self.device) for x in numbers)
        positions = int32([entry * ratio for some in due for entry in some] + [-5, 1 << 30], self.device)
        output = torch.full((len(positions), width), 7, dtype=self.out, device=self.device)
        first = tokens.to(self.device), self.ape, *self.pools, *self.tables, output, kv_lens
        rest = cu_seq_lens, cu_kv_comp, len(starts), self.page, width, ratio
        if decode:
            self.space.compressor_paged_kv_compress(*first, *rest, counts[0])
        else:
            self.space.compressor_prefill_reduction(*first, start_pos, *rest, max(map(len, due)))
        self.space.compressor_postprocess_scatter(
            *(
                output,
                None,
                self.gains,
                1e-6,
                self.turns,
                positions,
                width - 64,
                64,
                self.cache.data,
                num_outputs,
            ),
            *(cu_kv_comp, start_pos // ratio, self.table, torch.ones_like(positions, dtype=torch.bool)),
            *(self.cache.tokens_per_block, self.cache.cache_scale_type, self.hadamard),
        )
        return output.cpu()

    def state(self, b, length):
        at = torch.arange(length, device=self.device)
        return [
            pool[table[b][at // self.page], at % self.page].cpu()
            for pool, table in zip(self.pools, self.tables, strict=True)
        ]


class Sequences:
    """A Compressor, and the tokens that each of its slots should have."""

    def __init__(self, ratio, width, slots, longest, device, format="fp32", dtype=torch.bfloat16, **options):
        self.sizes, self.device, self.hadamard = (ratio, width, dtype), device, options.get("hadamard", False)
        self.weights, (self.cache, self.table) = (
            layer_weights(ratio, width, longest),
            paged(format, width, slots, longest // ratio, device),
        )
        weights = (x.to(device) for x in self.weights)
        self.compressor = kv.Compressor(self.cache, *weights, max_sequences=slots, dtype=dtype, **options)
        self.seen = [random_tokens(0, *self.sizes)] * slots

    def add(self, counts):
        slots, new = list(counts), [random_tokens(count, *self.sizes) for count in counts.values()]
        ragged = list(counts.values()) if len(set(counts.values())) > 1 else None
        self.compressor(torch.cat(new).to(self.device), slots, self.table[slots], ragged)
        for slot, tokens in zip(slots, new, strict=True):
            self.seen[slot] = torch.cat([self.seen[slot], tokens])

    def rollback(self, counts):
        self.compressor.rollback(list(counts), list(counts.values()))
        for slot, count in counts.items():
            self.seen[slot] = self.seen[slot][: len(self.seen[slot]) - count]

    def verify(self):
        self.compressor.check()
        assert self.compressor.lengths().tolist() == [len(tokens) for tokens in self.seen]
        for blocks, tokens in zip(self.table, self.seen, strict=True):
            assert_entries(self.cache, blocks, spec.entries(tokens, self.weights, self.hadamard))
