import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from bitpress import tiling
from bitpress.tiling import fitted
from bitpress.tiling.nodes.convolution import Convolution
from bitpress.tiling.sizes import GIB, MIB
from tests.helpers import assert_same
from tests.tiling.cases import assert_close, fit_finest, measure, norm_chain, smallest, super_resolution


def test_a_module_that_fits_runs_untouched():
    network, x, calls = super_resolution(), torch.randn(1, 3, 20, 20), []
    network[0].register_forward_hook(lambda *given: calls.append(type(given[2])))
    small = tiling.fit(network)
    assert small.plan(x).untouched
    assert "untouched" in str(small.plan(x))
    assert_same(small(x), network(x))
    assert calls[-2:] == [torch.Tensor] * 2


@pytest.mark.parametrize(
    "make",
    [super_resolution, lambda: super_resolution(dilation=3), norm_chain],
    ids=["plain", "dilated", "norms"],
)
def test_the_peak_is_within_the_budget_and_close_to_the_prediction(make, place, always_cut):
    network, scale = make().to(place), 7 if place.type == "cuda" else 1
    x = torch.randn(1, 3, 203 * scale, 151 * scale, device=place)
    policy = tiling.Policy(most_bands=32, most_work_percent=250)
    expected, least = (
        network(x),
        smallest(lambda budget: tiling.plan(network, x, budget=budget, policy=policy)),
    )
    assert least < measure(lambda: network(x), place)[1] / 2
    for budget in (least, 2 * least, 3 * least):
        small = tiling.fit(network, budget, policy=policy)
        got, peak = measure(lambda small=small: small(x), place)
        assert_close(got, expected)
        assert peak <= small.plan(x).peak <= min(budget, 1.15 * peak + scale * MIB)


def test_recomputing_begins_only_where_the_budget_demands_it():
    network, x = norm_chain(), torch.empty(1, 3, 512, 512, device="meta")
    tensor = 16 * 1024 * 1024 * 4
    work = [tiling.plan(network, x, budget=int(count * tensor)).extra_work for count in (3, 2.3, 1.4, 0.6)]
    assert 0 == work[0] == work[1] < work[2] < work[3]
    with pytest.raises(tiling.BudgetError):
        tiling.plan(network, x, budget=int(1.4 * tensor), policy=tiling.Policy(most_work_percent=100))


def test_an_impossible_budget_is_refused_before_any_work_with_the_smallest_that_fits():
    network, x = norm_chain(), torch.randn(1, 3, 100, 100)
    least, peak = measure(
        lambda: (torch.empty(1), smallest(lambda budget: tiling.fit(network, budget)(x)))[1], "cpu"
    )
    assert peak < 1000
    assert tiling.plan(network, x, budget=least).peak <= least
    with pytest.raises(tiling.BudgetError, match=f"smallest that fits is {least} bytes"):
        tiling.fit(network, least - 1)(x)


def test_a_plan_prints_its_cuts_and_counts_what_runs_whole():
    network = nn.Sequential(super_resolution(), nn.AdaptiveAvgPool2d(5))
    plan = tiling.plan(network, torch.empty(1, 3, 400, 400, device="meta"), budget="20MiB")
    assert plan.whole == ("_adaptive_avg_pool2d",)
    assert plan.peak > 3 * 800 * 800 * 4
    for part in [
        "predicted peak",
        "extra work 0%",
        f"{plan.bands[0]} bands",
        "along dimension 2",
        "run whole: _adaptive",
    ]:
        assert part in str(plan)


def test_plans_are_kept_until_the_shape_or_the_module_changes(monkeypatch, always_cut):
    traces, real = [], fitted.trace
    monkeypatch.setattr(fitted, "trace", lambda *arguments: traces.append(1) or real(*arguments))
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.LeakyReLU(0.1))
    small, x = tiling.fit(network, "1GiB"), torch.randn(1, 3, 9, 9)
    changes = [
        (lambda: None, 1),
        (lambda: network[0].weight.mul_(2), 0),
        (lambda: x.resize_(1, 3, 8, 7), 1),
        (lambda: setattr(network[1], "negative_slope", 0.5), 1),
        (lambda: setattr(network[0], "bias", nn.Parameter(torch.ones(4))), 1),
        (lambda: network.to(memory_format=torch.channels_last), 1),
        (lambda: network[0].register_forward_hook(lambda _m, _i, out: -out), 1),
    ]
    for change, expected in changes:
        change(), traces.clear()
        assert_close(small(x), network(x))
        small(x)
        assert len(traces) == expected


