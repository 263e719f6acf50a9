"""The kernel of both pooling ops. As on a GPU, half a token at ratio 4 is stored by the entry it feeds."""

from bitpress._core import kinds
from bitpress._core.host import kernel, stack_bytes
from bitpress._core.host_elements import narrow, widen
from bitpress._core.threads import spread
from bitpress.kv.cpu import pooling
from bitpress.kv.cpu.pages import Sizes, find_page, int_at
from bitpress.kv.cpu.pooling import SPACE
from bitpress.kv.job import FOLD


@kernel
def _reduce(at: Sizes, sizes: Sizes, value_sizes: Sizes, gate_sizes: Sizes, first: int, stop: int) -> None:
    """Takes the entries whose first new token lies in these rows of `kv_score`."""
    kv_score, ape, paged_kv, paged_score, table_kv, table_score, output = at[:7]
    kv_lens, cu_seq_lens, cu_kv_comp, start_pos = at[7:]
    batch, tokens, token_step, output_rows, output_step, next_n = sizes[:6]
    kind, state_kind, output_kind, ratio, width, page = sizes[6:]
    space = stack_bytes(SPACE)
    for b in range(batch):
        length, row = int_at(kv_lens, b), int_at(cu_seq_lens, b)
        start = length - next_n if next_n else int_at(start_pos, b)
        if not (0 <= start < length <= 1 << 30 and 0 <= row <= tokens - (length - start)):
            continue
        for entry in range(start // ratio, (length - 1) // ratio + 1 + (ratio == 4)):
            if not first <= row + min(max(entry * ratio, start), length - 1) - start < stop:
                continue
            end, target = (entry + 1) * ratio, int_at(cu_kv_comp, b) + entry - start // ratio
            due = end <= length and 0 <= target < output_rows
            begin = max(end - max(ratio, FOLD), 0 if due else start)
            pooling.clear(space, width)
            for position in range(begin, min(end, length)):
                token, upper = (position - begin) % FOLD, ratio == 4 and position >= end - 4
                values, gates = pooling.token_rows(space, token)
                value_row = find_page(paged_kv, table_kv, value_sizes, b, position, page)
                gate_row = find_page(paged_score, table_score, gate_sizes, b, position, page)
                if not (value_row and gate_row):
                    due = False
                    continue
                column = upper * width * (state_kind % kinds.WIDTHS // 8)
                value_row += position % page * value_sizes[4] + column
                gate_row += position % page * gate_sizes[4] + column
                if position >= start:
                    source = kv_score + (row + position - start) * token_step
                    pooling.load_token(source, kind, ape, position, ratio, width, upper, values)
                    narrow(values, state_kind, width, value_row)
                    narrow(gates, state_kind, width, gate_row)
                if due and (position < start or next_n):
                    widen(value_row, state_kind, width, values)
                    widen(gate_row, state_kind, width, gates)
                if due and (token == FOLD - 1 or position == end - 1):
                    pooling.fold(space, token + 1, width)
            if due:
                pooling.mean(space, width)
                narrow(space, output_kind, width, output + target * output_step)


def reduce(at: Sizes, sizes: tuple[Sizes, ...], owners: object) -> None:
    batch, tokens, *_, ratio, width, _ = sizes[0]
    grain = pooling.grain(batch, tokens, ratio, width)
    spread(lambda first, stop: _reduce(at, *sizes, first, stop), tokens, grain, owners)
