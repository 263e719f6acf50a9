"""The op that turns pooled rows into cache entries, with TensorRT-LLM's arguments."""

import operator
from functools import lru_cache
from math import prod

import torch

from bitpress._core import backend, kinds
from bitpress._core.checks import FLOATS, Facts, facts
from bitpress._core.graphs import needs_operator, register
from bitpress._core.lazy import load
from bitpress.kv import job
from bitpress.kv.arguments import (
    ANY,
    FP32,
    INT32,
    Plan,
    address,
    bind,
    byte_steps,
    check_device,
    dense,
    expect,
    in_rows,
    written,
)
from bitpress.kv.geometry import check_rotation, measure

Tensor = torch.Tensor
_LANES = 128


def compressor_postprocess_scatter(
    kv_comp: Tensor,
    kv_out: Tensor | None,
    rms_weight: Tensor,
    rms_eps: float,
    cos_sin_table: Tensor,
    position_ids: Tensor,
    nope_dim: int,
    rope_dim: int,
    kv_cache: Tensor,
    num_outputs: Tensor,
    cu_kv_comp: Tensor,
    start_pos: Tensor,
    block_offsets: Tensor,
    compressed_mask: Tensor,
    tokens_per_block: int,
    cache_scale_type: int,
    rotate_activation: bool,
    quant_output: Tensor | None = None,
    scale_output: Tensor | None = None,
) -> None:
    """Applies RMSNorm, RoPE and optionally the Hadamard transform to rows, and quantizes them into the cache.

    Row `cu_kv_comp[b] + j`, for j below `num_outputs[b]`, becomes entry `start_pos[b] + j` of sequence b.
    `cache_scale_type` is 0 to 3, or 584 for FlashMLA's layout. Never waits for the device.
    """
    (_scatter_op if needs_operator() else _scatter)(
        *(kv_comp, kv_out, rms_weight, rms_eps, cos_sin_table, position_ids, nope_dim, rope_dim, kv_cache),
        *(num_outputs, cu_kv_comp, start_pos, block_offsets, compressed_mask, tokens_per_block),
        *(cache_scale_type, rotate_activation, quant_output, scale_output),
    )


def _scatter(
    kv_comp: Tensor,
    kv_out: Tensor | None,
    gains: Tensor,
    eps: float,
    cos_sin: Tensor,
    position_ids: Tensor,
    nope: int,
    rope: int,
    cache: Tensor,
    num_outputs: Tensor,
    cu_kv_comp: Tensor,
    start_pos: Tensor,
    table: Tensor,
    mask: Tensor,
    rows: int,
    cache_type: int,
    mix: bool,
    quant_output: Tensor | None = None,
    scale_output: Tensor | None = None,
) -> None:
    inputs = (
        in_rows(kv_comp, "kv_comp"),
        dense(gains, "rms_weight"),
        dense(cos_sin, "cos_sin_table", 4),
        dense(position_ids, "position_ids", 4),
        dense(num_outputs, "num_outputs", 4),
        dense(cu_kv_comp, "cu_kv_comp", 4),
        dense(start_pos, "start_pos", 4),
        in_rows(table, "block_offsets", 4),
        dense(mask, "compressed_mask", 1),
    )
    scaled = cache_type in (job.FP8_SCALED, job.MXFP4)
    written(cache, "kv_cache", 4 if scaled else 16)
    outputs = (
        None if kv_out is None else written(kv_out, "kv_out"),
        written(quant_output, "quant_output", 4) if scaled and quant_output is not None else None,
        written(scale_output, "scale_output", 4) if scaled and scale_output is not None else None,
    )
    known = (None if x is None else facts(x) for x in outputs)
    start, sizes = _plan(
        float(eps), nope, rope, rows, cache_type, bool(mix), (*map(facts, inputs), facts(cache)), *known
    )
    at = *map(Tensor.data_ptr, inputs), cache.data_ptr(), *map(address, outputs)
    if start:
        start(at)
    else:
        load("bitpress.kv.cpu.scatter").scatter(at, sizes, (inputs, cache, outputs))


