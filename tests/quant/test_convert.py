import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

from bitpress.cli import app
from bitpress.quant import quantize, read_checkpoint
from bitpress.quant.convert import output
from tests.helpers import assert_same, run_python
from tests.quant.saving import EXAMPLES, example, save

FORMATS = ["nvfp4", "mxfp4", "fp8", "int8", "int4"]
SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "eos_token_id": 1,
    "bos_token_id": 1,
}
MODELS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, intermediate_size=96, tie_word_embeddings=True),
    "mixtral": lambda: transformers.MixtralConfig(
        **SIZES, intermediate_size=64, num_key_value_heads=2, num_local_experts=2
    ),
    "gpt2": lambda: transformers.GPT2Config(**SIZES),
    "mamba": lambda: transformers.Mamba2Config(**SIZES, num_heads=2, n_groups=1, chunk_size=16),
}


def convert(source, target, to, *options, fails=False):
    result = CliRunner().invoke(app, ["convert", str(source), str(target), "--to", to, *options])
    assert result.exit_code == fails, result.output
    assert not fails or isinstance(result.exception, SystemExit)
    return result.output


@pytest.mark.parametrize(
    ("kind", "to"),
    [
        *(("llama", to) for to in FORMATS),
        ("mixtral", "nvfp4"),
        ("mixtral", "int4"),
        ("gpt2", "int8"),
        ("mamba", "mxfp4"),
    ],
)
def test_transformers_loads_the_result_and_computes_with_the_same_weights(kind, to, tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")
    monkeypatch.setattr(output, "SHARD_BYTES", 20_000)
    auto, tokens = transformers.AutoModelForCausalLM, torch.arange(12)[None]
    original = auto.from_config(MODELS[kind]()).bfloat16().eval()
    original.save_pretrained(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "small", to)
    convert(tmp_path / "small", tmp_path / "dense", "bf16")
    (small, problems), dense = (
        auto.from_pretrained(tmp_path / "small", output_loading_info=True),
        auto.from_pretrained(tmp_path / "dense"),
    )
    assert not any(problems.values())
    assert not hasattr(dense.config, "quantization_config")
    got, exact = small(tokens).logits, original(tokens).logits
    assert_same(got, dense(tokens).logits)
    assert 0 < (got - exact).norm() < 0.3 * exact.norm()


@pytest.mark.parametrize("to", FORMATS)
def test_the_result_and_its_reported_error(to, tmp_path):
    w, odd = torch.randn(40, 256).bfloat16(), torch.randn(8, 30).bfloat16()
    others = {
        "embed_tokens.weight": w,
        "mlp.gate.weight": w,
        "lm_head.weight": w,
        "mlp.bias": torch.randn(3),
        "ids": torch.arange(3),
    }
    source = save(tmp_path / "source", {"up.weight": w, "odd.weight": odd} | others)
    (source / "tokenizer.json").write_text("{}")
    report, checkpoint = convert(source, tmp_path / "out", to, "--tensors"), read_checkpoint(tmp_path / "out")
    expected = quantize(w, to).dequantize()
    assert_same(checkpoint["up.weight"].dequantize(), expected)
    assert checkpoint.is_quantized("odd.weight") == (to == "fp8") == ("stay dense" not in report)
    for name, x in others.items():
        assert_same(checkpoint[name], x)
    error = (expected.double() - w).norm() / w.double().norm()
    reported = float(re.search(r"up\.weight: ([\d.]+)% RMS", report)[1])
    assert reported == pytest.approx(100 * error.item(), rel=0.01)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ]


@pytest.mark.parametrize("dialect", EXAMPLES)
def test_every_dialect_expands(dialect, tmp_path):
    tensors, settings, expected = example(dialect)
    source = save(
        tmp_path / "source", tensors | {"norm.weight": torch.ones(4).bfloat16()}, settings, dtype="bfloat16"
    )
    convert(source, tmp_path / "out", "fp16")
    convert(source, tmp_path / "one.safetensors", "fp16")
    for path in (tmp_path / "out/model.safetensors", tmp_path / "one.safetensors"):
        result = load_file(path)
        assert {name: x.dtype for name, x in result.items()} == dict.fromkeys(
            ["a.weight", "norm.weight"], torch.float16
        )
        assert_same(result["a.weight"], expected.half())
    assert not settings or json.loads((tmp_path / "out/config.json").read_text()) == {"dtype": "float16"}


def test_stacked_experts_expand(tmp_path):
    tensors = {
        "e_blocks": torch.randint(0, 256, (3, 8, 2, 16)).byte(),
        "e_scales": torch.randint(120, 130, (3, 8, 2)).byte(),
    }
    source = save(tmp_path / "source", tensors, {"quant_method": "mxfp4"})
    assert "0% RMS" in convert(source, tmp_path / "out.safetensors", "bf16")
    assert_same(load_file(tmp_path / "out.safetensors")["e"], read_checkpoint(source)["e"].dequantize())


