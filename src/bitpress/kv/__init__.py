"""DeepSeek-V4's KV compressor, indexer and sparse attention."""

from bitpress.kv.attention import sparse_attention
from bitpress.kv.cache import PagedCache
from bitpress.kv.compressor import Compressor
from bitpress.kv.hadamard import hadamard
from bitpress.kv.reduction import compressor_paged_kv_compress, compressor_prefill_reduction
from bitpress.kv.scatter import compressor_postprocess_scatter
from bitpress.kv.scores import index_scores
from bitpress.kv.state import Snapshot

__all__ = [
    "Compressor",
    "PagedCache",
    "Snapshot",
    "compressor_paged_kv_compress",
    "compressor_postprocess_scatter",
    "compressor_prefill_reduction",
    "hadamard",
    "index_scores",
    "sparse_attention",
]
