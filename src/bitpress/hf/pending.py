"""Tensors that have not been read yet.

transformers renames, stacks, joins and splits a checkpoint's tensors while loading. Given these, it only
leaves a record of what it did, from which each matrix is then built on its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from bitpress.nn.weight import SmallWeight
from bitpress.quant.tensor import QuantizedTensor

aten = torch.ops.aten
Value = torch.Tensor | QuantizedTensor

_COPIES = {aten.alias.default, aten.detach.default, aten.clone.default, aten._to_copy.default}
_TURNS = {aten.t.default, aten.transpose.int}
_SPLITS = {aten.split.Tensor, aten.split_with_sizes.default}


class Pending(torch.Tensor):
    """The result of `func(*args, **kwargs)`, or its item `place`. Without `args`, `func` reads a tensor."""

    like: torch.Tensor
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: int | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: torch.Tensor, *_: Any) -> "Pending":
        make: Callable[..., Pending] = torch.Tensor._make_wrapper_subclass
        return make(cls, like.shape, like.stride(), dtype=like.dtype, device="cpu")

    def __init__(
        self, like: torch.Tensor, func: Any, args: Any = (), kwargs: Any = None, place: int | None = None
    ) -> None:
        self.like, self.func, self.args, self.kwargs, self.place = like, func, args, kwargs or {}, place

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "device"}
        if func._schema.is_mutable:
            raise ValueError(
                f"transformers edits this model's weights while loading ({func}), which is not supported"
            )
        if not all("Tensor" in str(result.type) for result in func._schema.returns):  # as in a comparison
            return _run(func, args, kwargs, Reader())
        like = tree_map_only(
            torch.Tensor, lambda x: x.like if isinstance(x, Pending) else x.to("meta"), (args, kwargs)
        )
        out = func(*like[0], **like[1])
        if isinstance(out, torch.Tensor):
            return Pending(out, func, args, kwargs)
        return [Pending(one, func, args, kwargs, place) for place, one in enumerate(out)]


def densify(value: Value, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(value, QuantizedTensor):
        return value.dequantize(dtype)
    return value.to(dtype).clone() if isinstance(value, SmallWeight) else value.to(dtype)


def _run(func: Any, args: Any, kwargs: dict[str, Any], reader: "Reader") -> Any:
    args, kwargs = tree_map_only(Pending, reader.dense, (args, kwargs))
    devices = [x.device for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.is_cuda]
    args = tree_map_only(torch.Tensor, lambda x: x.to(devices[0]), args) if devices else args
    return func(*args, **kwargs)


class Reader:
    """Works out pending tensors. It keeps the stacks that it has had to make whole."""

    def __init__(self) -> None:
        self._stacks: dict[int, Value] = {}

    def dense(self, x: Pending, dtype: torch.dtype | None = None) -> torch.Tensor:
        if x.func in _COPIES:  # so that quantized values are rounded once, and to the model's dtype
            value = self.dense(x.args[0], dtype or x.dtype)
            return value.contiguous() if x.is_contiguous() else value
        return densify(self._whole(x), dtype or x.dtype)

    def _whole(self, x: Pending) -> Value:
        value = _run(x.func, x.args, x.kwargs, self)
        return value if x.place is None else value[x.place]  # type: ignore[no-any-return]

    def pieces(self, x: Pending, index: int | None, turned: bool) -> list[Value]:
        """The matrices whose rows make up `x`, or `x[index]`, or with `turned` the transpose of that."""
        func, args, rank = x.func, x.args, x.dim()
        rows = rank - 1 if turned else rank - 2

        def dim(place: int, default: int = 0) -> int:
            return int(args[place] if len(args) > place else x.kwargs.get("dim", default)) % rank

        if func in _COPIES:
            return self.pieces(args[0], index, turned)
        swapped = func is aten.permute.default and list(args[1]) == [*range(rank - 2), rank - 1, rank - 2]
        if swapped or (func in _TURNS and {dim(1), dim(2, 1)} == {rank - 2, rank - 1}):
            return self.pieces(args[0], index, not turned)
        if func is aten.stack.default and index is not None and dim(1) == 0:
            return self.pieces(args[0][index], None, turned)
        if func is aten.cat.default and dim(1) == rows and all(isinstance(part, Pending) for part in args[0]):
            return [piece for part in args[0] for piece in self.pieces(part, index, turned)]
        if func in _SPLITS and dim(2) == rows and x.place is not None:
            first = args[1] * x.place if isinstance(args[1], int) else sum(args[1][: x.place])
            whole = self.pieces(args[0], index, turned)
            if len(whole) == 1 and (cut := _rows(whole[0], first, x.shape[rows])) is not None:
                return [cut]
        if index is None:
            value = self._whole(x)
        else:
            if id(x) not in self._stacks:
                self._stacks[id(x)] = self._whole(x)
            value = self._stacks[id(x)][index]
        if turned:
            value = value._transposed() if isinstance(value, QuantizedTensor) else value.t()
        return [value]


def _rows(matrix: Value, first: int, count: int) -> Value | None:
    if isinstance(matrix, torch.Tensor):
        return matrix[first : first + count]
    format, step = matrix.format, matrix.format.block[0]
    if format.transposed or format.tiled_scales or (step and first % step):
        return None
    blocks = slice(first // step, -(-(first + count) // step)) if step else slice(None)
    grids = (None if part is None else part[blocks].clone() for part in (matrix.scales, matrix.zero_points))
    return matrix._with_rows([matrix.codes[first : first + count].clone(), *grids])
