"""Runs modules and operators under a memory budget, with the uncut result."""

from importlib import import_module
from typing import TYPE_CHECKING

from bitpress.tiling.sizes import BudgetError as BudgetError
from bitpress.tiling.sizes import Policy as Policy

# The rest loads on first use, so that `sizes` can be imported without torch.
_OPERATORS = ["conv2d", "conv3d", "group_norm", "rms_norm", "scaled_dot_product_attention", "upsample_conv2d"]
_HOMES = {"Plan": "planner", "fit": "fitted", "plan": "fitted"} | dict.fromkeys(_OPERATORS, "functional")

if TYPE_CHECKING:
    from bitpress.tiling.fitted import fit as fit
    from bitpress.tiling.fitted import plan as plan
    from bitpress.tiling.functional import *  # noqa: F403
    from bitpress.tiling.planner import Plan as Plan
else:
    __all__ = ["BudgetError", "Policy", *_HOMES]

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'bitpress.tiling' has no attribute {name!r}")
        return getattr(import_module(f"bitpress.tiling.{_HOMES[name]}"), name)
