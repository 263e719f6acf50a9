"""Hugging Face transformers on small weights."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("bitpress.hf needs transformers: pip install 'bitpress[transformers]'") from error

from bitpress.hf.loading import load_model

__all__ = ["load_model"]
