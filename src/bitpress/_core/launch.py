"""Launches Triton kernels without Triton's dispatcher, which costs more than a small kernel runs.

A kernel takes tuples of 64-bit integers (addresses and lengths alike), then its constants, and
last ARCH: the CUDA capability as in 90, or 0 on other hardware. Only the constants select a
variant, so a new length never compiles anything.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

import bitpress

Arguments = tuple[tuple[int, ...], ...]
Constants = tuple[int, ...]
Size = int | Callable[[Constants], int]

_compiling = threading.Lock()


class _Source(ASTSource):  # type: ignore[misc]
    def hash(self) -> str:
        # Triton's key leaves out constants that a kernel reads as `module.NAME`, which a release may change.
        return f"{super().hash()}-{bitpress.__version__}"


class Kernel:
    """A Triton kernel and its compiled variants.

    With `overlaps`, a launch may begin while the kernel before it still runs, on hardware that
    can do so; the kernel then calls `wait_for_previous` before it touches that one's results.
    `registers` caps what a thread may use on CUDA, so that more programs run at once. `shared` is the
    bytes of shared memory that it finds with `shared.granted` there.
    """

    def __init__(
        self, function: Any, threads: Size, overlaps: bool = False, registers: Size = 0, shared: Size = 0
    ) -> None:
        self.function, self.threads, self.overlaps, self.registers = function, threads, overlaps, registers
        self.shared = shared
        self.loaded: dict[tuple[int, Constants], Callable[[int, int, Arguments], None]] = {}

    def compile(self, arguments: Arguments, constants: Constants, target: GPUTarget) -> Any:
        """Builds one variant. The lengths of `arguments` must follow from `constants`."""
        names = self.function.arg_names
        arch = target.arch if target.backend == "cuda" else 0
        values = dict(zip(names[len(arguments) :], (*constants, arch), strict=True))
        signature: dict[str, Any] = {n: ("i64",) * len(a) for n, a in zip(names, arguments, strict=False)}
        signature |= dict.fromkeys(values, "constexpr")
        threads, registers = (
            size(constants) if callable(size) else size for size in (self.threads, self.registers)
        )
        options = {"num_warps": max(1, threads // target.warp_size)}
        if registers and arch:
            options["maxnreg"] = registers
        if self.overlaps and arch >= 90:
            options["launch_pdl"] = True
        return triton.compile(_Source(self.function, signature, values), target, options)

    def load(self, sample: Arguments, constants: Constants) -> Callable[[int, int, Arguments], None]:
        """Loads a variant on the current device, as a function of programs, stream and arguments."""
        target = triton.runtime.driver.active.get_current_target()
        compiled = self.compile(sample, constants, target)
        if self.shared and target.backend == "cuda":
            own, more = (
                compiled.metadata.shared,
                self.shared(constants) if callable(self.shared) else self.shared,
            )
            compiled.metadata = compiled.metadata._replace(shared=own + -own % 16 + more)
            compiled.packed_metadata = make_backend(target).pack_metadata(compiled.metadata)
        launcher = compiled.run  # loads the binary
        middle = (compiled.function, compiled.packed_metadata, None, None, None)  # no launch hooks
        last = (*constants, 0)

        def run(programs: int, stream: int, arguments: Arguments, _keep: Any = compiled) -> None:
            launcher(programs, 1, 1, stream, *middle, *arguments, *last)

        return run


def launch(
    device: int, kernels: Sequence[Kernel], grids: Sequence[int], arguments: Arguments, constants: Constants
) -> None:
    """Queues kernels, each with its number of programs, on the current stream of a CUDA device."""
    if device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return launch(device, kernels, grids, arguments, constants)
    stream, key = torch._C._cuda_getCurrentRawStream(device), (device, constants)
    for kernel, programs in zip(kernels, grids, strict=True):
        if programs:
            if key not in kernel.loaded:
                with _compiling:  # threads that start together compile once
                    if key not in kernel.loaded:
                        kernel.loaded[key] = kernel.load(arguments, constants)
            kernel.loaded[key](programs, stream, arguments)
    return None
