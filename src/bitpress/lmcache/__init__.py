"""A storage plug-in for LMCache, which names it in its configuration."""

try:
    import lmcache  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("bitpress.lmcache needs LMCache: pip install 'lmcache>=0.5.7,<0.6'") from error

from bitpress.lmcache.adapter import CompressedAdapter

__all__ = ["CompressedAdapter"]
