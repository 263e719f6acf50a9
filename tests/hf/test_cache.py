import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import bitpress as bp
from bitpress.hf import CompressedCache, cache_layers, history
from bitpress.transfer import HostFullError, HostStore
from tests.helpers import assert_same
from tests.transfer.ranks import run_ranks

SMALL = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "num_hidden_layers": 2, "initializer_range": 0.2, "pad_token_id": 0}
CONFIGS = {
    "full": transformers.LlamaConfig(**SMALL, eos_token_id=None),
    "mixed": transformers.Gemma2Config(**SMALL, eos_token_id=None, head_dim=16, sliding_window=24),
}
MODES = {
    "greedy": {},
    "sampled": {"do_sample": True},
    "beam": {"num_beams": 3, "num_return_sequences": 2},
    "assisted": {"assistant_model": None},
    "lookup": {"prompt_lookup_num_tokens": 9},
}


def shorten(patch):
    patch.setattr(history, "KEPT", 2)
    for module in (history, cache_layers):
        patch.setattr(module, "GRAIN", 8)
        patch.setattr(module, "LONGEST", 16)


@pytest.fixture
def short_segments(monkeypatch):
    shorten(monkeypatch)


def build(kind, device="cpu"):
    return (
        transformers.AutoModelForCausalLM.from_config(CONFIGS[kind], dtype=torch.bfloat16).to(device).eval()
    )


def states(rows, tokens, device="cpu", channels=16):
    """Keys and values, laid out as a model's projections leave them."""
    return [torch.randn(rows, tokens, 2, n, device=device).bfloat16().transpose(1, 2) for n in (channels, 8)]


def filled(cache, tokens=50, device="cpu", channels=8):
    for number in range(2):
        cache.update(*states(2, tokens, device, channels), number)
    return cache


def assert_same_cache(got, expected):
    for ours, theirs in zip(got.layers, expected.layers, strict=True):
        assert (ours.get_seq_length(), ours.get_mask_sizes(3)) == (
            theirs.get_seq_length(),
            theirs.get_mask_sizes(3),
        )
        assert_same(ours.keys, theirs.keys)
        assert_same(ours.values, theirs.values)


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("kind", "offload"), [("full", None), ("mixed", None), ("mixed", "8MiB")])
def test_generate_gives_the_tokens_and_logits_of_a_dynamic_cache(mode, kind, offload, place):
    model, options = build(kind, place), dict(MODES[mode])
    if mode == "assisted":
        options["assistant_model"] = build("full", place)
    prompt = torch.randint(1, 9, (1 if mode in ("assisted", "lookup") else 2, 37), device=place)
    prompt[1:, :11] = 0
    options |= {"attention_mask": (prompt != 0).long(), "max_new_tokens": 30, "min_new_tokens": 30}
    results = []
    for cache in (
        CompressedCache(model.config, offload=offload),
        transformers.DynamicCache(config=model.config),
    ):
        torch.manual_seed(1)
        results.append(
            model.generate(
                prompt, past_key_values=cache, output_logits=True, return_dict_in_generate=True, **options
            )
        )
    got, expected = results
    assert_same(got.sequences, expected.sequences)
    assert_same(torch.stack(got.logits), torch.stack(expected.logits))
    assert all(layer.histories[0]._sealed for layer in got.past_key_values.layers)


STEPS = st.one_of(
    st.tuples(st.just("update"), st.integers(1, 45)),
    st.tuples(st.just("draft"), st.integers(1, 45), st.integers(0, 45)),
    st.tuples(
        st.sampled_from(["reorder_cache", "batch_select_indices"]),
        st.lists(st.integers(0, 9), min_size=1, max_size=3),
    ),
    st.tuples(st.sampled_from(["repeat", "copy"])),
)


