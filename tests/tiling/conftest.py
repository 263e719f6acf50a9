import pytest
import torch

from bitpress.tiling import functional
from bitpress.tiling.fitted import Planner


@pytest.fixture(autouse=True)
def fresh_plans_and_full_precision():
    """A plan holds the back end that it was made for, and TF32 would make the oracle the less exact one."""
    convolutions = torch.backends.cudnn.conv
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    with torch.no_grad():
        yield
    convolutions.fp32_precision = before
    torch.cuda.empty_cache()  # cuDNN may have taken many gigabytes for the oracle
    for planner in vars(functional).values():
        if isinstance(planner, Planner):
            planner.plans.clear()


@pytest.fixture
def always_cut(monkeypatch):
    """For tensors so small that they would fit uncut in any budget that the margins allow."""
    from bitpress.tiling import fitted

    real = fitted.make_plan
    monkeypatch.setattr(
        fitted, "make_plan", lambda traced, *rest: real(traced._replace(untouched_peak=1 << 60), *rest)
    )
