"""The compressor beside a stated baseline; the indexer and attention beside torch.compile."""

from functools import partial

import torch

from benchmarks import harness, kv_attention
from bitpress import kv

PAGE, DRAFTS = 128, 3
CONFIGURATIONS = [(4, 512), (128, 512), (4, 128)]
# Tokens of each sequence, or sequences and new tokens. For each configuration, the µs on an H100 of a
# transcription of TensorRT-LLM's CUDA kernels: pooling, and pooling with the scatter.
BASELINE = {
    ("prefill", (8192,)): [(50.2, 54.8), (33.4, 35.9), (15.1, 19.4)],
    ("prefill", (65536,)): [(345, 361), (159, 163), (89.8, 103)],
    ("decode", (1, 1)): [(4.3, 6.7), (11.5, 13.9), (4.2, 6.7)],
    ("decode", (64, 1)): [(5.2, 8.6), (24.5, 29.1), (4.4, 7.8)],
    ("decode", (256, 1)): [(9.5, 14.1), (51.4, 57.0), (4.7, 8.4)],
    ("decode", (256, 4)): [(13.0, 16.6), (54.7, 60.1), (6.4, 10.2)],
}
OTHERS = [("prefill", (*range(3, 1500, 53), 12001)), ("prefill", (300,)), ("decode", (1000, 2))]