@given(
    st.lists(STEPS, max_size=8),
    st.sampled_from([{}, {"offload": "8MiB"}, {"level": "dense"}]),
    st.sampled_from([8, 16]),
)
@settings(max_examples=60)
def test_any_steps_leave_what_a_dynamic_cache_has(steps, options, channels):
    with pytest.MonkeyPatch.context() as patch:
        shorten(patch)
        ours, theirs = (
            CompressedCache(CONFIGS["mixed"], **options),
            transformers.DynamicCache(config=CONFIGS["mixed"]),
        )
        rows = 2
        for name, *numbers in [("update", 20), *steps]:
            if name in ("update", "draft"):
                for number, layer in enumerate(ours.layers):
                    layer.record_past = theirs.layers[number].record_past = name == "draft"
                    new = states(rows, numbers[0], channels=channels)
                    for pair in zip(ours.update(*new, number), theirs.update(*new, number), strict=True):
                        assert_same(*pair)
            if name == "copy":
                ours, old = copy.deepcopy(ours), ours
                old.update(*states(rows, 30, channels=channels), 1)
            for cache in (ours, theirs):
                if name == "draft":
                    cache.crop(-min(numbers))
                elif name == "repeat":
                    cache.batch_repeat_interleave(2)
                elif name in ("reorder_cache", "batch_select_indices"):
                    getattr(cache, name)(torch.tensor(numbers[0]) % rows)
            rows = len(theirs.layers[0].keys)
            assert_same_cache(ours, theirs)


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize(("channels", "parts"), [(16, 2), (16, 1), (7, 2)])
@torch.inference_mode()
def test_the_kernel_decodes_all_segments(triton_device, channels, parts):
    keys = states(2, 170, triton_device, channels)[0]
    both = [keys, -keys.contiguous()][:parts]
    held = history.History(both, "fast", HostStore("1MiB") if channels == 7 else None, 16)
    for start, stop in [(0, 18), (18, 19), (17, 170)]:
        held.keep_first(start)
        for got, x in zip(held.extend(*(x[:, :, start:stop] for x in both)), both, strict=True):
            assert_same(got, x[:, :, :stop])
        if not start:
            history.seal([held], "fast")
    assert_same(held.whole()[-1], both[-1])


def test_each_token_is_encoded_once_and_the_cache_is_small(monkeypatch, place):
    encoded = []
    monkeypatch.setattr(
        history, "compress_batch", lambda xs, level: (encoded.extend(xs), bp.compress_batch(xs, level))[1]
    )
    cache = CompressedCache(CONFIGS["full"])
    cache.update(*states(1, 9000, place), 0)
    assert cache.nbytes < 0.72 * 9000 * 96
    cache.batch_repeat_interleave(2)
    for _ in range(200):
        cache.update(*states(2, 5, place), 0)
        cache.crop(-3)
        cache.reorder_cache(torch.tensor([1, 0]))
    assert sum(map(len, encoded)) == 2 * (8960 + 2 * 256)


def test_the_layers_of_a_step_are_encoded_together(monkeypatch, place):
    calls, cache = [], filled(CompressedCache(CONFIGS["full"]), 255, place)
    monkeypatch.setattr(
        history, "compress_batch", lambda xs, level: (calls.append(len(xs)), bp.compress_batch(xs, level))[1]
    )
    for _ in range(40):
        filled(cache, 1, place)
    assert calls == [8]  # two layers, two sequences, keys and values


def wrong_steps(make):
    """With a slow link, a GPU that is at times busy, and a host that waits for neither."""
    config = transformers.LlamaConfig(num_hidden_layers=6)
    ours, theirs, wrong = make(config=config), transformers.DynamicCache(config=config), []
    for step, tokens in enumerate([8400, *[1] * 12, 60, *[1] * 12, 300, 1, 1]):
        for number in range(6):
            new = torch.randn(2, 1, 8, tokens, 128, device="cuda").bfloat16()
            torch.cuda._sleep(1 << 22 if (step + number) % 5 == 0 else 1)
            for got, expected in zip(ours.update(*new, number), theirs.update(*new, number), strict=True):
                wrong.append((got != expected).any())
    return int(torch.stack(wrong).sum())


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [None, "1GiB"])
def test_the_host_may_run_far_ahead(offload):
    assert wrong_steps(partial(CompressedCache, offload=offload)) == 0


