"""Compiles kernels for GPUs that need not be present. Runs outside Triton's interpreter."""

import re
import subprocess
import tempfile

import triton
from triton.backends.compiler import GPUTarget

# Each dtype and each way to reach memory, at least once: item, exponent, vectors, steps, batch.
FAST = [
    (2, 8, True, 1, False),
    (2, 5, True, 3, True),
    (4, 8, True, 1, True),
    (2, 8, False, 5, False),
    (1, 0, True, 1, False),
    (4, 0, False, 3, True),
]
DENSE = [(2, 8, True, 1, False), (4, 8, True, 3, True), (2, 5, False, 3, False), (1, 0, True, 1, True)]


def spilled_bytes(compiled):
    if "amdgcn" in compiled.asm:
        return 4 * int(re.search(r"\.vgpr_spill_count:\s*(\d+)", compiled.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1])


def fast():
    from bitpress.lossless.fast import kernels, layout

    return _variants(kernels, layout, FAST)


def dense():
    from bitpress.lossless.dense import kernels, layout

    return _variants(kernels, layout, DENSE)


def _variants(kernels, layout, chosen):
    job, table = (0,) * layout.FIELDS, (0, 0)
    for item, exponent, vectors, steps, batch in chosen:
        arguments = (table, (0,)) if batch else (job, (0,) * steps)
        for kernel in kernels.ENCODE + kernels.DECODE:
            yield kernel, arguments, (item, exponent, vectors, steps, batch)


def main(family, arch):
    target = GPUTarget("cuda", int(arch[3:]), 32) if arch.startswith("sm_") else GPUTarget("hip", arch, 64)
    for kernel, arguments, constants in globals()[family]():
        if arch == "gfx942" and family == "dense" and (constants[0] == 4 or not constants[2]):
            continue  # these take minutes each without inline PTX
        print(
            spilled_bytes(kernel.compile(arguments, constants, target)), kernel.function.__name__, constants
        )
