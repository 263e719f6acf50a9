"""Which node stands for a traced operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bitpress.tiling.graph import Node, Ref, Spec
from bitpress.tiling.nodes.attention import Attention
from bitpress.tiling.nodes.calls import Arguments, Call, Lines, Pointwise, Resampling
from bitpress.tiling.nodes.convolution import Convolution
from bitpress.tiling.nodes.norms import Affine, GroupScales, Moments
from bitpress.tiling.sizes import Slab, Window

# A rule gives nodes of which the last is the result, or nothing if the operator must run whole.
Rule = Callable[[Any, Arguments, Spec], Sequence[Node]]


def _each(numbers: Sequence[int] | int, count: int) -> list[int]:
    numbers = [numbers] if isinstance(numbers, int) else list(numbers)
    return numbers * count if len(numbers) == 1 else numbers


def _convolution(op: Any, given: Arguments, spec: Spec) -> Sequence[Node]:
    x, weight, dims = given["input"], given["weight"], len(given["weight"].shape) - 2
    transposed = given.get("transposed", "transpose" in op.__name__)
    stride, dilation = _each(given["stride"], dims), _each(given["dilation"], dims)
    reaches = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
    padding = given["padding"]
    if isinstance(padding, str):
        padding = [reach // 2 if padding == "same" else 0 for reach in reaches]
    if min(padding) < 0:
        raise RuntimeError(f"a convolution's padding must not be negative, got {padding}")
    windows = [
        Window(reach, 1, reach - pad, step) if transposed else Window(reach, step, pad)
        for reach, step, pad in zip(reaches, stride, _each(padding, dims), strict=True)
    ]
    inputs = [x, weight, *filter(None, [given["bias"]])]
    if len({ref.node.spec[2:] for ref in inputs}) > 1:
        kinds = ", ".join(f"{ref.node.spec.dtype} on {ref.node.spec.device}" for ref in inputs)
        raise RuntimeError(
            f"a convolution's input, weight and bias must have one dtype and device, got {kinds}"
        )
    if given["bias"] and given["bias"].shape != spec.shape[1:2]:
        raise RuntimeError(
            f"a convolution's bias must have shape {spec.shape[1:2]}, got {given['bias'].shape}"
        )
    return [Convolution(inputs, spec, windows, dilation, given["groups"], transposed)]


def _group_norm(op: Any, given: Arguments, spec: Spec) -> Sequence[Node]:
    if len(spec.shape) < 3:
        return []
    moments = Moments(given["input"])
    scales = GroupScales(moments, given["num_groups"], given["weight"], given["bias"], given["eps"])
    return [moments, scales, Affine(given["input"], scales.ref, spec)]


def _along(dims: Callable[[Arguments], Any], first_only: bool = True) -> Rule:
    """`dims` gives those that cannot be cut, or nothing if none can."""

    def rule(op: Any, given: Arguments, spec: Spec) -> Sequence[Node]:
        fixed = dims(given)
        return [Lines(op, given, spec, _each(fixed, 1), first_only)] if fixed == 0 or fixed else []

    return rule


def _pad(op: Any, given: Arguments, spec: Spec) -> Sequence[Node]:
    pads, last = given["pad"], len(spec.shape) - 1
    edges = {last - k: pads[2 * k : 2 * k + 2] for k in range(len(pads) // 2) if any(pads[2 * k : 2 * k + 2])}
    slabs = {dim: Slab() for dim in range(last + 1) if dim not in edges}
    if given["mode"] != "circular":
        slabs |= {dim: Slab(margin=sum(both) + 1) for dim, both in edges.items() if min(both) >= 0}
    return [Resampling(op, given, spec, slabs)]


def _upsample(op: Any, given: Arguments, spec: Spec) -> Sequence[Node]:
    """Only whole factors give every band the same sampling positions."""
    if op._overloadname != "vec":
        return []
    slabs, margin = {0: Slab(), 1: Slab()}, 0 if "nearest" in op.__name__ else 2
    for dim, (before, after) in enumerate(zip(given["input"].shape[2:], spec.shape[2:], strict=True), 2):
        factor = given["scale_factors"][dim - 2] if given["scale_factors"] else after / before
        if factor == after // before and not given.get("align_corners"):
            slabs[dim] = Slab(after // before, 1, margin)
    return [Resampling(op, given, spec, slabs)]


def _pool(op: Any, given: Arguments, spec: Spec) -> Sequence[Node]:
    dims = int(op.overloadpacket.__name__[-2])
    kernel = given["kernel_size"]
    lists = kernel, given["stride"] or kernel, given["padding"], given.get("dilation", 1)
    slabs = dict.fromkeys(range(len(spec.shape) - dims), Slab())
    for dim, (size, stride, pad, dilation) in enumerate(
        zip(*(_each(x, dims) for x in lists), strict=True), len(slabs)
    ):
        slabs[dim] = Slab(1, stride, max(dilation * (size - 1) + 1, pad))
    return [Resampling(op, given, spec, slabs)]


def _shuffle(op: Any, given: Arguments, spec: Spec) -> Sequence[Node]:
    slab, last = Slab(given.get("upscale_factor", 1), given.get("downscale_factor", 1)), len(spec.shape) - 1
    return [
        Resampling(op, given, spec, dict.fromkeys(range(last - 2), Slab()) | {last - 1: slab, last: slab})
    ]


def _cat(op: Any, given: Arguments, spec: Spec) -> Sequence[Node]:
    tensors: list[Ref] = [ref for ref in given["tensors"] if len(ref.shape) == len(spec.shape)]
    return [Lines(op, given | {"tensors": tensors}, spec, [given["dim"]], first_only=False)]


def _pointwise(op: Any, given: Arguments, spec: Spec) -> Sequence[Node]:
    return [Pointwise(op, given, spec)]


RULES: dict[str, Rule] = {
    name: rule
    for names, rule in [
        ("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution", _convolution),
        ("group_norm", _group_norm),
        ("scaled_dot_product_attention", lambda _, given, spec: [Attention(given, spec)]),
        ("layer_norm rms_norm", _along(lambda given: list(range(-len(given["normalized_shape"]), 0)))),
        ("batch_norm", _along(lambda given: [] if given["training"] else 1)),
        ("linear", _along(lambda given: -1 if len(given["weight"].shape) == 2 else [])),
        ("prelu", _along(lambda _: 1)),
        ("softmax log_softmax glu cumsum", _along(lambda given: given["dim"])),
        (
            "sum mean amax amin var std linalg_vector_norm",
            _along(lambda given: (given.get("keepdim") and given["dim"]) or []),
        ),
        ("pad", _pad),
        (
            "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d",
            _upsample,
        ),
        ("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", _upsample),
        ("upsample_bicubic2d upsample_trilinear3d", _upsample),
        ("max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d", _pool),
        ("pixel_shuffle pixel_unshuffle", _shuffle),
        ("cat", _cat),
        ("_to_copy zeros_like ones_like full_like", _pointwise),
        ("leaky_relu elu gelu hardswish hardsigmoid hardtanh mish softplus", _pointwise),
    ]
    for name in names.split()
}


def recognise(op: Any, given: Arguments, spec: Spec) -> Sequence[Node]:
    rule = RULES.get(op.overloadpacket.__name__) if op.namespace == "aten" else None
    rule = rule or (_pointwise if torch.Tag.pointwise in op.tags else None)
    tensors = (x for x in given.values() if type(x) is Ref)
    usable = (
        spec.shape
        and 0 not in spec.shape
        and not spec.dtype.is_complex
        and all(0 not in x.shape for x in tensors)
    )
    return (rule and usable and rule(op, given, spec)) or [Call(op, given, spec)]
