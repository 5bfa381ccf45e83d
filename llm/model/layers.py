"""Linear and embedding layers, with LoRA.

An adapter is a low-rank change to each frozen matrix, and a whole one to control tokens' rows.
"""

from collections.abc import Callable, Collection

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llm.model.config import Adapter, GPTConfig
from llm.model.device import to_device

SCALE = 2.0  # The usual alpha of twice the rank.


def learns(name: str, config: GPTConfig) -> bool:
    return not config.adapter or ".lora_" in name or (config.scores and name == "head.weight")


class Adapted(nn.Module):
    """A module with a `weight`, which an adapter may change."""

    weight: nn.Parameter
    adapted = False  # It can be turned off again, which leaves the base model.


class Linear(Adapted):
    """Computes in its input's precision, whatever the weights are kept in."""

    def __init__(self, inputs: int, outputs: int, bias: bool, adapter: Adapter | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        if adapter:
            self.lora_a = nn.Parameter(torch.empty(adapter.rank, inputs))
            self.lora_b = nn.Parameter(torch.empty(outputs, adapter.rank))
            self.adapted = True

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        out = F.linear(x, self.weight.to(x.dtype), bias)
        if not self.adapted:
            return out
        return out.addmm(x @ self.lora_a.to(x.dtype).T, self.lora_b.to(x.dtype).T, alpha=SCALE)


class Rows(Adapted):
    """A row for each id."""

    def __init__(self, ids: int, width: int, adapter: Adapter | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(ids, width))
        if adapter:
            self.lora_rows = nn.Parameter(torch.empty(len(adapter.rows), width))
            self.adapted, self._changed = True, adapter.rows

    def matrix(self) -> Tensor:
        if not self.adapted:
            return self.weight
        return self.weight.index_add(0, self._ids(), self.lora_rows.to(self.weight.dtype))

    def _ids(self) -> Tensor:
        return to_device(self._changed, self.lora_rows.device)


class Embedding(Rows):
    def forward(self, ids: Tensor) -> Tensor:
        rows = F.embedding(ids, self.weight)
        if not self.adapted:
            return rows
        return rows + (ids[:, None] == self._ids()).to(self.lora_rows.dtype) @ self.lora_rows


def merge(
    name: str, weights: Callable[[str], Tensor], adapter: Adapter, parts: Collection[str]
) -> Tensor:
    """A parameter of the plain model that does what the adapted one does."""
    tensor, module = weights(name), name.removesuffix(".weight")
    if f"{module}.lora_a" in parts:
        change = weights(f"{module}.lora_b").float() @ weights(f"{module}.lora_a").float()
        return tensor.float() + SCALE * change
    if f"{module}.lora_rows" in parts:
        ids = torch.tensor(adapter.rows, device=tensor.device)
        return tensor.float().index_add(0, ids, weights(f"{module}.lora_rows").float())
    return tensor
