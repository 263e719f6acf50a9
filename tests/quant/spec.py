"""The formats written out in plain PyTorch, from docs/quantization.md. Shares no code with the library."""

import torch

from tests.helpers import assert_same

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def nibbles(codes, high_first=False):
    pair = [codes & 15, codes >> 4]
    return torch.stack(pair[::-1] if high_first else pair, -1).flatten(-2)


def paired(values):
    values = torch.nn.functional.pad(values.to(torch.uint8), (0, values.shape[-1] % 2))
    return values[..., ::2] | values[..., 1::2] << 4


def tile_places(rows, groups):
    n, j = torch.arange(rows)[:, None], torch.arange(groups)
    return 512 * (n // 128 * -(-groups // 4) + j // 4) + 16 * (n % 32) + 4 * (n % 128 // 32) + j % 4


def tiled(scales):
    rows, groups = scales.shape
    flat = torch.zeros(-(-rows // 128) * -(-groups // 4) * 512, dtype=torch.uint8)
    flat[tile_places(rows, groups)] = scales.view(torch.uint8)
    return flat.view(scales.dtype)


def _values(codes, format):
    if format.element in ("e2m1", "uint4"):
        fields = nibbles(codes, format.high_first)
        return E2M1[fields.long()] if format.element == "e2m1" else fields.float()
    types = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "uint8": torch.uint8, "int8": torch.int8}
    return codes.view(types[format.element]).float()


def expanded(q, dtype):
    q = q.to("cpu")
    format, (rows, columns) = q.format, q.shape[-2:][:: -1 if q.format.transposed else 1]
    down, across = (
        torch.arange(n) // (b or 1 << 40) for n, b in zip((rows, columns), format.block, strict=True)
    )
    across = across if q.group_index is None else q.group_index.long()

    def for_each_weight(x):
        x = x.float()
        if format.tiled_scales:
            x = x.flatten(-2)[..., tile_places(*x.shape[-2:])]
        return x[..., down, :][..., across]

    v, s = _values(q.codes, format)[..., :rows, :columns], for_each_weight(q.scales)
    if q.zero_points is not None:
        v = v - for_each_weight(q.zero_points)
    elif format.element.startswith("uint"):
        v = v - 2 ** (format.bits - 1)
    w = v * s
    if q.global_scale is not None:
        g = torch.as_tensor(q.global_scale, dtype=torch.float32)
        g = g.reshape(*(q.shape[:-2] if g.numel() != 1 else ()), 1, 1)
        if format.rounding == "value":
            w = w * ((1 / g.double()).float() if format.global_divides else g)
        else:
            through = dtype if format.rounding == "output" else torch.float32
            g = g.to(through).float()
            w = v * (s / g if format.global_divides else s * g).to(through).float()
    w = (w if q.column_scales is None else w * q.column_scales).to(dtype)
    return w.mT if format.transposed else w


def assert_same_numbers(got, expected):
    """The same bits, where every NaN is the one that the library writes."""
    integers = torch.int32 if expected.dtype == torch.float32 else torch.int16
    expected = expected.cpu()
    bits = expected.view(integers).masked_fill(expected.isnan(), torch.iinfo(integers).max)
    assert_same(got, bits.view(expected.dtype))


def _e2m1(y):
    m = y.abs()
    steps = [m > 0.25, m >= 0.75, m > 1.25, m >= 1.75, m > 2.5, m >= 3.5, m > 5]
    return sum(step.to(torch.uint8) for step in steps) + 8 * y.signbit().to(torch.uint8)


def quantized(w, name, group):
    """Codes, scales and the global scale."""
    x, top, columns = w.cpu().float(), torch.finfo(w.dtype), w.shape[-1]
    group, overall = group or columns, None
    a = torch.nn.functional.pad(x.abs(), (0, -columns % group)).unflatten(-1, (-1, group)).amax(-1)
    if name == "nvfp4":
        peak = a.amax((-2, -1), keepdim=True).clamp(max=torch.finfo(torch.bfloat16).max)
        overall = torch.where(peak == 0, 1, (1 / peak * 2688).clamp(max=2.0**127))
        scales = (overall * (a / 6)).clamp(max=448).to(torch.float8_e4m3fn).float()
        scales = torch.where(scales == 0, 0.125, scales)
        divisors, scales, overall = scales / overall, scales.to(torch.float8_e4m3fn), overall[..., 0, 0]
    elif name == "mxfp4":
        fraction, exponent = a.frexp()
        byte = torch.where(a == 0, 0, exponent + 124 + (fraction >= 0.875))
        scales = (
            byte.clamp(0, 140 if w.dtype == torch.float16 else 252).to(torch.uint8).view(torch.float8_e8m0fnu)
        )
        divisors = scales.float()
    else:
        reach, bound = {"fp8": (448, 512), "int8": (127.5, 128), "int4": (7.5, 8)}[name]
        scales = torch.where(a == 0, 1, a / reach).to(w.dtype)
        scales = torch.where(scales < top.tiny, scales.nextafter(torch.ones_like(scales)), scales)
        scales = scales.clamp(max=top.max / bound)
        divisors = scales.float()
    y = x / divisors.repeat_interleave(group, -1)[..., :columns]
    if name == "fp8":
        return y.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8), scales, overall
    if name == "int8":
        return (y.round().clamp(-128, 127) + 128).to(torch.uint8), scales, overall
    if name == "int4":
        return paired(torch.nn.functional.pad(y, (0, columns % 2)).round().clamp(-8, 7) + 8), scales, overall
    return paired(_e2m1(y)), scales, overall
