"""Describes a tensor and its stream to the kernels."""

from functools import lru_cache
from typing import NamedTuple

import torch

from bitpress._core.walk import Walk, plan_walk
from bitpress.lossless.levels import Level, find_level
from bitpress.lossless.stream import Layout


class Plan(NamedTuple):
    """What follows from a level and a tensor's dtype, shape and strides."""

    level: Level
    layout: Layout
    walk: Walk
    extent: int  # bytes from the tensor's first to one past its last


class Job(NamedTuple):
    plan: Plan
    fields: tuple[int, ...]  # see stream.py
    variant: tuple[int, ...]  # the layout's constants, whether vectors can be moved, the walk's length
    device: torch.device
    owners: tuple[torch.Tensor, ...]  # keeps the addresses in `fields` valid


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def plan_layout(level: Level, dtype: torch.dtype, shape: tuple[int, ...]) -> Layout:
    return level.plan(dtype_name(dtype), dtype.itemsize, shape)


@lru_cache(maxsize=4096)
def _plan(name: str, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Plan:
    level = find_level(name)
    layout = plan_layout(level, dtype, shape)
    item = layout.constants[0]
    walk = plan_walk(shape, strides, dtype.itemsize // item)
    return Plan(level, layout, walk, walk.extent * item)


def plan_for(x: torch.Tensor, level: str) -> Plan:
    return _plan(level, x.dtype, x.shape, x.stride())


def plan_output(out: torch.Tensor, level: str, name: str) -> Plan:
    plan = plan_for(out, level)
    if plan.walk.overlaps:
        raise ValueError(f"{name} has elements that may share memory (strides {out.stride()})")
    return plan


def make_job(
    plan: Plan, x: torch.Tensor, fixed: torch.Tensor, runs: torch.Tensor | None = None, workspace: int = 0
) -> Job:
    """The job for `x` and a stream in two parts or, without `runs`, in one that has the workspace too."""
    layout, walk = plan.layout, plan.walk
    values, stream = x.data_ptr(), fixed.data_ptr()
    if runs is None:
        at, room = stream + layout.fixed, min(fixed.numel() - layout.fixed, layout.spare)
        fields = (values, stream, at, room, at + layout.spare, *layout.fields)
    else:
        fields = (values, stream, runs.data_ptr(), runs.numel(), workspace, *layout.fields)
    vectors = walk.vector >= layout.vector and values % min(16, layout.vector * layout.constants[0]) == 0
    owners = (x, fixed) if runs is None else (x, fixed, runs)
    return Job(plan, fields, (*layout.constants, vectors, len(walk.steps)), x.device, owners)
