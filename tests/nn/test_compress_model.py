import copy
import io
import json
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.pytorch_utils import Conv1D

import bitpress as bp
from bitpress.nn import SmallWeight, compress_model
from tests.helpers import assert_same
from tests.matmul.cases import FORMATS


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(500, 128), nn.LayerNorm(128)
        self.body = nn.Sequential(nn.Linear(128, 200), nn.GELU(), nn.Linear(200, 128, bias=False))
        self.gate, self.head = nn.Linear(128, 4), nn.Linear(128, 500, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.norm(self.embed(ids))
        x = x + self.body(x) * self.gate(x).sigmoid()[..., :1]
        return self.head(x[:, -2:])


def tiny(place="cpu", dtype=torch.bfloat16):
    return Tiny().to(place, dtype), torch.randint(0, 500, (2, 5), device=place)


def rounded(model, format):
    """The dense model with the values that a format leaves."""
    model = copy.deepcopy(model)
    for layer in [] if format == "lossless" else [model.embed, model.body[0], model.body[2]]:
        layer.weight.data = bp.quant.quantize(layer.weight.data, format).dequantize(layer.weight.dtype)
    return model


def assert_near(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert (got - expected).float().norm() < 2 * torch.finfo(got.dtype).eps * expected.float().norm() + 1e-2


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_model_computes_with_the_values_of_its_format(format, mode, place):
    model, ids = tiny(place)
    dense, old = rounded(model, format), weakref.ref(model.embed.weight)
    assert compress_model(model, format) is model
    assert old() is None
    assert model.head.weight is model.embed.weight
    assert model.embed.weight.nbytes < 0.73 * dense.embed.weight.nbytes
    for name, weight in model.named_parameters():
        assert isinstance(weight, SmallWeight) == (weight.dim() == 2)
        assert_same(weight.clone(), dense.get_parameter(name))
    with mode():
        assert_near(model(ids), dense(ids))
        assert_same(compress_model(model, format, bit_identical=True)(ids), dense(ids))


@pytest.mark.parametrize("frozen", [False, True])
def test_the_bit_identical_mode_on_inputs_of_any_layout(frozen, place):
    dense = nn.Linear(512, 384).to(place, torch.bfloat16).requires_grad_(not frozen)
    layer = compress_model(copy.deepcopy(dense), bit_identical=True)
    x = torch.randn(3, 2, 5, 512, device=place).bfloat16()
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        for some in (
            x,
            x[0],
            x[0, 0],
            x[0, 0, 0],
            x[0, :, -1:],
            x[0, :1, -1:],
            x[0].transpose(0, 1),
            x[:, :, 1:],
        ):
            with mode():
                assert_same(layer(some), dense(some))


def test_few_rows_expand_no_weight(monkeypatch):
    model, ids = tiny()
    compress_model(model, "int4", keep_lossless="embed")
    monkeypatch.setattr("bitpress.matmul.ops.expand", None)
    monkeypatch.setattr("bitpress.lossless.rows.decompress", None)
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert model(ids[:1, :4]).isfinite().all()


def test_layers_that_stay_lossless():
    model = compress_model(tiny()[0], "int4", keep_lossless=["body.*2", "head"])
    formats = {name: p.traits.format for name, p in model.named_parameters() if p.dim() == 2}
    assert [name for name, format in formats.items() if format == "int4"] == ["body.0.weight"]


def test_parameters_on_the_same_memory_become_one():
    model, _ = tiny()
    model.head.weight = nn.Parameter(model.embed.weight.data)
    compress_model(model)
    assert model.head.weight is model.embed.weight


def test_an_adapter_learns_as_on_the_dense_model(place):
    model, ids = tiny(place, torch.float32)
    dense = rounded(model, "nvfp4")
    for one in (dense, compress_model(model, "nvfp4")):
        one(ids).square().sum().backward()
    for name in ("norm.weight", "body.0.bias"):
        assert_near(model.get_parameter(name).grad / 1e3, dense.get_parameter(name).grad / 1e3)


@pytest.mark.parametrize("format", ["lossless", "mxfp4"])
def test_torch_compile(format, place):
    model, ids = tiny(place)
    compress_model(model, format)
    compiled = torch.compile(model, fullgraph=True, backend="inductor" if ids.is_cuda else "aot_eager")
    with torch.no_grad():
        assert_near(compiled(ids), model(ids))
    grads = [torch.autograd.grad(one(ids).sum(), model.norm.weight)[0] for one in (compiled, model)]
    assert_near(*grads)


def test_autocast_and_casts():
    model, ids = tiny(dtype=torch.float32)
    small = compress_model(copy.deepcopy(model))
    with torch.autocast("cpu"):
        assert_near(small(ids), model(ids))
    earlier = small(ids)  # its graph is still alive
    assert_near(small.half()(ids), earlier.half())
    assert small.head.weight is small.embed.weight


def test_attention_modules_that_read_their_weights_themselves():
    layer, x = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).eval(), torch.randn(2, 3, 64)
    with torch.no_grad():
        torch.testing.assert_close(compress_model(copy.deepcopy(layer))(x), layer(x))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["lossless", "nvfp4"])
