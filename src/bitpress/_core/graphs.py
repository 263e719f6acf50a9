"""How operations meet `torch.compile` and CUDA graphs.

Eager calls skip torch's dispatcher, which would cost more than a small kernel takes. The operators
registered here are for compiled graphs.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

_library = torch.library.Library("bitpress", "DEF")
_modes = torch._C._len_torch_dispatch_stack
_tracer: Callable[[], object] = getattr(torch._C, "_get_tracing_state", bool)  # torch is removing TorchScript
_transforms = torch._C._are_functorch_transforms_active


def register(
    schema: str,
    function: Callable[..., Any],
    capturable: bool = True,
    fake: Callable[..., Any] = lambda *_, **__: None,
) -> Any:
    """Defines an operator that fills some of its arguments or returns a tensor like that of `fake`."""
    name = _library.define(schema, tags=() if capturable else (torch.Tag.cudagraph_unsafe,))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bitpress::{name}", fake, lib=_library)
    return getattr(torch.ops.bitpress, name).default


def outside_graphs(function: Callable[P, T]) -> Callable[P, T]:
    """Makes `torch.compile` break its graph around `function` instead of tracing into it."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        # Not `disable` as a decorator: that imports the whole compiler.
        run: Callable[P, T] = torch.compiler.disable(function) if torch.compiler.is_compiling() else function
        return run(*args, **kwargs)

    return wrapper


def refuse_capture(x: Any, call: str, instead: str) -> None:
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{call} cannot be captured in a CUDA graph; {instead}")


def is_observed() -> bool:
    """Whether a tracer, a dispatch mode or torch.func watches operators, and would miss a bare kernel."""
    return bool(_modes() or _tracer() or _transforms())


def needs_operator() -> bool:
    """Whether a call must go through its registered operator to be seen."""
    return torch.compiler.is_compiling() or is_observed()
