"""A model's matrix as pieces whose rows follow one another, each quantized or compressed in its own way."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate

import torch

from bitpress._core.graphs import needs_operator
from bitpress.lossless.ops import compress
from bitpress.matmul import ops, weights
from bitpress.quant.encode.ops import PRESETS, quantize
from bitpress.quant.format import nibbles
from bitpress.quant.tensor import QuantizedTensor

FORMATS = ("lossless", *PRESETS)


class Piece:
    """A weight in its flat form. Its column j is the matrix's `order[j]`, if there is an order."""

    def __init__(self, tensors: weights.Tensors, numbers: Sequence[int]) -> None:
        *self.parts, self.order = tensors
        self.numbers = tuple(numbers)

    @classmethod
    def of(cls, weight: weights.Weight, order: torch.Tensor | None = None) -> "Piece":
        parts, numbers = weights.flatten(weight)
        return cls([*parts, order], numbers)

    @property
    def tensors(self) -> list[torch.Tensor | None]:
        return [*self.parts, self.order]

    @cached_property
    def weight(self) -> weights.Weight:
        return weights.unflatten(self.parts, self.numbers)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Piece":
        return Piece([None if part is None else change(part) for part in self.tensors], self.numbers)

    def in_order(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self.order is None else torch.empty_like(rows).index_copy_(1, self.order, rows)


Matrix = tuple[Piece, ...]


def check_format(format: str) -> None:
    if format not in FORMATS:
        raise ValueError(f"format must be one of {list(FORMATS)}, got {format!r}")


def satisfies(weight: weights.Weight, format: str) -> bool:
    """Whether compressing a weight to `format` would only round it again."""
    if format == "lossless" or not isinstance(weight, QuantizedTensor):
        return format == "lossless"
    has, wanted = weight.format, PRESETS[format][0]
    alike = has.element.removeprefix("u") == wanted.element.removeprefix("u")
    return alike and (has.element != "e2m1" or has.block == wanted.block)


def shrink(matrix: torch.Tensor, format: str) -> Piece:
    return Piece.of(compress(matrix) if format == "lossless" else quantize(matrix, format))


def repack(q: QuantizedTensor) -> Piece:
    """Sorts scattered groups of columns into runs, as the fused kernel needs them. No value changes."""
    format, (rows, columns), parts = q.format, q.shape, q._parts()
    # The matrices of a stack share these, and a state dict with shared tensors cannot be saved.
    own = [part.clone() if isinstance(part, torch.Tensor) else part for part in parts[3:]]
    q = q._of(q._layout, [*parts[:3], *own])
    if q.group_index is None or format.transposed or format.high_first or not format.block[1]:
        return Piece.of(q)
    groups, order = q.group_index.sort(stable=True)
    if (groups != torch.arange(columns, device=q.device) // format.block[1]).any():
        return Piece.of(q)
    if format.bits == 4:
        codes = nibbles(q.codes[:rows])[:, torch.nn.functional.pad(order, (0, columns % 2))]
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    else:
        codes = q.codes[:rows, order]
    factors = None if q.column_scales is None else q.column_scales[order]
    others = {"zero_points": q.zero_points, "global_scale": q.global_scale, "column_scales": factors}
    return Piece.of(QuantizedTensor(format, codes, q.scales, shape=q.shape, **others), order)  # type: ignore[arg-type]


def expand(matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    parts = [piece.in_order(ops.expand_op(piece.parts, piece.numbers, dtype)) for piece in matrix]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def take_rows(matrix: Matrix, index: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if len(matrix) > 1:
        return expand(matrix, dtype).index_select(0, index)
    return matrix[0].in_order(ops.rows_op(index, matrix[0].parts, matrix[0].numbers, dtype))


def multiply(x: torch.Tensor, matrix: Matrix, bias: torch.Tensor | None, plain: bool) -> torch.Tensor:
    """`plain` says that the tensors hold memory and need no gradient, which spares the dispatcher."""
    if len(matrix) > 1:
        ends = accumulate(piece.numbers[-2] for piece in matrix[:-1])
        biases = [None] * len(matrix) if bias is None else bias.tensor_split(list(ends))
        return torch.cat(
            [multiply(x, (piece,), b, plain) for piece, b in zip(matrix, biases, strict=True)], -1
        )
    piece = matrix[0]
    x = x if piece.order is None else x.index_select(-1, piece.order)
    if plain and not needs_operator():
        return ops.multiply(x, piece.weight, bias)
    return ops.linear_op(x, bias, piece.parts, piece.numbers)  # type: ignore[no-any-return]
