import pytest
import safetensors.torch
import torch

from bitpress.hf.pending import Pending, Reader, densify
from bitpress.nn import SmallWeight, pieces
from bitpress.nn.weight import Traits
from bitpress.quant import QuantizedTensor
from tests.helpers import assert_same
from tests.quant.cases import KINDS, random_tensor

# What transformers does to a checkpoint's tensors, and whether a quantized one can follow without expanding.
CHANGES = {
    "chunk": (lambda x: x.chunk(2)[1], True),
    "split": (lambda x: x.split([384, 300, 84])[1].contiguous(), True),
    "join": (lambda x: torch.cat([x, x.clone()]), True),
    "transpose": (lambda x: x.T.contiguous(), True),
    "split columns": (lambda x: x.chunk(2, 1)[0], False),
    "interleave": (lambda x: x.view(2, -1, x.shape[1]).transpose(0, 1).reshape(x.shape), False),
}


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "gpt-oss"])
@pytest.mark.parametrize("change", CHANGES)
def test_pieces_have_the_values_of_the_changed_tensor(kind, change):
    q, (apply, follows) = random_tensor(kind, (768, 64), "cpu", any_scales=False), CHANGES[change]
    found = Reader().pieces(apply(Pending(torch.empty(q.shape, device="meta"), lambda: q)), None, False)
    assert_same(torch.cat([densify(one, torch.float32) for one in found]), apply(q.dequantize(torch.float32)))
    if not q.format.tiled_scales:
        assert all(isinstance(one, QuantizedTensor) == follows for one in found)


def test_experts_with_one_global_scale_can_be_saved():
    q = random_tensor("modelopt", (3, 16, 64), "cpu")
    q = QuantizedTensor(q.format, q.codes, q.scales, global_scale=torch.tensor(2.0))
    module, matrices = torch.nn.Module(), [(pieces.repack(q[k]),) for k in range(3)]
    module.weight = torch.nn.Parameter(SmallWeight(matrices, Traits("lossless", True), torch.float32), False)
    module.load_state_dict(safetensors.torch.load(safetensors.torch.save(module.state_dict())))
    assert_same(module.weight.clone(), q.dequantize(torch.float32))
