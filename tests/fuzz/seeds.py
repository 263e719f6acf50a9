"""Sound inputs, from which the forged ones are made."""

import json
from functools import cache, wraps

import torch

import bitpress as bp
from bitpress.nn.pieces import Piece, repack, shrink
from bitpress.nn.weight import SmallWeight, Traits
from bitpress.transfer import messages
from tests.fuzz.mutate import unpacked
from tests.helpers import FLOATS
from tests.lossless.cases import VALUES, mixed
from tests.quant import saving
from tests.quant.cases import KINDS, random_tensor


def seeded(make):
    @cache
    @wraps(make)
    def once():
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return list(make())

    return once


@seeded
def streams():
    """A level, a dtype's name, a shape and a stream."""
    keys = (torch.randn(73, 4, 128) * torch.randn(4, 128).mul(2).exp()).bfloat16()
    keys[8:16] = 0
    tensors = [keys, *map(mixed, FLOATS), *(make(4200, torch.bfloat16) for make in VALUES.values())]
    tensors += [torch.randn(40_000).mul(9).char(), torch.arange(600), torch.ones(0, 3), torch.ones(()).half()]
    for x in tensors:
        for level in ("fast", "dense"):
            yield level, str(x.dtype)[6:], x.shape, bp.compress(x, level).to_bytes()[40 + 8 * x.dim() : -8]


@seeded
def checkpoints():
    """Tensors, and the JSON that goes with them by its place."""
    examples = {dialect: saving.example(dialect)[:2] for dialect in saving.EXAMPLES}
    (nvfp4, modelopt), (int4, gptq), (packed, ct) = map(examples.get, ["modelopt", "gptq", "ct-int4"])
    codes, powers, named = nvfp4["a.weight"], saving.filled((128, 2), 127), saving.named
    fp8 = named(weight=torch.randn(8, 32).to(torch.float8_e4m3fn), weight_scale=torch.ones(()))
    index, comfy = torch.randperm(64).int() // 32, dict(examples["comfyui"][0])
    stacked = {f"a.experts{k[8:] and k[1:].replace('.', '_')}": x for k, x in nvfp4.items() if "weight" in k}
    stacked = {name: x.T[None] if x.dim() else x for name, x in stacked.items()}
    group = ct["config_groups"]["group_0"] | {"format": ct["format"]}
    groups = {"a": group | {"targets": ["re:.*a$", "b"]}, "b": group, "c": group | {"input_activations": {}}}
    groups["d"] = group | {"weights": group["weights"] | {"num_bits": 8}}
    by_layer = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "NVFP4_AWQ"}}}
    eights = saving.words(saving.filled((2, 128), 8))
    auto_round = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
    for tensors, settings in [
        *examples.values(),
        (nvfp4 | named(pre_quant_scale=torch.rand(64)), modelopt | by_layer),
        (stacked, modelopt),
        (fp8 | named(k_scale=torch.ones(())), modelopt | {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}),
        (named(weight=codes, weight_scale=powers), modelopt | {"quant_algo": "MXFP4"}),
        (named(w_blocks=codes.view(1, 128, 2, 16), w_scales=powers[None]), {"quant_method": "mxfp4"}),
        (named(weight=codes.char(), scale=powers), {"quant_method": "fp8", "expert_dtype": "fp4"}),
        (fp8, saving.ct("float-quantized", num_bits=8, type="float", strategy="tensor")),
        (
            named(weight=codes.char(), weight_scale=torch.rand(2, 2), weight_zero_point=powers[:2].char()),
            saving.ct(
                "int-quantized", num_bits=8, strategy="block", block_structure=[64, 16], symmetric=False
            ),
        ),
        (packed | named(weight_g_idx=index), ct | {"format": "mixed-precision", "config_groups": groups}),
        (packed, ct | {"config_groups": {name: groups[name] for name in "bd"}}),
        (int4 | named(g_idx=index), gptq | {"dynamic": {"+:.*a": {}}, "meta": {"quantizer": ["gptqmodel"]}}),
        (int4 | named(g_idx=index.sort().values, qzeros=eights), gptq | {"sym": True, "format": "gptq_v2"}),
        (int4, gptq | auto_round | {"extra_config": {"a": {"bits": 4}, ".*b": {"bits": 8}}}),
        (named(weight=fp8["a.weight"], scale_weight=torch.ones(())) | {"scaled_fp8": torch.ones(0)}, None),
        (named(weight=torch.randn(40, 64).bfloat16(), bias=torch.ones(40)), None),
    ]:
        yield unpacked(tensors), {"config.json": {"text_config": {"quantization_config": settings}}}
    yield unpacked(nvfp4), {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}
    yield unpacked(int4), {"quantize_config.json": gptq, "config.json": {"quantization_config": gptq}}
    yield unpacked(comfy), {"a.comfy_quant": {"format": "nvfp4", "convrot": False, "orig_shape": [120, 50]}}
    yield unpacked(fp8), {"_quantization_metadata": {"layers": {"a": {"format": "float8_e4m3fn"}}}}


@seeded
def message_parts():
    """A description, and the parts of each later frame."""
    tensors = [torch.randn(3, 5, 2100).bfloat16(), torch.randn(70), torch.ones(0), torch.arange(900)]
    for payload in (tensors, tensors[0], tensors[1:], []):
        for level in ("fast", "dense"):
            writer = messages.Writer(payload, level)
            writer._description = writer._description._replace(chunk=16 << 10)
            (description,), *rest = map(_parts_of, writer.frames())
            yield json.loads(description), rest


def _parts_of(frame):
    at, parts = messages.header_bytes(len(frame.sizes)), []
    for size in frame.sizes:
        parts.append(frame.memory[at : at + size].numpy().tobytes())
        at += messages.padded(size)
    return parts


def holding(weight):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(weight, requires_grad=False)
    return module


@seeded
def small_weights():
    """A small weight, the layout in its state dict, and the other tensors there."""
    dense = mixed(torch.bfloat16)[: 130 * 96].view(130, 96)
    lossless, quantized = shrink(dense, "lossless"), Piece.of(random_tensor("int4", (3, 96), "cpu"))
    kinds = [([(repack(random_tensor(kind, (6, 64), "cpu")),)], {}) for kind in KINDS]
    kinds += [([(Piece.of(random_tensor("int4-indexed", (6, 64), "cpu")),)], {})]
    kinds += 4 * [([(lossless,)], {}), ([(quantized, lossless)] * 2, {"stacked": True, "turned": True})]
    for matrices, traits in kinds:
        weight = SmallWeight(matrices, Traits("lossless", **traits), torch.bfloat16)
        tensors = unpacked(holding(weight).state_dict())
        yield weight, json.loads(tensors.pop("weight")[2]), tensors
