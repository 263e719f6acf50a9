"""Checkpoints and numbers from the packages that define the dialects."""

from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import load

from bitpress.quant import quantize, read_checkpoint
from tests.helpers import assert_same, run_python
from tests.quant.saving import save

pytestmark = pytest.mark.xdist_group("producers")

WRITTEN = {
    "compressed-tensors": [
        f"ct-{preset}"
        for preset in "NVFP4 MXFP4A16 MXFP8A16 FP8 FP8_DYNAMIC FP8_BLOCK W8A8 W8A16 W4A16 W4A16_ASYM".split()  # noqa: SIM905
    ],
    "modelopt": [
        f"modelopt-{name}"
        for name in [
            "NVFP4_DEFAULT",
            "FP8_DEFAULT",
            "FP8_PER_CHANNEL_PER_TOKEN",
            "FP8_2D_BLOCKWISE_WEIGHT_ONLY",
        ]
    ],
    "gptq": ["auto_gptq-4", "auto_gptq-8"],
    "auto-round": ["auto_round:gptqmodel-4"],
    "awq": ["auto_awq-4"],
    "comfyui": ["comfy-bfloat16", "comfy-float16", "comfy-float32"],
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    if not all(map(find_spec, ["compressed_tensors", "modelopt", "auto_round", "comfy_kitchen"])):
        pytest.skip("needs the dev extra")
    root = tmp_path_factory.mktemp("producers")
    run_python("import sys, tests.quant.producers as p; p.main(sys.argv[1])", root, TORCHDYNAMO_DISABLE="1")
    return root


@pytest.mark.parametrize(("dialect", "name"), [(d, name) for d, names in WRITTEN.items() for name in names])
def test_what_a_producer_writes_reads_as_it_decodes(dialect, name, written):
    checkpoint, expected = read_checkpoint(written / name), load((written / f"{name}.expected").read_bytes())
    assert checkpoint.dialect == dialect
    assert len(checkpoint) == (2 if dialect == "comfyui" else 12)
    assert len(expected) == 2
    for key, w in expected.items():
        got = checkpoint[key].dequantize(w.dtype)
        assert_same(got + 0, w + 0) if dialect in ("modelopt", "gptq", "auto-round") else assert_same(
            got, w
        )  # they lose -0


def test_stacked_experts_and_mx_formats_of_modelopt_are_near_their_weights(written):
    paths = sorted(written.glob("near-*.expected"))
    assert len(paths) == 5
    for path in paths:
        checkpoint, expected = read_checkpoint(path.with_suffix("")), load(path.read_bytes())
        assert checkpoint.keys() == expected.keys()
        assert any(checkpoint.is_quantized(name) for name in checkpoint if "down_proj" in name)
        for name in filter(checkpoint.is_quantized, checkpoint):
            assert (checkpoint[name].dequantize() - expected[name]).norm() < 0.14 * expected[name].norm()


@pytest.mark.parametrize(("name", "preset"), [("nvfp4", "NVFP4"), ("mxfp4", "MXFP4A16")])
def test_quantize_gives_the_bytes_of_compressed_tensors(name, preset, written):
    from tests.quant.producers import LAYERS, llama

    key = f"{LAYERS[0]}.weight"
    theirs, ours = read_checkpoint(written / f"ct-{preset}")[key], quantize(llama().get_parameter(key), name)
    assert_same(ours.scales, theirs.scales)
    assert torch.equal(ours.dequantize(torch.float32), theirs.dequantize(torch.float32))


def test_a_square_gpt_oss_expert_is_transposed_as_in_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = torch.randint(0, 256, (3, 64, 2, 16)).byte(), torch.randint(110, 130, (3, 64, 2)).byte()
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    checkpoint = read_checkpoint(save(tmp_path, tensors, {"quant_method": "mxfp4"}))
    q, expected = checkpoint["experts.down_proj"], convert_moe_packed_tensors(blocks, scales).cpu()
    assert list(checkpoint) == ["experts.down_proj"]
    assert_same(q.dequantize(), expected)
    assert_same(q[-1].dequantize(), expected[-1])


def test_deepseek_blocks_and_fp4_experts_as_in_transformers(tmp_path):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def powers(*shape):
        return torch.randint(115, 128, shape).byte().view(torch.float8_e8m0fnu)

    layers = {
        "attn.wq": (torch.randn(256, 128).to(torch.float8_e4m3fn), powers(2, 1)),
        "experts.0.w1": (torch.randint(-128, 128, (8, 32)).char(), powers(8, 2)),
    }
    tensors = {
        f"{layer}.{name}": x
        for layer, pair in layers.items()
        for name, x in zip(["weight", "scale"], pair, strict=True)
    }
    settings = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    checkpoint = read_checkpoint(save(tmp_path, tensors, settings, expert_dtype="fp4"))
    for layer, pair in layers.items():
        expected = Fp8Dequantize(None)._dequantize_one(*pair, torch.bfloat16)
        assert_same(checkpoint[f"{layer}.weight"].dequantize(), expected)
