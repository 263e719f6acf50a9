"""Keeps model tensors small on the GPU, the wire and disk."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Names load on first use, so that the command line starts without importing torch.
_HOMES = {
    "Batch": "lossless.batch",
    "Compressed": "lossless.compressed",
    "CorruptDataError": "_core.errors",
    "PagedPool": "lossless.pages",
    "Pages": "lossless.pages",
    "compress": "lossless.ops",
    "compress_batch": "lossless.ops",
    "compress_bound": "lossless.serving",
    "compress_into": "lossless.serving",
    "compressed_size": "lossless.serving",
    "decompress": "lossless.ops",
    "decompress_batch": "lossless.ops",
    "decompress_into": "lossless.serving",
    "linear": "matmul.ops",
    "load_file": "files.reader",
    "open_file": "files.reader",
    "save_file": "files.writer",
    "topk": "select.ops",
    "topk_indices": "select.indices",
}
_FAMILIES = ("hf", "kv", "nn", "quant", "tiling", "transfer")

if TYPE_CHECKING:
    from bitpress import hf as hf
    from bitpress import kv as kv
    from bitpress import nn as nn
    from bitpress import quant as quant
    from bitpress import tiling as tiling
    from bitpress import transfer as transfer
    from bitpress._core.errors import CorruptDataError as CorruptDataError
    from bitpress.files.reader import load_file as load_file
    from bitpress.files.reader import open_file as open_file
    from bitpress.files.writer import save_file as save_file
    from bitpress.lossless.batch import Batch as Batch
    from bitpress.lossless.compressed import Compressed as Compressed
    from bitpress.lossless.ops import compress as compress
    from bitpress.lossless.ops import compress_batch as compress_batch
    from bitpress.lossless.ops import decompress as decompress
    from bitpress.lossless.ops import decompress_batch as decompress_batch
    from bitpress.lossless.pages import PagedPool as PagedPool
    from bitpress.lossless.pages import Pages as Pages
    from bitpress.lossless.serving import compress_bound as compress_bound
    from bitpress.lossless.serving import compress_into as compress_into
    from bitpress.lossless.serving import compressed_size as compressed_size
    from bitpress.lossless.serving import decompress_into as decompress_into
    from bitpress.matmul.ops import linear as linear
    from bitpress.select.indices import topk_indices as topk_indices
    from bitpress.select.ops import topk as topk
else:
    # A star import must not need transformers, or hide torch's `nn`.
    __all__ = [*_HOMES, *(name for name in _FAMILIES if name not in ("hf", "nn"))]

    def __getattr__(name: str) -> object:
        if name in _FAMILIES:
            return import_module(f"bitpress.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'bitpress' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"bitpress.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
