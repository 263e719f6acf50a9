"""`fit` and `plan`."""

import gc
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from bitpress._core.checks import Device, usable_device
from bitpress._core.graphs import outside_graphs
from bitpress.tiling.execute import execute
from bitpress.tiling.graph import Source
from bitpress.tiling.planner import Plan, make_plan
from bitpress.tiling.sizes import Policy, operator_budget, parse_budget
from bitpress.tiling.trace import trace

Budget = int | float | str | None
DEFAULT = Policy()

_MOST_PLANS = 64
_VALUES = (bool, int, float, str, type(None), torch.dtype, torch.device, Enum)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")


def _owners(function: Any) -> list[torch.nn.Module]:
    """The modules that a callable is, is bound to, or names."""
    if isinstance(function, partial):
        found = [*_owners(function.func), *function.args, *function.keywords.values()]
    elif hasattr(function, "__code__") and not hasattr(function, "__self__"):
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        found = [*cells, *map(function.__globals__.get, function.__code__.co_names)]
    else:
        found = [getattr(function, "__self__", function)]
    return list(
        dict.fromkeys(inner for x in found if isinstance(x, torch.nn.Module) for inner in x.modules())
    )


def _state(modules: Sequence[torch.nn.Module]) -> tuple[Any, ...]:
    """What a trace may have depended on, apart from the values of tensors."""
    return tuple(
        (
            name,
            x
            if isinstance(x, _VALUES)
            else tuple(map(id, x.values()))
            if type(x) in (dict, OrderedDict)
            else id(x),
        )
        for module in modules
        for name, x in vars(module).items()
        if name[0] != "_"
        or name in ("_parameters", "_buffers", "_modules", *_HOOKS)
        or isinstance(x, _VALUES)
    )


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


class Planner:
    """Makes and keeps the plans of one function."""

    def __init__(self, function: Callable[..., Any], axes: Sequence[int | None] = (None,)) -> None:
        self.function, self.axes, self.plans = function, axes, dict[Any, Plan]()

    @_without_collections()
    def plan(
        self, leaves: list[Any], tree: Any, budget: int | None, policy: Policy, device: Device | None = None
    ) -> Plan:
        if not isinstance(policy, Policy):
            raise TypeError(f"policy must be a tiling.Policy, got {type(policy).__name__}")
        modules = _owners(self.function)
        facts = tuple(
            (x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else (type(x), x)
            for x in leaves
        )
        # An object of another kind may change unseen, so a call with one is planned anew.
        known = all(isinstance(x, (torch.Tensor, *_VALUES)) for x in leaves)
        key = (facts, tree, budget, policy, device, _settings(), _state(modules)) if known else None
        if (plan := self.plans.get(key)) and _holds(plan):
            return plan
        weights = {
            id(x): x for module in modules for x in (*module.parameters(False), *module.buffers(False))
        }.values()
        real = (x.device for x in (*leaves, *weights) if isinstance(x, torch.Tensor) and not x.is_meta)
        place = usable_device(device or next(real, "cpu"))
        traced = trace(self.function, modules, leaves, tree, place)
        if budget is None:
            given = sum(
                node.spec.nbytes for node in traced.nodes if isinstance(node, Source) and not node.is_constant
            )
            budget = operator_budget(_total_memory(place), given + sum(x.nbytes for x in weights), policy)
        plan = make_plan(traced, budget, policy, self.axes)
        if key is not None:
            self.plans = dict([*self.plans.items()][1 - _MOST_PLANS :]) | {key: plan}
        return plan

    @outside_graphs
    def run(self, args: Any, kwargs: Any, budget: int | None, policy: Policy) -> Any:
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


class Fitted(torch.nn.Module):
    """What `fit` returns. Attributes that it lacks are the module's."""

    def __init__(self, module: Callable[..., Any], budget: Budget, policy: Policy) -> None:
        super().__init__()
        if not callable(module):
            raise TypeError(f"module must be a torch.nn.Module or a function, got {type(module).__name__}")
        self.module, self.policy, self._planner = module, policy, Planner(module)
        self.budget = None if budget is None else parse_budget(budget)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._planner.run(args, kwargs, self.budget, self.policy)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for a call with these arguments."""
        return self._planner.plan(*pytree.tree_flatten((args, kwargs)), self.budget, self.policy)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)


def fit(module: Callable[..., Any], budget: Budget = None, *, policy: Policy = DEFAULT) -> Fitted:
    """A module that is called like this one, for inference, and allocates at most `budget` in a call.

    `module` may also be a function or a method, such as `vae.decode`. The budget is bytes or text such as
    "2GiB"; it covers the result, but not the inputs and weights. The default is 85% of the device's memory
    less those. A call raises `BudgetError`, before any work, if no plan fits.
    """
    return Fitted(module, budget, policy)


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
