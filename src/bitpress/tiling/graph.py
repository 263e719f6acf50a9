"""The traced graph. A node is a tensor with memory of its own, and a view is a way to refer to one."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch

from bitpress.tiling.sizes import Policy, Slab, Window

Ints = tuple[int, ...]


class Spec(NamedTuple):
    shape: Ints
    strides: Ints
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class Ref(NamedTuple):
    """A node's tensor as `as_strided` would give it, were that laid out as traced."""

    node: "Node"
    shape: Ints
    strides: Ints
    offset: int = 0

    @property
    def is_plain(self) -> bool:
        """Whether it is the tensor itself."""
        shape, strides = self.node.spec[:2]
        return not self.offset and shape == self.shape and same_layout(shape, strides, self.strides)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.node.spec.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        return same_layout(self.shape, self.strides, dense(self.shape))

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.offset)


class Read(NamedTuple):
    """Along which of its dimensions, and how, an input is cut for a band."""

    dim: int
    window: Window | Slab


class Cut(NamedTuple):
    """What a node is told when it runs."""

    start: int
    stop: int
    band_bytes: int
    policy: Policy
    overwrite: bool = False  # its first input


class Node:
    """`axis` is the dimension along which it is computed in bands, or None if it runs whole."""

    name = ""
    preferred_axis: int | None = None
    parts = 0  # so many of its first inputs come as lists of runs of rows, not joined
    accumulates = False  # each band adds to one result, which comes as a last input and starts as zeros

    def __init__(self, inputs: Sequence[Ref], spec: Spec) -> None:
        self.inputs, self.spec, self.extent = list(inputs), spec, spec.shape  # extent: the shape that is cut
        self.axis: int | None = None
        self.is_constant: bool = all(ref.node.is_constant for ref in inputs)
        self.work = prod(spec.shape)  # in multiplications, or else elements

    @property
    def ref(self) -> Ref:
        return Ref(self, *self.spec[:2])

    def reads(self, axis: int) -> Sequence[Read | None] | None:
        """For each input, None if a band needs all of it. None if `axis` cannot be cut."""
        return None

    def scratch(self, axis: int | None, cut: Cut) -> tuple[int, int]:
        """Bytes beside its inputs and result: for each row of a band, and in any case."""
        return 0, 0

    def untouched_scratch(self) -> int:
        """The same in the module's own call."""
        return self.scratch(None, Cut(0, 0, 1 << 80, Policy()))[1]

    def may_differ_in_layout(self) -> bool:
        """Whether its whole result may have to be copied into the traced layout."""
        return len(self.spec.shape) > 3

    def can_overwrite(self) -> bool:
        return False

    def run(self, inputs: list[Any], cut: Cut) -> torch.Tensor:
        """A band, or the whole, in any layout and in memory of its own."""
        raise NotImplementedError

    def in_proportion(self, nbytes: int, axis: int | None) -> tuple[int, int]:
        """Scratch that shrinks with the band."""
        return (0, nbytes) if axis is None else (-(-nbytes // self.extent[axis]), 0)


class Source(Node):
    """An argument, by its number, or a tensor that the module holds."""

    def __init__(self, spec: Spec, value: int | torch.Tensor) -> None:
        super().__init__((), spec)
        self.value, self.is_constant, self.work = value, not isinstance(value, int), 0


@lru_cache(4096)
def dense(shape: Ints, like: Ints | None = None) -> Ints:
    """Strides without gaps, in the order of those in `like`."""
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (like[dim] if like else 0, -dim)):
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def same_layout(shape: Ints, strides: Ints, others: Ints) -> bool:
    """Dimensions of length 1 may have any stride."""
    return strides == others or all(n == 1 or a == b for n, a, b in zip(shape, strides, others, strict=True))


def in_order(results: Iterable[Ref], nodes: Sequence[Node]) -> list[Node]:
    """Those of `nodes` that the results depend on."""
    needed = {ref.node for ref in results}
    for node in reversed(nodes):
        if node in needed:
            needed.update(ref.node for ref in node.inputs)
    return [node for node in nodes if node in needed]
