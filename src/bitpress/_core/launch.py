"""Launches Triton kernels without Triton's dispatcher, which costs more than a small kernel runs.

A kernel takes tuples of 64-bit integers (addresses and lengths alike), then its constants, and
last ARCH: the CUDA capability as in 90, or 0 on other hardware. Only the constants select a
variant, so a new length never compiles anything.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

Arguments = tuple[tuple[int, ...], ...]
Constants = tuple[int, ...]


class Kernel:
    """A Triton kernel and its compiled variants.

    With `overlaps`, a launch may begin while the kernel before it still runs, on hardware that
    can do so; the kernel then calls `wait_for_previous` before it touches that one's results.
    """

    def __init__(self, function: Any, threads: int, overlaps: bool = False) -> None:
        self.function, self.threads, self.overlaps = function, threads, overlaps
        self._loaded: dict[tuple[int, Constants], Callable[[int, Arguments], None]] = {}

    def compile(self, arguments: Arguments, constants: Constants, target: GPUTarget) -> Any:
        """Builds one variant. The lengths of `arguments` must follow from `constants`."""
        names = self.function.arg_names
        arch = target.arch if target.backend == "cuda" else 0
        values = dict(zip(names[len(arguments) :], (*constants, arch), strict=True))
        signature: dict[str, Any] = {n: ("i64",) * len(a) for n, a in zip(names, arguments, strict=False)}
        signature |= dict.fromkeys(values, "constexpr")
        options = {"num_warps": max(1, self.threads // target.warp_size)}
        if self.overlaps and arch >= 90:
            options["launch_pdl"] = True
        return triton.compile(ASTSource(self.function, signature, values), target, options)

    def launch(self, device: int, programs: int, arguments: Arguments, constants: Constants) -> None:
        """Queues the kernel on the current stream of CUDA device number `device`."""
        if not programs:
            return None
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.launch(device, programs, arguments, constants)
        run = self._loaded.get((device, constants))
        if run is None:
            run = self._loaded[device, constants] = self._load(device, arguments, constants)
        return run(programs, arguments)

    def _load(self, device: int, sample: Arguments, constants: Constants) -> Callable[[int, Arguments], None]:
        driver = triton.runtime.driver.active
        compiled = self.compile(sample, constants, driver.get_current_target())
        launcher, current_stream = compiled.run, driver.get_current_stream  # `run` loads the binary
        middle = (compiled.function, compiled.packed_metadata, None, None, None)  # no launch hooks
        last = (*constants, 0)

        def run(programs: int, arguments: Arguments, _keep: Any = compiled) -> None:
            launcher(programs, 1, 1, current_stream(device), *middle, *arguments, *last)

        return run
