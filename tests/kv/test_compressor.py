import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bitpress import kv
from tests.helpers import assert_same
from tests.kv import spec
from tests.kv.cases import CONFIGURATIONS, Sequences, assert_entries, int32, layer_weights, random_tokens


@pytest.mark.parametrize(("ratio", "width"), CONFIGURATIONS)
def test_ragged_chunks_then_drafts_that_are_rejected_across_a_window(ratio, width, device):
    run = Sequences(ratio, width, 3, 2 * ratio + 20, device, draft_tokens=3)
    run.add({2: 3, 1: 0, 0: ratio - 2})
    run.add({0: 4, 2: 4})
    run.rollback({0: 3, 2: 1})
    run.add({2: 11, 0: ratio + 9 if width == 128 else 1})
    run.verify()


@given(st.sampled_from([4, 128]), st.sampled_from([0, 1, 5, 140]), st.data())
@settings(max_examples=40)
def test_any_schedule_on_the_cpu(ratio, drafts, data):
    run = Sequences(ratio, 128, 2, 6 * 600, torch.device("cpu"), draft_tokens=drafts)
    for _ in range(6):
        counts = {
            slot: data.draw(st.integers(0, 9) | st.integers(0, 600 if ratio == 128 else 30))
            for slot in (0, 1)
        }
        run.add(counts)
        run.rollback({slot: data.draw(st.integers(0, min(count, drafts))) for slot, count in counts.items()})
    run.verify()


@pytest.mark.parametrize(
    ("format", "width", "dtype"),
    [("flashmla", 512, torch.bfloat16), ("fp8_scaled", 128, torch.float16), ("mxfp4", 128, torch.float32)],
)
def test_formats_and_dtypes(format, width, dtype, device):
    run = Sequences(4, width, 1, 9, device, format=format, dtype=dtype, hadamard=width == 128)
    run.add({0: 9})
    run.verify()


