"""Finds the plan with the least recomputation, and then the largest bands, that fits a budget."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from operator import itemgetter

from bitpress._core.units import format_bytes
from bitpress.tiling import sizes
from bitpress.tiling.flow import Flow, Stage
from bitpress.tiling.fuse import fuse
from bitpress.tiling.graph import Node
from bitpress.tiling.nodes.calls import PRODUCTS, Call
from bitpress.tiling.nodes.norms import GroupScales
from bitpress.tiling.peak import predict
from bitpress.tiling.schedule import Sizer, Step, rows_of
from bitpress.tiling.sizes import MIB, BudgetError, Policy
from bitpress.tiling.trace import Template, Trace

_INDEX_LIMIT, _NEVER = 1 << 31, 1 << 80
_CANDIDATES, _MOST_EFFORT = 8, 50_000  # tensors tried in a round; nodes in all trials together
_ROUNDED_SCRATCH = 4 * MIB  # by the allocator, in the few buffers of one operator
_BLAS_WORKSPACE = 33 * MIB  # that torch takes, and keeps, at a stream's first matrix product on a GPU


@dataclass(frozen=True)
class Plan:
    """How a call will run. `peak` bounds the bytes that it allocates, its result included.

    `workspace` of them are cuBLAS's, which only a stream's first matrix product takes.
    """

    budget: int
    peak: int
    untouched_peak: int  # an estimate from above for the module's own call
    workspace: int = 0
    extra_work: float = 0.0  # from recomputing, as a share of the uncut work
    bands: tuple[int, ...] = ()  # of each sweep
    whole: tuple[str, ...] = ()  # operators that could not be cut
    lines: tuple[str, ...] = field(default=(), repr=False)
    program: "Program | None" = field(default=None, repr=False, compare=False)

    @property
    def untouched(self) -> bool:
        return self.program is None

    def __str__(self) -> str:
        head = f"budget {format_bytes(self.budget)}, predicted peak {format_bytes(self.peak)}"
        if self.workspace:
            head += f", or {format_bytes(self.peak - self.workspace)} once cuBLAS has its workspace"
        if self.untouched:
            return f"{head}: the module runs untouched"
        whole = ", ".join(f"{name} ({count})" for name, count in Counter(self.whole).items())
        head += f" (untouched {format_bytes(self.untouched_peak)}), extra work {self.extra_work:.0%}"
        return "\n".join([head, *self.lines, f"run whole: {whole or 'nothing'}"])


@dataclass(frozen=True)
class Program:
    flow: Flow
    stages: Sequence[tuple[Stage, list[Step]]]  # no steps for nodes that run whole
    band_bytes: int
    policy: Policy
    template: Template


def _work(stages: Sequence[Stage]) -> int:
    return sum(node.work for stage in stages for node in stage.nodes)


def _residents(flow: Flow, stages: Sequence[Stage]) -> list[tuple[int, set[Node]]]:
    """For each stage, how much it would hold with tiny bands, and in which tensors. Statistics count as 0."""
    unit = max((node.spec.nbytes for node in flow.carried), default=0) // 64 + 1
    found, live = [], set[Node]()
    for stage in stages:
        after = live.union(stage.nodes).difference(stage.finished)
        whole = sum(node.spec.nbytes // unit for node in (live | after | {*stage.nodes}) & flow.whole)
        carried = max(sum(node.spec.nbytes // unit for node in some - flow.whole) for some in (live, after))
        found.append((whole + carried, live | after))
        live = after
    return found


def _recomputations(flow: Flow, policy: Policy) -> Iterator[list[Stage]]:
    """Stages that keep less and less. Each round recomputes one more tensor, from the fullest stages."""
    dropped, stages = set[Node](), flow.stages(())
    most_work, residents = _work(stages) * policy.most_work_percent // 100, _residents(flow, stages)
    yield stages
    for _ in range(_MOST_EFFORT // (_CANDIDATES * len(flow.nodes) + 1)):
        fullest = {
            node: size for size, live in sorted(residents, key=itemgetter(0)) for node in live & flow.carried
        }
        now, options = sorted((size for size, _ in residents), reverse=True), []
        ranked = sorted(fullest, key=lambda x: (-fullest[x], -x.spec.nbytes, flow.position[x]))
        for node in ranked[:_CANDIDATES]:
            trial = flow.stages(dropped | {node})
            after = sorted((size for size, _ in _residents(flow, trial)), reverse=True)
            if after < now and _work(trial) <= most_work:
                options.append((after, _work(trial), flow.position[node], trial))
        if not options:
            return
        after, _, position, stages = min(options, key=itemgetter(0, 1, 2))
        dropped.add(flow.nodes[position])
        residents = _residents(flow, stages)
        if after[0] < now[0]:
            yield stages


def _widest_band(
    sizer: Sizer, stages: list[Stage], budget: int, bound: Callable[[int], int]
) -> tuple[int, list[int]]:
    """The bytes of the largest bands that fit, or else of those that come nearest; and each stage's peak."""
    ladder = sizes.band_sizes(sizer.largest, sizer.policy)
    peaks = cache(lambda band: predict(sizer, stages, band))

    def peak(band: int) -> int:
        return bound(max(peaks(band), default=0))

    # The thinnest bands nearly always take the least, but their number has a cost too.
    best = len(ladder) - 1
    while best >= 3 and budget < peak(ladder[best]) > peak(ladder[best - 3]):
        best -= 3
    if peak(ladder[best]) <= budget:
        best = bisect_left(ladder, True, hi=best, key=lambda band: peak(band) <= budget)
    return ladder[best], [*map(bound, peaks(ladder[best]))]


