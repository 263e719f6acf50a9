"""Top-k, the KV compressor and sparse attention."""

from functools import partial

import torch

import bitpress as bp
from benchmarks import kv as compressor_cases
from benchmarks import kv_attention
from benchmarks.sweep.cases import CAPTURED, COMPILED, Case, copy_of, family, odd_shape, real
from bitpress import kv

FP16 = torch.float16


@family((7_000, 3_100_000, 310_000_000, 3_100_000_000), (7_000, 4_100_000, 41_000_000))
def top_k(device, size):
    for model, columns, k in [("Whisper", 51865, 5), ("T5", 32128, 333), ("GPT-2", 61, 7), ("VAE", 1283, 99)]:
        columns = min(columns, size // 2)
        x, name = real(model, FP16, odd_shape(size, FP16, columns), device), f"{k} of {columns} fp16"
        ways = COMPILED if k == 5 else CAPTURED
        ours, theirs = (
            lambda select=select, x=x, k=k: select(x, k).values for select in (bp.topk, torch.topk)
        )
        yield Case("topk", name, ours, "torch", theirs, ways, 0)
        lengths = torch.randint(columns // 2, columns, (len(x),), device=device)
        unsorted = partial(torch.topk, x, k, sorted=False)
        yield Case("topk_indices", name, partial(bp.topk_indices, x, k, lengths), "torch", unsorted, ways)
    name, k = "the least along dimension 0", min(len(x), 11)
    ours, theirs = (partial(select, x, k, 0, False) for select in (bp.topk, torch.topk))
    yield Case("topk", name, ours, "torch", theirs, CAPTURED)


@family((5, 13_001, 130_010), (5, 301, 3_010), "tokens")
def compressor(device, tokens):
    """The ops' floor is a copy of the bytes that they must move."""
    lengths = (tokens // 7 + 1, tokens - tokens // 7 + 127 * (tokens < 128))
    for work, sizes in [("prefill", lengths), ("decode", (tokens // 100 + 1, 3))]:
        for ratio, width in [(128, 128), (4, 512)]:
            case, name = (
                compressor_cases.Case(work, sizes, ratio, width, device),
                f"{work}, R {ratio}, D {width}",
            )
            floor = copy_of(torch.empty(case.moved // 2, dtype=torch.uint8, device=device))
            ways, call = COMPILED if ratio == 4 else CAPTURED, "prefill_reduction"
            call = "paged_kv_compress" if case.decode else call
            yield Case(f"compressor_{call}", name, case.pool, "copy", floor, ways)
            case.pool()
            written = copy_of(case.output)
            yield Case("compressor_postprocess_scatter", name, case.scatter, "copy", written, ways)
            own, append = case.compressor()
            rewind = partial(own._state.marks.copy_, own._state.marks.clone())
            step = lambda rewind=rewind, append=append: (rewind(), append())  # noqa: E731
            yield Case("Compressor", name, step, "the two ops", case.pool_and_scatter, ways)
    floor = copy_of(own._state.marks)
    yield Case(
        "Compressor.rollback",
        name,
        partial(own.rollback, case.slots, case.slots * 0),
        "copy",
        floor,
        CAPTURED,
    )
    state = copy_of(case.kv_score[:1].repeat(10, 1))
    yield Case("Compressor.snapshot, restore", name, lambda: own.restore(0, own.snapshot(0)), "copy", state)


@family((2_300, 37_000, 370_000), (2_300, 3_700, 37_000), "tokens")
def sparse_attention(device, context):
    step, name = kv_attention.Step(3, 1, context, "fp8_scaled", device), "3 sequences"
    keys = torch.randn(3, context // 4, 128, device=device).bfloat16()

    def scores():
        return ((keys @ step.index_q.mT).float().relu() * step.weights[:, None]).sum(-1)

    yield Case("index_scores", name, step.scores, "torch, unpaged", scores, COMPILED)
    rows = torch.randn(3, 640, 512, device=device).bfloat16()
    attend = lambda: (step.q @ rows.mT).softmax(-1) @ rows  # noqa: E731
    yield Case("sparse_attention", name, step.attention, "torch, gathered", attend, COMPILED)
    cache, table = step.entries
    read = partial(cache.read, table[0], context // 4)
    yield Case("PagedCache.read", "FlashMLA's layout", read, "copy", read().clone)
    q, matrix = torch.randn(context // 100, 64, 128, device=device).bfloat16(), keys[0, :128]
    yield Case("hadamard", "64 heads of 128", partial(kv.hadamard, q), "matmul", lambda: q @ matrix, CAPTURED)
