"""transformers' DeepSeek-V4 is the oracle here."""

import pytest
import torch

from tests.helpers import run_python
from tests.kv.cases import Ops, paged

example = pytest.importorskip("examples.deepseek_v4_attention")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return request.param


@pytest.mark.parametrize("layer_type", example.LAYER_TYPES)
def test_the_example_layer_matches_through_chunks_and_rejected_drafts(layer_type, place):
    assert example.compare(layer_type, example.EXACT, place).max() < 2e-5
    assert example.compare(layer_type, example.SMALL, place).median() < 0.05


def test_the_example_layer_on_the_kernels(triton_device):
    assert example.compare(example.LAYER_TYPES[0], example.EXACT, triton_device, 6, [(5, 4)]).max() < 2e-5


@pytest.mark.parametrize("layer_type", example.LAYER_TYPES[:2])
def test_the_ops_give_its_entries(layer_type, place, monkeypatch):
    entries, real = [], torch.nn.Module.__call__

    def call(module, *arguments, **options):
        out = real(module, *arguments, **options)
        if type(module).__name__.endswith("Compressor"):
            entries.append(out[0][0, 0])
        return out

    monkeypatch.setattr(torch.nn.Module, "__call__", call)
    layer, hidden, _, cos_sin = example.run_transformers(layer_type, 258, place)
    module, ratio = layer.compressor, layer.compressor.compress_rate
    weights, (cache, table) = (
        (module.position_bias.data, module.kv_norm.weight.data, cos_sin),
        paged("fp32", 512, 1, 258 // ratio, place),
    )
    ops = Ops(weights, cache, table, 258, out=torch.float32)
    tokens = torch.cat([module.kv_proj(hidden[0]), module.gate_proj(hidden[0])], 1)
    for start, stop in [(0, 3), (3, 133), (133, 250)]:
        ops.prefill(tokens[start:stop], [start], [stop - start])
    ops.decode(tokens[:8], [250], [8])
    ops.decode(tokens[250:], [250], [8])
    torch.testing.assert_close(
        cache.read(table[0], 258 // ratio), entries[0][: 258 // ratio], rtol=1e-4, atol=1e-4
    )


def test_the_example_runs():
    printed = run_python(
        "import runpy; runpy.run_path('examples/deepseek_v4_attention.py', run_name='__main__')"
    )
    assert printed.count("largest error") == 3
