"""Plain attention for training: rows of one length, each packed with whole sequences."""

import torch
import torch.nn.functional as F
from torch import Tensor


class PackedAttention:
    def __init__(self, positions: Tensor) -> None:
        """positions: [rows, length], which start again from 0 with each sequence."""
        index = torch.arange(positions.shape[1], device=positions.device)
        first = index - positions  # Where each token's sequence starts.
        visible = (index <= index[:, None]) & (index >= first[:, :, None])
        self.hidden = visible[:, None].bfloat16().log()  # [rows, 1, query, key]: 0 or -inf.

    def layer(self, index: int) -> PackedAttention:
        return self

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if (group := q.shape[1] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        q, k, v = (x.unflatten(0, (len(self.hidden), -1)).transpose(1, 2) for x in (q, k, v))
        # Written out, this beats the CPU's bf16 attention kernel, even without compiling.
        short = torch.compiler.is_compiling() or q.shape[2] <= 1024
        if short and q.is_cpu and q.dtype == torch.bfloat16:
            scores = (q * q.shape[-1] ** -0.5) @ k.mT  # [rows, heads, query, key]
            mixed = (scores + self.hidden).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, self.hidden.to(q.dtype))
        return mixed.transpose(1, 2).flatten(0, 1)
