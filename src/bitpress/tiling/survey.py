"""Finds the modules behind a callable, and all the state that a trace of it may have depended on."""

from enum import Enum
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

VALUES = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, Enum)
_MOST_ITEMS, _MOST_DEPTH = 4096, 5  # in a container; of other objects below a module or the callable


class Opaque:
    """A base for objects whose own state has no bearing on results."""


class Survey:
    """`key` is equal for two surveys if nothing has changed but the values of tensors."""

    def __init__(self, function: Any) -> None:
        self.modules: list[torch.nn.Module] = []
        self.seen: dict[int, Any] = {}  # holds what `key` names by id, so that no id is used again
        self._found: list[Any] = []
        self._visit(function, 0)
        self.key = tuple(self._found)

    def _visit(self, x: Any, depth: int) -> None:
        if isinstance(x, VALUES):
            self._found += (type(x), x)
        elif isinstance(x, dict | list | tuple | set | frozenset) and len(x) <= _MOST_ITEMS:
            self._found.append(len(x))
            if x and depth <= 2 * _MOST_DEPTH:
                for item in (*x, *x.values()) if isinstance(x, dict) else x:
                    self._visit(item, depth + 1)
        elif id(x) in self.seen:
            self._found.append(id(x))
        else:
            self._found.append(id(x))
            self.seen[id(x)] = x
            if isinstance(x, torch.nn.Module):
                self.modules.append(x)
                depth = 0
            if depth <= _MOST_DEPTH:
                for part in _parts(x):
                    self._visit(part, depth + 1)


def _parts(x: Any) -> list[Any]:
    if isinstance(x, MethodType):
        return [x.__self__]
    if isinstance(x, partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, FunctionType):
        if (x.__module__ or "").partition(".")[0] == "torch":
            return []
        cells = [cell.cell_contents for cell in x.__closure__ or () if "empty" not in repr(cell)]
        return [*cells, x.__defaults__, x.__kwdefaults__, *map(x.__globals__.get, x.__code__.co_names)]
    if isinstance(x, torch.Tensor | type | ModuleType | Opaque):
        return []
    return [*getattr(x, "__dict__", {}).values()]
