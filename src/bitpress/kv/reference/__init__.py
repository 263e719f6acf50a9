"""The KV family in plain PyTorch, which is its CPU back end."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

import torch

P = ParamSpec("P")


def exactly(function: Callable[P, None]) -> Callable[P, None]:
    """Keeps autograd and autocast out, as they are out of a kernel."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            function(*args, **kwargs)

    return wrapper
