"""A Triton kernel, compiled without Triton's dispatcher.

A kernel takes tuples of 64-bit integers (addresses and lengths alike), then its constants, and
last ARCH: the CUDA capability as in 90, or 0 on other hardware. Only the constants select a
variant, so a new length never compiles anything.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

import bitpress
from bitpress._core.launch import Arguments, Constants

Size = int | Callable[[Constants], int]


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
        # Triton 3.9 warns that fusion will not stay its default.
        options = {"num_warps": max(1, threads // target.warp_size), "enable_fp_fusion": True}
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
        compiled.module = None  # or Triton 3.8 and later unload it as Python exits, which can fail
        before = (compiled.function, compiled.packed_metadata, None, None, None)  # no launch hooks
        return _Loaded(launcher, before, (*constants, 0), compiled)
