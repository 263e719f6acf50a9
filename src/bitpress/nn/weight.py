"""The tensor that stands in a model for a small weight.

Products and row lookups work on the small form. Any other read expands it for that call, and a write raises.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from bitpress._core.checks import FLOATS
from bitpress.nn import pieces
from bitpress.nn.pieces import Matrix, Piece

aten = torch.ops.aten
_REFUSAL = (
    "a compressed weight is read-only; edit weight.clone(), which is dense, and load it with load_state_dict"
)


class Traits(NamedTuple):
    format: str  # what a dense replacement is compressed to
    stacked: bool = False  # there is a first dimension, as of experts
    turned: bool = False  # the tensor's matrices are the transposes of those stored
    bit_identical: bool = False
    was_frozen: bool = False
    by_columns: bool = False  # the strides are those of a transposed view


class SmallWeight(torch.Tensor):
    """A read-only matrix, or a stack of them, that is held quantized or compressed.

    `nbytes` is the memory that it takes, and `clone()` gives it as a dense tensor.
    """

    matrices: tuple[Matrix, ...]
    traits: Traits
    expanded: torch.Tensor  # in place of the matrices, for a view that they cannot express

    @staticmethod
    def __new__(
        cls: Any, held: Sequence[Matrix] | torch.Tensor, traits: Traits, dtype: torch.dtype
    ) -> "SmallWeight":
        first: Any = held
        if isinstance(held, torch.Tensor):
            shape, strides = tuple(held.shape), held.stride()
        else:
            rows, columns = sum(piece.numbers[-2] for piece in held[0]), held[0][0].numbers[-1]
            step, first = -1 if traits.turned else 1, held[0][0].parts[0]
            shape = (len(held),) * traits.stacked + (rows, columns)[::step]
            within = (1, shape[-2]) if traits.by_columns else (shape[-1], 1)
            strides = (rows * columns,) * traits.stacked + within
        self: SmallWeight = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, dtype=dtype, device=first.device
        )
        self.traits, self.matrices = traits, () if isinstance(held, torch.Tensor) else tuple(held)
        vars(self).update({"expanded": held} if isinstance(held, torch.Tensor) else self._named_parts())
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def _named_parts(self) -> dict[str, torch.Tensor]:
        parts = (part for matrix in self.matrices for piece in matrix for part in piece.tensors)
        return {f"part_{k}": part for k, part in enumerate(parts) if part is not None}

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        outline = tuple(tuple((len(p.tensors), p.numbers) for p in matrix) for matrix in self.matrices)
        return list(self._named_parts()) or ["expanded"], (outline, tuple(self.traits), self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, torch.Tensor], context: Any, *_: Any) -> "SmallWeight":
        (outline, traits, dtype), places = context, iter(range(1 << 62))
        matrices = [
            tuple(
                Piece([parts.get(f"part_{next(places)}") for _ in range(count)], numbers)
                for count, numbers in matrix
            )
            for matrix in outline
        ]
        return SmallWeight(matrices or parts["expanded"], Traits(*traits), dtype)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(getattr(self, name).nbytes for name in self.__tensor_flatten__()[0])

    def __repr__(self) -> str:  # type: ignore[override]
        facts = f"shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}'"
        return f"SmallWeight({facts}, nbytes={self.nbytes})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        names, context = self.__tensor_flatten__()
        new = self.__tensor_unflatten__(
            {name: copy.deepcopy(getattr(self, name), memo) for name in names}, context
        )
        return torch.nn.Parameter(new, False) if isinstance(self, torch.nn.Parameter) else new

    # These would reach for memory that the tensor does not have.

    def tolist(self) -> Any:
        return self._dense().tolist()

    def share_memory_(self) -> "SmallWeight":
        for name in self.__tensor_flatten__()[0]:
            getattr(self, name).share_memory_()
        return self

    def __dlpack__(self, *_: Any, **__: Any) -> Any:
        raise BufferError("a compressed weight has no dense memory to export; use its clone()")

    def _dense(self) -> torch.Tensor:
        if not self.matrices:
            return self.expanded
        dense = pieces.expand(self.matrices[0], self.dtype)
        if self.traits.stacked:
            first, dense = dense, dense.new_empty((len(self.matrices), *dense.shape))
            for k, matrix in enumerate(self.matrices):
                dense[k] = pieces.expand(matrix, self.dtype) if k else first
        if self.traits.turned != self.traits.by_columns:
            dense = dense.mT.contiguous()
        return dense.mT if self.traits.by_columns else dense

    def _view(self, held: Sequence[Matrix] | torch.Tensor | None = None, **traits: Any) -> "SmallWeight":
        held = (self.matrices or self.expanded) if held is None else held
        with torch.inference_mode(self.is_inference()):  # a view must be of its base's kind
            return SmallWeight(held, self.traits._replace(**traits), getattr(held, "dtype", self.dtype))

    def _satisfies(self, format: str) -> bool:
        held = [piece.weight for matrix in self.matrices for piece in matrix]
        return bool(held) and all(pieces.satisfies(weight, format) for weight in held)

    def _is_matrix(self, turned: bool) -> bool:
        return bool(self.matrices) and not self.traits.stacked and self.traits.turned == turned

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if not torch.compiler.is_compiling():
                if func is functional.linear and not kwargs and (out := _linear(*args)) is not None:
                    return out
                _refuse_setters(func, args, kwargs or {})
                if torch.is_grad_enabled() and (func in _PRODUCTS or func in (torch.addmm, torch.bmm)):
                    # A parameter cannot move to another device while an autograd graph holds it.
                    args = [x._view() if isinstance(x, SmallWeight) else x for x in args]
            if func in _PRODUCTS and not kwargs and (out := _as_one_matrix(func, *args)) is not None:
                return out
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _SHORTCUTS and (out := _SHORTCUTS[func](*args, **kwargs)) is not None:
            return out
        if (out := func.decompose(*args, **kwargs)) is not NotImplemented:
            return out
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [
            given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write
        ]
        if any(isinstance(x, SmallWeight) for x in tree_leaves(written)):
            raise RuntimeError(f"{func.__name__} cannot be applied: {_REFUSAL}")
        dense_args, dense_kwargs = tree_map_only(SmallWeight, SmallWeight._dense, (args, kwargs))
        out = func(*dense_args, **dense_kwargs)
        # An edit of a view would be lost with the expansion, so it must raise too.
        return tree_map_only(torch.Tensor, args[0]._view, out) if func.is_view else out


def _refuse_setters(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    name = getattr(func, "__name__", "")
    if name == "__set__":
        name = func.__self__.__name__
    elif name != "requires_grad_":
        return
    if name == "data":
        raise RuntimeError(f"data cannot be assigned: {_REFUSAL}")
    if name.startswith("requires_grad") and all((*args[1:], *kwargs.values())):
        raise RuntimeError("a compressed weight cannot be trained; train adapters on top of it")


def _linear(x: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor | None:
    """The common call, without the dispatcher."""
    if not (type(x) is torch.Tensor and isinstance(weight, SmallWeight) and weight._is_matrix(False)):
        return None
    if bias is not None and (type(bias) not in _PLAIN or bias.shape != weight.shape[:1]):
        return None
    if weight.traits.bit_identical:
        return None
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return None
    if x.dtype is not weight.dtype or x.is_nested or torch._C._is_any_autocast_enabled():
        return None
    return pieces.multiply(x, weight.matrices[0], bias, True)


def _as_one_matrix(func: Any, x: Any, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor | None:
    """Joins the first dimensions of `x`, as torch does for a trainable weight only."""
    if not (isinstance(weight, SmallWeight) and weight.dim() == 2 and x.dim() > 2) or x.is_nested:
        return None
    if weight.traits.bit_identical and weight.traits.was_frozen:
        return None
    together = bias is not None and bias.dim() == 1 and (x.is_contiguous() or not weight.traits.bit_identical)
    out = func(x.flatten(0, -2), weight, bias) if together else func(x.flatten(0, -2), weight)
    out = out.view(*x.shape[:-1], out.shape[-1])
    return out if together or bias is None else out + bias.to(out.dtype)  # type: ignore[no-any-return]


def _mm(x: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor | None:
    others = not (isinstance(x, SmallWeight) or isinstance(bias, SmallWeight)) and x.dtype is weight.dtype
    if not (others and weight._is_matrix(True)) or weight.traits.bit_identical:
        return None
    return pieces.multiply(x, weight.matrices[0], bias, False) if x.shape[-1] == weight.shape[0] else None


def _addmm(
    bias: torch.Tensor, x: torch.Tensor, weight: Any, beta: Any = 1, alpha: Any = 1
) -> torch.Tensor | None:
    return _mm(x, weight, bias) if beta == alpha == 1 and bias.shape == weight.shape[1:] else None


def _bmm(x: torch.Tensor, weight: Any) -> torch.Tensor | None:
    if isinstance(x, SmallWeight) or not 0 < len(x) == len(weight.matrices) or weight.traits.bit_identical:
        return None
    return torch.stack([aten.mm(x[k], _select(weight, 0, k)) for k in range(len(x))])


def _embedding(weight: Any, index: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor | None:
    if not (isinstance(weight, SmallWeight) and weight._is_matrix(False) and index.device == weight.device):
        return None
    rows = pieces.take_rows(weight.matrices[0], index.reshape(-1), weight.dtype)
    return rows.view(*index.shape, weight.shape[1])


def _transpose(weight: SmallWeight, first: int = 0, second: int = 1) -> SmallWeight | None:
    rank = weight.dim()
    if not weight.matrices or {first % rank, second % rank} != {rank - 2, rank - 1}:
        return None
    return weight._view(turned=not weight.traits.turned, by_columns=not weight.traits.by_columns)


def _select(weight: SmallWeight, dim: int, index: int) -> SmallWeight | None:
    if not (weight.matrices and weight.traits.stacked and dim in (0, -3)):
        return None
    return weight._view([weight.matrices[index]], stacked=False)


def _to_copy(
    weight: SmallWeight, dtype: Any = None, device: Any = None, **options: Any
) -> SmallWeight | None:
    dtype, device = dtype or weight.dtype, device or weight.device
    if not weight.matrices or dtype not in FLOATS or device.type not in ("cpu", "cuda"):
        return None
    moved = [tuple(piece.map(lambda part: part.to(device)) for piece in matrix) for matrix in weight.matrices]
    return SmallWeight(moved, weight.traits, dtype)


_PLAIN = torch.Tensor, torch.nn.Parameter
_PRODUCTS = functional.linear, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__
# Each returns None for a call that needs the dense weight.
_SHORTCUTS: dict[Any, Callable[..., torch.Tensor | None]] = {
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten.embedding.default: _embedding,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: lambda weight, dims: _transpose(weight) if list(dims) == [1, 0] else None,
    aten.select.int: _select,
    aten.detach.default: SmallWeight._view,
    aten.alias.default: SmallWeight._view,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: lambda target, source, *_: target if target is source else None,
}
