"""Compiles kernels for GPUs that need not be present. Runs outside Triton's interpreter."""

import re
import subprocess
import tempfile
from collections import Counter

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
    (2, 8, True, 4, False),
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


def fast(_arch):
    from bitpress.lossless.fast import kernels, layout

    return _variants(kernels, layout, FAST)


def dense(_arch):
    from bitpress.lossless.dense import kernels, layout

    return _variants(kernels, layout, DENSE)


def transfer(_arch):
    from bitpress.hf.kernels import APPEND
    from bitpress.lossless.fast.kernels import DECODE
    from bitpress.lossless.stream import MOVED
    from bitpress.transfer.kernels import CHECKSUM, SHIP

    append = APPEND, tuple((0,) * count for count in (5, 6, 9)), ()
    moved = DECODE[0], ((0,) * 5, (0,) * 5), (2, 8, True, 5, MOVED)
    return [(SHIP, ((0,) * 4,), ()), (CHECKSUM, ((0,) * 3,), ()), moved, append]


def quant(_arch):
    """What the library launches for each kind of tensor."""
    import torch

    from bitpress.quant import Lz4Tensor, pack_lz4, quantize
    from tests.quant.cases import KINDS, random_tensor

    packed = [
        pack_lz4(random_tensor(kind, (64, 2048), "cpu"), block_bytes=size)
        for kind, size in [("int4", 16 << 10), ("int8", 64 << 10)]
    ]
    resident, launched = [Lz4Tensor(**blocks._asdict()) for blocks in packed], _record_launches()
    for number, kind in enumerate(KINDS):
        random_tensor(kind, (8, 1024), "cpu").dequantize(
            [torch.bfloat16, torch.float16, torch.float32][number % 3]
        )
    for name, columns in [("nvfp4", 64), ("mxfp4", 63), ("fp8", 8192), ("int8", 64), ("int4", 128)]:
        quantize(torch.ones(2, columns).bfloat16(), name)
    for blocks in resident:
        blocks.dequantize()
    return launched


def select(arch):
    import torch

    import bitpress as bp
    from bitpress._core import backend

    launched = _record_launches()
    backend.hardware = lambda _: backend.Hardware(132, 163 << 10)
    lengths, table = torch.zeros(4, dtype=torch.int32), torch.zeros(4, 4096, dtype=torch.int64)
    bp.topk_indices(torch.empty(4, 262144), 1024, lengths, page_table=table, page_size=64)
    bp.topk_indices(torch.empty(300, 16384), 512)
    bp.topk(torch.empty(300, 50257).bfloat16(), 4096, largest=False)
    bp.topk(torch.empty(1, 1000).half(), 64, sorted=False)
    bp.topk(torch.empty(1, 1000), 8)
    return launched


def kv(arch):
    """Each kernel in its main forms, and each cache format at least once."""
    import torch

    from bitpress import kv
    from tests.kv.cases import Ops, int32, layer_weights

    launched = _record_launches()
    _pretend(arch)
    for ratio, width, format in [(4, 512, "fp8"), (128, 512, "flashmla"), (4, 128, "mxfp4")]:
        weights, cache = layer_weights(ratio, width, 8), kv.PagedCache.zeros(4, format, width, 64)
        x, table = torch.zeros(2, 2 * weights[0].shape[1]).bfloat16(), int32([[0], [1]])
        compressor = kv.Compressor(cache, *weights, max_sequences=2, draft_tokens=3, hadamard=width == 128)
        compressor(x, [0, 1], table, None if width == 128 else [1, 1])
        ops = Ops(weights, cache, table, 8, hadamard=width == 128)
        (ops.decode if width == 128 else ops.prefill)(x, [0, 0], [1, 1])
        if width == 512:
            tokens = 2 if ratio == 4 else 256
            q, lengths = torch.zeros(tokens, 64, 512).bfloat16(), int32([0] * tokens)
            chosen = {"indices": int32([[0] * 512] * tokens)} if ratio == 4 else {"lengths": lengths}
            kv.sparse_attention(q, torch.zeros(64), lengths, cache, table, cache, table, **chosen)
    compressor.free([0])
    kv.hadamard(torch.zeros(2, 128).bfloat16())
    for format in ("fp8_scaled", "mxfp4"):
        q, keys = torch.zeros(2, 64, 128).bfloat16(), kv.PagedCache.zeros(4, format, 128, 64)
        keys.read(table[0], 1)
        kv.index_scores(q, torch.zeros(2, 64), keys, table, int32([0, 0]))
    return launched