def test_the_launched_bands_are_the_planned_ones(monkeypatch, always_cut):
    launched, real = [], Convolution.run

    def run(node, inputs, cut):
        launched.append((node, (out := real(node, inputs, cut)).shape[2]))
        return out

    monkeypatch.setattr(Convolution, "run", run)
    small, x = tiling.fit(super_resolution(), "2MiB"), torch.randn(1, 3, 101, 64)
    small(x)
    ((_, steps),) = small.plan(x).program.stages
    rows = [torch.tensor((0, *step.stops)).diff().tolist() for step in steps]
    planned = [
        (step.node, count)
        for band in zip(*rows, strict=True)
        for step, count in zip(steps, band, strict=True)
    ]
    assert launched == [(node, count) for node, count in planned if count and isinstance(node, Convolution)]
    assert small.plan(x).bands[0] > 2


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x, weight: x.to(weight.device),
        lambda x, weight: x.to(weight),
        lambda x, weight: x.type_as(weight),
        lambda x, weight: torch.ones(x.shape, device=weight.device) + x,
        lambda x, weight: weight[0, 0, 0, 0] * x + weight.to(x.device).sum(),
        lambda x, _: torch.ones(x.shape, device="cpu:0") * x,
    ],
)
def test_a_module_that_names_its_device_has_the_same_plan_on_the_meta_device(prepare):
    network, x = nn.Sequential(nn.Conv2d(4, 32, 3), nn.Conv2d(32, 3, 1)), torch.randn(1, 4, 200, 200)

    def run(x):
        return network(prepare(x, network[0].weight))

    real = tiling.plan(run, x, budget="3MiB")
    assert not real.untouched
    torch.testing.assert_close(tiling.fit(run, "3MiB")(x), run(x), rtol=1e-4, atol=1e-4)
    network.to("meta")
    assert tiling.plan(run, x.to("meta"), budget="3MiB").lines == real.lines


def test_device_0_is_not_taken_for_none(monkeypatch):
    asked = []
    monkeypatch.setattr(fitted, "usable_device", lambda device: asked.append(device) or torch.device("cpu"))
    tiling.plan(torch.relu, meta(4), device=0)
    assert asked == [0]


def test_the_estimate_for_an_uncut_conv3d_covers_about_three_outputs():
    x, weight = meta(1, 96, 24, 480, 832), meta(96, 96, 3, 3, 3)
    plan = tiling.plan(functional.conv3d, x, weight, None, 1, 1, budget="1TiB")
    assert 3 * x.nbytes <= plan.untouched_peak < 3.3 * x.nbytes


def test_a_video_encoder_block_is_cut_for_a_card_of_32_gb():
    with torch.device("meta"):
        block = nn.Sequential(
            *(
                x
                for _ in range(2)
                for x in (nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv3d(128, 128, 3, padding=1))
            )
        )
    x = meta(1, 128, 12, 720, 1280)
    budget = tiling.sizes.operator_budget(32 * 10**9, x.nbytes, tiling.Policy())
    plan = tiling.plan(lambda x: x + block(x), x, budget=budget)
    assert not plan.untouched
    assert 2 * x.nbytes > plan.peak / 2 and plan.peak <= budget  # noqa: PT018


def test_no_piece_of_a_huge_upsampled_batch_reaches_the_index_limit():
    network = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(256, 3, 3, padding=1))
    assert tiling.plan(network, meta(8, 256, 512, 512), budget=1000 * GIB).bands[0] >= 2


def test_results_come_in_the_objects_that_the_module_returns(always_cut):
    class Distribution:
        def __init__(self, x):
            self.mean, self.spread, self.note = x[:, :2], x[:, 2:].exp(), "kept"

    layer, x = nn.Conv2d(3, 4, 3), torch.randn(1, 3, 9, 9)
    got, weight, given = tiling.fit(
        lambda x, *, shift: (Distribution(layer(x) + shift), layer.weight, x), "1GB"
    )(x, shift=2)
    assert_close(vars(got)["spread"], (layer(x) + 2)[:, 2:].exp())
    assert (got.note, weight is layer.weight, given.data_ptr()) == ("kept", True, x.data_ptr())


def test_autocast_and_inference_mode(always_cut):
    network, x = norm_chain(blocks=1), torch.randn(1, 3, 12, 9)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        expected, got = network(x), fit_finest(network, x, bands=3)
    assert_close(got, expected, 0.05)
    assert_close(network(x), fit_finest(network, x, bands=3))


def test_a_dry_run_leaves_nothing_in_the_module(always_cut):
    class Cached(nn.Module):
        table = None

        def forward(self, x):
            self.table = torch.arange(x.shape[-1]) if self.table is None else self.table
            return x + self.table

    module, x = Cached(), torch.randn(6, 5)
    assert_close(fit_finest(module, x), x + torch.arange(5))
    assert module.table is None


def test_a_module_with_effects_runs_if_it_fits():
    small = tiling.fit(counting := Counting())
    assert [small(torch.ones(1)).item() for _ in range(2)] == [1, 2]
    assert counting.calls == 2


