"""Scaled dot-product attention, in pieces of heads and queries. Every query sees all its keys at once."""

from collections.abc import Sequence
from itertools import product
from math import gcd, prod
from typing import Any

import torch

from bitpress.tiling.graph import Cut, Node, Ref, Spec
from bitpress.tiling.nodes.calls import Arguments, refs_in
from bitpress.tiling.sizes import MIB, AttentionCost, attention_piece


def _is_loose(x: Ref) -> bool:
    """Whether the fused kernels need a copy."""
    return x.strides[-1] != 1 or any(step % 8 for step in (x.offset, *x.strides[:-1]))


class Attention(Node):
    """It keeps its whole result, and cuts itself to the plan's band size."""

    name = "attention"

    def __init__(self, arguments: Arguments, spec: Spec) -> None:
        super().__init__(refs_in(arguments), spec)
        self.options = {name: arguments[name] for name in ("dropout_p", "scale")}
        q, k, v = self.inputs[:3]
        self.causal, self.queries, self.keys = arguments["is_causal"], q.shape[-2], k.shape[-2]
        self.batch, self.heads = (1, 1, *spec.shape[:-2])[-2:]
        self.grouped = arguments["enable_gqa"] and (k.shape[-3] != q.shape[-3] or v.shape[-3] != q.shape[-3])
        # Heads that share their keys and values, within which a piece stays.
        self.group = (
            gcd(q.shape[-3] // k.shape[-3], q.shape[-3] // v.shape[-3]) if self.grouped else self.heads
        )
        self.work = prod(spec.shape[:-1]) * self.keys * (q.shape[-1] + v.shape[-1])
        if spec.device.type == "cuda":
            aligned = q.shape[-1] % 8 == v.shape[-1] % 8 == 0 and spec.dtype != torch.float64
            self.fused = aligned and torch.backends.cuda.mem_efficient_sdp_enabled()
        else:
            self.fused = (
                q.shape[-1] == v.shape[-1]
                and not arguments["dropout_p"]
                and torch.backends.cuda.flash_sdp_enabled()
            )

    def _cost(self, fused: bool, masked: bool) -> AttentionCost:
        """`masked`: causality needs a mask, as it does once the queries are cut."""
        item, (q, k, v) = self.spec.dtype.itemsize, self.inputs[:3]
        wide, channels = max(item, 4), k.shape[-1] + v.shape[-1]
        row = v.shape[-1] * item + 16 + q.shape[-1] * item * _is_loose(q)
        pair = self.keys * item * sum(x.shape[-1] for x in (k, v) if _is_loose(x))
        if not fused:  # scores, their softmax and its guard; inputs in float32, and the keys scaled
            row += self.keys * (2 * wide + 1) + 2 * channels * wide
            pair += 2 * self.keys * channels * wide
        elif self.spec.device.type == "cuda":  # sums in float32, where they do not fit in registers
            row += 4 * v.shape[-1] * (v.shape[-1] > 128)
        elif item == 2:
            pair += self.keys * channels * item
        mask = self.inputs[3] if self.inputs[3:] else None
        if mask is None and not (self.causal and (masked or not fused)):
            return AttentionCost(row, 0, pair)
        each = (self.keys + 16) * item * (1 if fused else 2)
        shared = mask is None or prod(mask.shape[:-2]) == 1
        return AttentionCost(row, each, pair) if shared else AttentionCost(row + each, 0, pair)

    def _piece(self, cut: Cut) -> tuple[int, int, int, int]:
        """Batch items, heads, queries, and its scratch."""
        most = self.group if self.grouped else self.batch * self.heads
        for masked in (False, True):
            cost = self._cost(self.fused, masked)
            pairs, rows = attention_piece(most, self.queries, cost, cut.band_bytes, cut.policy)
            if rows == self.queries:
                break
        items, heads = max(pairs // self.heads, 1), min(pairs, self.heads)
        return items, heads, rows, cost.of(items * heads, rows) + self._kernel_scratch(items * heads * rows)

    def _kernel_scratch(self, rows: int) -> int:
        """A GPU shares the keys among its processors if queries are few; a CPU has a tile a thread."""
        width = self.spec.shape[-1]
        if self.spec.device.type == "cuda":
            return 4 * (width + 1) * min(128 * rows, 1 << 15) * (rows < 1 << 14 and width <= 256) + MIB
        return torch.get_num_threads() * min(rows, 256) * (min(self.keys, 512) * 6 + width * 4 + 8)

    def scratch(self, axis: int | None, cut: Cut) -> tuple[int, int]:
        return 0, self._piece(cut)[3]

    def scores_bytes(self) -> int:
        """With their softmax."""
        return 2 * prod(self.spec.shape[:-1]) * self.keys * self.spec.dtype.itemsize

    def may_differ_in_layout(self) -> bool:
        return False

    def untouched_scratch(self) -> int:
        q, k, v = self.inputs[:3]
        regular = (
            len(q.shape) == 4
            and q.shape[:2] == k.shape[:2] == v.shape[:2]
            and not any(map(_is_loose, (q, k, v)))
        )
        regular &= all(len(mask.shape) in (2, 4) and mask.strides[-1] == 1 for mask in self.inputs[3:])
        pairs = prod(self.spec.shape[:-2])
        scratch = self._cost(self.fused and regular, False).of(pairs, self.queries) - self.spec.nbytes
        return (
            scratch
            + sum(2 * prod(mask.shape) * self.spec.dtype.itemsize for mask in self.inputs[3:])
            + self._kernel_scratch(pairs * self.queries)
        )

    def _additive(
        self, mask: torch.Tensor | None, first: int, rows: int, keys: int, like: torch.Tensor
    ) -> torch.Tensor:
        """In rows that are aligned, so that torch need not copy it."""
        shape = (1, 1) if mask is None else mask.shape[:2]
        bias = like.new_empty((*shape, rows, keys + -keys % 16))[..., :keys]
        if mask is None:
            return bias.fill_(-torch.inf).triu_(first + 1)
        if mask.dtype != torch.bool:
            return bias.copy_(mask)
        return torch.where(mask.expand_as(bias), like.new_zeros(()), like.new_full((), -torch.inf), out=bias)

    def _attend(
        self,
        out: torch.Tensor,
        rows: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None = None,
    ) -> None:
        """Fills some heads, `rows` queries at a time."""
        k, v = (_aligned(x).expand(*out.shape[:2], -1, -1) for x in (k, v))
        causal = self.causal and rows == self.queries
        for first in range(0, self.queries, rows):
            some, bias, keys = slice(first, first + rows), None, self.keys
            count = min(rows, self.queries - first)
            if mask is not None:
                bias = self._additive(mask[:, :, some] if mask.shape[2] > 1 else mask, first, count, keys, q)
            elif self.causal and not causal:
                step = -(-keys // 8)  # few lengths, because cuDNN builds a kernel for each
                keys = min(keys, first + count + -(first + count) % step)
                bias = self._additive(None, first, count, keys, q)
            out[:, :, some] = torch.nn.functional.scaled_dot_product_attention(
                _aligned(q[:, :, some]).expand(*out.shape[:2], -1, -1),
                *(k[:, :, :keys], v[:, :, :keys], bias),
                is_causal=causal,
                **self.options,
            )

    def _part(self, x: torch.Tensor, outer: Sequence[int], items: slice, heads: range) -> torch.Tensor:
        """Dimensions that are broadcast keep a length of 1."""
        x = x[tuple(at % size for at, size in zip(outer, x.shape, strict=False))]
        share = self.heads // x.shape[1]
        return x[items if len(x) > 1 else slice(None), heads[0] // share : heads[-1] // share + 1]

    def run(self, inputs: list[Any], cut: Cut) -> torch.Tensor:
        result, (items, heads, rows, _) = self.spec.empty(), self._piece(cut)
        tensors = [x[(None,) * (max(result.dim(), 4) - x.dim())] for x in (result, *inputs)]
        groups = (range(first, first + self.group) for first in range(0, self.heads, self.group))
        for some in (group[at : at + heads] for group in groups for at in range(0, self.group, heads)):
            for outer, item in product(
                product(*map(range, tensors[0].shape[:-4])), range(0, self.batch, items)
            ):
                out, *given = (self._part(x, outer, slice(item, item + items), some) for x in tensors)
                self._attend(out, rows, *given)
        return result


def _aligned(x: torch.Tensor) -> torch.Tensor:
    loose = x.stride(-1) != 1 or any(step % 8 for step in (x.data_ptr() // x.itemsize, *x.stride()[:-1]))
    return x.clone(memory_format=torch.contiguous_format) if loose else x
