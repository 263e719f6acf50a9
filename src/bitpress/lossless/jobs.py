"""Describes a tensor and its stream to the kernels."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from bitpress._core.walk import Walk, plan_walk
from bitpress.lossless.levels import Level, find_level
from bitpress.lossless.stream import Layout, item_size


class Plan(NamedTuple):
    """What follows from a level and a tensor's dtype, shape and strides."""

    level: Level
    layout: Layout
    walk: Walk
    extent: int  # bytes from the tensor's first to one past its last


class Job(NamedTuple):
    plan: Plan
    fields: tuple[int, ...]  # see stream.py
    variant: tuple[int, ...]  # the layout's constants, whether quads can be moved, the walk's length
    device: torch.device
    owners: tuple[torch.Tensor, ...]  # keeps the addresses in `fields` valid


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def plan_layout(level: Level, dtype: torch.dtype, shape: tuple[int, ...]) -> Layout:
    return level.plan(dtype_name(dtype), dtype.itemsize, prod(shape))


@lru_cache(maxsize=4096)
def _plan(name: str, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Plan:
    level, item = find_level(name), item_size(dtype.itemsize)
    walk = plan_walk(shape, strides, dtype.itemsize // item)
    return Plan(level, plan_layout(level, dtype, shape), walk, walk.extent * item)


def plan_for(x: torch.Tensor, level: str) -> Plan:
    return _plan(level, x.dtype, x.shape, x.stride())


def plan_output(out: torch.Tensor, level: str, name: str) -> Plan:
    plan = plan_for(out, level)
    if plan.walk.overlaps:
        raise ValueError(f"{name} has elements that may share memory (strides {out.stride()})")
    return plan


def make_job(plan: Plan, x: torch.Tensor, fixed: torch.Tensor, runs: torch.Tensor | None = None) -> Job:
    """The job for `x` and a stream in two parts or, without `runs`, in one."""
    layout, walk = plan.layout, plan.walk
    values, stream = x.data_ptr(), fixed.data_ptr()
    if runs is None:
        fields = (values, stream, stream + layout.fixed, fixed.numel() - layout.fixed, *layout.fields)
    else:
        fields = (values, stream, runs.data_ptr(), runs.numel(), *layout.fields)
    quads = walk.in_quads and values % (4 * layout.constants[0]) == 0
    owners = (x, fixed) if runs is None else (x, fixed, runs)
    return Job(plan, fields, (*layout.constants, quads, len(walk.steps)), x.device, owners)
