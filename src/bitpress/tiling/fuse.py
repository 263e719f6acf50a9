"""Merges padding and joins into their convolution, and scaling and activations into their norm."""

from collections import Counter
from math import prod
from typing import Any

import torch

from bitpress._core.checks import FLOATS
from bitpress.tiling.graph import Node, Ref, Spec, dense, in_order, same_layout
from bitpress.tiling.nodes.calls import Call, Pointwise, Resampling
from bitpress.tiling.nodes.convolution import Convolution
from bitpress.tiling.nodes.norms import ACTIVATIONS, MOST_UNIT_CHANNELS, Affine, Coefficients


def _called(ref: Ref, name: str) -> Call | None:
    return ref.node if isinstance(ref.node, Call) and ref.node.name == name and ref.is_plain else None


def _is_cast(node: Node) -> bool:
    before = node.inputs[0].node.spec if node.inputs else None
    return node.name == "_to_copy" and bool(
        before and before.device == node.spec.device and {before.dtype, node.spec.dtype} <= FLOATS.keys()
    )


def _absorb_padding(node: Convolution) -> None:
    pad = _called(node.inputs[0], "pad")
    if not pad or node.transposed or pad.arguments["mode"] != "constant" or pad.arguments["value"]:
        return
    sizes = pad.arguments["pad"]
    if len(sizes) <= 2 * len(node.windows) and min(sizes, default=0) >= 0:
        before = [*[0] * len(node.windows), *sizes[-2::-2]][-len(node.windows) :]
        node.windows = tuple(
            w._replace(before=w.before + more) for w, more in zip(node.windows, before, strict=True)
        )
        node.inputs[0], node.source = pad.inputs[0], pad.inputs[0].shape


def _absorb_join(node: Convolution) -> None:
    """Its buffer can be filled from the parts of a `cat` just as well, and from what they are copies of."""
    cat = _called(node.inputs[0], "cat")
    if not cat or any(ref.node.spec[2:] != node.spec[2:] or 0 in ref.shape for ref in cat.inputs):
        return
    dim, rows = cat.arguments["dim"] % len(node.source), node.source[cat.arguments["dim"]]
    if dim == 1 or (
        dim not in (0, node.preferred_axis)
        and node.windows[dim - 2].reads(0, node.extent[dim], rows) == (0, rows)
    ):
        node.inputs[:1] = [clone.inputs[0] if (clone := _called(ref, "clone")) else ref for ref in cat.inputs]
        node.parts, node.joined = len(cat.inputs), dim


def _without_casts(node: Node) -> Node | None:
    """Nearest upsampling in float32, between casts from and to a narrower type."""
    middle = node.inputs[0].node
    if not (
        _is_cast(node)
        and isinstance(middle, Resampling)
        and "nearest" in middle.name
        and node.inputs[0].is_plain
    ):
        return None
    first = middle.inputs[0]
    if (
        first.is_plain
        and _is_cast(first.node)
        and middle.spec.dtype == torch.float32
        and first.node.inputs[0].node.spec.dtype == node.spec.dtype
    ):
        return Resampling(
            middle.op, middle.arguments | {"input": first.node.inputs[0]}, node.spec, middle.slabs
        )
    return None


