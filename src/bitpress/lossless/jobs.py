"""Describes a tensor and its stream to the kernels."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from bitpress._core.walk import Walk, plan_walk
from bitpress.lossless.levels import Level, find_level
from bitpress.lossless.pages import Pages, Values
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
    owners: tuple[Any, ...]  # keeps the addresses in `fields` valid


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def plan_layout(level: Level, dtype: torch.dtype, shape: tuple[int, ...]) -> Layout:
    return level.plan(dtype_name(dtype), dtype.itemsize, shape)


@lru_cache(maxsize=4096)
def plan_strided(name: str, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Plan:
    level = find_level(name)
    layout = plan_layout(level, dtype, shape)
    item = layout.constants[0]
    walk = plan_walk(shape, strides, dtype.itemsize // item)
    variants = tuple(
        (*layout.constants, vectors, len(walk.steps)) for vectors in (False, walk.vector >= layout.vector)
    )
    return Plan(level, layout, walk, walk.extent * item, min(16, layout.vector * item), variants)


def plan_for(x: Values, level: str) -> Plan:
    if isinstance(x, Pages):
        return _plan_pages(level, x.dtype, x.shape, x._page_strides, x._is_aligned)
    return plan_strided(level, x.dtype, x.shape, x.stride())


@lru_cache(maxsize=1024)
def _plan_pages(
    name: str, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], aligned: bool
) -> Plan:
    level, page = find_level(name), shape[-len(strides) :]
    layout, two = plan_layout(level, dtype, shape), plan_strided(name, dtype, (2, *page), (0, *strides))
    walk = two.walk._replace(steps=(*two.walk.steps, shape.numel() // page.numel() - 1), overlaps=False)
    variant = (*two.variants[aligned][:-1], len(walk.steps))
    return Plan(level, layout, walk, two.extent, 1, (variant, variant))


def plan_output(out: Values, level: str, name: str) -> Plan:
    plan = plan_for(out, level)
    if plan.walk.overlaps and isinstance(out, torch.Tensor):
        raise ValueError(f"{name} has elements that may share memory (strides {out.stride()})")
    return plan


def make_job(
    plan: Plan, x: Values, fixed: torch.Tensor, runs: torch.Tensor | None = None, workspace: int = 0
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