def test_a_model_moves_between_devices_in_its_small_form(format):
    model, ids = tiny()
    expected, size = compress_model(model, format)(ids), model.head.weight.nbytes
    assert_near(model.cuda()(ids.cuda()).cpu(), expected)
    assert (model.head.weight is model.embed.weight, model.head.weight.nbytes) == (True, size)
    assert_same(model.to("cpu")(ids), expected)


def through_torch(model, target, _):
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    target.load_state_dict(torch.load(file, weights_only=True))


def through_safetensors(model, target, path):
    safetensors.torch.save_model(model, path)
    safetensors.torch.load_model(target, path)


def through_an_archive(model, target, path):
    bp.save_file(model.state_dict(), path)
    target.load_state_dict(bp.load_file(path, model.norm.weight.device), assign=True)


@pytest.mark.parametrize("format", ["lossless", "nvfp4", "mxfp4", "int4"])
@pytest.mark.parametrize("transfer", [through_torch, through_safetensors, through_an_archive])
def test_a_state_dict_round_trip(format, transfer, place, tmp_path):
    (model, ids), (target, _) = tiny(place), tiny(place)
    compress_model(target, format if transfer is through_safetensors else "int8")  # that one compares names
    transfer(compress_model(model, format), target, tmp_path / "model")
    assert_same(target(ids), model(ids))
    assert (target.head.weight is target.embed.weight, target.head.weight.nbytes) == (
        True,
        model.head.weight.nbytes,
    )


@pytest.mark.parametrize("format", ["lossless", "fp8"])
def test_a_dense_state_dict_is_compressed_as_it_loads(format):
    (dense, ids), model = tiny(), compress_model(tiny()[0], format)
    model.load_state_dict(dense.state_dict())
    assert_same(model(ids), compress_model(dense, format)(ids))


def test_weights_are_not_rounded_twice():
    model, ids = tiny()
    expected = compress_model(model, "int4")(ids)
    model.load_state_dict(model.state_dict(keep_vars=True))
    assert_same(compress_model(model, "int4")(ids), expected)
    model.load_state_dict(compress_model(tiny()[0]).state_dict())
    assert compress_model(model, "int4").head.weight.nbytes < 500 * 128 * 0.52


def test_a_weight_that_is_tied_later_shared_and_pickled():
    model, ids = tiny()
    expected, model.head = compress_model(model)(ids), nn.Linear(128, 500, bias=False)
    model.head.weight = model.embed.weight
    model.load_state_dict(model.share_memory().state_dict())
    assert all(type(x) is torch.Tensor for x in model.state_dict().values())
    assert_same(pickle.loads(pickle.dumps(model))(ids), expected)


def test_adapters_stay_trainable():
    class Adapted(nn.Linear):
        adapter_layer_names = ("lora",)  # as peft's layers have

    layer = Adapted(64, 64)
    layer.lora = nn.Sequential(nn.Linear(64, 4), nn.Linear(4, 64))
    assert isinstance(compress_model(layer).weight, SmallWeight)
    assert all(weight.requires_grad for weight in layer.lora.parameters())


def test_copies_stand_alone():
    model, ids = tiny()
    expected, twin = compress_model(model, "int4")(ids), copy.deepcopy(model)
    model.load_state_dict(tiny()[0].state_dict())
    assert_same(twin(ids), expected)
    assert twin.head.weight is twin.embed.weight
    assert "head.weight.codes_0_0" in twin.state_dict()