def _describe(stage: Stage, steps: list[Step], flow: Flow, peak: int, depth: int) -> str:
    largest = max(stage.nodes, key=lambda node: prod(node.extent))
    if not stage.is_sweep:
        names = dict.fromkeys(node.name for node in stage.nodes if not node.is_constant)
        return f"  between: {', '.join(names)}; peak {format_bytes(peak)}"
    again, bands = sum(flow.depth[node] != depth for node in stage.nodes), len(steps[0].stops)
    count = f"{len(stage.nodes)} operators" + (f" ({again} recomputed)" if again else "")
    rows = -(-rows_of(largest) // bands)
    cut = f"{bands} bands of {rows} along dimension {largest.axis}" if bands > 1 else "one band"
    return f"  sweep: {count} on {largest.extent} in {cut}; peak {format_bytes(peak)}"


def make_plan(traced: Trace, budget: int, policy: Policy, axes: Sequence[int | None] = (None,)) -> Plan:
    """`axes` are tried in turn for convolutions, where None is the height."""
    on_gpu = [node for node in traced.nodes if node.spec.device.type == "cuda"]
    uses_blas = any(node.name in PRODUCTS or not getattr(node, "fused", True) for node in on_gpu)
    workspace = _BLAS_WORKSPACE * uses_blas
    reserve = (_ROUNDED_SCRATCH if on_gpu else 16 * sizes.KIB) + workspace

    def bound(peak: int) -> int:
        return sizes.with_margin(peak, policy) + reserve

    untouched = smallest = bound(traced.untouched_peak)
    overflows = any(
        prod(x.shape) >= _INDEX_LIMIT
        for node in traced.nodes
        if type(node) is not Call
        for x in (node.ref, *node.inputs)
    )
    if overflows:
        smallest = _NEVER
    elif untouched <= budget:
        return Plan(budget, untouched, untouched, workspace)
    if traced.effects:
        raise RuntimeError(f"this call would have to be cut, and cannot be: the module {traced.effects[0]}")
    nodes, results = fuse(traced.nodes, traced.results)
    for axis in axes:
        flow = Flow(nodes, results, axis)
        sizer = Sizer(flow, policy)
        if any(count // rows_of(node) >= _INDEX_LIMIT // 4 for node, count in sizer.elements.items()):
            continue  # a single row, with its halo, would be too large
        for stages in _recomputations(flow, policy):
            band, peaks = _widest_band(sizer, stages, budget, bound)
            peak = max(peaks, default=bound(0))
            if peak <= budget:
                return _finish(traced, sizer, stages, band, Plan(budget, peak, untouched, workspace), peaks)
            smallest = min(smallest, peak)
    if smallest == _NEVER:
        raise ValueError("a tensor cannot be cut into pieces of fewer than 2^31 elements; split the batch")
    raise BudgetError(budget, smallest)


def _finish(
    traced: Trace, sizer: Sizer, stages: list[Stage], band: int, plan: Plan, peaks: list[int]
) -> Plan:
    flow = sizer.flow
    steps = [sizer.steps(stage, sizer.band_count(stage, band)) if stage.is_sweep else [] for stage in stages]
    depths = [min(flow.depth[node] for node in stage.nodes) for stage in stages]
    shown = [
        _describe(stage, some, flow, peak, depth)
        for stage, some, peak, depth in zip(stages, steps, peaks, depths, strict=True)
        if stage.is_sweep
        or any(not (node.is_constant or isinstance(node, GroupScales)) for node in stage.nodes)
    ]
    return replace(
        plan,
        extra_work=_work(stages) / max(sum(node.work for node in flow.nodes), 1) - 1 if stages else 0.0,
        bands=tuple(len(some[0].stops) for some in steps if some),
        whole=tuple(
            node.name
            for node in flow.nodes
            if node.axis is None and isinstance(node, Call) and not node.is_constant
        ),
        lines=tuple(shown),
        program=Program(flow, list(zip(stages, steps, strict=True)), band, sizer.policy, traced.template),
    )
