import pytest
import torch

from bitpress import kv
from tests.helpers import GUARD, assert_same
from tests.kv import spec
from tests.kv.cases import FORMATS, int32, layer_weights, paged

LAYOUTS = [
    (format, width) for format in FORMATS for width in (128, 512) if (format, width) != ("flashmla", 128)
]


def arguments(rows, format, device, *, rope=64, page_rows=3, dtype=None):
    """For one sequence, with a cache full of stale bytes."""
    count, width = rows.shape
    _, gains, turns = layer_weights(4, width, 40, rope)
    cache, table = paged(format, width, 1, count, device, page_rows)
    return cache, {
        "kv_comp": rows.to(device, dtype or spec.PLAIN.get(format, torch.float32)),
        "kv_out": None,
        "rms_weight": gains.to(device),
        "rms_eps": 1e-6,
        "cos_sin_table": turns.to(device),
        "position_ids": torch.randint(40, (count,), dtype=torch.int32, device=device),
        "nope_dim": width - rope,
        "rope_dim": rope,
        "kv_cache": cache.data.fill_(GUARD),
        "num_outputs": int32([count], device),
        "cu_kv_comp": int32([0, count], device),
        "start_pos": int32([0], device),
        "block_offsets": table,
        "compressed_mask": torch.ones(count, dtype=torch.bool, device=device),
        "tokens_per_block": page_rows,
        "cache_scale_type": cache.cache_scale_type,
        "rotate_activation": False,
    }


def transformed(call):
    turns = call["cos_sin_table"].cpu()[call["position_ids"].cpu().clamp(0, 39)]
    return spec.transform(call["kv_comp"].cpu(), call["rms_weight"].cpu(), turns, call["rotate_activation"])


def assert_bytes(cache, table, placed):
    """`placed` are sequences, entries and their float32 rows. No other byte may have changed."""
    expected = torch.full_like(cache.data, GUARD, device="cpu")
    for b, entry, row in placed:
        places = spec.entry_bytes(expected, cache, table[b].tolist(), entry)
        for place, part in zip(places, spec.encode(row, cache.format), strict=True):
            place.copy_(part)
    assert_same(cache.data.cpu(), expected)


@pytest.mark.parametrize(("format", "width"), LAYOUTS)
def test_each_layout_byte_for_byte(format, width, device):
    cache, call = arguments(torch.randn(4, width), format, device)
    call |= {"kv_out": torch.zeros_like(call["kv_comp"]), "rotate_activation": format in ("fp32", "mxfp4")}
    before = call["kv_comp"].clone()
    kv.compressor_postprocess_scatter(**call)
    rows = call["kv_out"].cpu()
    torch.testing.assert_close(rows, transformed(call).to(rows.dtype))
    assert_bytes(cache, call["block_offsets"], [(0, entry, row.float()) for entry, row in enumerate(rows)])
    assert_same(call["kv_comp"], before)
    read = cache.read(call["block_offsets"][0], 4)
    assert_same(read.cpu(), spec.read(cache, call["block_offsets"][0], 4).float())


def hard_values(format):
    """Ties between codes, zeros of both signs, tiny groups, and what saturates."""
    steps = spec.E2M1 if format == "mxfp4" else spec.E4M3
    ties = torch.cat([steps[-1:], (steps[1:] + steps[:-1]) / 2, steps[:1]])
    ties = ties[torch.arange(128) % len(ties)]
    tiny = torch.randn(128)
    rows = [
        torch.cat([ties, -ties, torch.zeros(128), tiny * 1e-37]),
        torch.cat([tiny * 1e3, tiny * 1e-5, tiny * 1e30, tiny]),
    ]
    rows[1][[5, 400]] = torch.nan
    return rows


@pytest.mark.parametrize("format", ["fp8", "fp8_scaled", "mxfp4", "flashmla"])
def test_hard_values(format, device):
    for values in hard_values(format):
        cache, call = arguments(torch.ones(1, 512), format, device)
        call |= {"rms_weight": values.to(device), "rms_eps": 0.0, "position_ids": int32([0], device)}
        call["kv_out"] = torch.zeros_like(call["kv_comp"])
        kv.compressor_postprocess_scatter(**call)
        torch.testing.assert_close(call["kv_out"][0].cpu(), values, rtol=0, atol=0, equal_nan=True)
        assert_bytes(cache, call["block_offsets"], [(0, 0, call["kv_out"][0].cpu())])


@pytest.mark.parametrize("rope", [0, 6, 128])
def test_other_rotary_widths_and_narrow_gains(rope, device):
    cache, call = arguments(torch.randn(2, 128), "fp32", device, rope=rope)
    call["rms_weight"] = call["rms_weight"].bfloat16()
    kv.compressor_postprocess_scatter(**call)
    torch.testing.assert_close(
        spec.read(cache, call["block_offsets"][0], 2).float(), transformed(call).float()
    )


