"""Moves tensors in compressed form: to pinned host memory, and between processes."""

from bitpress.transfer.arena import HostFullError
from bitpress.transfer.distributed import all_gather, broadcast, irecv, isend, recv, send
from bitpress.transfer.lanes import Work
from bitpress.transfer.offload import HostStore, Parked, Prefetch

__all__ = [
    "HostFullError",
    "HostStore",
    "Parked",
    "Prefetch",
    "Work",
    "all_gather",
    "broadcast",
    "irecv",
    "isend",
    "recv",
    "send",
]