class Case:
    """Inputs in which every decode step closes a window, with pools that hold the tokens before it."""

    def __init__(self, work, sizes, ratio, width, device):
        self.decode, self.ratio, self.width, self.device = work == "decode", ratio, width, device
        counts = torch.tensor([sizes[1]] * sizes[0] if self.decode else sizes)
        lengths = torch.full_like(counts, PAGE) if self.decode else counts
        starts, state, blocks = lengths - counts, width * (2 if ratio == 4 else 1), -(-lengths // PAGE)
        due, random = lengths // ratio - starts // ratio, partial(torch.randn, device=device)
        self.batch, self.tokens, self.due, self.start = (
            len(counts),
            int(counts.sum()),
            int(due.sum()),
            int(starts[0]),
        )
        self.kv_score = random(self.tokens, 2 * state, dtype=torch.bfloat16)
        self.pools = [random(int(blocks.sum()), PAGE, state) for _ in range(2)]
        table = torch.full((self.batch, int(blocks.max())), -1)
        table[torch.arange(table.shape[1]) < blocks[:, None]] = torch.randperm(int(blocks.sum()))
        row_starts = [torch.nn.functional.pad(x.cumsum(0), (1, 0)) for x in (counts, due)]
        positions = (
            torch.arange(self.due) + (starts // ratio - row_starts[1][:-1]).repeat_interleave(due)
        ) * ratio
        numbers = (
            table,
            counts,
            lengths,
            starts,
            starts // ratio,
            due,
            *row_starts,
            positions,
            torch.arange(self.batch),
        )
        self.table, self.counts, self.lengths, self.starts, self.entries_before, *rest = (
            x.to(device, torch.int32) for x in numbers
        )
        self.num_outputs, self.cu_seq_lens, self.cu_kv_comp, self.positions, self.slots = rest
        self.output, self.mask = random(self.due, width, dtype=torch.bfloat16), self.positions >= 0
        self.format = "fp8" if width == 512 else "fp8_scaled"
        self.cache = kv.PagedCache.zeros(len(self.pools[0]), self.format, width, PAGE // ratio, device)
        angles = random(int(lengths.max()), 32)
        self.weights = (
            random(ratio, state),
            random(width).bfloat16(),
            torch.stack([angles.cos(), angles.sin()], 1),
        )
        old = (8 if ratio == 4 else ratio) * width * 8 * self.batch if self.decode else 0
        self.moved = 3 * self.kv_score.nbytes + self.output.nbytes + old

    def pool(self):
        first = self.kv_score, self.weights[0], *self.pools, self.table, self.table, self.output, self.lengths
        rest = self.cu_seq_lens, self.cu_kv_comp, self.batch, PAGE, self.width, self.ratio
        if self.decode:
            kv.compressor_paged_kv_compress(*first, *rest, self.tokens // self.batch)
        else:
            kv.compressor_prefill_reduction(*first, self.starts, *rest, self.due)

    def pool_and_scatter(self):
        self.pool()
        self.scatter()

    def scatter(self):
        kv.compressor_postprocess_scatter(
            *(self.output, None, self.weights[1], 1e-6, self.weights[2], self.positions, self.width - 64, 64),
            *(self.cache.data, self.num_outputs, self.cu_kv_comp, self.entries_before, self.table, self.mask),
            *(PAGE // self.ratio, self.cache.cache_scale_type, self.width == 128),
        )

    def compressor(self):
        """One that has seen the tokens before, and its next call."""
        options = {"max_sequences": self.batch, "draft_tokens": DRAFTS, "hadamard": self.width == 128}
        compressor = kv.Compressor(self.cache, *self.weights, **options)
        if self.start:
            compressor(self.kv_score[: self.batch].repeat(self.start, 1), self.slots, self.table)
        counts = None if self.decode or self.batch == 1 else self.counts
        return compressor, partial(compressor, self.kv_score, self.slots, self.table, counts)

    def check(self):
        """The two ways agree on the last sequence. For decoding they hold different old tokens."""
        if not self.decode:
            count, read = int(self.num_outputs[-1]), []
            for call in (self.pool_and_scatter, self.compressor()[1]):
                self.cache.data.zero_()
                call()
                read.append(self.cache.read(self.table[-1], count))
            assert (read[0] - read[1]).norm() < 0.03 * read[0].norm()


def time_compressors(cases, method):
    """Each call has a Compressor of its own. In a graph, the copy that sets them all back is counted."""
    compressors, calls = zip(
        *(case.compressor() for case in harness.at_least(cases, 8 if cases[0].moved > 50e6 else 60)),
        strict=True,
    )
    marks = [compressor._state.marks for compressor in compressors]
    rewind = partial(torch._foreach_copy_, marks, [x.clone() for x in marks])
    if method == "graph":
        seconds = harness.graph([lambda: (rewind(), [call() for call in calls])]) / len(calls)
    else:
        for call in calls:
            call.prepare = rewind
        seconds = getattr(harness, method)(list(calls))
    for compressor in compressors:
        compressor.check()
    return seconds


def measure(run, work, sizes, ratio, width, method, baseline=(None, None)):
    if not run.wants(f"{work} {sizes} {ratio} {width} {method}"):
        return
    make = partial(Case, work, sizes, ratio, width, run.args.device)
    cases = [make()]
    cases[0].check()
    cases += [
        make()
        for _ in range(max(harness.copies_to_rotate(cases[0].moved), 2) - 1 if method == "graph" else 0)
    ]
    timer, least = getattr(harness, method), 20 if method == "graph" else 1
    pool = timer(harness.at_least([case.pool for case in cases], least))
    run.add(
        **{
            "work": work,
            "sequences": cases[0].batch,
            "tokens": cases[0].tokens,
            "ratio": ratio,
            "width": width,
        },
        method=method,
        pool=1e6 * pool,
        of_copy=cases[0].moved / pool / run.copy_speed,
        with_scatter=1e6 * timer(harness.at_least([case.pool_and_scatter for case in cases], least)),
        compressor=1e6 * time_compressors(cases, method),
        baseline=baseline,
    )


if __name__ == "__main__":
    run = harness.Run("kv", __doc__)
    on_gpu = run.parse().device == "cuda"
    torch.manual_seed(0)
    run.add(work="copy", gb_per_s=run.measure_copy() / 1e9)
    if on_gpu:
        for case, cells in BASELINE.items():
            for configuration, cell in zip(CONFIGURATIONS, cells, strict=True):
                measure(run, *case, *configuration, "graph", cell)
    for case in OTHERS if on_gpu else []:
        for configuration in CONFIGURATIONS:
            measure(run, *case, *configuration, "graph")
    for case in [("prefill", (8192,)), ("decode", (1, 1)), ("decode", (64, 1))]:
        for configuration in CONFIGURATIONS[:2]:
            measure(run, *case, *configuration, "eager" if on_gpu else "host")
    kv_attention.measure_all(run)
    run.save()
