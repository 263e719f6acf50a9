"""A KV cache for `generate` that stays compressed."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Self

import torch
import transformers
from packaging.version import Version
from transformers import cache_utils

from bitpress._core.checks import Device
from bitpress._core.graphs import outside_graphs, refuse_capture
from bitpress.files.reader import open_file
from bitpress.files.writer import Lazy, save_lazily
from bitpress.hf.cache_layers import CompressedLayer, CompressedSlidingLayer
from bitpress.hf.history import seal
from bitpress.lossless.levels import find_level
from bitpress.transfer import HostStore, recv, send

_LAYERS = "layers"  # names the table with each layer's number, tokens so far, and window or 0
_OLDEST = Version("5.17")
_PARTS = "keys", "values"

Devices = Device | Sequence[Device]  # or one for each layer


def _device_of(device: Any, number: int) -> Any:
    return device[number] if isinstance(device, list | tuple) else device


def _check_states(states: Any, number: int, tokens: int) -> None:
    shapes = [x.shape for x in states] if isinstance(states, list) else []
    if [shape[2] if len(shape) == 4 else None for shape in shapes] != [tokens] * 2:
        raise ValueError(f"layer {number} does not have the {tokens} tokens that it is said to have")
    # Each sequence takes some memory, even if it has no values.
    if shapes[0][0] != shapes[1][0] or shapes[0][0] > max(shapes[0].numel(), 1 << 16):
        raise ValueError(
            f"layer {number} has keys and values of the impossible shapes {[*map(tuple, shapes)]}"
        )


class CompressedCache(cache_utils.DynamicCache):  # type: ignore[misc]
    """`DynamicCache` with keys and values compressed without loss, so `generate` gives the same tokens.

    With `offload`, a `HostStore` or the limit of a new one, they stay in pinned host memory and come back a
    layer ahead of their use. Layers other than full, sliding and chunked attention are kept as they are.
    """

    def __init__(
        self, config: Any, *, level: str = "fast", offload: HostStore | int | str | None = None
    ) -> None:
        if not hasattr(config, "get_text_config"):
            raise TypeError(f"config must be a model's config, got {type(config).__name__}")
        if Version(transformers.__version__) < _OLDEST:
            raise ImportError(
                f"CompressedCache needs transformers {_OLDEST} or newer, got {transformers.__version__}"
            )
        if isinstance(offload, bool):
            raise TypeError(f'offload must be a HostStore, a limit such as "8GiB", or None, got {offload}')
        super().__init__(config=config)
        level = find_level(level).name
        self.store = offload if offload is None or isinstance(offload, HostStore) else HostStore(offload)
        for number, layer in enumerate(self.layers):
            if type(layer) is cache_utils.DynamicLayer:
                self.layers[number] = CompressedLayer(level, self.store)
            elif type(layer) is cache_utils.DynamicSlidingWindowLayer:
                self.layers[number] = CompressedSlidingLayer(
                    level, self.store, sliding_window=layer.sliding_window
                )
        self._own = {n: layer for n, layer in enumerate(self.layers) if isinstance(layer, CompressedLayer)}
        if not self._own:
            kinds = ", ".join(sorted({type(layer).__name__ for layer in self.layers}))
            raise ValueError(
                f"only plain keys and values are compressed, and this model's layers are {kinds}"
            )
        self._level, self._first = level, min(self._own)
        self._next = dict(zip(self._own, [*self._own][1:] + [*self._own][:1], strict=True))

    @property
    def nbytes(self) -> int:
        """What the compressed layers hold, on the device and the host together."""
        return sum(history.nbytes for layer in self._own.values() for history in layer.histories)

    @outside_graphs
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *more: Any, **named: Any
    ) -> Any:
        refuse_capture(key_states, "a CompressedCache", "it grows, as a DynamicCache does")
        if layer_idx == self._first:
            seal([history for layer in self._own.values() for history in layer.histories], self._level)
        states = self.layers[layer_idx].update(key_states, value_states, *more, **named)
        if self.store is not None and layer_idx in self._next:
            self._own[self._next[layer_idx]].prefetch()
        return states

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        rows = beam_idx.tolist()  # one wait for all layers
        for layer in self.layers:
            if isinstance(layer, CompressedLayer):
                layer.select(rows, beam_idx)
            else:
                layer.reorder_cache(beam_idx)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an archive, a layer at a time."""
        table, states = self._table(), lru_cache(1)(CompressedLayer.states)

        def fetch(layer: CompressedLayer, k: int) -> torch.Tensor:
            return states(layer)[k]

        tensors = {_LAYERS: Lazy(table.dtype, table.shape, lambda: table)}
        for number, layer in self._own.items():
            for part, k in zip(_PARTS, (0, -1) if layer.cumulative_length else (), strict=False):
                history = layer.histories[k]
                _, heads, _, channels = history.tail.shape
                held = min(len(history), layer.sliding_window - 1) if layer.sliding_window else len(history)
                shape = torch.Size((history.batch, heads, held, channels))
                tensors[f"{_LAYERS}.{number}.{part}"] = Lazy(
                    history.tail.dtype, shape, partial(fetch, layer, k)
                )
        save_lazily(tensors, path, None, "dense")

    @classmethod
    def load(cls, path: str | os.PathLike[str], config: Any, device: Devices = "cpu", **options: Any) -> Self:
        """What `save` wrote, for the same model. `options` are those of a new cache."""
        cache = cls(config, **options)
        with open_file(path, device=_device_of(device, 0)) as file:
            if _LAYERS not in (names := set(file.keys())):
                raise ValueError(f"{os.fspath(path)} is no saved CompressedCache")

            def fetch(number: int) -> list[torch.Tensor]:
                found = [name for part in _PARTS if (name := f"{_LAYERS}.{number}.{part}") in names]
                return [file.get_tensor(name).to(_device_of(device, number)) for name in found]

            cache._fill(file.get_tensor(_LAYERS), fetch)
        return cache

    def send(self, dst: int, group: Any = None, tag: int = 0, *, level: str = "fast") -> None:
        """Sends it to `CompressedCache.recv`, a layer at a time."""
        send(self._table(), dst, group, tag)
        for layer in self._own.values():
            if layer.cumulative_length:
                send(layer.states(), dst, group, tag, level=level)

    @classmethod
    def recv(
        cls,
        src: int,
        config: Any,
        device: Devices | None = None,
        group: Any = None,
        tag: int = 0,
        **options: Any,
    ) -> Self:
        """What `src` sent, on `device` as for `transfer.recv`. `options` are those of a new cache."""
        cache = cls(config, **options)
        cache._fill(recv(src, "cpu", group, tag), lambda n: recv(src, _device_of(device, n), group, tag))
        return cache

    def _table(self) -> torch.Tensor:
        for number, layer in enumerate(self.layers):
            if number not in self._own and type(layer).__name__ != "DummyLayer":
                raise ValueError(f"layer {number} is a {type(layer).__name__}, which cannot be saved or sent")
        rows = [(n, layer.cumulative_length, layer.sliding_window or 0) for n, layer in self._own.items()]
        return torch.tensor(rows, device="cpu")

    def _fill(self, table: Any, fetch: Callable[[int], Any]) -> None:
        own = self._table()
        if not (isinstance(table, torch.Tensor) and table.dtype == own.dtype and table.shape[1:] == (3,)):
            raise ValueError("what came is no CompressedCache")
        rows, fits = table.tolist(), table[:, ::2].tolist() == own[:, ::2].tolist()
        for number, length, window in rows:
            # Also if it is of no use, to keep in step with a sender.
            states = fetch(number) if length else []
            if length and fits:
                _check_states(states, number, min(length, window - 1) if window else length)
                self._own[number].update(*states)
                self._own[number].cumulative_length = length
        if not fits:
            got, wanted = ([window for *_, window in some] for some in (rows, own.tolist()))
            raise ValueError(
                f"the cache is of another model: it has {len(got)} layers with windows {sorted(set(got))}, "
                f"and the config {len(wanted)} with {sorted(set(wanted))}, where 0 is full attention"
            )
