"""Models whose weights stay small in memory."""

from bitpress.nn.model import compress_model
from bitpress.nn.weight import SmallWeight

__all__ = ["SmallWeight", "compress_model"]
