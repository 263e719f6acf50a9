"""A storage plug-in for LMCache, which names it in its configuration."""

try:
    import lmcache  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError("bitpress.lmcache needs LMCache: pip install 'bitpress[lmcache]'") from error

from bitpress.lmcache.adapter import CompressedAdapter

__all__ = ["CompressedAdapter"]
