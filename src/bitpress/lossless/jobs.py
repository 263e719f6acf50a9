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
    alignment: int  # bytes; a tensor that starts at a multiple takes the second variant
    variants: tuple[
        tuple[int, ...], ...
    ]  # the layout's constants, whether vectors are moved, the walk's length


class Job(NamedTuple):
    plan: Plan
    fields: tuple[int, ...]  # see stream.py
    variant: tuple[int, ...]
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
    variants = tuple(
        (*layout.constants, vectors, len(walk.steps)) for vectors in (False, walk.vector >= layout.vector)
    )
    return Plan(level, layout, walk, walk.extent * item, min(16, layout.vector * item), variants)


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
    layout, values, stream = plan.layout, x.data_ptr(), fixed.data_ptr()
    if runs is None:
        at = stream + layout.fixed
        start = (values, stream, at, fixed.numel() - layout.fixed, at + layout.spare)
    else:
        start = (values, stream, runs.data_ptr(), runs.numel(), workspace)
    job = (
        plan,
        start + layout.fields,
        plan.variants[not values % plan.alignment],
        x.device,
        (x, fixed) if runs is None else (x, fixed, runs),
    )
    return tuple.__new__(Job, job)  # in a third of the time of Job(...)