@pytest.mark.parametrize(("format", "scale_type"), [("fp8_scaled", torch.float32), ("mxfp4", torch.uint8)])
def test_which_rows_go_where_with_the_optional_outputs(format, scale_type, device):
    _, call = arguments(torch.randn(14, 128), format, device)
    cache, table = paged(format, 128, 40, 8, device, 1)
    counts, real, starts = [0] * 40, [0] * 40, [0] * 40
    counts[1], counts[33], counts[39], real[1], real[33], real[39], starts[33], starts[39] = (
        3,
        6,
        3,
        2,
        6,
        3,
        2,
        7,
    )
    table[33, 3], table[33, 4], call["compressed_mask"][6], call["position_ids"][7] = (
        -1,
        cache.pages,
        False,
        40,
    )
    data, scales = (len(x) for x in spec.encode(torch.ones(128), format))
    call |= {
        "kv_out": torch.zeros_like(call["kv_comp"]),
        "kv_cache": cache.data.fill_(GUARD).view(-1, 2),
        "num_outputs": int32(real, device),
        "cu_kv_comp": int32([0, *counts], device).cumsum(0).int(),
        "start_pos": int32(starts, device),
        "block_offsets": table,
        "tokens_per_block": 1,
        "quant_output": torch.zeros(14, data, dtype=torch.uint8, device=device),
        "scale_output": torch.zeros(14, scales, dtype=torch.uint8, device=device).view(scale_type),
    }
    kv.compressor_postprocess_scatter(**call)
    rows, places = (
        call["kv_out"].cpu(),
        {0: (1, 0), 1: (1, 1), 3: (33, 2), 8: (33, 7), 9: (39, 7), 10: (39, 8)},
    )
    assert rows.any(1).nonzero().flatten().tolist() == list(places)
    assert_bytes(cache, table, [(*place, rows[row]) for row, place in places.items()])
    for part, name in enumerate(["quant_output", "scale_output"]):
        expected = [spec.encode(x, format)[part] * (row in places) for row, x in enumerate(rows)]
        assert_same(call[name].cpu().view(torch.uint8), torch.stack(expected))


def test_flashmla_pages_as_engines_stride_them(device):
    assert [kv.PagedCache.zeros(1, "flashmla", 512, rows).data.numel() for rows in (64, 2)] == [37440, 1728]
    _, call = arguments(torch.randn(3, 512), "flashmla", device, page_rows=2)
    call["kv_out"] = torch.zeros_like(call["kv_comp"])
    for step, shape in [(1728, None), (1168, (2, 1168)), (2304, (2, 2, 584))]:
        memory = torch.full((2, step), GUARD, dtype=torch.uint8, device=device)
        given_as = memory.flatten() if shape is None else memory[:, :1168].view(shape)
        kv.compressor_postprocess_scatter(**call | {"kv_cache": given_as})
        placed = [(0, entry, row) for entry, row in enumerate(call["kv_out"].cpu())]
        assert_bytes(kv.PagedCache(memory, "flashmla", 512, 2), call["block_offsets"], placed)


def test_no_rows(device):
    cache, call = arguments(torch.randn(0, 128), "fp8", device)
    kv.compressor_postprocess_scatter(**call)
    assert (cache.data == GUARD).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [16, 128, 512])
def test_hadamard(width, dtype, device):
    whole = torch.randn(2, 3, width + 1, dtype=dtype, device=device)
    for x in (whole[..., 1:], whole.flatten()[1 : width + 1], whole[..., 1:].clone(), whole[:0, :, 1:]):
        got = kv.hadamard(x)
        torch.testing.assert_close(got.cpu(), (x.cpu().double() @ spec.hadamard_matrix(width)).to(dtype))
        learning = kv.hadamard(x.clone().requires_grad_())
        assert learning.requires_grad
        assert torch.equal(learning, got)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_scale_type": 4}, "must be 0, 1, 2, 3 or 584"),
        ({"cache_scale_type": 584}, "head size of 512"),
        ({"nope_dim": 63, "rope_dim": 65}, "even in number"),
        ({"nope_dim": 32}, r"kv_comp must have shape \(any, 96\)"),
        ({"tokens_per_block": 0}, "tokens_per_block must be from 1"),
        ({"compressed_mask": int32([1, 1])}, "compressed_mask must be torch.bool"),
        ({"cos_sin_table": torch.zeros(40, 64)}, r"cos_sin_table must have shape \(any, 2, 32\)"),
        ({"position_ids": int32([0])}, r"position_ids must have shape \(2 or more\)"),
        ({"quant_output": torch.zeros(2, 128, dtype=torch.uint8)}, "rows of 64 bytes"),
        ({"kv_cache": torch.zeros(9, 400)[:, ::2]}, "pages of 204 contiguous bytes"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kv.compressor_postprocess_scatter(**arguments(torch.ones(2, 128), "mxfp4", "cpu")[1] | change)