@pytest.mark.parametrize("ratio", [4, 128])
def test_the_kernel_gives_the_same_bits_however_tokens_are_cut(ratio, device):
    run, tokens = (
        Sequences(ratio, 128, 2, ratio + 13, device, draft_tokens=2),
        random_tokens(ratio + 13, ratio, 128),
    )
    for slot, cuts in enumerate([[], [1, ratio - 3 + (ratio == 4), ratio + 1]]):
        for chunk in tokens.tensor_split(cuts):
            run.compressor(chunk.to(device), [slot], run.table[[slot]])
    assert_same(*(run.cache.read(blocks, len(tokens) // ratio) for blocks in run.table))


@pytest.mark.parametrize("ratio", [4, 128])
def test_a_reused_slot_equals_a_cold_run(ratio, device):
    run = Sequences(ratio, 128, 2, ratio + 9, device)
    run.compressor(
        torch.full_like(random_tokens(23, ratio, 128), torch.nan).to(device)[: ratio + 9], [0], run.table[:1]
    )
    run.compressor.free([0])
    assert not any(part.any() for part in (run.compressor.snapshot(0).ring, run.compressor.snapshot(0).sums))
    tokens = random_tokens(ratio, ratio, 128).to(device)
    run.compressor(tokens.repeat(2, 1), [0, 1], run.table)
    assert_same(*(run.cache.read(blocks, 1) for blocks in run.table))


@pytest.mark.parametrize("ratio", [4, 128])
def test_a_snapshot_continues_in_another_slot(ratio, device):
    run = Sequences(ratio, 128, 2, ratio + 40, device, draft_tokens=2)
    run.add({0: 19})
    saved, tokens = run.compressor.snapshot(0).to("cpu"), run.seen[0]
    run.add({0: 9})
    run.compressor.free([0])
    run.compressor.restore(1, saved)
    run.seen, run.table = [tokens[:0], tokens], run.table.flip(0)
    assert saved.length == 19
    run.rollback({1: 2})
    run.add({1: ratio - 17 if ratio == 128 else 6})
    run.verify()
    with pytest.raises(ValueError, match="another ratio, head size, dtype or draft_tokens"):
        Sequences(ratio, 128, 1, 8, device).compressor.restore(0, saved)


@pytest.mark.parametrize(
    ("ratio", "width", "most"), [(4, 512, 41 << 10), (128, 512, 33 << 10), (4, 128, 11 << 10)]
)
def test_the_state_is_small_and_does_not_grow(ratio, width, most):
    run = Sequences(ratio, width, 1, 1000, torch.device("cpu"), draft_tokens=3)
    before = run.compressor.nbytes
    run.add({0: 1000})
    assert run.compressor.nbytes == before < most


def test_padding_is_passed_over(device):
    run, tokens = Sequences(4, 128, 2, 8, device), random_tokens(12, 4, 128)
    table = torch.stack([run.table[0] * 0 - 1, run.table[1], run.table[0]])
    run.compressor(tokens.to(device), int32([-1, 1, -1], device), table)
    run.compressor(tokens.to(device), int32([-1, 1, 0], device), table, int32([5, 4, 0], device))
    run.seen[1] = torch.cat([tokens[4:8], tokens[5:9]])
    run.verify()
    assert not run.cache.read(run.table[0], 2).any()


@pytest.mark.parametrize(
    ("slots", "counts", "blocks", "message"),
    [
        ([2], [4], 9, "not below max_sequences"),
        ([0, 0], [1, 1], 9, "slot 0: it was named twice"),
        ([0], [-1], 9, "count is negative"),
        ([0], [41], 9, "past the rows of kv_score"),
        ([-1, -1], [999, 999], 9, "a slot: its count"),
        ([0], [30], 1, "no page"),
        ([0], [40], 9, "past the end of cos_sin_table"),
    ],
)
def test_a_fault_on_the_device_is_raised_and_loses_nothing(slots, counts, blocks, message, device):
    run = Sequences(4, 128, 2, 36, device)
    run.add({0: 3})
    table, tokens = run.table[: len(slots), :blocks], random_tokens(40, 4, 128).to(device)
    with pytest.raises(ValueError, match=message):  # noqa: PT012
        run.compressor(tokens, int32(slots, device), table, int32(counts, device))
        run.compressor.check()
    run.add({0: 18})
    run.verify()


def test_faulty_sequences_stop_until_all_are_reported_and_the_others_go_on(device, monkeypatch):
    run, tokens = Sequences(4, 128, 3, 8, device, draft_tokens=1), random_tokens(12, 4, 128)
    with monkeypatch.context() as late:  # as when the GPU is behind
        late.setattr(kv.Compressor, "_listen", lambda _: None)
        run.compressor(tokens.to(device), [0, 1, 2], run.table - int32([[99], [99], [0]], device))
        run.compressor(tokens.to(device), [0, 1, 2], run.table)
        run.compressor.rollback([0, 2], [1, 1])
    with pytest.raises(ValueError, match=r"slot 0: .* no page .*; slot 1: .* no page"):
        run.compressor.check()
    run.seen[2] = torch.cat([tokens[8:], tokens[8:11]])
    run.add({0: 4})
    run.verify()


def test_a_call_that_raises_an_earlier_fault_has_done_its_work():
    run = Sequences(4, 128, 2, 8, torch.device("cpu"))
    run.add({0: 3, 1: 3})
    torch.compile(run.compressor.rollback, backend="eager", fullgraph=True)(int32([0]), int32([1]))
    with pytest.raises(ValueError, match="slot 0: it was rolled back"):
        run.compressor.free(slot for slot in [1])
    assert run.compressor.lengths().tolist() == [3, 0]


def test_autocast_changes_nothing():
    run = Sequences(4, 128, 1, 8, torch.device("cpu"), dtype=torch.float16)
    new = random_tokens(8, 4, 128, torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        for chunk in new.split(5):
            run.compressor(chunk, [0], run.table)
        scores = kv.index_scores(torch.ones(1, 1, 128), torch.ones(1, 1), run.cache, run.table, int32([2]))
    run.seen = [new]
    run.verify()
    torch.testing.assert_close(scores[0, :2], run.cache.read(run.table[0], 2).sum(1).relu() / 128**0.5)


def test_a_rollback_past_the_drafts_is_refused(device):
    run = Sequences(4, 128, 1, 16, device, draft_tokens=3)
    run.add({0: 10})
    run.rollback({0: 2})
    with pytest.raises(ValueError, match="more than draft_tokens"):  # noqa: PT012
        run.compressor.rollback([0], [2])
        run.compressor.check()
    run.add({0: 4})
    run.verify()
    run.rollback({0: 12})
    run.add({0: 4})
    run.verify()


def test_torch_compile(device):
    run = Sequences(4, 128, 2, 16, device, draft_tokens=1)

    @torch.compile(fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    def step(tokens, slots, rejected):
        run.compressor(tokens, slots, run.table)
        run.compressor.rollback(slots, rejected)
        return run.compressor.lengths()

    torch.compiler.reset()
    for count in (5, 4):
        tokens = random_tokens(2 * count, 4, 128)
        lengths = step(tokens.to(device), int32([0, 1], device), int32([1, 0], device))
        run.seen = [torch.cat([run.seen[0], tokens[: count - 1]]), torch.cat([run.seen[1], tokens[count:]])]
    assert lengths.tolist() == [7, 9]
    run.verify()


def test_parameters_that_require_grad_and_inference_mode():
    weights, cache = (
        [torch.nn.Parameter(x) for x in layer_weights(4, 128, 8)],
        kv.PagedCache.zeros(1, "bf16", 128, 2),
    )
    tokens = random_tokens(8, 4, 128).requires_grad_()
    with torch.inference_mode():
        compressor = kv.Compressor(cache, *weights, max_sequences=1)
        compressor(tokens[:3], [0], int32([[0]]))
    compressor(tokens[3:], [0], int32([[0]]))
    assert_entries(cache, int32([0]), spec.entries(tokens, weights).detach())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, x, table: c(x.float(), [0, 1], table), "kv_score must be torch.bfloat16"),
        (lambda c, x, table: c(x[:3], [0, 1], table), "equal shares"),
        (lambda c, x, table: c(x, [0, 1], table, [1, 2]), "counts add up to 3"),
        (lambda c, x, table: c(x, [0, 1], table, [5, -1]), "must not be negative"),
        (lambda c, x, table: c(x, [1, 1], table), "slots must differ"),
        (lambda c, x, table: c(x, [0, 2], table), "slot 2 does not exist"),
        (lambda c, x, table: c(x, [0], table), r"block_table must have shape \(1, any\)"),
        (lambda c, x, table: c(x, torch.tensor([0, 1]), table), "slots must be torch.int32"),
        (lambda c, x, table: kv.Compressor(c.cache, *layer_weights(8, 128, 4), max_sequences=1), "4 or 128"),
        (
            lambda c, x, table: kv.Compressor(x, *layer_weights(4, 128, 4), max_sequences=1),
            "must be a PagedCache",
        ),
        (lambda c, x, table: kv.PagedCache(x, "fp4", 128, 1), "format must be one of"),
        (lambda c, x, table: kv.PagedCache(x, "fp8", 128, 64), "pages of 8192 contiguous bytes"),
        (lambda c, x, table: kv.PagedCache(x, "fp8", 128, 4), "pass a view without the padding"),
        (lambda c, x, table: c.free(0), "slots must be a list of integers"),
        (lambda c, x, table: c.cache.read(table[0], 99), "entry 4 has no page"),
    ],
)
def test_bad_arguments(call, message):
    run = Sequences(4, 128, 2, 8, torch.device("cpu"))
    with pytest.raises((TypeError, ValueError), match=message):
        call(run.compressor, random_tokens(4, 4, 128), run.table)
