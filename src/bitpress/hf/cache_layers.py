"""transformers' cache layers, on compressed histories."""

from contextlib import suppress
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from bitpress.hf.history import GRAIN, LONGEST, History, seal
from bitpress.transfer import HostFullError, HostStore


def _decoded(number: int) -> Any:
    """Some models read a layer's `keys` and `values`."""

    def read(layer: "CompressedLayer") -> torch.Tensor | None:
        return layer.states()[number] if layer.histories else None

    def write(layer: "CompressedLayer", states: torch.Tensor | None) -> None:
        if states is not None or layer.histories:
            raise AttributeError(
                "a compressed layer's keys and values cannot be assigned; use update() or reset()"
            )

    return property(read, write)


class CompressedLayer(DynamicLayer):  # type: ignore[misc]
    keys, values = _decoded(0), _decoded(1)
    sliding_window: int | None = None

    def __init__(self, level: str, store: HostStore | None, **settings: Any) -> None:
        self.histories: list[History] = []  # one, or two if keys and values differ in shape
        super().__init__(**settings)
        self._level, self._store, self.cumulative_length = level, store, 0

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        longest = GRAIN if self.is_sliding else LONGEST  # a window frees whole segments only
        alike = (key_states.shape, key_states.dtype) == (value_states.shape, value_states.dtype)
        groups = [[key_states, value_states]] if alike else [[key_states], [value_states]]
        self.histories = [History(group, self._level, self._store, longest) for group in groups]
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, ...]:
        if not self.histories:
            self.lazy_initialization(key_states, value_states)
        keys, values, count = self.histories[0], self.histories[-1], key_states.shape[2]
        both = (
            keys.extend(key_states, value_states)
            if keys is values
            else keys.extend(key_states) + values.extend(value_states)
        )
        self.cumulative_length += count
        if self.sliding_window is not None:
            both = self.last(both[0], count), self.last(both[1], count)
            if not self.record_past:
                self._forget()
        if count >= GRAIN:  # fewer wait for the next step, in which the cache seals all layers together
            with suppress(HostFullError):  # which the cache raises then, when they are of one length
                seal(self.histories, self._level)
        return both

    def states(self) -> list[torch.Tensor]:
        """Copies of the keys and the values."""
        return [self.last(x, 0) for history in self.histories for x in history.whole()]

    def last(self, states: torch.Tensor, new: int) -> torch.Tensor:
        """Those that `new` tokens at their end attend to."""
        seen = states.shape[2] if self.sliding_window is None else self.sliding_window - 1 + new
        return states if seen >= states.shape[2] else states[:, :, states.shape[2] - seen :]

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes the tokens to remove as a negative number, got {tokens_to_remove}")
        removed = min(-int(tokens_to_remove), self.cumulative_length)
        if self.sliding_window is not None and self.histories:
            needed = min(self.sliding_window - 1, self.cumulative_length - removed)
            if needed and len(self.histories[0]) - removed < needed:
                raise RuntimeError(
                    "the tokens that would come back into the sliding window are gone; "
                    "call activate_past_recording() before adding those that may be cropped"
                )
        for history in self.histories if removed else ():
            history.keep_first(max(len(history) - removed, 0))
        self.cumulative_length -= removed
        if self.sliding_window is not None:
            self._forget()

    def reset(self) -> None:
        self.histories, self.cumulative_length, self.is_initialized = [], 0, False

    def select(self, rows: list[int], index: torch.Tensor) -> None:
        for history in self.histories:
            history.select(rows, index)

    def batch_select_indices(self, indices: Any) -> None:
        if self.histories:
            index = torch.arange(self.histories[0].batch)[torch.as_tensor(indices).cpu()]
            self.select(index.tolist(), index)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.histories:
            self.batch_select_indices(torch.arange(self.histories[0].batch).repeat_interleave(repeats))

    def offload(self) -> None:
        raise RuntimeError("a CompressedCache is offloaded by giving it `offload` when it is made")

    def prefetch(self) -> None:
        for history in self.histories:
            history.prefetch()

    def _forget(self) -> None:
        for history in self.histories:
            history.keep_last(self.sliding_window - 1)  # type: ignore[operator]


class CompressedSlidingLayer(CompressedLayer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    is_sliding = True
