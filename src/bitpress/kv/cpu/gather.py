"""Decodes entries of a paged cache into rows of float32."""

import numpy as np

from bitpress._core.host import kernel, pointer
from bitpress._core.threads import spread
from bitpress.kv.cpu.entries import decode
from bitpress.kv.cpu.pages import Sizes, find_entry, int_at

GRAIN = 1 << 20  # values that are worth a thread


@kernel
def gather(
    at: Sizes, cache: Sizes, sequence: int, first: int, stop: int, visible: int, out: int, missing: int
) -> int:
    """Of entries `first` to `stop`, or those that `indices` names there, decodes those below `visible`.

    With `missing`, an entry without a page keeps its row and is marked there; without, the rows close up.
    Returns the number of those found.
    """
    data, table, indices = at
    layout, width, found = cache[4], cache[5], 0
    for k in range(first, stop):
        entry = int_at(indices, k) if indices else k
        codes, scales = find_entry(data, table, cache, sequence, entry if entry < visible else -1)
        if missing:
            pointer(missing, np.uint8)[k - first] = not codes
        if codes:
            decode(codes, scales, layout, width, out + 4 * width * (k - first if missing else found))
            found += 1
    return found


def read(
    at: Sizes, cache: Sizes, sequence: int, entries: range, out: int, missing: int, owners: object
) -> int:
    """`gather` for a run of entries, on several threads. Without `missing`, all must have pages."""
    width, start = cache[5], entries.start

    def work(first: int, stop: int) -> int:
        to = out + 4 * width * first, missing and missing + first
        return gather(at, cache, sequence, start + first, start + stop, entries.stop, *to)

    return sum(spread(work, len(entries), GRAIN // width, owners))
