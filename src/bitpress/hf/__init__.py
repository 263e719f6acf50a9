"""Hugging Face transformers on small weights and a small cache."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("bitpress.hf needs transformers: pip install transformers") from error

from bitpress.hf.cache import CompressedCache
from bitpress.hf.loading import load_model

__all__ = ["CompressedCache", "load_model"]
