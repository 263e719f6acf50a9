"""GPTQ and AWQ, also as auto-round writes them. Both are stored by columns, and are turned on reading."""

from collections.abc import Callable

import torch

from bitpress.quant.dialects.catalog import FLOATS, Catalog, Layer, Read, Settings, fields
from bitpress.quant.dialects.patterns import matches
from bitpress.quant.format import Format
from bitpress.quant.tensor import QuantizedTensor

_AUTO_ROUND = {
    "auto_round:auto_gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "gemm",
}
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word holds each of its eight rows


def _layout(settings: Settings, keys: list[str], options: list[str]) -> str:
    named = sorted({settings.choice(key, options) for key in keys if settings.get(key, str)})
    if len(named) > 1:
        raise ValueError(f"{settings.name} contradicts itself: it names both {named[0]} and {named[1]}")
    return named[0] if named else options[0]


def find_gptq(catalog: Catalog, settings: Settings) -> None:
    settings.choice("is_marlin_format", [False], False)
    _find(catalog, settings, _layout(settings, ["checkpoint_format", "format"], ["gptq", "gptq_v2"]))


def find_awq(catalog: Catalog, settings: Settings) -> None:
    _find(catalog, settings, _layout(settings, ["version", "format"], ["gemm"]))


def find_auto_round(catalog: Catalog, settings: Settings) -> None:
    settings.choice("data_type", ["int", "int_sym", "int_asym"], "int")
    _find(catalog, settings, _AUTO_ROUND[settings.choice("packing_format", _AUTO_ROUND)])


def _find(catalog: Catalog, settings: Settings, layout: str) -> None:
    dynamic, extra = settings.child("dynamic"), settings.child("extra_config")
    patterns = [key for key in extra.values if set(key) & set("*+?\\[(^$|")]
    for layer in catalog.layers("qweight"):
        overrides = [
            dynamic.child(key)
            for key in dynamic.values
            if key[:2] != "-:" and matches(key.removeprefix("+:"), layer.name)
        ]
        overrides += [extra.child(layer.name)] if layer.name in extra.values else []
        overrides += [extra.child(key) for key in patterns if matches(key, layer.name)]
        own = Settings(settings.values | overrides[0].values, overrides[0].name) if overrides else settings
        _add(layer, own, layout)


def _add(layer: Layer, settings: Settings, layout: str) -> None:
    awq, group = layout == "gemm", settings.group_size()
    bits = settings.choice("bits", [4] if awq else [4, 8])
    each, codes = 32 // bits, layer.matrix("qweight", ["I32"], stacked=False)
    columns, rows = (
        (codes.shape[0], codes.shape[1] * each) if awq else (codes.shape[0] * each, codes.shape[1])
    )
    format = Format(f"uint{bits}", (1, group))
    groups = format.grid(rows, columns)[1]
    scales = layer.part("scales", FLOATS, [groups, rows])
    zeros = layer.part("qzeros", ["I32"], [groups, -(-rows // each)])
    ordered = not awq and (layer.has("g_idx") or (settings.get("desc_act", bool) and groups > 1))
    index = layer.part("g_idx", ["I32", "I64"], [columns]) if ordered else None
    symmetric = not awq and settings.get("sym", bool)
    zero_points = _zero_reader(settings, layout, bits)

    def build(read: Read) -> QuantizedTensor:
        points = zero_points(read(zeros))[:, :rows].T
        centred = bool((points == 1 << (bits - 1)).all())
        if symmetric and not centred:
            version = "v1" if layout == "gptq" else "v2"
            raise ValueError(f"its qzeros contradict the metadata, which says symmetric GPTQ {version}")
        order = read(index) if index else None
        if order is not None and order.equal(torch.arange(columns).to(order) // (group or columns)):
            order = None
        data = _turn_awq(read(codes)) if awq else read(codes).T.contiguous().flatten().view(torch.uint8)
        data = data.view(rows, format.row_bytes(columns))
        return QuantizedTensor(
            format,
            data,
            read(scales).T,
            shape=(rows, columns),
            zero_points=None if centred else points,
            group_index=order,
        )

    layer.add((rows, columns), build)


def _zero_reader(settings: Settings, layout: str, bits: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """v1 stores each zero point less one, and its producers disagree on what a field of all ones means."""
    producer = str(settings.child("meta").values.get("quantizer")).lower()
    by_auto_round = "autoround_version" in settings.values or "packing_format" in settings.values

    def read(words: torch.Tensor) -> torch.Tensor:
        if layout == "gemm":
            return fields(words[..., None], 4)[..., _AWQ_FIELDS].flatten(-2)
        if layout == "gptq_v2":
            return fields(words, bits)
        if "gptqmodel" in producer:  # it subtracts from whole words, with borrows
            return fields(words + 0xFFFFFFFF // ((1 << bits) - 1), bits)
        stored = fields(words, bits)
        if not (by_auto_round and bits == 4) and (stored == (1 << bits) - 1).any():
            raise ValueError(
                "its GPTQ v1 qzeros have a field of all ones, which producers read in different ways,"
                " and the metadata names none of them"
            )
        return stored.add(1)

    return read


def _turn_awq(words: torch.Tensor) -> torch.Tensor:
    """From words of eight rows of one column, to bytes of two columns of one row."""
    words = torch.nn.functional.pad(words, (0, 0, 0, 1)) if len(words) % 2 else words
    first, second, low = words[0::2], words[1::2], 0x0F0F0F0F
    halves = torch.stack([first & low | (second & low) << 4, first >> 4 & low | second & ~low], -1)
    # Byte 2a + b of half h is row 4b + 2h + a.
    rows = halves.flatten().view(torch.uint8).view(*first.shape, 2, 2, 2)
    return rows.permute(1, 4, 2, 3, 0).contiguous()
