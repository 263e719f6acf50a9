"""Launches Triton kernels without Triton's dispatcher, which costs more than a small kernel runs.

A kernel takes tuples of 64-bit integers (addresses and lengths alike), then its constants, and
last ARCH: the CUDA capability as in 90, or 0 on other hardware. Only the constants select a
variant, so a new length never compiles anything.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

import bitpress
from bitpress._core.backend import Start

Arguments = tuple[tuple[int, ...], ...]
Constants = tuple[int, ...]
Size = int | Callable[[Constants], int]

_compiling = threading.Lock()


def _size(size: Size, constants: Constants) -> int:
    return size(constants) if callable(size) else size


class _Source(ASTSource):  # type: ignore[misc]
    def hash(self) -> str:
        # Triton's key leaves out constants that a kernel reads as `module.NAME`, which a release may change.
        return f"{super().hash()}-{bitpress.__version__}"


class _Loaded(NamedTuple):
    launcher: Any  # takes a grid, a stream, `before`, the arguments and `after`
    before: tuple[Any, ...]
    after: Constants
    compiled: Any  # owns the binary


class Kernel:
    """A Triton kernel and its compiled variants.

    With `overlaps`, a launch may begin while the kernel before it still runs, on hardware that
    can do so; the kernel then calls `wait_for_previous` before it touches that one's results.
    `registers` caps what a thread may use on CUDA, so that more programs run at once; a dict does so
    for some capabilities alone. `shared` is the bytes of shared memory that it finds with `shared.granted`
    there.
    """

    def __init__(
        self,
        function: Any,
        threads: Size,
        overlaps: bool = False,
        registers: Size | dict[int, Size] = 0,
        shared: Size = 0,
    ) -> None:
        self.function, self.threads, self.overlaps, self.registers = function, threads, overlaps, registers
        self.shared = shared
        self.loaded: dict[tuple[int, Constants], _Loaded] = {}

    def compile(self, arguments: Arguments, constants: Constants, target: GPUTarget) -> Any:
        """Builds one variant. The lengths of `arguments` must follow from `constants`."""
        names = self.function.arg_names
        arch = target.arch if target.backend == "cuda" else 0
        values = dict(zip(names[len(arguments) :], (*constants, arch), strict=True))
        signature: dict[str, Any] = {n: ("i64",) * len(a) for n, a in zip(names, arguments, strict=False)}
        signature |= dict.fromkeys(values, "constexpr")
        cap = self.registers.get(arch, 255) if isinstance(self.registers, dict) else self.registers
        threads, registers = _size(self.threads, constants), _size(cap, constants)
        options = {"num_warps": max(1, threads // target.warp_size)}
        if registers and arch:
            options["maxnreg"] = registers
        if self.overlaps and arch >= 90:
            options["launch_pdl"] = True
        return triton.compile(_Source(self.function, signature, values), target, options)

    def load(self, sample: Arguments, constants: Constants) -> _Loaded:
        """Loads a variant on the current device."""
        target = triton.runtime.driver.active.get_current_target()
        compiled = self.compile(sample, constants, target)
        if self.shared and target.backend == "cuda":
            own, more = compiled.metadata.shared, _size(self.shared, constants)
            compiled.metadata = compiled.metadata._replace(shared=own + -own % 16 + more)
            compiled.packed_metadata = make_backend(target).pack_metadata(compiled.metadata)
        launcher = compiled.run  # loads the binary
        before = (compiled.function, compiled.packed_metadata, None, None, None)  # no launch hooks
        return _Loaded(launcher, before, (*constants, 0), compiled)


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
            loaded = kernel.loaded.get(key)
            if loaded is None:
                with _compiling:  # threads that start together compile once
                    loaded = kernel.loaded[key] = kernel.loaded.get(key) or kernel.load(arguments, constants)
            loaded[0](programs, 1, 1, stream, *loaded[1], *arguments, *loaded[2])
    return None


def bind(
    device: int, kernels: Sequence[Kernel], grids: Sequence[int], rest: Arguments, constants: Constants
) -> Start:
    """A quicker `launch` for calls that differ in their first tuple alone, which `rest` follows."""
    steps: list[tuple[Any, int, tuple[Any, ...], tuple[Any, ...]]] = []

    def start(first: tuple[int, ...]) -> None:
        if steps and device == torch._C._cuda_getDevice():
            stream = torch._C._cuda_getCurrentRawStream(device)
            for launcher, programs, before, after in steps:
                launcher(programs, 1, 1, stream, *before, first, *after)
        else:
            launch(device, kernels, grids, (first, *rest), constants)
            found = [
                (kernel.loaded.get((device, constants)), n) for kernel, n in zip(kernels, grids, strict=True)
            ]
            steps[:] = [(one.launcher, n, one.before, rest + one.after) for one, n in found if one and n]

    return start
