"""`Compressor`, which owns the state that the three ops leave to their caller."""

import operator
from collections.abc import Iterable, Sequence

import torch

from bitpress._core.checks import facts, float_kind
from bitpress._core.graphs import needs_operator, refuse_capture
from bitpress.kv import job, step
from bitpress.kv.arguments import ANY, FP32, check_sizes, dense, expect
from bitpress.kv.cache import PagedCache, check_cache
from bitpress.kv.geometry import check_rotation
from bitpress.kv.state import Snapshot, State

Integers = torch.Tensor | Sequence[int]

_MOST_DRAFTS = 4096
_FAULTS = {
    job.BAD_SLOT: "it is not below max_sequences",
    job.SLOT_TWICE: "it was named twice in one batch",
    job.BAD_COUNT: "its count is negative, or reaches past the rows of kv_score",
    job.NO_PAGE: "the block table has no page for a new entry",
    job.NO_POSITION: "a new entry lies past the end of cos_sin_table",
    job.TOO_FAR_BACK: "it was rolled back by more than draft_tokens, or than its length",
}


def _listed(numbers: Integers, name: str) -> torch.Tensor | list[int]:
    if not isinstance(numbers, Iterable):
        raise TypeError(f"{name} must be a list of integers or an int32 tensor, got {type(numbers).__name__}")
    return numbers if isinstance(numbers, torch.Tensor) else [operator.index(number) for number in numbers]


