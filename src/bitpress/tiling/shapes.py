"""What an operator returns for tensors of given shapes, found once on the meta device."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from bitpress.tiling.graph import Ints, dense


class Shape(NamedTuple):
    """A tensor among the arguments, or a result."""

    shape: Ints
    strides: Ints
    offset: int
    dtype: torch.dtype
    viewed: int | None = None  # the number of the tensor that a result is a view of


@cache
def schema_of(op: Any) -> tuple[tuple[str, ...], dict[str, Any], tuple[str, ...]]:
    """An operator's positional names, defaults, and the arguments that it writes to."""
    arguments = op._schema.arguments
    defaults = {x.name: x.default_value for x in arguments if x.has_default_value() and not x.kwarg_only}
    optional = {x.name: None for x in arguments if x.kwarg_only and x.name == "scale"}
    flags = {x.name: x.default_value for x in arguments if x.kwarg_only and isinstance(x.default_value, bool)}
    written = tuple(x.name for x in arguments if x.alias_info and x.alias_info.is_write)
    return tuple(x.name for x in arguments if not x.kwarg_only), defaults | optional | flags, written


def call(op: Any, arguments: dict[str, Any]) -> Any:
    """Takes `arguments` apart."""
    positional = [arguments.pop(name) for name in schema_of(op)[0]]
    return op(*positional, **arguments)


@lru_cache(1 << 14)
def results_of(op: Any, described: tuple[Any, ...], _default_dtype: torch.dtype) -> Any:
    """`described` has a name, a type and a value for each argument, with a Shape for each tensor.

    The result is a Shape, a list of them, or a number.
    """
    tensors: list[torch.Tensor] = []

    def build(x: Any) -> Any:
        if isinstance(x, torch.device):
            return torch.device("meta")
        if type(x) is not Shape:
            return [*map(build, x)] if type(x) is tuple else x
        shape, strides, offset, dtype, _ = x
        last = offset + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        tensors.append(torch.empty(last + 1, dtype=dtype, device="meta").as_strided(shape, strides, offset))
        return tensors[-1]

    def describe(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return [*map(describe, x)] if isinstance(x, list | tuple) else x
        plain = not (x.is_conj() or x.is_neg())
        bases = (
            i
            for i, base in enumerate(tensors)
            if x.untyped_storage() is base.untyped_storage() and x.dtype == base.dtype and plain
        )
        if (viewed := next(bases, None)) is not None:
            return Shape(tuple(x.shape), x.stride(), int(x.storage_offset()), x.dtype, viewed)
        return Shape(tuple(x.shape), dense(tuple(x.shape), x.stride()), 0, x.dtype)

    arguments = {name: build(value) for name, _, value in described}
    if not tensors and any(x.name == "device" for x in op._schema.arguments):
        arguments["device"] = torch.device("meta")
    result = call(op, arguments)
    if op.overloadpacket is torch.ops.aten.scaled_dot_product_attention and result.dim() == tensors[0].dim():
        order = (*tensors[0].stride()[:-1], 0)  # as the fused kernels lay it out
        return Shape(tuple(result.shape), dense(tuple(result.shape), order), 0, result.dtype)
    return describe(result)
