import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

import bitpress as bp
from bitpress.cli import DEMO_MODEL, app
from bitpress.nn import SmallWeight
from tests.helpers import assert_same
from tests.hf.models import CONFIGS, make
from tests.matmul.cases import assert_product
from tests.quant import saving, spec

IDS = torch.tensor([[5, 9, 77, 3, 8], [1, 2, 3, 4, 150]])


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def assert_weights(model, dense):
    assert (type(model), model.training) == (type(dense), False)
    expected = dict(dense.named_parameters()) | dict(dense.named_buffers())
    got = dict(model.named_parameters()) | dict(model.named_buffers())
    assert list(got) == list(expected)
    for name, x in got.items():
        assert_same(x.clone(), expected[name])


def assert_logits(model, dense, tolerance=0.03):
    got, expected = (one(IDS.to(one.device)).logits.float().cpu() for one in (model, dense))
    assert (got - expected).norm() <= tolerance * expected.norm()


def small_names(model):
    return {name for name, weight in model.named_parameters() if isinstance(weight, SmallWeight)}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_plain_checkpoint(kind, place, tmp_path):
    make(kind).save_pretrained(tmp_path, max_shard_size="60KB")
    dense, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(place), IDS.to(place)
    model = bp.hf.load_model(tmp_path, device=place)
    assert_weights(model, dense)
    assert {name for name, weight in dense.named_parameters() if weight.numel() > 2000} <= small_names(model)
    assert_logits(model, dense)
    assert model.generate(ids, max_new_tokens=3, min_new_tokens=3).shape == (2, 8)
    same = bp.hf.load_model(tmp_path, device=place, bit_identical=True)
    assert_same(same(ids).logits, dense(ids).logits)
    assert_same(same(ids, logits_to_keep=1).logits, dense(ids, logits_to_keep=1).logits)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("format", ["lossless", "nvfp4"])
def test_loading_equals_compressing_and_what_it_saves_loads(kind, format, tmp_path):
    make(kind).save_pretrained(tmp_path / "plain")
    expected = bp.nn.compress_model(
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), format
    )
    expected.save_pretrained(tmp_path / "small")
    for model in [bp.hf.load_model(tmp_path / "plain", format), bp.hf.load_model(tmp_path / "small")]:
        assert_weights(model, expected)
        assert_logits(model, expected, 0)
        assert [p.nbytes for p in model.parameters()] == [p.nbytes for p in expected.parameters()]
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "small")


def test_a_packed_model_with_its_settings_and_options(tmp_path):
    dense = make("llama", torch.float32)
    dense.generation_config.max_new_tokens = 7
    dense.save_pretrained(tmp_path / "plain")
    assert CliRunner().invoke(app, ["pack", str(tmp_path / "plain"), str(tmp_path / "m.bp")]).exit_code == 0
    assert_weights(bp.hf.load_model(tmp_path / "m.bp"), dense)
    model = bp.hf.load_model(
        tmp_path / "m.bp", dtype=torch.float16, attn_implementation="eager", rms_norm_eps=0.5
    )
    assert_weights(
        model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.float16)
    )
    assert model.generation_config.max_new_tokens == 7
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)


@pytest.mark.parametrize(("change", "tied"), [(0, True), (1, False)])
def test_a_head_that_is_stored_beside_its_embedding(change, tied, tmp_path):
    dense = make("llama")
    dense.save_pretrained(tmp_path)
    head = dense.lm_head.weight + change
    saving.save(tmp_path, dense.state_dict() | {"lm_head.weight": head})
    model = bp.hf.load_model(tmp_path)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_same(model.lm_head.weight.clone(), head)


def with_quantized_layers(kind, dialect, folder, endings, change=lambda parts, values: values):
    """Saves a model twice: with layers in a dialect, and with their values."""
    make(kind).save_pretrained(folder)
    config, plain = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    small = dict(plain)
    for layer in [name.removesuffix(".weight") for name in plain if name.endswith(endings)]:
        parts, settings, values = saving.example(dialect)
        plain[f"{layer}.weight"] = change(parts, values).bfloat16()
        del small[f"{layer}.weight"]
        small |= {layer + name[1:]: x for name, x in parts.items()}
    saving.save(folder / "small", small, settings, **config)
    if settings is None:
        (folder / "small/config.json").write_text(json.dumps(config))
    return transformers.AutoModelForCausalLM.from_pretrained(saving.save(folder, plain))


@pytest.mark.parametrize("dialect", saving.EXAMPLES)
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_each_dialect_stays_as_small_as_it_is_stored(dialect, kind, place, tmp_path):
    endings = ("gate_proj.weight", "up_proj.weight", "w1.weight", "w3.weight")
    dense = with_quantized_layers(kind, dialect, tmp_path, endings).to(place)
    model = bp.hf.load_model(tmp_path / "small", device=place)
    assert_weights(model, dense)
    assert model(IDS.to(place)).logits.isfinite().all()
    name, weight = next((name, p) for name, p in model.named_parameters() if "up_proj" in name)
    # With such large weights, rounding may choose other experts, so the layer is compared alone.
    small, plain = (w[0] if w.dim() == 3 else w for w in (weight, dense.get_parameter(name)))
    x = torch.randn(3, 64, device=place).bfloat16()
    assert_product(torch.nn.functional.linear(x, small), x, plain)
    assert weight.nbytes < weight.numel() * (1.1 if dialect == "deepseek" else 0.65)


