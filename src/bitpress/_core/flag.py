"""A word in host memory that a kernel may set, which is quicker to read than one on a GPU."""

import ctypes
from typing import Self

import torch

_spare: dict[bool, list[torch.Tensor]] = {False: [], True: []}


class Flag:
    """Kernels in the `with` block may write to `address`. Its end waits for them, and sets `raised`."""

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        try:
            self._word = _spare[self._index is not None].pop()
        except IndexError:
            self._word = torch.empty(1, dtype=torch.int32, device="cpu", pin_memory=self._index is not None)
        self.address = self._word.data_ptr()

    def __enter__(self) -> Self:
        ctypes.c_int32.from_address(self.address).value = 0
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._index is not None:
            torch.cuda.current_stream(self._index).synchronize()
        self.raised = ctypes.c_int32.from_address(self.address).value != 0
        if error is None:  # or threads may still be at work
            _spare[self._index is not None].append(self._word)
