"""Nodes that call one of torch's operators, whole or on bands."""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import torch

from bitpress.tiling.graph import Cut, Node, Read, Ref, Spec
from bitpress.tiling.shapes import call, schema_of
from bitpress.tiling.sizes import SAME, Slab

Arguments = dict[str, Any]  # by the names in an operator's schema, with a Ref for each tensor

PRODUCTS = {"linear", "mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
_LEAN = PRODUCTS | {"arange", "zeros", "ones", "full", "empty", "randn", "rand"}
_LEAN |= {"embedding", "index_select", "gather", "flip"}
_LEAN |= {"_adaptive_avg_pool2d", "_softmax", "softmax", "repeat", "copy_", "fill_", "zero_", "_to_copy"}
# On a GPU these hold values and 64-bit indices several times over.
_SORTS = {"sort", "argsort", "msort", "median", "nanmedian", "mode", "quantile", "nanquantile", "topk"}


def refs_in(arguments: Arguments) -> list[Ref]:
    return [
        x
        for value in arguments.values()
        for x in (value if type(value) is list else [value])
        if type(x) is Ref
    ]


def filled(arguments: Arguments, inputs: Sequence[Any]) -> Arguments:
    take = iter(inputs).__next__
    return {
        name: take()
        if type(x) is Ref
        else [take() if type(y) is Ref else y for y in x]
        if type(x) is list
        else x
        for name, x in arguments.items()
    }


class Call(Node):
    """Runs whole. Of several results it keeps one."""

    def __init__(
        self, op: Any, arguments: Arguments, spec: Spec, pick: int | None = None, others: int = 0
    ) -> None:
        super().__init__(refs_in(arguments), spec)
        self.op, self.arguments, self.pick, self.others = op, arguments, pick, others
        self.name = op.overloadpacket.__name__

    def scratch(self, axis: int | None, cut: Cut) -> tuple[int, int]:
        """Some at worst copy inputs into another layout. Of others nothing is known, so this is generous."""
        copies = self.others + sum(ref.nbytes for ref in self.inputs if not ref.is_contiguous)
        if self.name in _LEAN:
            return 0, copies
        widths = ((prod(ref.shape), ref.node.spec.dtype) for ref in self.inputs)
        wide = sum(
            count * max(dtype.itemsize, 4 if dtype.is_floating_point else 8) for count, dtype in widths
        )
        return 0, copies + (12 if self.name in _SORTS else 4) * wide + 2 * self.spec.nbytes

    def run(self, inputs: list[Any], cut: Cut) -> torch.Tensor:
        result = call(self.op, filled(self.arguments, inputs))
        tensor: torch.Tensor = result if self.pick is None else result[self.pick]
        return tensor


class Write(Call):
    """An in-place operator on a part of a tensor, as a new tensor."""

    def __init__(self, op: Any, arguments: Arguments, written: str) -> None:
        self.target: Ref = arguments[written]
        super().__init__(op, arguments | {written: self.target.node.ref}, self.target.node.spec)
        self.written = written

    def run(self, inputs: list[Any], cut: Cut) -> torch.Tensor:
        arguments = filled(self.arguments, inputs)
        result = self.spec.empty().copy_(arguments[self.written])
        call(self.op, arguments | {self.written: self.target.of(result)})
        return result


class Pointwise(Call):
    """Inputs are aligned at their last dimension. It cannot be cut along the `fixed` ones."""

    fixed: Sequence[int] = ()

    def reads(self, axis: int) -> Sequence[Read | None] | None:
        if axis in self.fixed:
            return None
        back, size = len(self.extent) - axis, self.extent[axis]
        shapes = (ref.shape for ref in self.inputs)
        return [Read(len(s) - back, SAME) if len(s) >= back and s[-back] == size else None for s in shapes]

    def scratch(self, axis: int | None, cut: Cut) -> tuple[int, int]:
        if self.spec.device.type == "cuda" or self.name == "_to_copy":
            return 0, 0
        widest = max((ref.node.spec.dtype.itemsize for ref in self.inputs), default=0)
        cast = (ref for ref in self.inputs if ref.node.spec.dtype != self.spec.dtype)
        return self.in_proportion(
            sum(prod(ref.shape) for ref in cast) * max(widest, self.spec.dtype.itemsize), axis
        )

    def can_overwrite(self) -> bool:
        first = self.inputs[0]
        alike = first.is_plain and first.shape == self.spec.shape and first.node.spec.dtype == self.spec.dtype
        return alike and type(self) is Pointwise and _in_place(self.op) is not None

    def run(self, inputs: list[Any], cut: Cut) -> torch.Tensor:
        result: torch.Tensor = call(
            _in_place(self.op) if cut.overwrite else self.op, filled(self.arguments, inputs)
        )
        return result


@cache
def _in_place(op: Any) -> Any:
    found = getattr(getattr(torch.ops.aten, op.overloadpacket.__name__ + "_", None), op._overloadname, None)
    return found if found is not None and schema_of(found)[0] == schema_of(op)[0] else None


class Lines(Pointwise):
    """Works on whole lines along the `fixed` dimensions. With `first_only`, other inputs are parameters."""

    def __init__(
        self, op: Any, arguments: Arguments, spec: Spec, fixed: Sequence[int], first_only: bool = True
    ) -> None:
        super().__init__(op, arguments, spec)
        self.fixed, self.first_only = [dim % len(spec.shape) for dim in fixed], first_only
        if self.name == "linear":
            self.work *= self.inputs[0].shape[-1]

    def reads(self, axis: int) -> Sequence[Read | None] | None:
        reads = super().reads(axis)
        return [reads[0], *[None] * (len(reads) - 1)] if reads and self.first_only else reads

    def scratch(self, axis: int | None, cut: Cut) -> tuple[int, int]:
        first, on_cpu = self.inputs[0], self.spec.device.type == "cpu"
        wide = prod(first.shape) * max(first.node.spec.dtype.itemsize, self.spec.dtype.itemsize, 4)
        if not self.first_only or self.name == "prelu":
            return 0, 0
        if self.name == "rms_norm" and (
            on_cpu or any(ref.node.spec.dtype != self.spec.dtype for ref in self.inputs)
        ):
            return self.in_proportion(
                wide * (2 if wide == first.nbytes else 3) + wide // first.shape[-1] * 2, axis
            )
        # A copy of the input, which a CPU may widen; and statistics, or a product before its bias.
        more = (
            self.spec.nbytes
            if self.name == "linear"
            else 2 * wide // max(prod(first.shape[dim] for dim in self.fixed), 1)
        )
        copies = axis is not None or not first.is_contiguous or (on_cpu and wide > first.nbytes)
        return self.in_proportion(
            (wide if on_cpu else first.nbytes) * copies + more * (copies or self.name != "linear"), axis
        )


class Resampling(Call):
    """Padding, pooling, upsampling and pixel shuffles. `slabs` has the dimensions that can be cut."""

    def __init__(self, op: Any, arguments: Arguments, spec: Spec, slabs: dict[int, Slab]) -> None:
        super().__init__(op, arguments, spec)
        self.slabs, self.preferred_axis = slabs, None if self.name == "pad" else len(spec.shape) - 2

    def reads(self, axis: int) -> Sequence[Read | None] | None:
        return [Read(axis, self.slabs[axis])] if axis in self.slabs else None

    def scratch(self, axis: int | None, cut: Cut) -> tuple[int, int]:
        """A copy of the input, the result before it is cropped, and max pooling's indices."""
        result = self.spec.nbytes + (8 * prod(self.spec.shape) if "max_pool" in self.name else 0)
        if axis is None:
            return 0, result - self.spec.nbytes + self.inputs[0].nbytes * (not self.inputs[0].is_contiguous)
        slab = self.slabs[axis]
        each = self.in_proportion(result, axis)[0]
        if "shuffle" not in self.name or self.spec.device.type == "cpu":
            each += -(-self.inputs[0].nbytes * slab.down // (self.inputs[0].shape[axis] * slab.up))
        return each, each * (2 * slab.up + -(-3 * slab.margin * slab.up // slab.down))

    def run(self, inputs: list[Any], cut: Cut) -> torch.Tensor:
        if self.axis is None:
            return super().run(inputs, cut)
        slab, arguments = self.slabs[self.axis], filled(self.arguments, inputs)
        if arguments.get("output_size") and self.axis > 1:
            arguments["output_size"][self.axis - 2] = inputs[0].shape[self.axis] * slab.up
        result: torch.Tensor = call(self.op, arguments)
        if result.shape[self.axis] == cut.stop - cut.start:
            return result
        first = slab.reads(cut.start, cut.stop, self.inputs[0].shape[self.axis])[0]
        return result.narrow(self.axis, slab.skipped(cut.start, first), cut.stop - cut.start).clone()