class _Fuser:
    def __init__(self, uses: Counter[Node]) -> None:
        self.uses, self.nodes = uses, list[Node]()
        self.known: dict[tuple[Any, ...], Node] = {}

    def _coefficients(self, *arguments: Any) -> Ref:
        """A module that is called many times has them once."""
        if arguments not in self.known:
            self.nodes.append(self.known.setdefault(arguments, Coefficients(*arguments)))
        return self.known[arguments].ref

    def _unit_length(self, node: Pointwise) -> Affine | None:
        """`normalize(x, dim=1)`: x over its length, which is clamped and then expanded."""
        if len(node.inputs) != 2 or len(node.spec.shape) < 3 or node.arguments.get("rounding_mode"):
            return None
        x, divisor = node.inputs
        clamp, channels = divisor.node, node.spec.shape[1]
        length = (
            _called(clamp.inputs[0], "linalg_vector_norm")
            if clamp.name == "clamp_min" and len(clamp.inputs) == 1
            else None
        )
        if not length or length.inputs != [x] or not isinstance(clamp, Call) or channels > MOST_UNIT_CHANNELS:
            return None
        shape = (x.shape[0], 1, *x.shape[2:])
        aligned = len(divisor.shape) == len(shape) and not divisor.offset and clamp.spec.shape == shape
        aligned = aligned and same_layout(shape, divisor.strides, clamp.spec.strides)
        aligned = (
            aligned and (divisor.shape[1] == 1 or not divisor.strides[1]) and divisor.shape[2:] == shape[2:]
        )
        given = length.arguments
        if (
            not aligned
            or given["ord"] != 2
            or given["dim"] not in ([1], [1 - len(shape)])
            or length.spec.dtype != node.spec.dtype
        ):
            return None
        if (
            x.node.spec.dtype != node.spec.dtype
            or node.spec.dtype not in FLOATS
            or divisor.shape[0] != shape[0]
        ):
            return None
        if x.is_plain and _is_cast(x.node) and node.spec.dtype == torch.float32:
            x = x.node.inputs[0]
        spec = Spec((2, 1, channels), dense((2, 1, channels)), torch.float32, node.spec.device)
        return Affine(x, self._coefficients(spec), node.spec, floor=float(clamp.arguments["min"]))

    def _extend(self, norm: Affine, node: Pointwise) -> Affine | None:
        x, coefficients = norm.inputs
        if node.spec.shape != norm.spec.shape or not node.spec.dtype.is_floating_point:
            return None
        if node.name in ACTIVATIONS or (
            norm.floor is not None and _is_cast(node) and norm.spec.dtype == torch.float32
        ):
            return Affine(
                x, coefficients, node.spec, node.name if node.name in ACTIVATIONS else "", norm.floor
            )
        if (
            norm.floor is None
            or node.name not in ("mul", "add")
            or node.arguments.get("alpha", 1) != 1
            or node.spec.dtype not in FLOATS
        ):
            return None
        operand, back = node.inputs[1] if node.inputs[1:] else node.arguments["other"], len(x.shape) - 1
        if isinstance(operand, Ref):
            for_channels = len(operand.shape) >= back and prod(operand.shape) == operand.shape[-back]
            if not (operand.node.is_constant and for_channels):
                return None
        more = self._coefficients(coefficients.node.spec, coefficients, node.name == "mul", operand)
        return Affine(x, more, node.spec, "", norm.floor)

    def merged(self, node: Node) -> Node:
        if isinstance(node, Convolution):
            _absorb_padding(node)
            _absorb_join(node)
        if type(node) is not Pointwise or not node.inputs:
            return node
        first = node.inputs[0].node
        if (
            isinstance(first, Affine)
            and not first.activation
            and self.uses[first] == 1
            and node.inputs[0].is_plain
        ):
            return self._extend(first, node) or node
        return (node.name == "div" and self._unit_length(node)) or _without_casts(node) or node


def fuse(nodes: list[Node], results: list[Ref]) -> tuple[list[Node], list[Ref]]:
    fuser = _Fuser(Counter(ref.node for refs in (results, *(node.inputs for node in nodes)) for ref in refs))
    replaced: dict[Node, Node] = {}

    def follow(refs: list[Ref]) -> list[Ref]:
        return [Ref(replaced[ref.node], *ref[1:]) if ref.node in replaced else ref for ref in refs]

    for node in nodes:
        node.inputs = follow(node.inputs)
        if (merged := fuser.merged(node)) is not node:
            replaced[node], fuser.uses[merged] = merged, fuser.uses[node]
        fuser.nodes.append(merged)
    return in_order(follow(results), fuser.nodes), follow(results)
