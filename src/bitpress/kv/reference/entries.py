"""From pooled rows to the bytes of cache entries, and back."""

import torch

from bitpress._core.checks import FLOATS
from bitpress.kv import job
from bitpress.kv.hadamard import hadamard

_PLAIN = {kind: dtype for dtype, kind in FLOATS.items()}
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def transform(
    x: torch.Tensor, gains: torch.Tensor, eps: float, turns: torch.Tensor, mix: bool
) -> torch.Tensor:
    """RMSNorm, RoPE with each row's `turns` of shape (2, pairs), and if asked the Hadamard transform."""
    x = x.float()
    x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * gains.float()
    plain, (cosine, sine) = x.shape[-1] - 2 * turns.shape[-1], turns.unbind(1)
    a, b = x[:, plain::2], x[:, plain + 1 :: 2]
    x[:, plain::2], x[:, plain + 1 :: 2] = a * cosine - b * sine, b * cosine + a * sine
    return hadamard(x) if mix else x


def _in_groups(x: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The groups, and their largest magnitudes, NaN aside."""
    groups = x.unflatten(1, (-1, size))
    return groups, groups.abs().nan_to_num(0, torch.inf).amax(-1, keepdim=True)


def _power_above(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    code = (x.view(torch.int32) + 0x7FFFFF) >> 23
    return code.to(torch.uint8).flatten(1), ((254 - code).clamp(min=0) << 23).view(torch.float32)


def _e4m3(x: torch.Tensor) -> torch.Tensor:
    codes = x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    return codes.masked_fill(x.isnan(), 0x7F).flatten(1)


def _e2m1(x: torch.Tensor) -> torch.Tensor:
    x = x.flatten(1).nan_to_num(6)
    size = x.abs()  # a code is the least of the lines through the format's steps
    codes = (size * 2).round().minimum(size.round() + 2).minimum((size / 2).round() + 4).clamp(max=7)
    codes = codes.to(torch.uint8) | x.signbit().to(torch.uint8) << 3
    return codes[:, ::2] | codes[:, 1::2] << 4


def encode(x: torch.Tensor, layout: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The data bytes and the scale bytes of float32 rows."""
    top = x.new_tensor(448.0)  # a Python number would divide as its reciprocal
    if layout == job.FP8_SCALED:
        groups, peak = _in_groups(x, 128)
        lift = torch.where(peak < 2.0**-64, 2.0**64, 1.0).float()
        factor = torch.where(peak == 0, 1.0, top / (peak * lift))
        return _e4m3(groups * lift * factor), (peak / top).flatten(1).view(torch.uint8)
    if layout == job.MXFP4:
        groups, peak = _in_groups(x, 32)
        scales, factor = _power_above(peak.clamp(min=6 * 2.0**-126) * (1 / 6))
        return _e2m1(groups * factor), scales
    if layout == job.FLASHMLA:
        x = x.bfloat16()
        groups, peak = _in_groups(x[:, : job.FLASHMLA_PLAIN].float(), 64)
        scales, factor = _power_above(peak.clamp(min=1e-4) / top)
        data = torch.cat([_e4m3(groups * factor), x[:, job.FLASHMLA_PLAIN :].view(torch.uint8)], 1)
        return data, torch.nn.functional.pad(scales, (0, 1))
    data = _e4m3(x) if layout == job.FP8 else x.to(_PLAIN[layout]).view(torch.uint8)
    return data, data[:, :0]


def _scaled(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return torch.mul(x.unflatten(1, (scales.shape[1], -1)), scales.float()[..., None]).flatten(1)


def _from_e4m3(data: torch.Tensor) -> torch.Tensor:
    values: torch.Tensor = (
        torch.arange(256, dtype=torch.uint8, device=data.device).view(torch.float8_e4m3fn).float()
    )
    return values.index_select(0, data.flatten().int()).view(data.shape)  # quicker than a cast on a CPU


def decode(data: torch.Tensor, scales: torch.Tensor, layout: int) -> torch.Tensor:
    if layout == job.FP8:
        return _from_e4m3(data)
    if layout == job.FP8_SCALED:
        return _scaled(_from_e4m3(data), scales.view(torch.float32))
    if layout == job.MXFP4:
        sizes = torch.tensor(_E2M1, dtype=torch.float32, device=data.device)
        values = torch.cat([sizes, -sizes])
        pairs = torch.cartesian_prod(values, values).flip(1).index_select(0, data.flatten().int())
        return _scaled(pairs.view(len(data), 2 * data.shape[1]), scales.view(torch.float8_e8m0fnu))
    if layout == job.FLASHMLA:
        plain = _scaled(_from_e4m3(data[:, : job.FLASHMLA_PLAIN]), scales[:, :7].view(torch.float8_e8m0fnu))
        return torch.cat([plain, data[:, job.FLASHMLA_PLAIN :].view(torch.bfloat16).float()], 1)
    return data.view(_PLAIN[layout]).float()