class Compressor:
    """Pools, normalises, rotates and quantizes one layer's tokens into `cache`, in one launch.

    `ape` is the position bias, (4, 2 * head_dim) or (128, head_dim), whose length is the ratio.
    `cos_sin_table` is (positions, 2, rotary channels / 2). A sequence occupies one of `max_sequences` slots,
    and its last `draft_tokens` tokens can be rolled back. `dtype` is that of `kv_score`.

    Nothing waits for the device unless it says so. What only the device can find wrong, such as a missing
    page, stops that sequence where it is until `check`, or a later call that has done its own work, raises
    ValueError. `ape` and `rms_weight` are copied; `cos_sin_table` is used in place.
    """

    def __init__(
        self,
        cache: PagedCache,
        ape: torch.Tensor,
        rms_weight: torch.Tensor,
        cos_sin_table: torch.Tensor,
        *,
        max_sequences: int,
        draft_tokens: int = 0,
        rms_eps: float = 1e-6,
        hadamard: bool = False,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        check_cache(cache, "cache", getattr(cache, "head_dim", 0))
        device, width = cache.data.device, cache.head_dim
        ape, gains = dense(ape, "ape"), dense(rms_weight, "rms_weight")
        table = dense(cos_sin_table, "cos_sin_table")
        expect(facts(ape), "ape", device, (ANY, ANY))
        expect(facts(ape), "ape", device, (ANY, check_sizes(len(ape), width)))
        expect(facts(gains), "rms_weight", device, (width,))
        expect(facts(table), "cos_sin_table", device, (ANY, 2, ANY), FP32)
        check_rotation(cache.layout, width, 2 * table.shape[2], hadamard)
        float_kind(dtype, "dtype")
        self.max_sequences, self.draft_tokens = operator.index(max_sequences), operator.index(draft_tokens)
        if max_sequences < 1 or not 0 <= draft_tokens <= _MOST_DRAFTS:
            raise ValueError(
                f"max_sequences must be positive and draft_tokens from 0 to {_MOST_DRAFTS},"
                f" got {max_sequences} and {draft_tokens}"
            )
        self.cache, self.ratio = cache, len(ape)
        self._weights = *(x.detach().to(torch.float32, copy=True) for x in (ape, gains)), table.detach()
        self._settings = cache.layout, width, cache.tokens_per_block, float(rms_eps), bool(hadamard)
        self._state = State.zeros(max_sequences, self.ratio, width, draft_tokens, dtype, device)
        with torch.inference_mode(False):  # a fault for each slot, and one for those that do not exist
            self._faults = torch.zeros(max_sequences + 1, dtype=torch.int32, device=device)
        self._rings_heard = step.alarm(cache.data.is_cuda).rings()

    @property
    def nbytes(self) -> int:
        """Of the state of all slots."""
        return sum(part.nbytes for part in self._state)

    def __call__(
        self,
        kv_score: torch.Tensor,
        slots: Integers,
        block_table: torch.Tensor,
        counts: Integers | None = None,
    ) -> None:
        """Appends the rows of `kv_score`, `counts[b]` of them to the sequence in `slots[b]`.

        Without `counts`, all have equal shares. Row b of `block_table` names the cache pages of sequence b.
        A negative slot is padding: its rows are passed over.
        """
        counts = None if counts is None else _listed(counts, "counts")
        if isinstance(counts, list) and sum(counts) != len(kv_score):
            raise ValueError(f"counts add up to {sum(counts)}, but kv_score has {len(kv_score)} rows")
        batch = kv_score, self._slots(slots), self._counts(counts), block_table
        own = *self._weights, *self._state, self._faults, self.cache.data
        (step.step_op if needs_operator() else step.step)(*batch, *own, *self._settings)
        self._listen()

    def rollback(self, slots: Integers, counts: Integers) -> None:
        """Drops the last `counts[b]` tokens of each sequence. Their entries are overwritten by later ones.

        A sequence can go back to `draft_tokens` before the greatest length it has had, or to 0.
        """
        if counts is None:
            raise TypeError("counts must be integers; `free` drops all tokens")
        self._drop(slots, counts)

    def free(self, slots: Integers) -> None:
        """Makes these slots ready for new sequences."""
        self._drop(slots, None)

    def lengths(self) -> torch.Tensor:
        """Each slot's tokens, as int32 on the device."""
        return self._state.marks[:, job.LENGTH].int()

    def snapshot(self, slot: int) -> Snapshot:
        return self._state.save(self._slot(slot))

    def restore(self, slot: int, snapshot: Snapshot) -> None:
        """Continues a sequence, in any slot of any Compressor of the same sizes, from a snapshot."""
        self._state.load(self._slot(slot), snapshot)

    def check(self) -> None:
        """Waits for the device, and raises ValueError for the faults that have not been raised yet."""
        if found := [(slot, fault) for slot, fault in enumerate(self._faults.tolist()) if fault]:
            self._faults.zero_()
            named = (
                f"{f'slot {slot}' if slot < self.max_sequences else 'a slot'}: {_FAULTS[fault]}"
                for slot, fault in found
            )
            raise ValueError(
                f"sequences were stopped at the length they had, and all others went on. {'; '.join(named)}"
            )

    def _listen(self) -> None:
        if needs_operator():
            return
        if not self._faults.is_cuda:
            self.check()
        elif (
            rings := step.alarm(True).rings()
        ) != self._rings_heard and not torch.cuda.is_current_stream_capturing():
            self._rings_heard = rings
            self.check()

    def _drop(self, slots: Integers, counts: Integers | None) -> None:
        run = step.rollback_op if needs_operator() else step.rollback
        run(self._slots(slots), self._counts(counts), self._state.marks, self._faults)
        self._listen()

    def _slot(self, slot: int) -> int:
        if not 0 <= operator.index(slot) < self.max_sequences:
            raise ValueError(f"slot {slot} does not exist; there are {self.max_sequences}")
        return int(slot)

    def _slots(self, slots: Integers) -> torch.Tensor:
        slots = _listed(slots, "slots")
        if isinstance(slots, torch.Tensor):
            return slots
        real = [self._slot(slot) for slot in slots if slot >= 0]
        if len(set(real)) < len(real):
            raise ValueError(f"slots must differ, got {list(slots)}")
        return self._to_device(slots)

    def _counts(self, counts: Integers | None) -> torch.Tensor | None:
        counts = None if counts is None else _listed(counts, "counts")
        if isinstance(counts, torch.Tensor | None):
            return counts
        if any(count < 0 for count in counts):
            raise ValueError(f"counts must not be negative, got {list(counts)}")
        return self._to_device(counts)

    def _to_device(self, numbers: Sequence[int]) -> torch.Tensor:
        device, on_host = self._faults.device, torch.tensor(list(numbers), dtype=torch.int32, device="cpu")
        if not torch.compiler.is_compiling():
            refuse_capture(self._faults, "a list of slots or counts", "pass int32 tensors on the device")
        return on_host.to(device, non_blocking=True)