def test_a_window_frees_what_has_left_it():
    cache = CompressedCache(transformers.MistralConfig(**SMALL, sliding_window=1000))
    for _ in range(8):
        cache.update(*states(1, 700), 0)
    assert cache.nbytes < 1000 * 96
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-300)
    cache.reset()
    assert (cache.nbytes, cache.get_seq_length()) == (0, 0)


@pytest.mark.usefixtures("short_segments")
@pytest.mark.parametrize("channels", [8, 16])
def test_saving_and_loading(tmp_path, place, channels):
    cache, path = filled(CompressedCache(CONFIGS["mixed"]), 50, place, channels), tmp_path / "prompt.bp"
    cache.save(path)
    assert_same_cache(CompressedCache.load(path, CONFIGS["mixed"], place, offload="1MiB"), cache)
    with pytest.raises(ValueError, match="of another model"):
        CompressedCache.load(path, CONFIGS["full"])
    CompressedCache(CONFIGS["full"]).save(path)
    assert CompressedCache.load(path, CONFIGS["full"]).get_seq_length() == 0
    bp.save_file({"x": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="no saved CompressedCache"):
        CompressedCache.load(path, CONFIGS["full"])


def sending(rank, device):
    cache = filled(CompressedCache(CONFIGS["mixed"]), 600, device)
    if rank == 0:
        cache.send(1)
        cache.send(1)
    else:
        with pytest.raises(ValueError, match="of another model"):
            CompressedCache.recv(0, CONFIGS["full"])
        assert_same_cache(CompressedCache.recv(0, CONFIGS["mixed"], device), cache)
    torch.distributed.barrier()


@pytest.mark.parametrize("way", ["gloo-cpu", pytest.param("nccl-cuda", marks=pytest.mark.gpu)])
def test_sending(way, tmp_path):
    run_ranks(sending, way, tmp_path)


def test_bad_use():
    cache = filled(CompressedCache(CONFIGS["full"]))
    with pytest.raises(ValueError, match="cannot continue"):
        cache.update(*states(3, 1), 0)
    with pytest.raises(ValueError, match="negative"):
        cache.crop(5)
    with pytest.raises(AttributeError, match="cannot be assigned"):
        cache.layers[0].keys = torch.ones(1)
    with pytest.raises(TypeError, match="config"):
        CompressedCache(None)
    with pytest.raises(TypeError, match="offload must be"):
        CompressedCache(CONFIGS["full"], offload=True)


def test_a_step_that_finds_the_store_full_can_be_repeated(place):
    store, new = HostStore(150_000), [states(2, tokens, place) for tokens in (600, 1)]
    other, ours = store.offload(torch.randn(16_000)), CompressedCache(CONFIGS["full"], offload=store)
    theirs = transformers.DynamicCache(config=CONFIGS["full"])
    for step, both in enumerate(new):
        if step:
            with pytest.raises(HostFullError):
                ours.update(*both, 0)
            other.free()
        for number in range(2):
            ours.update(*both, number)
            theirs.update(*both, number)
    assert_same_cache(ours, theirs)


def test_copies_hold_no_addresses_and_no_live_tail():
    cache = filled(filled(CompressedCache(CONFIGS["mixed"]), 600), 1)
    assert cache.layers[1].histories[0].__reduce_ex__(4)[2]["_decoder"] is None
    assert not cache.layers[0].keys.zero_().any()
    assert cache.layers[0].keys.any()


def test_the_example_decodes_the_text_of_a_single_process():
    example = Path(__file__).parents[2] / "examples" / "prefill_and_decode.py"
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    result = subprocess.run([*command, example, "--tokens=6"], capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr
    assert "equals that of a single process" in result.stdout
