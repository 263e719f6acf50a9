"""`fit` and `plan`."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from bitpress._core.checks import Device, usable_device
from bitpress._core.graphs import outside_graphs
from bitpress.tiling.execute import execute
from bitpress.tiling.graph import Source
from bitpress.tiling.planner import Plan, make_plan
from bitpress.tiling.sizes import Policy, operator_budget, parse_budget
from bitpress.tiling.survey import VALUES, Opaque, Survey
from bitpress.tiling.trace import is_tracing, trace

Budget = int | float | str | None
DEFAULT = Policy()

_MOST_PLANS = 64


def _settings() -> tuple[Any, ...]:
    cudnn: Any = torch.backends.cudnn
    autocast = [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    attention = torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()
    convolution = cudnn.benchmark, cudnn.conv.fp32_precision
    return (
        *autocast,
        torch.is_autocast_enabled("cpu"),
        *attention,
        *convolution,
        torch.get_num_threads(),
        torch.get_default_dtype(),
    )


@contextmanager
def _without_collections() -> Iterator[None]:
    """A large graph is so many new objects that the collector would take a third of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _holds(plan: Plan) -> bool:
    """Whether the module's tensors still lie as they did; `.to()` changes them in place."""
    sources = plan.program.flow.sources if plan.program else ()
    held = ((node.value, node.spec) for node in sources if isinstance(node.value, torch.Tensor))
    return all((x.shape, x.stride(), x.dtype, x.device) == spec for x, spec in held)


class Planner(Opaque):
    """Makes and keeps the plans of one function."""

    def __init__(self, function: Callable[..., Any], axes: Sequence[int | None] = (None,)) -> None:
        self.function, self.axes, self.plans = function, axes, dict[Any, tuple[Plan, Survey]]()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"plans": {}}

    @_without_collections()
    def plan(
        self, leaves: list[Any], tree: Any, budget: int | None, policy: Policy, device: Device | None = None
    ) -> Plan:
        if not isinstance(policy, Policy):
            raise TypeError(f"policy must be a tiling.Policy, got {type(policy).__name__}")
        survey = Survey(self.function)
        facts = tuple(
            (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else (type(x), x)
            for x in leaves
        )
        # An object of another kind may change unseen, so a call with one is planned anew.
        known = all(isinstance(x, (torch.Tensor, *VALUES)) for x in leaves)
        key = (facts, tree, budget, policy, device, _settings(), survey.key) if known else None
        if (kept := self.plans.get(key)) and _holds(kept[0]):
            return kept[0]
        weights = {
            id(x): x for module in survey.modules for x in (*module.parameters(False), *module.buffers(False))
        }.values()
        real = (x.device for x in (*leaves, *weights) if isinstance(x, torch.Tensor) and not x.is_meta)
        place = usable_device(next(real, "cpu") if device is None else device)
        traced = trace(self.function, survey.modules, leaves, tree, place)
        if budget is None:
            given = sum(
                node.spec.nbytes for node in traced.nodes if isinstance(node, Source) and not node.is_constant
            )
            budget = operator_budget(_total_memory(place), given + sum(x.nbytes for x in weights), policy)
        plan = make_plan(traced, budget, policy, self.axes)
        if key is not None:
            self.plans = dict([*self.plans.items()][1 - _MOST_PLANS :]) | {key: (plan, survey)}
        return plan

    @outside_graphs
    def run(self, args: Any, kwargs: Any, budget: int | None, policy: Policy) -> Any:
        if is_tracing():  # as a part of a larger call, whose budget counts
            return self.function(*args, **kwargs)
        leaves, tree = pytree.tree_flatten((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        if torch.is_grad_enabled() and any(
            x.requires_grad and not isinstance(x, torch.nn.Parameter) for x in tensors
        ):
            raise RuntimeError("tiling has no gradients; call it under torch.no_grad(), or detach the input")
        plan = self.plan(leaves, tree, budget, policy)
        if plan.program and not any(x.is_meta for x in tensors):
            return execute(
                plan.program,
                [x.resolve_conj().resolve_neg() if isinstance(x, torch.Tensor) else x for x in leaves],
            )
        with torch.no_grad():
            return self.function(*args, **kwargs)


class Fitted:
    """What `fit` returns for a function or method."""

    def __init__(self, function: Callable[..., Any], budget: Budget, policy: Policy) -> None:
        if not callable(function):
            raise TypeError(f"module must be a torch.nn.Module or a function, got {type(function).__name__}")
        self.function, self.policy, self._planner = function, policy, Planner(function)
        self.budget = None if budget is None else parse_budget(budget)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._planner.run(args, kwargs, self.budget, self.policy)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for a call with these arguments."""
        return self._planner.plan(*pytree.tree_flatten((args, kwargs)), self.budget, self.policy)


class FittedModule(torch.nn.Module):
    """What `fit` returns for a module. With that one's attributes and `state_dict`, it can take its place."""

    _fitted: Fitted

    def __init__(self, fitted: Fitted) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")
        vars(self).update({name: vars(fitted.function)[name] for name in shared}, _fitted=fitted)
        del vars(self)["training"]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._fitted(*args, **kwargs)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        return self._fitted.plan(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_fitted" not in vars(self):
            raise AttributeError(name)
        found = getattr(self._fitted.function, name)
        if isinstance(found, MethodType):
            raise AttributeError(
                f"only a call of the module itself has the budget; use tiling.fit(module.{name}, ...)"
            )
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fitted.function, name, value)


def fit(module: Callable[..., Any], budget: Budget = None, *, policy: Policy = DEFAULT) -> Any:
    """A module that is called like this one, for inference, and allocates at most `budget` in a call.

    `module` may also be a function or a method, such as `vae.decode`. The budget is bytes or text such as
    "2GiB"; it covers the result, but not the inputs and weights. The default is 85% of the device's memory
    less those. A call raises `BudgetError`, before any work, if no plan fits.
    """
    fitted = Fitted(module, budget, policy)
    return FittedModule(fitted) if isinstance(module, torch.nn.Module) else fitted


def plan(
    module: Callable[..., Any],
    *example_inputs: Any,
    budget: Budget = None,
    policy: Policy = DEFAULT,
    device: Device | None = None,
    **named: Any,
) -> Plan:
    """A dry run of `fit(module, budget)(*example_inputs, **named)`. Print the result to see the cuts.

    No values are read, so the inputs and the module may be on the meta device, which stands for `device`.
    """
    limit = None if budget is None else parse_budget(budget)
    return Planner(module).plan(*pytree.tree_flatten((example_inputs, named)), limit, policy, device)