def _check_copy(x: Facts, name: str, device: torch.device, rows: int, row_bytes: int) -> None:
    expect(x, name, device, (ANY,) * max(len(x[2]), 2), (x[1],), rows)
    whole = torch.empty_strided(x[2], x[3], device="meta").is_contiguous()
    if not whole or prod(x[2][1:]) * x[1].itemsize != row_bytes:
        raise ValueError(
            f"{name} must be contiguous rows of {row_bytes} bytes, got {x[1]} of shape {tuple(x[2])}"
        )


@lru_cache(1024, typed=True)
def _plan(
    eps: float,
    nope: int,
    rope: int,
    page_rows: int,
    cache_type: int,
    mix: bool,
    tensors: tuple[Facts, ...],
    kv_out: Facts | None,
    quant_output: Facts | None,
    scale_output: Facts | None,
) -> Plan:
    kv_comp, gains, cos_sin, position_ids, num_outputs, cu_kv_comp, start_pos, table, mask, cache = tensors
    nope, rope, page_rows, cache_type = map(operator.index, (nope, rope, page_rows, cache_type))
    device, width = kv_comp[0], nope + rope
    if cache_type not in (0, job.FP8, job.FP8_SCALED, job.MXFP4, job.FLASHMLA):
        raise ValueError(f"cache_scale_type must be 0, 1, 2, 3 or 584, got {cache_type}")
    expect(kv_comp, "kv_comp", device, (ANY, width))
    expect(num_outputs, "num_outputs", device, (ANY,), INT32)
    layout, rows, batch = cache_type or FLOATS[kv_comp[1]], kv_comp[2][0], num_outputs[2][0]
    check_device(cache, "kv_cache", device)
    geometry = measure(cache, "kv_cache", layout, width, page_rows, by_shape=layout == job.FLASHMLA)
    check_rotation(layout, width, rope, mix)
    expect(gains, "rms_weight", device, (width,))
    expect(cos_sin, "cos_sin_table", device, (ANY, 2, rope // 2), FP32)
    expect(position_ids, "position_ids", device, (ANY,), INT32, rows)
    expect(cu_kv_comp, "cu_kv_comp", device, (ANY,), INT32, batch + 1)
    expect(start_pos, "start_pos", device, (ANY,), INT32, batch)
    expect(table, "block_offsets", device, (ANY, ANY), INT32, batch)
    expect(mask, "compressed_mask", device, (ANY,), (torch.bool,), rows)
    if kv_out:
        expect(kv_out, "kv_out", device, (ANY, width), (kv_comp[1],), rows)
    if quant_output:
        _check_copy(quant_output, "quant_output", device, rows, job.data_bytes(layout, width))
    if scale_output:
        _check_copy(scale_output, "scale_output", device, rows, job.scale_bytes(layout, width))
    steps = kv_comp[3][0] * kv_comp[1].itemsize, byte_steps(kv_out, "kv_out")[0] if kv_out else 0
    sizes = rows, *steps, kinds.float_bits(eps), cos_sin[2][0], batch
    floats = FLOATS[kv_comp[1]], FLOATS[gains[1]]
    if not backend.uses_triton(device):
        return None, ((*sizes, *floats, rope, int(mix)), geometry.cpu_sizes(table))
    search_step = 1 << (batch.bit_length() - 1) // 5 * 5 if batch > 1 else 0
    constants = *floats, layout, width, page_rows, rope, mix, _LANES
    programs = -(-rows * width // (_LANES * job.CHANNELS)) if batch else 0
    return bind(
        device, "scatter.SCATTER", programs, ((*sizes, search_step), geometry.sizes(table)), constants
    ), ()


_scatter_op = register(
    "compressor_postprocess_scatter(Tensor kv_comp, Tensor(a!)? kv_out, Tensor rms_weight, float rms_eps,"
    " Tensor cos_sin_table, Tensor position_ids, SymInt nope_dim, SymInt rope_dim, Tensor(b!) kv_cache,"
    " Tensor num_outputs, Tensor cu_kv_comp, Tensor start_pos, Tensor block_offsets, Tensor compressed_mask,"
    " SymInt tokens_per_block, SymInt cache_scale_type, bool rotate_activation,"
    " Tensor(c!)? quant_output=None, Tensor(d!)? scale_output=None) -> ()",
    _scatter,
)