def test_state_outside_the_weights_makes_a_new_plan(always_cut):
    class Scaled(nn.Module):
        def forward(self, x):
            return x * self.scales[0] * self.config.gain * self._nested["a"]["b"] + self._offset

    inner = Scaled()
    vars(inner).update(
        scales=[1.0], config=SimpleNamespace(gain=1.0), _nested={"a": {"b": 1.0}}, _offset=torch.ones(1)
    )
    pipeline, factor, x = SimpleNamespace(net=inner), 1, torch.randn(4, 4)
    small = tiling.fit(function := lambda x: pipeline.net(x) * factor, "1GB")
    for holder, name in [
        (inner.scales, 0),
        (vars(inner.config), "gain"),
        (inner._nested["a"], "b"),
        (vars(inner), "_offset"),
    ] * 2:
        small(x)
        holder[name], factor = holder[name] + 1, factor + (name == "b")
        assert_close(small(x), function(x))
    factor = 7
    assert_close(small(x), function(x))


def test_a_fitted_module_or_method_can_take_the_place_of_the_original(always_cut):
    network, x = norm_chain(blocks=1), torch.randn(1, 3, 9, 9)
    expected, keys = network(x), list(network.state_dict())
    network[2] = tiling.fit(network[2], "1GB")
    assert list(network.state_dict()) == keys
    assert not network[2].training
    for variant in (network, copy.deepcopy(network), tiling.fit(network, "1GB")):
        assert_close(variant(x), expected)
    with pytest.raises(AttributeError, match=r"fit\(module.append"):
        network[2].append(nn.ReLU())
    network.forward = tiling.fit(network.forward, 1)
    with pytest.raises(tiling.BudgetError):
        network(x)


def test_channels_last_is_kept(always_cut):
    layer, x = nn.Conv2d(3, 4, 3), torch.randn(2, 3, 9, 9).to(memory_format=torch.channels_last)

    def network(x):
        y = layer(x)
        y.contiguous().mul_(2)
        return y, y.permute(0, 2, 3, 1).view(-1, 4)

    got, expected = fit_finest(network, x), network(x)
    assert_close(got, expected)
    assert got[0].stride() == expected[0].stride()


def test_a_transformer_layer_stays_in_its_budget():
    layer, x = nn.TransformerEncoderLayer(64, 8, 128, batch_first=True).eval(), torch.randn(1, 1024, 64)
    got, peak = measure(lambda: tiling.fit(layer, "8MiB")(x), "cpu")
    assert peak <= 8 * MIB
    assert_close(got, layer(x))


def test_rows_too_large_for_32_bits_are_cut_another_way_or_refused():
    x, weight = meta(2048, 1024, 2, 1024), meta(1024, 1024, 1, 1)
    with pytest.raises(ValueError, match="fewer than 2\\^31"):
        tiling.plan(functional.conv2d, x, weight, budget="1TiB")
    assert tiling.conv2d(x, weight, budget="1TiB").shape == x.shape


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Stateful(nn.Module):
    def forward(self, x):
        self.last = x * 2
        return x + 1


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (lambda x, _: x if x.sum() > 0 else -x, "needs the values"),
        (lambda x, _: x[x > 0], "needs the values"),
        (lambda x, _: x.add_(1) * 2, "changes an argument in place"),
        (lambda x, _, inner=Counting(): inner(x), "changes a number"),  # noqa: B008
        (lambda x, kept: kept.append(x * 2), "changes a list or dict"),
        (lambda x, _, norm=nn.BatchNorm2d(3): norm(x), "eval"),  # noqa: B008
        (lambda x, _, inner=Stateful(): inner(x), "keeps tensors from a call"),  # noqa: B008
    ],
)
def test_what_cannot_be_planned_is_refused(module, message, always_cut):
    with pytest.raises(RuntimeError, match=message):
        tiling.fit(module, "1GB")(torch.ones(2, 3, 4, 4), [])


@pytest.mark.gpu
def test_a_plan_does_not_depend_on_free_memory():
    network, x = norm_chain().cuda(), torch.randn(1, 3, 512, 512, device="cuda")
    plans = [tiling.plan(network, x, budget=budget) for budget in (None, "100MiB")]
    ballast = torch.empty(2 * GIB, dtype=torch.uint8, device="cuda")
    assert plans == [tiling.plan(network, x, budget=budget) for budget in (None, "100MiB")]
    del ballast


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
def test_a_batch_whose_upsampled_tensor_reaches_2_to_the_31():
    x, weight = (
        torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for shape in [(8, 256, 512, 512), (8, 256, 3, 3)]
    )
    got = tiling.upsample_conv2d(x, weight / 48, None, 1, 1)
    assert_close(
        got[-1:],
        functional.conv2d(functional.interpolate(x[-1:], scale_factor=2), weight / 48, None, 1, 1),
        2e-2,
    )
    del x, got
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_cut_call_in_a_cuda_graph_gives_the_same_bits():
    network, x = norm_chain(32).cuda().half(), torch.randn(1, 3, 256, 256, device="cuda").half()
    small = tiling.fit(network, "40MiB")
    small(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = small(x)
    x.normal_()
    graph.replay()
    assert not small.plan(x).untouched
    assert_same(out, small(x))
