"""Plans and starts a Compressor's step and rollback. The Compressor has checked its own tensors."""

import ctypes
from functools import cache, lru_cache
from typing import Any

import torch

from bitpress._core import backend, kinds
from bitpress._core.checks import FLOATS, Facts, facts
from bitpress._core.graphs import register
from bitpress._core.launch import Start
from bitpress._core.lazy import load
from bitpress.kv import job
from bitpress.kv.arguments import ANY, INT32, Plan, address, bind, check_device, dense, expect, in_rows
from bitpress.kv.geometry import measure

Tensor = torch.Tensor
_MOST_FETCHED = 1 << 24  # values; in larger calls, what is fetched early leaves the cache unused
_TASKS_EACH = 4  # on a processor, beyond which a task takes more entries instead. Tuned on an H100


class Alarm:
    """A word in host memory that a kernel sets on a fault, so that calls need not wait to learn of none."""

    def __init__(self, pinned: bool) -> None:
        self._memory = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=pinned)
        self.address, self._rings = self._memory.data_ptr(), 0
        self._word = ctypes.c_int32.from_address(self.address)

    def rings(self) -> int:
        """Changes after a fault in any Compressor."""
        if self._word.value:
            self._word.value, self._rings = 0, self._rings + 1
        return self._rings


alarm = cache(Alarm)  # never freed, as a queued kernel may outlive its Compressor


def step(kv_score: Tensor, slots: Tensor, counts: Tensor | None, table: Tensor, *rest: Any) -> None:
    """The rest of `step_op`'s arguments are the Compressor's own tensors, and its settings."""
    kv_score, slots = in_rows(kv_score, "kv_score"), dense(slots, "slots", 4)
    counts = None if counts is None else dense(counts, "counts", 4)
    table = in_rows(table, "block_table", 4)
    ape, _, cos_sin, rings, _, _, _, data = own = rest[:8]
    batch = facts(kv_score), facts(slots), None if counts is None else facts(counts), facts(table)
    start, sizes = _plan(*batch, len(ape), facts(cos_sin), facts(rings), facts(data), *rest[8:])
    first = kv_score.data_ptr(), slots.data_ptr(), address(counts), table.data_ptr()
    if start:
        start((*first, *map(Tensor.data_ptr, own), alarm(kv_score.is_cuda).address))
    else:
        owners = kv_score, slots, counts, table, own
        load("bitpress.kv.cpu.step").step((*first, *map(Tensor.data_ptr, own)), sizes, owners)


@lru_cache(1024)
def _plan(
    kv_score: Facts,
    slots: Facts,
    counts: Facts | None,
    table: Facts,
    ratio: int,
    cos_sin: Facts,
    rings: Facts,
    cache: Facts,
    layout: int,
    width: int,
    page_rows: int,
    eps: float,
    mix: bool,
) -> Plan:
    device, dtype, (slot_count, ring_rows, columns), _ = rings
    check_device(kv_score, "kv_score", device, "the Compressor")
    expect(kv_score, "kv_score", device, (ANY, columns), (dtype,))
    expect(slots, "slots", device, (ANY,), INT32)
    tokens, batch = kv_score[2][0], slots[2][0]
    expect(table, "block_table", device, (batch, ANY), INT32)
    if counts:
        expect(counts, "counts", device, (batch,), INT32)
    elif tokens % batch if batch else tokens:
        raise ValueError(
            f"without counts, the {batch} sequences must have equal shares of the {tokens} tokens"
        )
    geometry = measure(cache, "the cache", layout, width, page_rows)
    token_step, positions = kv_score[3][0] * dtype.itemsize, min(cos_sin[2][0], 1 << 30)
    sizes = batch, tokens, token_step, kinds.float_bits(eps), positions, slot_count
    each, rope = tokens // max(batch, 1), 2 * cos_sin[2][2]
    if not backend.uses_triton(device):
        return None, (
            (*sizes, each, FLOATS[dtype], ratio, rope, int(mix), ring_rows),
            geometry.cpu_sizes(table),
        )

    lanes = 128 if ratio == 4 and each > 4 else width // job.CHANNELS
    span = lanes * job.CHANNELS // width * ratio
    most = _TASKS_EACH * max(backend.hardware(device).processors, 1)
    while tokens // span > most:
        span *= 2
    shares = span.bit_length() - 1 if counts else -(-each // span)
    programs = 0 if not batch else batch + tokens // span if counts else batch * shares
    ahead = 2 if ratio != 4 and tokens * width <= _MOST_FETCHED else 0
    entry = layout, ratio, width, page_rows, rope, mix
    constants = FLOATS[dtype], *entry, ring_rows, bool(counts), ahead, lanes
    return bind(device, "step.STEP", programs, ((*sizes, shares, each), geometry.sizes(table)), constants), ()


def rollback(slots: Tensor, counts: Tensor | None, marks: Tensor, faults: Tensor) -> None:
    slots, counts = dense(slots, "slots", 4), None if counts is None else dense(counts, "counts", 4)
    if start := _plan_rollback(facts(slots), None if counts is None else facts(counts), facts(marks)):
        word = alarm(slots.is_cuda).address
        start((slots.data_ptr(), address(counts), marks.data_ptr(), faults.data_ptr(), word))
    else:
        at = slots.data_ptr(), address(counts), marks.data_ptr(), faults.data_ptr()
        load("bitpress.kv.cpu.step").rollback(at, slots.shape[0], marks.shape[0])


@lru_cache(1024)
def _plan_rollback(slots: Facts, counts: Facts | None, marks: Facts) -> Start | None:
    device = marks[0]
    check_device(slots, "slots", device, "the Compressor")
    expect(slots, "slots", device, (ANY,), INT32)
    if counts:
        expect(counts, "counts", device, slots[2], INT32)
    sizes = slots[2][0], marks[2][0]
    return bind(device, "step.ROLLBACK", sizes[0], (sizes,), ()) if backend.uses_triton(device) else None


step_op = register(
    "compressor_step(Tensor kv_score, Tensor slots, Tensor? counts, Tensor block_table, Tensor ape,"
    " Tensor rms_weight, Tensor cos_sin_table, Tensor(a!) rings, Tensor(b!) sums, Tensor(c!) marks,"
    " Tensor(d!) faults, Tensor(e!) cache, SymInt layout, SymInt head_dim, SymInt tokens_per_block,"
    " float rms_eps, bool hadamard) -> ()",
    step,
)
rollback_op = register(
    "compressor_rollback(Tensor slots, Tensor? counts, Tensor(a!) marks, Tensor(b!) faults) -> ()", rollback
)
