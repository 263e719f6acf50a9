"""Imports kernels on first use, in a way that a fork from another thread cannot interrupt.

A child forked halfway through an import or a compilation would inherit a lock held for ever.
"""

import logging  # noqa: F401  imports need its lock, so its fork hook must run after ours
import os
import sys
import threading
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

_importing = threading.RLock()
_held: list[Any] = []


@cache
def load(module: str) -> ModuleType:
    with _importing:
        try:
            return import_module(module)
        except ModuleNotFoundError as error:
            if error.name != "triton":
                raise
            raise ImportError("bitpress needs Triton for tensors on a GPU: pip install triton") from error


def _before_fork() -> None:
    _importing.acquire()
    _held.append(_importing)
    if compiler := getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None):
        compiler.acquire()
        _held.append(compiler)


def _after_fork() -> None:
    locks = _held[::-1]
    _held.clear()
    for lock in locks:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