def test_columns_in_activation_order_are_sorted(place, tmp_path):
    def scatter(parts, _):
        groups = parts["a.g_idx"] = torch.randperm(64).int() // 32
        codes, zeros = torch.randint(0, 16, (128, 64)), torch.randint(1, 16, (128, 2))
        parts |= saving.named(qweight=saving.words(codes).T, qzeros=saving.words(zeros.T - 1))
        return (codes - zeros[:, groups]) * parts["a.scales"].T.float()[:, groups]

    dense = with_quantized_layers("llama", "gptq", tmp_path, "up_proj.weight", scatter).to(place)
    model = bp.hf.load_model(tmp_path / "small", device=place)
    model.load_state_dict(model.state_dict())
    assert "model.layers.0.mlp.up_proj.weight.order_0_0" in model.state_dict()
    assert_weights(model, dense)
    assert_logits(model, dense)


def test_the_experts_of_gpt_oss(place, tmp_path, monkeypatch):
    dense = make("gpt_oss")
    dense.save_pretrained(tmp_path)
    state, config = dense.state_dict(), json.loads((tmp_path / "config.json").read_text())
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = state[name].shape
        codes = torch.randint(0, 16, (experts, outputs, inputs // 32, 32))
        scales = torch.randint(119, 122, codes.shape[:-1], dtype=torch.uint8)
        state.pop(name).copy_((spec.E2M1[codes] * 2.0 ** (scales[..., None].float() - 127)).flatten(-2).mT)
        state |= {f"{name}_blocks": spec.paired(codes), f"{name}_scales": scales}
    model = bp.hf.load_model(saving.save(tmp_path, state, {"quant_method": "mxfp4"}, **config), device=place)
    assert_weights(model, dense)
    assert model.model.layers[0].mlp.experts.down_proj.nbytes == 4 * 128 * 64 * 17 // 32
    assert_logits(model, dense)
    monkeypatch.setattr(bp.quant.QuantizedTensor, "dequantize", None)
    assert model(IDS[:1, :4].to(place)).logits.isfinite().all()


def test_a_quantized_checkpoint_in_another_format(tmp_path):
    dense = with_quantized_layers("llama", "awq", tmp_path, "up_proj.weight")
    assert_weights(
        bp.hf.load_model(tmp_path / "small", "fp8"), bp.nn.compress_model(copy.deepcopy(dense), "fp8")
    )
    kept = bp.hf.load_model(tmp_path / "small", "int4").model.layers[0].mlp.up_proj.weight
    assert_same(kept.clone(), dense.model.layers[0].mlp.up_proj.weight)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_bit_identical_mode_after_the_other(kind, dtype, place, tmp_path):
    make(kind, dtype, hidden_size=512, num_hidden_layers=1).save_pretrained(tmp_path / "inner")
    # A copy, because the sums of the CPU's BLAS depend on how mapped weights happen to be aligned.
    dense = copy.deepcopy(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "inner")).to(place)
    with torch.inference_mode():
        model = bp.hf.load_model(tmp_path, device=place, subfolder="inner")
    bp.nn.compress_model(model, bit_identical=True)
    for ids in (IDS.to(place), IDS[:1, :1].to(place)):
        assert_same(model(ids).logits, dense(ids).logits)


def test_experts_that_are_the_largest_tensors_are_not_joined(tmp_path):
    make("mixtral", intermediate_size=512).save_pretrained(tmp_path)
    model, dense = bp.hf.load_model(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert len(model.model.layers[0].mlp.experts.gate_up_proj.matrices[0]) == 2
    assert_weights(model, dense)
    assert_logits(model, dense)


def test_checkpoints_that_cannot_be_loaded(tmp_path):
    dense = make("llama")
    dense.save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks 'model\.norm\.weight'"):
        bp.hf.load_model(saving.save(tmp_path, {k: x for k, x in state.items() if k != "model.norm.weight"}))
    name = "model.layers.1.mlp.up_proj.weight"
    with pytest.raises(ValueError, match=f"{name}: .*NaN or infinite"):
        bp.hf.load_model(saving.save(tmp_path, state | {name: state[name] / 0}), "int8")
    for option in ("device_map", "revision", "torch_dtype", "quantization_config"):
        with pytest.raises(TypeError, match=f"takes no {option}"):
            bp.hf.load_model(tmp_path, **{option: "auto"})
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": "7"}')
    with pytest.raises(ValueError, match=r"refuses generation_config\.json"):
        bp.hf.load_model(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "unheard-of"}')
    with pytest.raises(ValueError, match="no model of type 'unheard-of'"):
        bp.hf.load_model(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(ValueError, match=r"no config\.json"):
        bp.hf.load_model(tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("format", ["lossless", "int4"])
def test_the_peak_while_loading(kind, format, tmp_path):
    make(kind, hidden_size=1024, intermediate_size=2048, num_hidden_layers=4).save_pretrained(tmp_path)
    largest = max(x.nbytes for x in load_file(tmp_path / "model.safetensors").values())
    torch.cuda.reset_peak_memory_stats()
    model = bp.hf.load_model(tmp_path, format, "cuda")
    assert torch.cuda.max_memory_allocated() <= torch.cuda.memory_allocated() + 2 * largest
    assert model.device.type == "cuda"


def test_the_real_model_gives_the_same_logits_and_text():
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEMO_MODEL)
    ids = tokenizer("The capital of France is", return_tensors="pt").input_ids
    dense = transformers.AutoModelForCausalLM.from_pretrained(DEMO_MODEL)
    model = bp.hf.load_model(DEMO_MODEL, bit_identical=True)
    assert_same(model(ids).logits, dense(ids).logits)
    assert sum(p.nbytes for p in model.parameters()) < 0.72 * sum(p.nbytes for p in dense.parameters())
    for small in (bp.nn.compress_model(model), bp.hf.load_model(DEMO_MODEL, "int8")):
        assert tokenizer.decode(small.generate(ids, max_new_tokens=2)[0, ids.shape[1] :]).startswith(" Paris")