def test_failures_leave_nothing_behind_and_lose_nothing(tmp_path):
    source = save(
        tmp_path / "source",
        {"up.weight": torch.full((4, 32), 1e6), "z.weight": torch.full((4, 32), torch.nan)},
    )
    before, out = (source / "model.safetensors").read_bytes(), tmp_path / "out"
    assert "'up.weight' cannot be converted: it has values too large" in convert(
        source, out, "fp16", fails=True
    )
    assert "'z.weight' cannot be converted: it holds values that are NaN" in convert(
        source, out, "int4", fails=True
    )
    assert "must be a folder" in convert(source, tmp_path / "a.safetensors", "int4", fails=True)
    for target in (source, source / "model.safetensors"):
        assert "where the source lies" in convert(source, target, "bf16", "--force", fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    convert(source, out, "bf16")
    assert "already exists" in convert(source, out, "bf16", fails=True)
    convert(source, out, "bf16", "--force")
    (out / "hf_quant_config.json").write_text("{}")
    assert "would be left beside" in convert(source, out, "bf16", "--force", fails=True)
    assert (source / "model.safetensors").read_bytes() == before


def test_memory_follows_the_largest_tensor(tmp_path):
    save(tmp_path / "small", {"up.weight": torch.ones(8, 32).bfloat16()})
    save(tmp_path / "large", {f"{k}.up.weight": torch.ones(1024, 2048).bfloat16() for k in range(60)})
    code = """
        import re, sys, torch, bitpress as bp
        from pathlib import Path
        from bitpress.cli.conversion import run

        def growth(call):
            def kilobytes(name):
                return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
            Path("/proc/self/clear_refs").write_text("5")
            before = kilobytes("VmRSS")
            call()
            return (kilobytes("VmHWM") - before) * 1024

        for name in ("small", "large"):
            path = f"{sys.argv[1]}/{name}"
            used = growth(lambda: run(path, Path(f"{path}4"), "int4", None, False, False))
        assert used < 80e6, used

        q = bp.quant.quantize(torch.randn(4096, 8192).half(), "int4")
        packed = bp.quant.pack_lz4(q, block_bytes=1 << 24)._asdict()
        for call in (q.dequantize, lambda: bp.quant.dequantize_lz4(**packed)):
            size = call().nbytes
            assert 0.9 * size < growth(call) < 1.1 * size
    """
    assert "60 of 60 tensors" in run_python(code, tmp_path)


def test_a_model_whose_experts_transformers_would_discard_is_refused(tmp_path):
    config = transformers.Llama4TextConfig(
        **SIZES, intermediate_size=64, num_local_experts=2, num_key_value_heads=2
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "source")
    assert "would discard" in convert(tmp_path / "source", tmp_path / "out", "int8", fails=True)


def test_only_declared_scales_are_dropped(tmp_path):
    learned = dict.fromkeys(["attn.k_scale", "attn.to_q.output_scale"], torch.ones(4))
    convert(
        save(tmp_path / "source", learned | {"attn.to_q.weight": torch.ones(4, 32)}),
        tmp_path / "small",
        "int4",
    )
    convert(tmp_path / "small", tmp_path / "dense", "bf16")
    assert set(read_checkpoint(tmp_path / "dense")) == {*learned, "attn.to_q.weight"}

    tensors, settings, _ = example("modelopt")
    tensors["a.weight_scale"][0, 0] = torch.nan
    save(
        tmp_path / "cached",
        tensors | {"attn.k_scale": torch.ones(())},
        settings | {"kv_cache_quant_algo": "FP8"},
    )
    report = convert(tmp_path / "cached", tmp_path / "plain", "bf16")
    assert "1 tensors that serve a quantized KV cache" in report
    assert "16 values of the source are NaN" in report
    assert list(read_checkpoint(tmp_path / "plain")) == ["a.weight"]


def test_subfolders_and_small_side_weights_go_along(tmp_path):
    source, kept = save(tmp_path / "source", {"w": torch.ones(4)}), ["1_Pooling/config.json", "head.pt"]
    for name in [*kept, "original/weights.pth", ".git/config"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(bytes(2 << 20 if "original" in name else 9))
    assert CliRunner().invoke(app, ["pack", str(source), str(tmp_path / "a.bp")]).exit_code == 0
    for start, out in [
        (tmp_path / "a.bp", tmp_path / "out"),
        (source, source / "out"),
        (source, source / "out"),
    ]:
        assert "again: original/weights.pth" in convert(start, out, "bf16", "--force")
        files = [str(path.relative_to(out)) for path in sorted(out.rglob("*")) if path.is_file()]
        assert files == [*kept, "model.safetensors"]
