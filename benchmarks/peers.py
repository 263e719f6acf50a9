"""Other codecs, from the `peers` extra. Each is left out of a run if it is not installed."""

import ctypes
import os
import struct
from functools import cache
from importlib import import_module
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec

import torch

from bitpress.quant.format import nibbles


@cache
def nvcomp_library():
    """nvCOMP 6, from $NVCOMP_LIBRARY or its wheel."""
    try:
        wheel_file = "nvidia/libnvcomp/lib64/libnvcomp.so.6"
        return ctypes.CDLL(
            os.environ.get("NVCOMP_LIBRARY") or distribution("nvidia-libnvcomp-cu13").locate_file(wheel_file)
        )
    except PackageNotFoundError:
        return None


def comfy_kitchen(device):
    """ComfyUI's kernels for a device: CUDA C++, or plain PyTorch. Its Triton ones need Blackwell."""
    name = "cuda" if device == "cuda" else "eager"
    if find_spec("comfy_kitchen") and import_module("comfy_kitchen").list_backends()[name]["available"]:
        return import_module(f"comfy_kitchen.backends.{name}")
    return None


def _is(q, element):
    return hasattr(q, "format") and q.format.element == element


def gemlite(q):
    """GemLite's layer for the same INT4 or INT8 numbers. It tunes itself on its first calls."""
    if q.device.type != "cuda" or not find_spec("gemlite"):
        return None
    helper = import_module("gemlite").helper
    if _is(q, "uint4"):
        layer = helper.A16W4_HQQ_INT(dtype=torch.bfloat16)
        return layer.from_weights(
            nibbles(q.codes), q.scales.view(-1, 1), torch.full_like(q.scales, 8).view(-1, 1)
        )
    if _is(q, "uint8"):
        return helper.A16W8_INT8(dtype=torch.bfloat16).from_weights(
            (q.codes ^ 128).view(torch.int8), scales=q.scales
        )
    return None


def torch_int4(q):
    """torch's own kernel for the same INT4 numbers."""
    if not _is(q, "uint4"):
        return None
    groups = torch.stack([q.scales.T, torch.zeros_like(q.scales.T)], -1)
    if q.device.type == "cpu":
        packed = torch._convert_weight_to_int4pack_for_cpu(nibbles(q.codes).int(), 8)
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, 128, groups)
    packed = torch._convert_weight_to_int4pack(q.codes << 4 | q.codes >> 4, 8)
    return lambda x: torch._weight_int4pack_mm(x, packed, 128, groups)


def has_zipnn():
    return find_spec("zipnn") is not None


class _Settings(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 64),)


def _convert(arguments):
    numbers = (a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments)
    return [ctypes.c_size_t(a) if isinstance(a, int) else a for a in numbers]


class _Nvcomp:
    """nvCOMP's batched C interface, so that no wrapper's cost is in its figures."""

    def _ask(self, name, before, after=()):
        answer = ctypes.c_size_t()
        if getattr(nvcomp_library(), f"nvcompBatched{self.CODEC}{name}")(
            *_convert((*before, ctypes.byref(answer), *after))
        ):
            raise RuntimeError(f"nvCOMP's {name} failed")
        return answer.value

    def _bind(self, way, *arguments):
        function = getattr(nvcomp_library(), f"nvcompBatched{self.CODEC}{way}Async")
        fixed = _convert((*arguments[:-1], self.settings[way], arguments[-1]))

        def call():
            if function(*fixed, ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)):
                raise RuntimeError(f"nvCOMP's {way} failed")

        return call


class NvcompLz4(_Nvcomp):
    """Decodes raw blocks that each hold `chunk` bytes, but for the last, into `restored`."""

    CODEC = "LZ4"

    def __init__(self, blocks, chunk, nbytes):
        self.settings = {"Decompress": _Settings()}
        padded = [block + bytes(-len(block) % 16) for block in blocks]
        self.data = torch.frombuffer(bytearray().join(padded), dtype=torch.uint8).cuda()
        spans, sizes = (torch.tensor([*map(len, parts)], device="cuda") for parts in (padded, blocks))
        starts, self.restored = torch.arange(0, nbytes, chunk, device="cuda"), self.data.new_zeros(nbytes)
        room = self._ask(
            "DecompressGetTempSize", (len(blocks), chunk, self.settings["Decompress"]), (nbytes, 0)
        )
        self.arguments = (
            *(spans.cumsum(0) - spans + self.data.data_ptr(), sizes),
            *((nbytes - starts).clamp(max=chunk), torch.zeros_like(starts)),
            *(len(blocks), self.data.new_empty(room + 256), room + 256),
            *(starts + self.restored.data_ptr(), torch.zeros_like(starts, dtype=torch.int32)),
        )
        self.decode = self._bind("Decompress", *self.arguments)


class NvcompAns(_Nvcomp):
    """Its chunks stay in slots of the worst-case size; gathering them is not timed."""

    CODEC = "ANS"
    CHUNK = 64 << 10
    # Sub-chunks, states and histogram sampling.
    FASTEST, DENSEST = (8, 2, 3), (4, 1, 0)

    def __init__(self, x, setting):
        kind = 10 if x.element_size() == 2 else 0  # 16-bit floats, or plain bytes
        self.settings = {
            "Compress": _Settings.from_buffer_copy(struct.pack("<ii3B53x", 0, kind, *setting)),
            "Decompress": _Settings.from_buffer_copy(struct.pack("<ii2B54x", 0, kind, *setting[:2])),
        }
        self.x, self.restored = x, torch.zeros_like(x)
        starts = torch.arange(0, x.nbytes, self.CHUNK, device=x.device)
        self.chunks = len(starts)
        slot = (
            self._ask("CompressGetMaxOutputChunkSize", (self.CHUNK, self.settings["Compress"])) + 255
        ) & -256
        scratch = max(
            self._ask(f"{way}GetTempSize", (self.chunks, self.CHUNK, s), (x.nbytes, 0))
            for way, s in self.settings.items()
        )
        self.slots, self.scratch = (
            x.new_empty(n, dtype=torch.uint8) for n in (slot * self.chunks, scratch + 256)
        )
        self.lengths, self.sizes = (x.nbytes - starts).clamp(max=self.CHUNK), torch.zeros_like(starts)
        self.tables = (
            starts + x.data_ptr(),
            starts // self.CHUNK * slot + self.slots.data_ptr(),
            starts + self.restored.data_ptr(),
            torch.zeros_like(starts),
            torch.zeros_like(starts, dtype=torch.int32),
        )
        sources, slots, targets, written, statuses = self.tables
        work = (self.chunks, self.scratch, len(self.scratch))
        self.encode = self._bind(
            "Compress", sources, self.lengths, self.CHUNK, *work, slots, self.sizes, statuses
        )
        self.decode = self._bind(
            "Decompress", slots, self.sizes, self.lengths, written, *work, targets, statuses
        )

    @property
    def nbytes(self):
        return self.sizes.sum().item()


class ZipNn:
    """ZipNN overwrites what it compresses, so each call gets a copy that is made untimed."""

    def __init__(self, x):
        from zipnn import ZipNN

        codec, victim = ZipNN(input_format="torch", threads=torch.get_num_threads()), x.clone()

        def encode():
            self.blob = codec.compress(victim)

        def decode():
            self.restored = codec.decompress(self.blob)

        encode.prepare = lambda: victim.copy_(x)
        self.encode, self.decode = encode, decode

    @property
    def nbytes(self):
        return len(self.blob)
