"""The oracle: the docs, an entry at a time and mostly in float64. It shares no code with the library."""

import math

import torch

SIZES = {
    "bf16": (2, 0),
    "fp16": (2, 0),
    "fp32": (4, 0),
    "fp8": (1, 0),
    "fp8_scaled": (1, 1 / 32),
    "mxfp4": (0.5, 1 / 32),
}
PLAIN = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()


def state_rows(tokens, ape):
    values, gates = tokens.float().chunk(2, 1)
    return values, gates + ape[torch.arange(len(tokens)) % len(ape)]


def pool(values, gates, ratio):
    width, rows = values.shape[1] // (2 if ratio == 4 else 1), []
    for w in range(len(values) // ratio):
        slots = [(p, values.shape[1] - width) for p in range(w * ratio, (w + 1) * ratio)]
        slots += [(p, 0) for p in range(4 * w - 4, 4 * w) if ratio == 4 and p >= 0]
        v, g = (torch.stack([x[p, c : c + width] for p, c in slots]).double() for x in (values, gates))
        rows.append((g.softmax(0) * v).sum(0))
    return torch.stack(rows) if rows else torch.zeros(0, width).double()


def hadamard_matrix(width):
    signs = [[(-1) ** (i & k).bit_count() for k in range(width)] for i in range(width)]
    return torch.tensor(signs).double() / math.sqrt(width)


def transform(rows, gains, turns, hadamard=False, eps=1e-6):
    x = rows.double()
    x = x / (x.square().mean(1, keepdim=True) + eps).sqrt() * gains.double()
    plain = x.shape[1] - 2 * turns.shape[2]
    pairs = torch.complex(x[:, plain::2], x[:, plain + 1 :: 2]) * torch.complex(*turns.double().unbind(1))
    x = torch.cat([x[:, :plain], torch.view_as_real(pairs).flatten(1)], 1)
    return x @ hadamard_matrix(x.shape[1]) if hadamard else x


def entries(tokens, weights, hadamard=False):
    """A sequence's whole cache, before quantization."""
    ape, gains, table = weights
    pooled = pool(*state_rows(tokens, ape), len(ape))
    return transform(pooled, gains, table[torch.arange(len(pooled)) * len(ape)], hadamard)


def _nearest(x, steps):
    """The code of the nearest magnitude, the even one of two, under the sign."""
    distance = (x.abs().clamp(max=steps[-1]).double()[..., None] - steps.double()).abs()
    nearest = distance == distance.amin(-1, keepdim=True)
    code = (nearest * (2 - torch.arange(len(steps)) % 2)).argmax(-1) + x.signbit() * (
        8 if len(steps) == 8 else 128
    )
    return torch.where(x.isnan(), len(steps) | 1 if len(steps) > 8 else 7, code).to(torch.uint8).flatten()


def _peaks(x, size):
    groups = x.view(-1, size)
    return groups, torch.where(groups.isnan(), 0, groups.abs()).amax(1, keepdim=True)


def encode(x, format):
    """The data bytes and scale bytes of one float32 row."""
    none = torch.zeros(0, dtype=torch.uint8)
    if format in PLAIN:
        return x.to(PLAIN[format]).view(torch.uint8), none
    if format == "fp8":
        return _nearest(x, E4M3), none
    if format == "fp8_scaled":
        groups, peak = _peaks(x, 128)
        mantissa, exponent = peak.double().frexp()  # so that the factor has no limit to its range
        factor = torch.where(peak == 0, 1, (448 / mantissa).float())
        scaled = (groups.double() * 2.0 ** -exponent.double()).float() * factor
        return _nearest(scaled, E4M3), (peak.double() / 448).float().flatten().view(torch.uint8)
    if format == "mxfp4":
        groups, peak = _peaks(x, 32)
        power = (peak.clamp(min=6 * 2.0**-126) * torch.tensor(1 / 6)).double().log2().ceil()
        codes = _nearest(groups.double() / 2**power, E2M1)
        return codes[::2] + 16 * codes[1::2], (power.flatten() + 127).to(torch.uint8)
    groups, peak = _peaks(x[:448].bfloat16().float(), 64)
    power = (peak.clamp(min=1e-4).double() / 448).log2().ceil()
    data = torch.cat([_nearest(groups.double() / 2**power, E4M3), x[448:].bfloat16().view(torch.uint8)])
    return data, torch.cat([power.flatten() + 127, torch.zeros(1)]).to(torch.uint8)


def decode(data, scales, format):
    if format in PLAIN:
        return data.view(PLAIN[format]).double()
    if format == "mxfp4":
        codes = torch.stack([data % 16, data // 16], 1).flatten().long()
        return torch.cat([E2M1, -E2M1])[codes] * (2.0 ** (scales.double() - 127)).repeat_interleave(32)
    x = data[: 448 if format == "flashmla" else None].view(torch.float8_e4m3fn).double()
    if format == "flashmla":
        x = x * (2.0 ** (scales[:7].double() - 127)).repeat_interleave(64)
        return torch.cat([x, data[448:].view(torch.bfloat16).double()])
    return x if format == "fp8" else x * scales.view(torch.float32).repeat_interleave(128)


def entry_bytes(pages, cache, blocks, entry):
    """Views of an entry's data and scales in `pages`, which is like `cache.data`."""
    data, scales = (
        (576, 8) if cache.format == "flashmla" else (int(n * cache.head_dim) for n in SIZES[cache.format])
    )
    rows = cache.tokens_per_block
    page, place = pages[blocks[entry // rows]], entry % rows
    return page[place * data :][:data], page[rows * data + place * scales :][:scales]


def read(cache, blocks, count):
    pages, blocks = cache.data.cpu(), blocks.tolist()
    rows = [
        decode(*(x.clone() for x in entry_bytes(pages, cache, blocks, e)), cache.format) for e in range(count)
    ]
    return torch.stack(rows) if rows else torch.zeros(0, cache.head_dim).double()


def scores(q, weights, keys):
    return (weights.double() @ (q.double() @ keys.T).relu()) / math.sqrt(q.numel())


def attention(q, sinks, rows):
    logits = torch.cat([q.double() @ rows.T / math.sqrt(512), sinks.double()[:, None]], 1)
    return logits.softmax(1)[:, :-1] @ rows