def tiling(arch):
    import torch
    from torch.nn import functional

    from bitpress import tiling

    launched = _record_launches()
    _pretend(arch)
    policy = tiling.Policy(most_bands=2)

    def run(function, *shapes, dtype=torch.bfloat16):
        given = [torch.zeros(shape, dtype=dtype) for shape in shapes]
        try:
            tiling.plan(function, *given, budget=0, policy=policy)
        except tiling.BudgetError as error:
            tiling.fit(function, error.smallest, policy=policy)(*given)

    def block(x, weight):
        x = functional.silu(functional.normalize(functional.group_norm(x, 1)))
        return functional.conv2d(x, weight, padding=1, groups=x.shape[1] // weight.shape[1])

    run(block, (1, 128, 260, 260), (128, 128, 3, 3))
    run(block, (1, 3, 260, 260), (128, 3, 3, 3))
    run(block, (1, 96, 260, 260), (96, 1, 3, 3), dtype=torch.float16)
    run(block, (1, 64, 260, 260), (3, 64, 3, 3), dtype=torch.float32)
    return {(kernel, constants): (kernel, given, constants) for kernel, given, constants in launched}.values()


def matmul(arch):
    """Each shape of program, on the formats in turn, and the lossless kernel's forms."""
    import torch

    import bitpress as bp
    from bitpress.lossless.rows import decompress_rows
    from bitpress.matmul import fused, plan
    from tests.matmul.cases import SHAPES
    from tests.quant.cases import random_tensor

    def x(count, columns, dtype=torch.bfloat16):
        return torch.ones(count, columns, dtype=dtype)

    stored = {columns: bp.compress(x(128, columns)) for columns in (4096, 96)}
    launched = _record_launches()
    _pretend(arch)
    decompress_rows(stored[96], torch.tensor([0]))
    if arch == "gfx942":  # where weights are expanded
        return launched
    plan._SMALL = 0  # or these would be expanded
    bp.linear(x(16, 4096), stored[4096])
    bp.linear(x(1, 96), stored[96])
    kinds = ["nvfp4", "int4", "fp8-block", "mxfp4", "int8"]
    for number, shape in enumerate(SHAPES[::5] + [shape for shape in SHAPES if shape.x_rows == 32]):
        fused._prepare.cache_clear()
        plan.choose_shape, kind = lambda *_, shape=shape: shape, kinds[number % len(kinds)]
        bp.linear(
            x(1, 256, torch.float16 if "int" in kind else torch.bfloat16),
            random_tensor(kind, (128, 256), "cpu"),
        )
    return launched


def _pretend(arch):
    from bitpress._core import backend

    shared = {"gfx942": 0, "sm_80": 163 << 10}.get(arch, 227 << 10)
    backend.hardware = lambda _: backend.Hardware(132, shared, int(arch[3:]) if shared else 0)


def _record_launches():
    from bitpress._core import backend, launch

    launched = []
    backend.uses_triton = lambda _: True
    launch.launch = lambda _device, kernels, _grids, *rest: launched.extend((k, *rest) for k in kernels)
    return launched


def _variants(kernels, layout, chosen):
    job, table = (0,) * layout.FIELDS, (0, 0)
    for item, exponent, vectors, steps, batch in chosen:
        arguments = (table, (0,)) if batch else (job, (0,) * steps)
        for kernel in kernels.ENCODE + kernels.DECODE:
            yield kernel, arguments, (item, exponent, vectors, steps, batch)


def main(family, arch, most=99):
    """Of each kernel's variants, other hardware than sm_90 gets the first `most`."""
    target = GPUTarget("cuda", int(arch[3:]), 32) if arch.startswith("sm_") else GPUTarget("hip", arch, 64)
    built = Counter()
    for kernel, arguments, constants in globals()[family](arch):
        built[kernel] += 1
        if arch != "sm_90" and built[kernel] > most:
            continue
        if arch == "gfx942" and family == "dense" and (constants[0] == 4 or not constants[2]):
            continue  # these take minutes each without inline PTX
        print(
            spilled_bytes(kernel.compile(arguments, constants, target)), kernel.function.__name__, constants
        )
