"""The two pooling ops."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bitpress import kv
from tests.helpers import FLOATS, assert_same
from tests.kv import spec
from tests.kv.cases import CONFIGURATIONS, Ops, assert_entries, int32, layer_weights, paged, random_tokens

BF16, FP16, FP32 = FLOATS


def drive(ratio, width, steps, device, *, dtype=BF16, edit=None, space=kv, **options):
    """A step is each sequence's new tokens, or one number for a decode step or, negative, a rejection."""
    batch = len(steps[0])
    longest = sum(max(step) if isinstance(step, list) else abs(step) for step in steps)
    weights, (cache, table) = (
        layer_weights(ratio, width, longest),
        paged("fp32", width, batch, longest // ratio, device),
    )
    ops, seen = (
        Ops(weights, cache, table, longest, out=FP32, space=space, **options),
        [random_tokens(0, ratio, width, dtype)] * batch,
    )
    for step in steps:
        if isinstance(step, int) and step < 0:
            seen = [x[:step] for x in seen]
            continue
        new = [
            random_tokens(count, ratio, width, dtype)
            for count in (step if isinstance(step, list) else [step] * batch)
        ]
        if edit:
            edit(new[0])
        run = ops.prefill if isinstance(step, list) else ops.decode
        assert (run(torch.cat(new), [len(x) for x in seen], [len(x) for x in new])[-2:] == 7).all()
        seen = [torch.cat(pair) for pair in zip(seen, new, strict=True)]
    for b, tokens in enumerate(seen):
        for got, expected in zip(ops.state(b, len(tokens)), spec.state_rows(tokens, weights[0]), strict=True):
            assert_same(got, expected.to(got.dtype))
        assert_entries(
            cache, table[b], spec.entries(tokens, weights), 2e-5 if ops.pools[0].dtype == FP32 else 0.05
        )


@pytest.mark.parametrize(("ratio", "width"), CONFIGURATIONS)
def test_chunks_at_any_alignment_then_decode_with_rejected_drafts(ratio, width, device):
    steps = [[3, 0], [ratio + 1, ratio - 2], 3, -2, 1, 8] if width == 128 else [[ratio - 1], 2]
    drive(ratio, width, steps, device)


@given(st.sampled_from(CONFIGURATIONS), st.sampled_from([1, 6, 16, 128]), st.data())
@settings(max_examples=25)
def test_any_schedule_on_the_cpu(configuration, page, data):
    chunk = st.lists(st.integers(0, 600 if configuration[0] == 128 else 40), min_size=2, max_size=2)
    drafts = st.integers(1, 9).flatmap(lambda n: st.tuples(st.just(n + 1), st.integers(-n, -1)))
    steps = data.draw(st.lists(chunk.map(lambda x: (x,)) | drafts, max_size=4))
    drive(
        *configuration, [[1, 2], *(step for some in steps for step in some)], torch.device("cpu"), page=page
    )


@pytest.mark.parametrize(
    "dtypes", [(BF16, BF16, BF16), (FP16, FP32, FP16), (FP32, BF16, FP32), (FP32, FP16, BF16)], ids=str
)
def test_prefill_pools_new_tokens_unrounded_and_decode_as_stored(dtypes, device):
    (given_as, state, out), weights = dtypes, layer_weights(4, 128, 12)
    ops, tokens = (
        Ops(weights, *paged("fp8", 128, 1, 3, device), 12, state=state, out=out),
        random_tokens(12, 4, 128, given_as),
    )
    exact = spec.state_rows(tokens, weights[0])
    stored = [x.to(state).float() for x in exact]
    got = [
        ops.prefill(tokens[:6], [0], [6]),
        ops.prefill(tokens[6:8], [6], [2]),
        ops.decode(tokens[8:], [8], [4]),
    ]
    for entry, read_back in enumerate([0, 6, 12]):
        rows = (torch.cat([a[:read_back], b[read_back:]]) for a, b in zip(stored, exact, strict=True))
        expected = spec.pool(*rows, 4)[entry]
        torch.testing.assert_close(
            got[entry][0].double(), expected, rtol=torch.finfo(out).eps / 2 + 1e-5, atol=2e-6
        )


@pytest.mark.parametrize(("ratio", "page"), [(4, 6), (4, 1), (128, 50)])
def test_windows_that_cross_pages(ratio, page, device):
    drive(ratio, 128, [[ratio + 3 if ratio == 4 else 125], 1, 4], device, page=page)


def test_pools_of_nan_and_a_prompt_of_one_window(device):
    drive(4, 128, [[4]], device)


@pytest.mark.parametrize("ratio", [4, 128])
def test_first_gates_of_minus_infinity(ratio, device):
    def edit(tokens):
        tokens[: ratio - 1, tokens.shape[1] // 2 :] = -torch.inf

    drive(ratio, 128, [[ratio]], device, edit=edit)


def arguments(device, lengths, *, ratio=4, tokens=8, page=4):
    """For prefill from position 0 of sequences that all take the first rows, with one page each."""
    state, batch = 256 if ratio == 4 else 128, len(lengths)
    pools = torch.zeros(2, batch, page, state, device=device)
    tables = torch.arange(batch, dtype=torch.int32, device=device).repeat(2, 1)[..., None]
    zeros = int32([0] * batch, device)
    return {
        "kv_score": random_tokens(tokens, ratio, 128).to(device),
        "ape": torch.randn(ratio, state, device=device),
        **dict(
            zip(
                ["paged_kv", "paged_score", "block_table_kv", "block_table_score"],
                [*pools, *tables],
                strict=True,
            )
        ),
        "output": torch.zeros(batch * (tokens // ratio), 128, device=device),
        "kv_lens": int32(lengths, device),
        "start_pos": zeros,
        "cu_seq_lens": zeros.clone(),
        "cu_kv_comp": int32([b * (tokens // ratio) for b in range(batch)], device),
        **{
            "batch_size": batch,
            "page_size": page,
            "head_dim": 128,
            "compress_ratio": ratio,
            "max_outputs": 0,
        },
    }


def expected_rows(call):
    return spec.pool(
        *spec.state_rows(call["kv_score"].cpu(), call["ape"].cpu()), call["compress_ratio"]
    ).float()


def test_max_outputs_too_small_and_sequences_that_share_rows(device):
    call = arguments(device, [48, 48, 48], tokens=48, page=48)
    kv.compressor_prefill_reduction(**call)
    torch.testing.assert_close(call["output"].cpu(), expected_rows(call).repeat(3, 1))


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("ratio", [4, 128])
def test_padding_touches_nothing(ratio, decode, device):
    call = arguments(device, [0, -3, ratio, ratio, ratio, ratio], ratio=ratio, tokens=ratio, page=ratio)
    call["block_table_kv"][2], call["block_table_score"][3] = -1, 6
    call["cu_seq_lens"][4], call["cu_seq_lens"][5] = 1, -1
    if decode:
        del call["start_pos"], call["max_outputs"]
        kv.compressor_paged_kv_compress(**call, next_n=ratio)
    else:
        kv.compressor_prefill_reduction(**call)
    assert not any(call[name].any() for name in ("paged_kv", "paged_score", "output"))


@pytest.mark.parametrize("next_n", [None, 0, -1, 1.0])
def test_decoding_needs_a_number_of_tokens(next_n, device):
    call = arguments(device, [8])
    del call["start_pos"], call["max_outputs"]
    with pytest.raises((TypeError, ValueError), match=r"integer|next_n must be positive"):
        kv.compressor_paged_kv_compress(**call, next_n=next_n)


def test_a_short_table_or_output_is_not_overrun(device):
    call = arguments(device, [8, 8])
    whole = call["output"]
    kv.compressor_prefill_reduction(**call | {"output": whole[:2]})
    torch.testing.assert_close(whole[0].cpu(), expected_rows(call)[0])
    assert not whole[1:].any()


def test_strided_tensors_and_one_pool_of_values_beside_gates(device):
    call = arguments(device, [8], page=8)
    both, wide = torch.zeros(1, 8, 512, device=device), torch.zeros(2, 256, device=device)
    expected, before = expected_rows(call), call["kv_score"].clone()
    call |= {"paged_kv": both[..., :256], "paged_score": both[..., 256:], "output": wide[:, 128:]}
    call["ape"] = call["ape"].T.contiguous().T
    for kv_score in (
        before.repeat(1, 2)[:, 512:],
        before.T.contiguous().T,
        torch.cat([before[:, :1], before], 1)[:, 1:],
    ):
        wide.zero_()
        kv.compressor_prefill_reduction(**call | {"kv_score": kv_score})
        torch.testing.assert_close(wide.cpu(), torch.cat([torch.zeros(2, 128), expected], 1))
        assert_same(kv_score, before)
    assert_same(both[0].cpu(), torch.cat(spec.state_rows(before.cpu(), call["ape"].cpu()), 1))


def test_the_registered_ops(device):
    drive(4, 128, [[5], 3], device, space=torch.ops.bitpress)


def test_torch_compile(device):
    class Compiled:
        def __getattr__(self, name):
            backend = "inductor" if device.type == "cuda" else "aot_eager"
            return torch.compile(getattr(kv, name), fullgraph=True, backend=backend)

    torch.compiler.reset()
    drive(4, 128, [[5], [3], 4], device, space=Compiled())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_dim": 256}, "head size must be 128 or 512"),
        ({"compress_ratio": 8}, "ratio must be 4 or 128"),
        ({"page_size": 8}, r"paged_kv must have shape \(any, 8, 256\)"),
        ({"batch_size": 2}, r"block_table_kv must have shape \(2 or more"),
        ({"kv_lens": torch.tensor([8])}, "kv_lens must be torch.int32"),
        ({"kv_score": torch.zeros(8, 512).double()}, "kv_score must be torch.bfloat16"),
        ({"paged_score": torch.zeros(1, 4, 256).half()}, "paged_score must be torch.float32"),
        ({"output": torch.zeros(128, 2).T}, "output must have contiguous rows"),
        ({"output": torch.zeros(1, 128).expand(2, 128)}, "output must have contiguous rows"),
        ({"output": torch.zeros(257)[1:].view(2, 128)}, "output must start at a multiple of 16"),
        ({"start_pos": [0]}, "start_pos must be a torch.Tensor"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kv.compressor_prefill_reduction(**arguments("cpu", [8]) | change)
