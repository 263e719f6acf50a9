import json
import random
import re
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from bitpress import CorruptDataError
from bitpress.cli import app
from bitpress.quant import read_checkpoint
from bitpress.quant.dialects import patterns
from tests.helpers import assert_same
from tests.quant.saving import EXAMPLES, ct, example, filled, named, save, words


def values(path, name="a.weight", **options):
    with read_checkpoint(path, **options) as checkpoint:
        return checkpoint[name].dequantize(torch.float32)


def packed(source, archive):
    assert CliRunner().invoke(app, ["pack", str(source), str(archive)]).exit_code == 0
    return archive


def sharded(folder, tensors, settings):
    """Every tensor in a shard of its own."""
    save(folder, {}, settings).joinpath("model.safetensors").unlink()
    places = {name: f"model-{k + 1:05}-of-{len(tensors):05}.safetensors" for k, name in enumerate(tensors)}
    for name, shard in places.items():
        save_file({name: tensors[name].contiguous()}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.mark.parametrize("dialect", EXAMPLES)
def test_each_dialect_from_a_file_shards_and_an_archive(dialect, place, tmp_path):
    tensors, settings, expected = example(dialect)
    tensors["a.bias"] = torch.randn(128)
    whole, shards = (
        save(tmp_path / "whole", tensors, settings),
        sharded(tmp_path / "shards", tensors, settings),
    )
    for path in [
        whole,
        whole / "model.safetensors",
        shards,
        shards / "model.safetensors.index.json",
        packed(shards, tmp_path / "a.bp"),
    ]:
        with read_checkpoint(path, place) as checkpoint:
            assert list(checkpoint) == ["a.bias", "a.weight"]
            assert checkpoint.get_shape("a.weight") == (128, 64)
            assert checkpoint["a.weight"].device.type == checkpoint["a.bias"].device.type == place.type
            assert_same(checkpoint["a.weight"].dequantize(torch.float32), expected)
            assert_same(checkpoint["a.bias"], tensors["a.bias"])


def test_files_as_people_keep_them(tmp_path):
    tensors, settings, expected = example("awq")
    blobs, folder = sharded(tmp_path / "blobs", tensors, settings), tmp_path / "snap shot [1]"
    (blobs / "config.json").write_text(
        json.dumps({"text_config": {"quantization_config": settings}}), "utf-8-sig"
    )
    folder.mkdir()
    for path in blobs.iterdir():
        (folder / path.name.upper()).symlink_to(path)
    (folder / "._model.safetensors").write_text("attributes")
    save_file({"a.qweight": torch.ones(1)}, folder / "consolidated.safetensors")
    assert_same(values(folder), expected)


def test_subfolders_and_a_packed_single_file(tmp_path):
    (tensors, settings, expected), (alone, _, comfy) = example("gptq"), example("comfyui")
    (root := tmp_path / "pipeline").mkdir()
    save(root / "transformer", tensors, settings)
    save(root / "vae", alone)
    for path in (root, packed(root, tmp_path / "all.bp")):
        assert_same(values(path, subfolder="transformer"), expected)
        with pytest.raises(ValueError, match="name a subfolder"):
            read_checkpoint(path)
    assert_same(values(packed(root / "vae/model.safetensors", tmp_path / "one.bp")), comfy)


def test_tensors_are_read_only_when_asked_for(tmp_path):
    tensors, settings, expected = example("modelopt")
    archive = packed(
        save(tmp_path / "m", tensors | {"big": torch.randn(1 << 18)}, settings), tmp_path / "m.bp"
    )
    data = bytearray(archive.read_bytes())
    data[len(data) // 2] ^= 1
    archive.write_bytes(data)
    checkpoint = read_checkpoint(archive)
    assert "big" in checkpoint
    assert checkpoint.get("a.weight_scale") is None
    assert_same(checkpoint["a.weight"].dequantize(torch.float32), expected)
    with pytest.raises(CorruptDataError, match="'big'"):
        checkpoint["big"]
    checkpoint.close()
    with pytest.raises(ValueError, match="closed"):
        checkpoint["a.weight"]


def test_the_same_bytes_mean_what_the_metadata_says(tmp_path):
    tensors = named(
        weight=filled((128, 32), 0x21),
        weight_scale=filled((128, 4), 0x38).view(torch.float8_e4m3fn),
        weight_scale_2=torch.tensor(1.0),
    )
    header = {"_quantization_metadata": json.dumps({"layers": {"a": {"format": "nvfp4"}}})}
    assert values(save(tmp_path / "comfy", tensors, metadata=header))[0, :2].tolist() == [1, 0.5]
    folder = save(tmp_path / "modelopt", tensors)
    with pytest.raises(ValueError, match=r"layer 'a' .* is missing"):
        read_checkpoint(folder)
    for target in (folder, tmp_path / "comfy"):
        (target / "hf_quant_config.json").write_text(
            '{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}'
        )
    assert values(folder)[0, :2].tolist() == [0.5, 1]
    with pytest.raises(
        ValueError, match=r"contradictory: hf_quant_config\.json says modelopt, but .* says comfyui"
    ):
        read_checkpoint(tmp_path / "comfy")


def test_modelopt_with_mixed_precision_and_an_input_scale(tmp_path):
    tensors, settings, expected = example("modelopt")
    by_column, w = torch.rand(64).bfloat16(), torch.randn(4, 8).to(torch.float8_e4m3fn)
    tensors |= {"a.pre_quant_scale": by_column, "b.weight": w, "b.weight_scale": torch.tensor(3.0)}
    layers = {"a": {"quant_algo": "NVFP4_AWQ"}, "b": {"quant_algo": "FP8"}}
    save(tmp_path, tensors, settings | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    assert_same(values(tmp_path), expected * by_column)
    assert_same(values(tmp_path, "b.weight"), w.float() * 3)


def test_comfyui_padding_prefixes_and_older_fp8(tmp_path):
    tensors, _, expected = example("comfyui")
    del tensors["a.comfy_quant"]
    w, start = torch.randn(4, 8).to(torch.float8_e5m2), "model.diffusion_model."
    tensors |= {"scaled_fp8": w[:0, 0], "b.weight": w, "b.scale_weight": torch.tensor(3.0), "c.weight": w}
    save(
        tmp_path,
        {start + k: x for k, x in tensors.items()},
        metadata={"_quantization_metadata": '{"layers": {"a": "nvfp4"}}'},
    )
    assert_same(
        values(tmp_path, f"{start}a.weight", shapes={f"{start}a.weight": (120, 50)}), expected[:120, :50]
    )
    assert_same(values(tmp_path, f"{start}b.weight"), w.float() * 3)
    assert_same(read_checkpoint(tmp_path)[f"{start}c.weight"], w)


@pytest.mark.parametrize(("rows", "shape"), [(0, ["", 64]), (128, [128.0, 64])])
def test_comfyui_with_a_shape_that_is_not_integers(rows, shape, tmp_path):
    tensors, text = example("comfyui")[0], json.dumps({"format": "nvfp4", "orig_shape": shape}).encode()
    tensors |= named(weight=tensors["a.weight"][:rows], comfy_quant=torch.tensor([*text]).byte())
    with pytest.raises(ValueError, match="padded to multiples of 16"):
        read_checkpoint(save(tmp_path, tensors))


def test_block_fp8_with_576_rows(tmp_path):
    tensors = named(
        weight=torch.ones(576, 130).to(torch.float8_e4m3fn), weight_scale_inv=torch.arange(10.0).view(5, 2)
    )
    w = values(save(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]}))
    assert_same(w, (torch.arange(576)[:, None] // 128 * 2 + torch.arange(130) // 128).float())


def test_compressed_tensors_with_groups_ragged_rows_and_an_index(tmp_path):
    u, z, s, index = (
        torch.randint(0, 256, (5, 10)),
        torch.randint(0, 256, (5, 3)),
        torch.rand(5, 3),
        torch.randperm(10) // 4,
    )
    tensors, settings, expected = example("ct-nvfp4")
    parts = {
        "packed": words(u, 8),
        "scale": s,
        "shape": torch.tensor([5, 10]),
        "zero_point": words(z.T, 8).T,
        "g_idx": index.int(),
    }
    weights = {
        "num_bits": 8,
        "type": "int",
        "strategy": "group",
        "group_size": 4,
        "symmetric": False,
        "actorder": "group",
    }
    settings["config_groups"]["group_0"]["format"] = settings["format"]
    settings["config_groups"]["other"] = {
        "targets": [r"re:.*\.b"],
        "format": "pack-quantized",
        "weights": weights,
    }
    save(
        tmp_path,
        tensors | {f"x.b.weight_{k}": x for k, x in parts.items()},
        settings | {"format": "mixed-precision"},
    )
    assert_same(values(tmp_path), expected)
    assert_same(values(tmp_path, "x.b.weight"), (u - z[:, index]) * s[:, index])


def gptq_of_eights(folder, word, **settings):
    tensors = named(
        qweight=words(filled((8, 16), 8)).T,
        qzeros=torch.tensor([[word]]).to(torch.int32),
        scales=torch.ones(1, 8).half(),
    )
    return values(save(folder, tensors, {"quant_method": "gptq", "bits": 4, "group_size": -1} | settings))[
        :, 0
    ]


def test_gptq_zero_points(tmp_path):
    for word, label, other in [(0x77777777, "gptq", "gptq_v2"), (0x88888888, "gptq_v2", "gptq")]:
        assert not gptq_of_eights(tmp_path, word, sym=True, checkpoint_format=label).any()
        with pytest.raises(ValueError, match=r"'a\.weight': its qzeros contradict"):
            gptq_of_eights(tmp_path, word, sym=True, checkpoint_format=other)
    assert gptq_of_eights(tmp_path, 0x7777776F, meta={"quantizer": ["gptqmodel:5"]}).tolist() == [8] + [0] * 7
    assert gptq_of_eights(tmp_path, 0x7777776F, autoround_version="1").tolist() == [-8, 1] + [0] * 6
    with pytest.raises(ValueError, match="all ones"):
        gptq_of_eights(tmp_path, 0x7777776F)
    assert not gptq_of_eights(tmp_path, 0x77777777, bits=8, dynamic={"+:a": {"bits": 4}}).any()


def test_gptq_settings_in_a_file_of_their_own(tmp_path):
    tensors, settings, expected = example("gptq")
    (save(tmp_path, tensors) / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    assert_same(values(tmp_path), expected)
    with pytest.raises(
        ValueError, match=r"contradictory: .* has group_size 64, but quantize_config\.json has 32"
    ):
        read_checkpoint(save(tmp_path, tensors, settings | {"group_size": 64}))


@pytest.mark.parametrize("dialect", EXAMPLES)
def test_a_missing_part_names_its_layer(dialect, tmp_path):
    tensors, settings, _ = example(dialect)
    for name in tensors.keys() - {"a.input_scale"}:
        with pytest.raises(ValueError, match="layer 'a'"):
            read_checkpoint(save(tmp_path, {k: x for k, x in tensors.items() if k != name}, settings))


@pytest.mark.parametrize("dialect", EXAMPLES)
def test_the_metadata_of_another_dialect_is_refused(dialect, tmp_path):
    tensors, own, _ = example(dialect)
    for k, other in enumerate(EXAMPLES):
        settings = example(other)[1]
        if settings != own and {dialect, other} != {"gptq", "gptq_v2"}:
            with pytest.raises(ValueError, match=r"layer 'a'|contradictory"):
                read_checkpoint(save(tmp_path / str(k), tensors, settings))


@pytest.mark.parametrize(
    ("dialect", "parts", "changes", "message"),
    [
        ("awq", {}, {"quant_method": "bitsandbytes"}, "'bitsandbytes' .* is unsupported"),
        ("awq", {}, {"quant_method": None}, "lacks quant_method"),
        ("awq", {}, {"version": "gemv"}, "'gemv' .* is unsupported"),
        ("gptq", {}, {"checkpoint_format": "marlin"}, "'marlin' .* is unsupported"),
        ("gptq_v2", {}, {"format": "gptq"}, "contradicts itself"),
        ("gptq", {}, {"bits": 3}, "bits 3 .* is unsupported"),
        ("gptq", {}, {"group_size": 16}, r"scales of shape \[2, 128\]"),
        ("gptq", {}, {"desc_act": True}, "lacks its g_idx"),
        ("gptq", named(g_idx=torch.full((64,), 2).int()), {}, "groups from 0 to 1"),
        ("modelopt", {}, {"quant_algo": "NVFP4_SVD"}, "'NVFP4_SVD' .* is unsupported"),
        ("fastvideo", {}, {"scale_layout": "8x4"}, "'8x4' .* is unsupported"),
        ("ct-nvfp4", named(weight_global_scale=torch.zeros(1)), {}, "not a positive number"),
        ("ct-nvfp4", {}, {"format": "pack-quantized"}, "contradicts the format"),
        ("ct-nvfp4", {}, {"transform_config": {"config_groups": {"r": {}}}}, "rotated"),
        ("ct-int4", {}, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "unsupported"),
        (
            "ct-int4",
            {},
            ct("pack-quantized", num_bits=4, group_size=32, strategy="group"),
            "contradicts its symmetric",
        ),
        ("ct-int4", named(weight_zero_point=filled((128,), 0).char()), {}, r"point of shape \[128\]"),
        ("deepseek", {}, {"weight_block_size": [128, 128]}, r"calls for \[1, 1\]"),
        ("deepseek", named(weight=filled((128, 64), 1).char()), {}, "expert_dtype"),
        ("awq", named(weight=torch.ones(128, 64)), {}, "stored twice"),
    ],
)
def test_what_cannot_be_trusted_is_refused(dialect, parts, changes, message, tmp_path):
    tensors, settings, _ = example(dialect)
    with pytest.raises(ValueError, match=message):
        values(save(tmp_path, tensors | parts, settings | changes))


def test_incomplete_folders_are_refused(tmp_path):
    tensors, settings, _ = example("gptq")
    with pytest.raises(ValueError, match="no layer is stored so"):
        read_checkpoint(save(tmp_path / "stale", named(weight=torch.ones(2, 2)), settings))
    folder = sharded(tmp_path / "shards", tensors, settings)
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(ValueError, match="lacks 'model-00002"):
        read_checkpoint(folder)
    (folder / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a.weight": "../stale/model.safetensors"}}'
    )
    with pytest.raises(ValueError, match=r"lacks '\.\./stale"):
        read_checkpoint(folder)
    (folder / "model.safetensors.index.json").unlink()
    with pytest.raises(ValueError, match="only 2 of 3 shards"):
        read_checkpoint(folder)
    with pytest.raises(FileNotFoundError):
        read_checkpoint(tmp_path / "absent")


def test_a_plain_checkpoint(tmp_path):
    tensors = {
        "a.weight": torch.randn(3, 2).to(torch.float8_e4m3fn),
        "b.scale": torch.ones(()),
        "c": torch.ones(0, 2),
    }
    checkpoint = read_checkpoint(save(tmp_path, tensors))
    assert (checkpoint.dialect, checkpoint.config) == (None, {})
    for name, x in tensors.items():
        assert_same(checkpoint[name], x)


def test_metadata_that_would_exhaust_the_stack_or_memory(tmp_path):
    with pytest.raises(ValueError, match="100 levels deep"):
        read_checkpoint(save(tmp_path, {}, {}, **json.loads('{"a_config":' * 600 + "{}" + "}" * 600)))
    tensors = named(weight=torch.empty(1 << 40, 0, 8, dtype=torch.float8_e4m3fn), scale=torch.ones(()))
    with pytest.raises(ValueError, match="impossible shape"):
        read_checkpoint(save(tmp_path, tensors, {"quant_method": "fp8"}))


@pytest.mark.parametrize(
    ("pattern", "outcome"),
    [
        ("(.*)*!", False),
        ("(.|.)*!", False),
        (".*" * 20 + "!", False),
        (r"(\w+\.)*up_proj$", True),
        ("|".join(rf".*\.layers\.{n}\..*_proj" for n in range(2000, 0, -1)), True),
        ("(", "cannot be used"),
        ("a{99999999999}", "cannot be used"),
        ("(" * 2000 + ")" * 2000, "cannot be used"),
        ("(.*){999999999}", "takes too long"),
        (r"(.*)*\1!", "repeats too much"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_no_pattern_hangs(pattern, outcome):
    with pytest.raises(ValueError, match=outcome) if isinstance(outcome, str) else nullcontext():
        assert patterns.matches(pattern, "model.language_model.layers.11.mlp.experts.7.up_proj") == outcome


def test_both_ways_to_match_agree(monkeypatch):
    rng, pieces = random.Random(0), ["a", "B", ".", r"\.", r"\d", "[^a]", "[ab]", "$", "^", r"\b", "(?<=a)"]

    def some(depth):
        if not depth or rng.random() < 0.2:
            return rng.choice(pieces)
        forms = ["%s%s", "%s%s", "(%s|%s)", "(%s)*%s", "%s(%s)+?", "(%s){2,3}%s", "(?!%s)%s", "(?=%s)(%s)?"]
        return rng.choice(forms) % (some(depth - 1), some(depth - 1))

    monkeypatch.setattr(patterns, "_MOST_WAYS", 0)
    for _ in range(1000):
        pattern, name = rng.choice(["", "(?i)"]) + some(3), "".join(rng.choices("aab.1", k=rng.randrange(7)))
        assert patterns.matches(pattern, name) == bool(re.match(pattern, name))


@pytest.mark.parametrize(
    ("names", "dialect"),
    [
        (["wq.weight", "wq.qscale_weight"], None),
        (["experts.down", "experts.down_scale"], None),
        (["experts.down"], "deepseek"),
        (["experts.down", "experts.down_scale"], "ct-int4"),
    ],
)
def test_fp8_with_an_unknown_or_missing_scale_is_never_taken_as_plain(names, dialect, tmp_path):
    tensors, settings, _ = example(dialect) if dialect else ({}, None, None)
    tensors |= zip(names, [torch.ones(2, 8, 8).to(torch.float8_e4m3fn), torch.ones(1)], strict=False)
    with pytest.raises(ValueError, match=r"layer '(wq|experts)'"):
        read_checkpoint(save(tmp_path, tensors, settings))


def test_other_spellings_and_places_of_the_metadata(tmp_path):
    tensors, settings, expected = example("deepseek")
    nested = {"thinker_config": {"llm_config": {"quantization_config": settings | {"fmt": "float8_e4m3fn"}}}}
    assert_same(values(save(tmp_path, tensors, {}, **nested)), expected)
    tensors, settings, expected = example("ct-int4")
    linear = settings["config_groups"]["group_0"]
    for name, change in [("Embedding", {"num_bits": 8}), ("Conv1D", {"observer": "mse"})]:
        settings["config_groups"][name] = {"targets": [name], "weights": linear["weights"] | change}
    assert_same(values(save(tmp_path, tensors, settings)), expected)