def test_a_state_dict_that_does_not_fit_is_refused():
    layer = compress_model(nn.Linear(64, 128))
    state, before = layer.state_dict(), layer.weight.clone()
    with pytest.raises(RuntimeError, match=r"Missing key.*weight\.runs_0_0"):
        layer.load_state_dict({key: x for key, x in state.items() if "runs" not in key})
    with pytest.raises(bp.CorruptDataError, match="'weight' is damaged"):
        layer.load_state_dict(state | {"weight.fixed_0_0": state["weight.fixed_0_0"][:-64]})
    with pytest.raises(RuntimeError, match=r"\(128, 64\) here, but \(128, 32\)"):
        layer.load_state_dict(compress_model(nn.Linear(32, 128)).state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.Linear(64, 128).load_state_dict(state)
    assert_same(layer.weight.clone(), before)


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _places(node[key])


@given(st.data())
@settings(max_examples=300)
def test_a_damaged_layout_is_refused_or_describes_memory_that_exists(data):
    layer = compress_model(nn.Linear(64, 70), data.draw(st.sampled_from(["lossless", "nvfp4"])))
    state = layer.state_dict()
    facts = json.loads(state["weight"].numpy().tobytes())
    node, key = data.draw(st.sampled_from(list(_places(facts))))
    node[key] = data.draw(
        st.sampled_from([None, -1, 0, 1, 71, 1 << 70, 0.5, "", "order", "uint8", [], [[]], {}, [70, 64, 1]])
    )
    state["weight"] = torch.tensor([*json.dumps(facts).encode()], dtype=torch.uint8)
    try:
        layer.load_state_dict(state)
    except bp.CorruptDataError:
        pass
    except RuntimeError as error:
        if "loading state_dict" not in str(error):
            raise
    assert layer(torch.ones(64)).shape == (70,)


@pytest.mark.parametrize(
    "edit",
    [
        lambda w: w.mul_(2),
        lambda w: w.data.zero_(),
        lambda w: w.copy_(torch.ones(8, 32)),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: w.__setitem__((slice(2), [1, 2]), 1.0),
        lambda w: w.T[3:].fill_(1),
        lambda w: w.view(-1).add_(1),
        lambda w: w.chunk(2)[1].zero_(),
        lambda w: w.t_(),
        lambda w: w.data.reshape(-1).zero_(),
        lambda w: w.contiguous().zero_(),
        lambda w: torch.add(torch.ones(8, 32), 1, out=w),
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: nn.init.normal_(w),
        lambda w: setattr(w, "data", torch.ones(8, 32)),
        lambda w: w.requires_grad_(),
        lambda w: setattr(w, "requires_grad", True),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [nn.Linear, Conv1D])
def test_an_edit_raises(edit, mode, make):
    layer = make(32, 8)
    before = layer.weight.clone()
    with mode(), pytest.raises(RuntimeError, match="a compressed weight"):
        edit(compress_model(layer).weight)
    assert_same(layer.weight.clone(), before)


def test_other_reads_see_the_dense_weight():
    layer = nn.Linear(32, 8)
    dense, weight = layer.weight.detach().clone(), compress_model(layer).weight
    for read in [
        torch.sum,
        lambda w: w[2:, 1] + 1,
        lambda w: w @ w.T,
        lambda w: torch.cat([w, w]),
        lambda w: w.double(),
    ]:
        assert_same(read(weight), read(dense))
    assert (weight[0, 0].item(), weight.tolist()) == (dense[0, 0], dense.tolist())
    with torch.no_grad():
        torch.testing.assert_close(*(nn.functional.linear(dense, w, torch.ones(1)) for w in (weight, dense)))
    with pytest.raises(BufferError, match="no dense memory"):
        torch.from_dlpack(weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.body[2].weight.data[0].fill_(torch.inf), "body.2.weight holds NaN or infinite"),
        (lambda model: model.gate.double(), "gate.weight must be torch.bfloat16"),
        (lambda model: model.gate.to("meta"), "gate.weight must be on a CPU or CUDA"),
        (lambda model: model.body.append(nn.LazyLinear(2)), "body.3.weight has no values"),
    ],
)
def test_a_model_that_cannot_be_compressed_is_left_as_it_was(change, message):
    model, _ = tiny()
    change(model)
    with pytest.raises((TypeError, ValueError), match=message):
        compress_model(model, "int4")
    assert not any(isinstance(weight, SmallWeight) for weight in model.parameters())


def test_a_lossless_model_that_cannot_be_quantized_is_left_as_it_was():
    model, _ = tiny()
    model.body[2].weight.data[0] = torch.inf
    before = list(compress_model(model).parameters())
    with pytest.raises(ValueError, match=r"body\.2\.weight holds NaN or infinite"):
        compress_model(model, "int4")
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))


def test_bad_arguments():
    with pytest.raises(ValueError, match="format must be one of"):
        compress_model(Tiny(), "int3")
    with pytest.raises(ValueError, match="matches the name of no layer"):
        compress_model(Tiny(), "int4", keep_lossless=["lm_head"])
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        compress_model({})
