"""Attention for training: rows of one length, each packed with whole sequences."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor


class FlashAttention:
    """For a GPU in bf16. It needs only where each sequence starts, so nothing is quadratic."""

    def __init__(self, starts: Tensor, longest: int) -> None:
        """starts: int32 [sequences + 1], over the flattened rows."""
        torch._dynamo.maybe_mark_dynamic(starts, 0)  # Every other shape can then stay static.
        self.starts, self.longest = starts, longest

    def layer(self, index: int) -> "FlashAttention":
        return self

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        bounds = self.starts, self.starts, self.longest, self.longest
        k, v = _ungroup(q, k, v)
        return cast(Tensor, varlen_attn(q, k, v, *bounds, window_size=(-1, 0)))


class PackedAttention:
    def __init__(self, positions: Tensor) -> None:
        """positions: [rows, length], which start again from 0 with each sequence."""
        index = torch.arange(positions.shape[1], device=positions.device)
        first = index - positions  # Where each token's sequence starts.
        visible = (index <= index[:, None]) & (index >= first[:, :, None])
        self.hidden = visible[:, None].bfloat16().log()  # [rows, 1, query, key]: 0 or -inf.

    def layer(self, index: int) -> "PackedAttention":
        return self

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        rows = len(self.hidden)
        q, k, v = (x.unflatten(0, (rows, -1)).transpose(1, 2) for x in (q, *_ungroup(q, k, v)))
        # Written out, this beats the CPU's bf16 attention kernel, even without compiling.
        short = torch.compiler.is_compiling() or q.shape[2] <= 1024
        if short and q.is_cpu and q.dtype == torch.bfloat16:
            scores = (q * q.shape[-1] ** -0.5) @ k.mT  # [rows, heads, query, key]
            mixed = (scores + self.hidden).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, self.hidden.to(q.dtype))
        return mixed.transpose(1, 2).flatten(0, 1)


def _ungroup(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values with a head for each of the queries' heads."""
    group = q.shape[1] // k.shape[1]
    return (k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)) if group > 1 else (k, v)
