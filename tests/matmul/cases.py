"""Small weights beside the numbers that they stand for, and the product in float64."""

import torch

import bitpress as bp
from bitpress.matmul import plan
from tests.quant import spec
from tests.quant.cases import random_tensor

FORMATS = ["lossless", "nvfp4", "mxfp4", "fp8", "int8", "int4"]
SHAPES = list(
    dict.fromkeys([*(shape for ladder in plan._LADDERS.values() for _, shape in ladder), *plan._WAVES])
)


def shrink(w, format):
    return bp.compress(w) if format == "lossless" else bp.quant.quantize(w, format)


def small_and_dense(kind, shape, dtype, device):
    """`kind` is "lossless", or one of tests/quant/cases.py."""
    if kind == "lossless":
        w = torch.randn(shape, device=device).to(dtype)
        return bp.compress(w), w
    q = random_tensor(kind, shape[::-1] if kind == "gpt-oss" else shape, device, any_scales=False)
    if q.format.element in ("e4m3", "e5m2"):
        q.codes.bitwise_and_(0xBF)  # finite
    return q, spec.expanded(q.to("cpu"), torch.float32).to(device)


def assert_product(got, x, w, bias=None):
    """Within the rounding of each weight and of the result, which a wrong or missing weight exceeds."""
    exact = torch.nn.functional.linear(x.double(), w.double(), None if bias is None else bias.double())
    spread = torch.nn.functional.linear(x.double().square(), w.double().square()).sqrt()
    assert (got.dtype, got.shape, got.device) == (x.dtype, exact.shape, x.device)
    step = max(torch.finfo(x.dtype).eps, 1e-5)
    error = (got.double() - exact).abs() / (step * (exact.abs() + 2.5 * spread) + 1e-6)
    assert (error <= 1).all(), f"{error.max()} times the bound at {(error > 1).nonzero()[:4]} of {got.shape}"
